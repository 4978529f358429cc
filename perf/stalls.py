"""Stalls that depend on an env's state. Workers import this module, so it stays light."""

import time

import gymnasium as gym
import numpy as np

CHANCE, SECONDS = 0.02, 0.05


class StallsWhileRising(gym.Wrapper):
    """For MuJoCo's planar walkers. A step may stall only if it begins while the torso rises."""

    def __init__(self, env):
        super().__init__(env)
        self.metadata = env.metadata | {"shares_process": True}
        # They observe their positions but the first, and then their speeds: forward, upward, ...
        self._upward_speed = env.observation_space.shape[0] // 2 + 1
        self._is_rising, self._rng = False, np.random.default_rng()

    def reset(self, **kwargs):
        self._is_rising = False
        return self.env.reset(**kwargs)

    def step(self, action):
        if self._is_rising and self._rng.random() < CHANCE:
            time.sleep(SECONDS)
        result = self.env.step(action)
        self._is_rising = result[0][self._upward_speed] > 0
        return result
