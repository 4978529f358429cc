"""Stable-Baselines3 with and without skipping: `python -m perf.sb3`.

There are 32 envs, and 2% of steps wait 50 ms. Seeds run in the outer loop, so arms are interleaved.
"""

import statistics
import time
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecMonitor

from perf.harness import save
from perf.workloads import Waiting
from plugrl_async.sb3 import AsyncVecEnv, with_skipping

SEEDS = range(5)
TARGET, MOST_STEPS = 200, 200_000
PPO_SETTINGS = {"n_steps": 128, "batch_size": 512, "learning_rate": 2e-3}
OFF_POLICY = {
    "DQN": (
        DQN,
        "CartPole-v1",
        60_000,
        {"learning_rate": 1e-3, "batch_size": 128, "train_freq": 1, "gradient_steps": 4}
        | {"target_update_interval": 400, "exploration_fraction": 0.2},
    ),
    "SAC": (
        SAC,
        "Pendulum-v1",
        24_000,
        {"learning_rate": 2e-3, "gradient_steps": 8, "policy_kwargs": {"net_arch": [64, 64]}},
    ),
}


def make_envs(env_id, ours):
    fns = [partial(Waiting, env_id)] * 32
    return VecMonitor(AsyncVecEnv(fns, skip="auto") if ours else SubprocVecEnv(fns, "fork"))


class Clock(BaseCallback):
    """Times the rollouts, and stops after the first whose last 100 episodes reach the target."""

    def _on_training_start(self):
        self.began, self.collecting, self.reached = time.perf_counter(), 0.0, None

    def _on_rollout_start(self):
        if self.reached is None:
            self.since = time.perf_counter()

    def _on_rollout_end(self):
        now = time.perf_counter()
        self.collecting += now - self.since
        if statistics.fmean(episode["r"] for episode in self.model.ep_info_buffer) >= TARGET:
            self.reached = {
                "steps": self.num_timesteps,
                "seconds": now - self.began,
                "collected_per_second": self.num_timesteps / self.collecting,
            }

    def _on_step(self):
        return self.reached is None


def ppo(ours, seed):
    with closing(make_envs("CartPole-v1", ours)) as envs:
        algorithm = with_skipping(PPO) if ours else PPO
        algorithm("MlpPolicy", envs, seed=32 * seed, **PPO_SETTINGS).learn(
            MOST_STEPS, clock := Clock()
        )
    assert clock.reached, f"PPO did not reach {TARGET} in {MOST_STEPS} steps"
    return clock.reached


def impossible(env_id, model):
    """How many stored transitions a fresh env, set to their state, does not repeat."""
    env, b, count = gym.make(env_id).unwrapped, model.replay_buffer, 0
    columns = b.observations, b.actions, b.rewards, b.next_observations, b.dones > b.timeouts
    rows = (column[: b.pos].reshape(b.pos * b.n_envs, -1) for column in columns)
    for obs, action, reward, after, terminated in zip(*rows):
        env.reset()
        if env_id == "CartPole-v1":
            env.state, action = obs.astype(float), action[0]
        else:
            env.state = np.array([np.arctan2(obs[1], obs[0]), obs[2]], float)
            action = model.policy.unscale_action(action)
        found = np.hstack(env.step(action)[:3])
        count += not np.allclose(found, np.hstack([after, reward, terminated]), atol=1e-4)
    return count


def off_policy(algorithm, env_id, steps, settings, seed):
    def score():
        return evaluate_policy(model, Monitor(gym.make(env_id)), 10)[0]

    with closing(make_envs(env_id, True)) as envs:
        model = with_skipping(algorithm)("MlpPolicy", envs, seed=32 * seed, **settings)
        before = score()
        model.learn(steps)
    stored = model.replay_buffer.pos * model.n_envs
    return {
        "stored": stored,
        "impossible": impossible(env_id, model),
        "before": before,
        "after": score(),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    results = {"PPO, with_skipping": [], "PPO, SubprocVecEnv": []}
    for seed in SEEDS:
        for (name, runs), ours in zip(results.items(), (True, False)):
            runs.append(ppo(ours, seed))
            print(name, seed, runs[-1], flush=True)
    ours, theirs = results.values()
    results["ratios"] = {key: [a[key] / b[key] for a, b in zip(ours, theirs)] for key in ours[0]}
    print(results["ratios"])
    for name, setup in OFF_POLICY.items():
        results[name] = [off_policy(*setup, seed) for seed in SEEDS[:3]]
        print(name, results[name], flush=True)
    save("sb3", results)
