"""Other libraries' code on the engine, and envs of other libraries in it."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

from plugrl_async.errors import EnvError
from tests.toys import Counter


@pytest.mark.keeps_descriptors
@pytest.mark.parametrize("mode", ["SameStep", "Disabled"])
def test_torchrl_rolls_out_what_it_does_on_gymnasium(engine, mode):
    import torch
    from torchrl.envs import GymWrapper, set_gym_backend

    def rollout(envs):
        with set_gym_backend("gymnasium"):
            env = GymWrapper(envs)
            env.set_seed(0)
            torch.manual_seed(0)
            return env.rollout(12, break_when_any_done=False)

    fns = [partial(gym.make, "CartPole-v1", max_episode_steps=n) for n in (3, 5)]
    expected = rollout(SyncVectorEnv(fns, autoreset_mode=mode))
    found = rollout(engine(fns, autoreset_mode=mode))
    assert expected["next", "done"].sum() == 6
    for key in expected.keys(True, True):
        assert torch.equal(found[key], expected[key]), key


class Push(Counter):
    """Shaped like LeRobot's envs."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    observation_space = gym.spaces.Dict(
        pixels=gym.spaces.Dict(top=gym.spaces.Box(0, 255, (4, 6, 3), np.uint8)),
        agent_pos=Counter.observation_space,
    )
    task_description = "push the block"

    def observe(self, action):
        return {"pixels": {"top": self.render()}, "agent_pos": super().observe(action)}

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"is_success": result[2]}


def evaluate(envs, seeds):
    """The calls that LeRobot's evaluation makes."""
    obs, _ = envs.reset(seed=seeds)
    done, rows = np.zeros(envs.num_envs, bool), []
    limit, tasks = envs.call("_max_episode_steps")[0], envs.call("task_description")
    while not done.all() and len(rows) < limit:
        obs, reward, terminated, truncated, info = envs.step(obs["agent_pos"][:, 1].astype(int))
        successes = info["final_info"]["is_success"].tolist() if "final_info" in info else []
        done |= terminated | truncated
        rows.append((obs, reward, successes, np.stack(envs.call("render"))))
    return tasks, envs.unwrapped.metadata["render_fps"], rows


def test_a_lerobot_style_evaluation(engine):
    def make(length):
        return gym.wrappers.TimeLimit(Push(length, render_mode="rgb_array"), 4)

    fns = [partial(make, length) for length in (2, 4, 9)]
    expected = evaluate(SyncVectorEnv(fns, autoreset_mode="SameStep"), [7, 8, 9])
    np.testing.assert_equal(evaluate(engine(fns, autoreset_mode="SameStep"), [7, 8, 9]), expected)
    assert expected[2][-1][2] == [True, True, False]


def old_cartpole():
    import gym

    return gym.make("CartPole-v1", disable_env_checker=True)


def two_agents():
    from pettingzoo import ParallelEnv

    return ParallelEnv()


@pytest.mark.parametrize(
    ("factory", "says"),
    [(old_cartpole, "old `gym` package.*shimmy"), (two_agents, "PettingZoo.*MultiAgentStream")],
)
def test_an_env_of_another_api_is_refused_with_the_cure(engine, factory, says):
    with pytest.raises(EnvError, match=says):
        engine([factory])
