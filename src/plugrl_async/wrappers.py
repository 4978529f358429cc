"""Vector wrappers that keep statistics, and count only real rows.

They take the arguments of Gymnasium's wrappers of the same names, which would count dummies.
"""

import time
from collections import deque
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers.utils import RunningMeanStd

from plugrl_async.errors import ConfigError

__all__ = ["NormalizeObservation", "NormalizeReward", "RecordEpisodeStatistics", "transitions"]


def transitions(infos: dict[str, Any]) -> np.ndarray:
    """Which rows of a step are real transitions: not dummies, resets or restart markers."""
    return infos["valid"] & ~infos["reset_only"] & ~infos["restarted"]


class RecordEpisodeStatistics(VectorWrapper):
    """Adds `infos["episode"]` with `r`, `l` and `t`. An episode lost to a restart is left out."""

    def __init__(
        self, env: VectorEnv, buffer_length: int = 100, stats_key: str = "episode"
    ) -> None:
        super().__init__(env)
        self._key = stats_key
        self.episode_count = 0
        self.episode_returns = np.zeros(self.num_envs)
        self.episode_lengths = np.zeros(self.num_envs, int)
        self.episode_start_times = np.zeros(self.num_envs)
        self.return_queue: deque[float] = deque(maxlen=buffer_length)
        self.length_queue: deque[int] = deque(maxlen=buffer_length)
        self.time_queue: deque[float] = deque(maxlen=buffer_length)

    def _begin(self, rows: np.ndarray) -> None:
        self.episode_returns[rows] = self.episode_lengths[rows] = 0
        self.episode_start_times[rows] = time.perf_counter()

    def reset(self, **kwargs: Any) -> Any:
        obs, infos = self.env.reset(**kwargs)
        self._begin(infos["reset_only"])
        return obs, infos

    def step(self, actions: Any) -> Any:
        obs, rewards, terminated, truncated, infos = self.env.step(actions)
        real, done = transitions(infos), terminated | truncated
        self.episode_returns += rewards * real
        self.episode_lengths += real
        if (ended := done & real).any():
            if self._key in infos:
                raise ConfigError(f"infos has {self._key!r} already. Pass another stats_key.")
            times = np.round(time.perf_counter() - self.episode_start_times, 6)
            columns = {"r": self.episode_returns, "l": self.episode_lengths, "t": times}
            infos[self._key] = {key: np.where(ended, column, 0) for key, column in columns.items()}
            infos[self._key] |= {f"_{key}": ended.copy() for key in columns}
            infos[f"_{self._key}"] = ended
            self.episode_count += int(ended.sum())
            queues: Any = self.return_queue, self.length_queue, self.time_queue
            for queue, column in zip(queues, columns.values(), strict=True):
                queue.extend(column[ended].tolist())
        self._begin(done | infos["reset_only"])
        return obs, rewards, terminated, truncated, infos


class NormalizeObservation(VectorWrapper):
    """Centres and scales Box observations, `final_obs` too. Set `update_running_mean` to freeze."""

    def __init__(self, env: VectorEnv, epsilon: float = 1e-8) -> None:
        super().__init__(env)
        space = env.single_observation_space
        if not isinstance(space, spaces.Box):
            raise ConfigError(f"NormalizeObservation needs a Box, not {space}. Flatten it first.")
        self.single_observation_space = spaces.Box(-np.inf, np.inf, space.shape, np.float32)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.obs_rms = RunningMeanStd(shape=space.shape)
        self.epsilon = epsilon
        self.update_running_mean = True

    def normalize(self, obs: np.ndarray) -> np.ndarray:
        return ((obs - self.obs_rms.mean) / np.sqrt(self.obs_rms.var + self.epsilon)).astype(
            np.float32
        )

    def _observe(self, obs: np.ndarray, new: np.ndarray) -> np.ndarray:
        if self.update_running_mean and new.any():
            self.obs_rms.update(obs[new])
        return self.normalize(obs)

    def reset(self, **kwargs: Any) -> Any:
        obs, infos = self.env.reset(**kwargs)
        return self._observe(obs, infos["reset_only"]), infos

    def step(self, actions: Any) -> Any:
        obs, rewards, terminated, truncated, infos = self.env.step(actions)
        obs = self._observe(obs, infos["valid"] & ~infos["restarted"])
        for i in np.flatnonzero(infos.get("_final_obs", ())):
            infos["final_obs"][i] = self.normalize(infos["final_obs"][i])
        return obs, rewards, terminated, truncated, infos


class NormalizeReward(VectorWrapper):
    """Scales rewards so that each env's discounted return has unit variance."""

    def __init__(self, env: VectorEnv, gamma: float = 0.99, epsilon: float = 1e-8) -> None:
        super().__init__(env)
        self.return_rms = RunningMeanStd(shape=())
        self.accumulated_reward = np.zeros(self.num_envs)
        self.gamma, self.epsilon = gamma, epsilon
        self.update_running_mean = True

    def reset(self, **kwargs: Any) -> Any:
        obs, infos = self.env.reset(**kwargs)
        self.accumulated_reward[infos["reset_only"]] = 0
        return obs, infos

    def step(self, actions: Any) -> Any:
        obs, rewards, terminated, truncated, infos = self.env.step(actions)
        real, returns = transitions(infos), self.accumulated_reward
        returns[real] = returns[real] * self.gamma + rewards[real]
        if self.update_running_mean and real.any():
            self.return_rms.update(returns[real])
        returns[terminated | truncated] = 0
        return (
            obs,
            rewards / np.sqrt(self.return_rms.var + self.epsilon),
            terminated,
            truncated,
            infos,
        )
