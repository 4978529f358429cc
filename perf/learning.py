"""Does skipping hurt learning? `python -m perf.learning` trains examples/ppo.py six ways.

On average 1% of steps wait 50 ms. Seeds run in the outer loop, so that the arms are interleaved.
"""

import statistics
import time
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np

from examples.ppo import Args, train
from perf.harness import save
from plugrl_async import AsyncVectorEnvWithSkipping
from plugrl_async.envs.gym import make_gym
from plugrl_async.runner.scores import mean_interval

TARGETS = {"CartPole-v1": 150, "InvertedPendulum-v5": 150}
LEANING = {"CartPole-v1": 2, "InvertedPendulum-v5": 1}  # where the pole's angle is observed
STEPS = 24_000
SEEDS = range(5)
GYMNASIUM = "Gymnasium Async"


class Straggling(gym.Wrapper):
    """With `angle`, only steps taken while the pole leans to one side wait, twice as often."""

    def __init__(self, env_id, angle):
        super().__init__(make_gym(env_id, False))
        self.angle, self.chance, self.rng = angle, 0.01, np.random.default_rng()

    def step(self, action):
        if self.rng.random() < self.chance:
            time.sleep(0.05)
        result = self.env.step(action)
        if self.angle is not None:
            self.chance = 0.02 * (result[0][self.angle] > 0)
        return result


class AllValid(gym.vector.VectorWrapper):
    """Calls every row real: true of Gymnasium's own vector env, and the old mistake on ours."""

    real_steps = 0

    def mark(self, infos, reset_only):
        everyone = np.ones(self.num_envs, bool)
        return {
            **infos,
            "valid": everyone,
            "reset_only": ~everyone | reset_only,
            "restarted": ~everyone,
        }

    def reset(self, **kwargs):
        obs, infos = self.env.reset(**kwargs)
        return obs, self.mark(infos, True)

    def step(self, actions):
        *results, infos = self.env.step(actions)
        self.real_steps += int(np.sum(infos.get("valid", np.ones(self.num_envs))))
        return *results, self.mark(infos, False)


def make_arm(arm, env_id):
    fns = [partial(Straggling, env_id, LEANING[env_id] if "state" in arm else None)] * 32
    if arm == GYMNASIUM:
        return AllValid(gym.vector.AsyncVectorEnv(fns, autoreset_mode="SameStep"))
    skip = float(arm.split(",")[0].split()[1])
    envs = AsyncVectorEnvWithSkipping(fns, skip=skip, autoreset_mode="SameStep")
    return AllValid(envs) if "dummies" in arm else envs


ARMS = (
    GYMNASIUM,
    "skip 0",
    "skip 0.1",
    "skip 0.25",
    "skip 0.25, dummies taken as real",
    "skip 0.25, delays depend on the state",
)


def curve(arm, env_id, seed):
    points = []
    with closing(make_arm(arm, env_id)) as envs:
        for steps, seconds, mean_return in train(envs, Args(total_steps=10 * STEPS, seed=seed)):
            points.append((getattr(envs, "real_steps", steps), seconds, mean_return))
            # Gymnasium learns just as skip 0 does, so only its time to the target is needed.
            if points[-1][0] >= STEPS or (arm == GYMNASIUM and mean_return >= TARGETS[env_id]):
                return points


def digest(curves, target):
    grid = np.linspace(1024, STEPS, 31)
    areas = [np.interp(grid, *np.array(points).T[::2]).mean() for points in curves]
    times = [next((t for _, t, value in points if value >= target), None) for points in curves]
    return {
        "mean_return_over_steps": statistics.fmean(areas),
        "interval": mean_interval(areas),
        "seconds_to_target": times,
    }


if __name__ == "__main__":
    results = {"targets": TARGETS}
    for env_id, target in TARGETS.items():
        curves = {arm: [] for arm in ARMS}
        for seed in SEEDS:
            for arm in ARMS:
                curves[arm].append(curve(arm, env_id, seed))
                print(env_id, seed, arm, curves[arm][-1][-1], flush=True)
        for arm in ARMS:
            found = digest(curves[arm], target)
            if arm == GYMNASIUM:  # its curves stop early
                del found["mean_return_over_steps"], found["interval"]
            print(env_id, arm, found, flush=True)
            results[f"{env_id}: {arm}"] = {**found, "curves": curves[arm]}
    save("learning", results)
