"""Envs that cannot simply share a process, and the check that finds them."""

import os
import re
import subprocess
import sys
from ctypes.util import find_library
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from plugrl_async import check_env
from plugrl_async.errors import ConfigError, EnvError
from tests.awkward import Alone, Bound, Camera, InThread, Unseeded
from tests.conftest import needs_gl
from tests.toys import Counter, Faulty, Masked, Runs
from tests.vector.test_lifecycle import output_of


@needs_gl
@pytest.mark.parametrize(
    "making",
    [
        'make_vec("Hopper-v5", 2, render_mode="rgb_array", wrappers=[AddRenderObservation])',
        'AsyncVectorEnvWithSkipping([lambda: gym.make("Hopper-v5", render_mode="rgb_array")] * 2)',
    ],
)
def test_a_plain_id_renders_without_a_display(monkeypatch, making):
    for name in ("MUJOCO_GL", "PYOPENGL_PLATFORM", "DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    script = f"""import gymnasium as gym, mujoco
from gymnasium.wrappers import AddRenderObservation
from plugrl_async import AsyncVectorEnvWithSkipping, make_vec
with {making} as envs:
    envs.reset(seed=0)
    assert all(frame.std() > 10 for frame in envs.render())"""
    subprocess.run([sys.executable, "-c", script], check=True)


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


@pytest.mark.parametrize("collects", [False, True])
def test_looking_for_a_context_does_not_deadlock_with_other_threads(collects):
    script = f"""if True:
        import gc, sys, time
        from concurrent.futures import ThreadPoolExecutor
        from plugrl_async.vector.workers.gl import GLContexts
        def look(_):
            contexts, kept = GLContexts(), []
            for k in range(2000):
                gc.set_threshold(1 + k % 7)
                kept.append([[] for _ in range(k % 5)])
                contexts.current()
                time.sleep(0)
        gc.callbacks.append(lambda *_: time.sleep(1e-4))  # as a finalizer may, lets others run
        gc.enable() if {collects} else gc.disable()
        sys.setswitchinterval(1e-6)
        list(ThreadPoolExecutor(4).map(look, range(4)))
        assert gc.isenabled() == {collects}
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


@pytest.mark.parametrize(
    ("connects", "outcome"),
    [
        ("pybullet.connect(pybullet.DIRECT)", "refused"),
        ("bullet_client.BulletClient(pybullet.DIRECT)", "shared"),
    ],
)
def test_pybullets_default_client_needs_a_process_for_each_env(connects, outcome):
    if not find_spec("pybullet"):
        pytest.skip("PyBullet has no wheel for this Python")
    body = f"""
        import pybullet
        from pybullet_utils import bullet_client
        fns = [lambda: Runs(lambda: {connects})] * 4
        with AsyncVectorEnvWithSkipping(fns) as envs:
            print(len({{*envs.call("pid")}}))
        try:
            AsyncVectorEnvWithSkipping(fns, num_workers=2).close()
            print("shared")
        except ValueError as error:
            print("refused" if "PyBullet" in str(error) else error)
    """
    assert [x for x in output_of(body) if "argv" not in x] == ["4", outcome]


def test_a_simulator_with_one_world_is_refused_only_where_envs_share_a_process(engine):
    Path("libsumo.py").touch()

    def load():
        sys.path.append(os.getcwd())
        __import__("libsumo")

    class Declared(Runs):
        metadata = {"shares_process": True}

    with pytest.raises(ConfigError, match=r"SUMO.*Leave num_workers"):
        engine([partial(Runs, load)] * 2, num_workers=1)
    late = engine([Runs] * 2, num_workers=1)
    with pytest.raises(ConfigError, match="SUMO"):
        late.call("run", load)
        late.reset(seed=0)
    engine([partial(Runs, load)] * 2, num_workers=2).reset(seed=0)
    engine([partial(Declared, load)] * 2, num_workers=1).reset(seed=0)
    assert "SUMO" in check_env(partial(Runs, load), steps=2).findings["shares_worker"]


@pytest.mark.parametrize(
    ("kind", "answers", "options", "says"),
    [
        (Masked, (True, True, True), {}, "default settings"),
        (Bound, (True, True, False), {"handover": False}, "failed on another thread.*Unprintable"),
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


def test_the_check_command_names_flags(run):
    found = run("check", "--env.factory", "tests.awkward:InGlobal", "--num-envs", 6)
    assert (found["shares_worker"], found["flags"]) == (False, "--num-workers 6")
    assert "step 1, its observation differed" in found["findings"]["shares_worker"]
