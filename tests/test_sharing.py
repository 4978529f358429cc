"""Envs that cannot simply share a process, and the check that finds them."""

import os
import re
import sys
import threading
import warnings
from ctypes.util import find_library
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from plugrl_async import check_env
from plugrl_async.errors import ConfigError, EnvError
from tests.conftest import needs_gl
from tests.toys import Counter, Faulty, Masked, Runs


class Camera(gym.Wrapper):
    """Draws from its third step on, and raises when it is told to."""

    def __init__(self, name):
        super().__init__(gym.make(name, render_mode="rgb_array", width=48, height=48))
        self.observation_space = gym.spaces.Box(0, 255, (48, 48, 3), np.uint8)
        self.action_space, self.t = gym.spaces.Discrete(2), 0

    def reset(self, **kwargs):
        self.env.reset(seed=0)
        return np.zeros((48, 48, 3), np.uint8), {}

    def step(self, action):
        assert not action
        self.env.step(np.full(self.env.action_space.shape, 0.1))
        self.t += 1
        return self.render() if self.t > 2 else np.zeros((48, 48, 3), np.uint8), 0, False, False, {}


@needs_gl
@pytest.mark.parametrize("gl", [x.lower() for x in ("EGL", "OSMesa") if find_library(x)])
def test_each_env_of_a_worker_draws_its_own_scene_even_after_a_neighbours_restart(
    engine, monkeypatch, gl
):
    monkeypatch.setenv("MUJOCO_GL", gl)
    monkeypatch.setenv("PYOPENGL_PLATFORM", gl)
    films = []
    for workers in (2, 1):
        fns = [partial(Camera, name) for name in ("Hopper-v5", "InvertedPendulum-v5")]
        envs = engine(fns, num_workers=workers, on_error="restart")
        envs.reset()
        frames = [envs.step([t == 4, 0])[0] for t in range(10)]
        films.append(np.array([*frames, envs.render()]))
    assert (films[0] == films[1]).all() and films[0][-2:].std(axis=(2, 3, 4)).all()


def test_envs_on_pybullets_default_client_are_warned_of(engine):
    def connect():
        import pybullet

        pybullet.connect(pybullet.DIRECT)

    if not find_spec("pybullet"):
        pytest.skip("PyBullet has no wheel for this Python")
    with pytest.warns(RuntimeWarning, match="PyBullet.*OVERWRITE.*num_workers=4"):
        engine([partial(Runs, connect)] * 4, num_workers=2)


def test_a_simulator_with_one_world_is_warned_of_only_where_envs_share_a_process(engine):
    Path("libsumo.py").touch()

    def load():
        sys.path.append(os.getcwd())
        __import__("libsumo")

    with pytest.warns(RuntimeWarning, match="SUMO.*num_workers=2"):
        engine([partial(Runs, load)] * 2, num_workers=1)
    late = engine([Runs] * 2, num_workers=1)
    with pytest.warns(RuntimeWarning, match="SUMO") as heard:
        late.call("run", load)
        late.reset(seed=0)
    assert len(heard) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        engine([partial(Runs, load)] * 2, num_workers=2).reset(seed=0)


WORLD = {"t": 0}
LOCAL = threading.local()


class InGlobal(Counter):
    def step(self, action):
        WORLD["t"] += 1
        return super().step(WORLD["t"])


class InThread(Counter):
    def __init__(self):
        super().__init__(render_mode="rgb_array")
        LOCAL.ink = 9

    def render(self):
        return super().render() + getattr(LOCAL, "ink", 0)


class Unseeded(Counter):
    def step(self, action):
        return super().step(self.clock.random())


class Alone(Counter):
    def __init__(self):
        super().__init__()
        WORLD["t"] += 1
        assert WORLD["t"] == 1, "one per process"


@pytest.mark.parametrize(
    ("kind", "answers", "options", "says"),
    [
        (Masked, (True, True, True), {}, "default settings"),
        (InGlobal, (True, False, True), {"num_workers": 8}, "step 1, its observation differed"),
        (InThread, (True, True, False), {"handover": False}, "rendered frames differed on another"),
        (Unseeded, (False, None, None), {"num_workers": 8}, "self.np_random"),
        (Alone, (True, False, True), {"num_workers": 8}, "failed beside a twin.*one per process"),
    ],
)
def test_the_check_finds_what_an_env_needs(kind, answers, options, says):
    report = check_env(kind, steps=40)
    assert (report.repeatable, report.shares_worker, report.hands_over) == answers
    assert report.options(8) == options and re.search(says, str(report))


def test_the_check_refuses_bad_input_and_a_broken_env():
    with pytest.raises(ConfigError, match="not skip"):
        check_env(Counter, skip=0.5)
    with pytest.raises(ConfigError, match="steps"):
        check_env(Counter, steps=0)
    with pytest.raises(EnvError, match="the simulator broke"):
        check_env(Faulty, steps=1000)


@pytest.mark.skipif(not find_library("EGL"), reason="needs EGL")
def test_the_check_finds_that_egl_stays_with_its_thread(run):
    found = run("check", "mujoco-v1", "--env.name", "Hopper-v5", "--env.render", "--steps", 3)
    assert found["flags"] == "--handover off" and "EGLError" in found["findings"]["hands_over"]


def test_the_check_command_names_flags(run):
    found = run("check", "--env.factory", "tests.test_sharing:InGlobal", "--num-envs", 6)
    assert (found["shares_worker"], found["flags"]) == (False, "--num-workers 6")
