"""The families, and Gymnasium's envs and wrappers, go on from a saved state to the bit."""

import pickle
import subprocess
import sys
from functools import partial
from importlib import import_module

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers

from plugrl_async import errors, make_vec
from plugrl_async._base.rendering import render_headless
from tests.conftest import needs_gl
from tests.snapshots.replay import assert_restores, assert_same, ends_in, play

MUJOCO = [
    name
    for name, spec in gym.registry.items()
    if str(spec.entry_point).startswith("gymnasium.envs.mujoco.") and spec.version >= 4
    if name != "Pusher-v4"  # which Gymnasium refuses on MuJoCo 3 and later
]
SMALL = [
    name
    for name, spec in gym.registry.items()
    if any(f"gymnasium.envs.{x}." in str(spec.entry_point) for x in ("classic_control", "toy_text"))
]
render_headless()
import_module("mujoco")  # now, as its import keeps a traceback, and so the first inline engine
pytestmark = pytest.mark.filterwarnings("ignore:.*out of date")


@pytest.fixture
def twins(stack):
    """Two vector envs that are made alike. The second has played on its own."""

    def make(*arguments, **options):
        source, target = (stack.enter_context(make_vec(*arguments, **options)) for _ in range(2))
        target.reset(seed=99)
        play(target, 3, 99)
        return source, target

    return make


@pytest.mark.parametrize("protocol", ["plugrl", "sb3", "gymnasium", "machado"])
def test_all_57_games(twins, protocol, monkeypatch):
    monkeypatch.setattr("plugrl_async.envs.atari.starts.find", lambda *_: None)  # which is slow
    options = {"name": "atari-57", "protocol": protocol, "max_episode_steps": 16, "num_workers": 1}
    assert ends_in(assert_restores(*twins("atari-v1", 57, **options), 9, 12)).all()


@pytest.mark.parametrize("game", ["Qbert", "Tetris"])
def test_the_games_that_ale_restores_wrongly(twins, game):
    """They begin with a frame that is half drawn."""
    options = {"protocol": "machado", "frame_skip": 1, "backend": "inline"}
    source, target = twins("atari-v1", 1, name=f"ALE/{game}-v5", **options)
    source.reset(seed=0)
    for seed in range(4):
        state, picture = source.get_state(), source.render()
        expected = play(source, 1, seed)
        play(target, 5, seed)
        target.set_state(state)
        assert_same([target.render(), *play(target, 1, seed)], [picture, *expected])


@pytest.mark.parametrize("sticky", [0.0, 0.8])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_lives_and_games_end_alike(twins, sticky, mode):
    options = {"sticky_actions": sticky, "max_frames": 400, "autoreset_mode": mode}
    source, target = twins("atari-v1", 2, num_workers=1, **options)
    results = assert_restores(source, target, 30, 130)
    assert any("game_score" in x[-1].get("final_info", x[-1]) for x in results)
    assert np.array_equal(source.reset(seed=5)[0], target.reset(seed=5)[0])


def test_ales_own_env_under_gymnasiums_wrappers(engine):
    def make():
        env = wrappers.AtariPreprocessing(gym.make("ale_py:ALE/Qbert-v5", frameskip=1))
        return wrappers.TimeLimit(wrappers.FrameStackObservation(env, 4), 20)

    assert ends_in(assert_restores(engine([make]), engine([make]))).all()


def test_a_game_that_cannot_be_exact_is_refused(stack):
    envs = stack.enter_context(make_vec("atari-v1", 1, name="ALE/Pitfall2-v5"))
    envs.reset()
    with pytest.raises(errors.ConfigError, match="game pitfall2"):
        envs.get_state()


def test_an_unknown_build_of_ale_is_refused(stack, monkeypatch):
    monkeypatch.setattr("plugrl_async.envs.snapshots.ale._PATH_TO_CHIP", (0, 40, 24))
    envs = stack.enter_context(make_vec("atari-v1", 1, backend="inline"))
    envs.reset()
    with pytest.raises(errors.ConfigError, match="only in its releases"):
        envs.get_state()


@pytest.mark.parametrize("name", MUJOCO)
@pytest.mark.parametrize("family", ["mujoco-v1", "gym-v1"], ids=["tuned", "gymnasium"])
def test_every_mujoco_task(twins, family, name):
    envs = twins(family, 2, name=name, max_episode_steps=15, backend="inline")
    assert ends_in(assert_restores(*envs, 11, 25)).all()


@pytest.mark.parametrize("turned", ["neither", "source", "target", "both"])
def test_a_randomized_task_whose_simulator_was_reached_for(twins, turned):
    options = {"randomize": ["body_mass=0.5:2"], "max_episode_steps": 12, "num_workers": 1}
    source, target = twins("mujoco-v1", 2, name="Ant-v5", **options)
    source.reset(seed=0)
    for name, envs in {"source": source, "target": target}.items():
        if turned in (name, "both"):
            envs.get_attr("init_qpos")
    assert ends_in(assert_restores(source, target)).all()


@needs_gl
def test_rendered_pictures(twins):
    options = {"name": "Hopper-v5", "render": True, "kwargs": {"width": 32, "height": 32}}
    assert_restores(*twins("mujoco-v1", 1, **options), 3, 3)
    assert_restores(*twins("classic-v1", 1, render=True), 3, 3)


