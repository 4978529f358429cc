"""The benchmarks still run. What they measure is never a test's business."""

from contextlib import closing
from importlib import import_module

import gymnasium
import pytest

from perf import workloads
from perf.harness import entry
from perf.skipping import ROUNDS
from plugrl_async.envs.atari import starts

CARTPOLES = {"env": "CartPole-v1", "num_envs": 4}
WORKLOADS = (*ROUNDS, "atari", "informative", "HalfCheetah-v5", "free", "steady", "no-waits")


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_steps(name):
    env = workloads.factory(name)()
    env.reset(seed=0)
    assert env.step(env.action_space.sample())[0].shape == env.observation_space.shape
    env.close()


def test_atari_has_tried_its_starts_before_any_round():
    workloads.play_a_game.cache_clear()
    starts._try.cache_clear()
    with workloads.make_atari(0) as env:
        assert starts._try.cache_info().misses == 1
        env.reset(seed=0)
        while not starts._try.cache_info().hits:
            if env.step(env.action_space.sample())[2]:
                env.reset()
            assert starts._try.cache_info().misses == 1


@pytest.mark.parametrize(
    "name", ["ours", "ours_halves", "streamed_steps", "barrier", "limit", "wire:streamed"]
)
def test_a_contestant_makes_steps(name):
    contestant = entry(name, **CARTPOLES)()
    with contestant.process, closing(contestant):
        assert contestant.measure(0.3)["rate"] > 0


@pytest.mark.parametrize("name", ["games:ours", "games:process_per_game"])
def test_a_contestant_plays_games(name):
    contestant = entry(name, num_games=2)()
    with contestant.process, closing(contestant):
        assert contestant.measure(0.1)["rate"] > 0


def test_the_learning_runs_stall_by_the_torsos_upward_speed():
    env = import_module("perf.stalls").StallsWhileRising(gymnasium.make("Walker2d-v5"))
    with env:
        env.reset(seed=0)
        env.action_space.seed(0)
        for _ in range(15):
            env.step(env.action_space.sample())
            assert env._is_rising == (env.unwrapped.data.qvel[1] > 0)
