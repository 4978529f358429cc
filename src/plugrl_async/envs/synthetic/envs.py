"""The envs behind dummy-v1 and probe-v1."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class DummyEnv(gymnasium.Env):
    def __init__(self, config: Any) -> None:
        """`config` is the `Dummy` family, which imports this module."""
        height, width, size = config.img_height, config.img_width, config.state_dim
        self._images = {"base": (height, width, 3), "wrist": (height // 2, width // 2, 3)}
        self._states = {"robot_state": size, "joint_angles": size // 2}
        self._terminated_prob = config.terminated_prob
        self.observation_space = spaces.Dict(
            {name: spaces.Box(0, 255, shape, np.uint8) for name, shape in self._images.items()}
            | {name: spaces.Box(0, 1, (n,), np.float64) for name, n in self._states.items()}
        )
        self.action_space = spaces.Box(-1, 1, (config.action_dim,), np.float32)

    def _observe(self) -> dict[str, np.ndarray]:
        rng = self.np_random
        images = {k: rng.integers(0, 255, shape, np.uint8) for k, shape in self._images.items()}
        return {**images, **{k: rng.random(size) for k, size in self._states.items()}}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        rng = self.np_random
        return self._observe(), rng.random(), rng.random() < self._terminated_prob, False, {}


class ProbeEnv(gymnasium.Env):
    def __init__(self, length: int, action_dim: int) -> None:
        self._length, self._dim, self._t = length, action_dim, 0
        self.action_space = spaces.Box(-np.inf, np.inf, (action_dim,), np.float64)
        self.observation_space = spaces.Dict(
            t=spaces.Box(0, np.inf, (1,), np.float64), a=self.action_space
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._t = 0
        return {"t": np.zeros(1), "a": np.zeros(self._dim)}, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._t += 1
        obs = {"t": np.array([float(self._t)]), "a": np.array(action, np.float64)}
        return obs, 1.0, self._t >= self._length, False, {}