@pytest.mark.parametrize("name", ["FrozenLake-v1", next(x for x in SMALL if "Cliff" in x)])
def test_an_env_that_has_drawn_goes_into_one_that_has_not(engine, name):
    source, target = (engine([partial(gym.make, name, render_mode="rgb_array")]) for _ in range(2))
    source.reset(seed=0)
    picture = source.render()
    target.set_state(source.get_state())
    assert np.array_equal(target.render(), picture)


@pytest.mark.parametrize("name", SMALL)
def test_classic_and_toy_text_envs(twins, name):
    envs = twins("gym-v1", 2, name=name, max_episode_steps=9, backend="inline")
    assert ends_in(assert_restores(*envs)).all()


@pytest.mark.parametrize(
    "wrapper",
    [
        partial(wrappers.FrameStackObservation, stack_size=3),
        partial(wrappers.DelayObservation, delay=2),
        partial(wrappers.MaxAndSkipObservation, skip=3),
        partial(wrappers.StickyAction, repeat_action_probability=0.5),
        partial(wrappers.RescaleAction, min_action=0, max_action=1),
        partial(wrappers.RescaleObservation, min_obs=0, max_obs=1),
        partial(wrappers.ReshapeObservation, shape=(3, 1)),
        partial(wrappers.DtypeObservation, dtype=np.float64),
        partial(wrappers.ClipReward, min_reward=-3, max_reward=0),
        lambda env: wrappers.TransformReward(env, lambda r: r + env.np_random.random()),
        lambda env: wrappers.TransformReward(env, lambda r: r + np.random.random()),
        wrappers.Autoreset,
        wrappers.ClipAction,
        wrappers.FlattenObservation,
        wrappers.NormalizeObservation,
        wrappers.NormalizeReward,
        wrappers.RecordEpisodeStatistics,
        wrappers.TimeAwareObservation,
    ],
    ids=lambda x: getattr(x, "func", x).__name__,
)
def test_gymnasiums_wrappers(engine, wrapper):
    factories = [lambda: wrapper(gym.make("Pendulum-v1", max_episode_steps=10))]
    assert ends_in(assert_restores(engine(factories), engine(factories))).all()


def test_a_lambda_that_a_fresh_interpreter_got_by_value(engine, monkeypatch):
    def make():
        return wrappers.TransformReward(gym.make("Pendulum-v1"), lambda r: r + np.random.random())

    monkeypatch.setenv("PLUGRL_ASYNC_PORTABLE", "1")  # with which workers are no forks
    envs = engine([make])
    assert_restores(envs, envs, 2, 5)


class Heavier(gym.Wrapper):
    """Changes the model, holds a view of the data, and reads the contacts of the step before."""

    def reset(self, **kwargs):
        result = self.env.reset(**kwargs)
        self.unwrapped.model.body_mass[:] *= self.np_random.uniform(0.5, 2)
        self.unwrapped.model.opt.timestep *= self.np_random.uniform(0.9, 1.1)
        self.height = self.unwrapped.data.qpos[1:2]
        return result

    def step(self, action):
        depth = self.unwrapped.data.contact.dist.sum()
        obs, _, *rest = self.env.step(action)
        return obs, depth + self.height[0], *rest


def test_a_wrapper_that_reaches_into_mujoco(engine):
    factories = [lambda: Heavier(gym.make("HalfCheetah-v5", max_episode_steps=25))]
    assert ends_in(assert_restores(engine(factories), engine(factories), 12)).all()


@pytest.mark.parametrize("family", ["atari-v1", "mujoco-v1"])
def test_a_state_goes_on_in_another_program(stack, family):
    envs = stack.enter_context(make_vec(family, 1))
    envs.reset(seed=0)
    play(envs, 20, 0)
    script = f"""
import pickle, sys
from plugrl_async import make_vec
from tests.snapshots.replay import play
with make_vec({family!r}, 1) as envs:
    envs.set_state(pickle.load(sys.stdin.buffer))
    pickle.dump(play(envs, 20, 1), sys.stdout.buffer)
"""
    output = subprocess.check_output(
        [sys.executable, "-c", script], input=pickle.dumps(envs.get_state())
    )
    assert_same(pickle.loads(output), play(envs, 20, 1))


@pytest.mark.parametrize(
    "family, ours, theirs, named",
    [
        ("atari-v1", {}, {"name": "ALE/Pong-v5"}, "rom='breakout'.*rom='pong'"),
        ("atari-v1", {}, {"protocol": "sb3"}, "style='plugrl'.*style='sb3'"),
        ("mujoco-v1", {}, {"name": "HalfCheetah-v4"}, "HalfCheetah-v5.*HalfCheetah-v4"),
        ("mujoco-v1", {}, {"frame_skip": 2}, "frame_skip=2"),
        ("classic-v1", {}, {"name": "CartPole-v0"}, "CartPole-v1.*CartPole-v0"),
        ("classic-v1", {}, {"wrappers": [wrappers.NormalizeReward]}, "has NormalizeReward"),
    ],
)
def test_a_state_of_another_env_is_refused(stack, family, ours, theirs, named):
    source, target = (
        stack.enter_context(make_vec(family, 1, backend="inline", **x)) for x in (ours, theirs)
    )
    source.reset()
    with pytest.raises(errors.ConfigError, match=named):
        target.set_state(source.get_state())


def test_a_state_of_another_version_is_refused(stack, monkeypatch):
    source, target = (stack.enter_context(make_vec("mujoco-v1", 1, backend="inline")) for _ in "ab")
    source.reset()
    states = source.get_state()
    monkeypatch.setattr("mujoco.__version__", "99.0")
    with pytest.raises(errors.ConfigError, match="the env has mujoco 99"):
        target.set_state(states)
