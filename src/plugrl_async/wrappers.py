"""Vector wrappers that keep statistics and count only real rows, and one for action masks.

The former take the arguments of Gymnasium's wrappers of the same names, which would count dummies.
They work with `step`, with `send` and `recv`, and so with `Stream`.
"""

import time
from abc import abstractmethod
from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import Wrapper, spaces
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers.utils import RunningMeanStd

from plugrl_async.errors import ConfigError
from plugrl_async.transitions.episodes import WHOLE, Ending, EpisodeCounter, EpisodeTotal
from plugrl_async.transitions.infos import Infos
from plugrl_async.transitions.steps import are_steps
from plugrl_async.vector.env import Batch

__all__ = [
    "ActionMaskInInfo",
    "NormalizeObservation",
    "NormalizeReward",
    "RecordEpisodeStatistics",
    "transitions",
]


def transitions(infos: Infos) -> np.ndarray:
    """Return a mask of the rows that are real steps: not dummies, resets or restart markers.

    Args:
        infos: As `step` or `recv` returned them.
    """
    return infos["valid"] & are_steps(infos["reset_only"], infos["restarted"])


class ActionMaskInInfo(Wrapper):
    """For a single env. It puts its `action_masks()` into every info as "action_mask"."""

    def reset(self, **options: Any) -> Any:
        return self._with_mask(self.env.reset(**options))

    def step(self, action: Any) -> Any:
        return self._with_mask(self.env.step(action))

    def _with_mask(self, result: tuple[Any, ...]) -> tuple[Any, ...]:
        mask = np.array(self.env.get_wrapper_attr("action_masks")(), bool)
        return *result[:-1], {**result[-1], "action_mask": mask}


class _RowWrapper(VectorWrapper):
    """Passes the rows of every `step` and `recv` through `_process`."""

    @abstractmethod
    def _process(self, batch: Batch) -> Batch:
        """A batch from `step` has dummies, with no steps behind them."""

    def step(self, actions: Any) -> Any:
        obs, rewards, terminated, truncated, infos = self.env.step(actions)
        ids, steps = np.arange(self.num_envs), transitions(infos).astype(int)
        batch = self._process(Batch(ids, obs, rewards, terminated, truncated, infos, steps))
        return batch.observations, batch.rewards, terminated, truncated, infos

    def send(self, *args: Any, **kwargs: Any) -> None:
        self._sender().send(*args, **kwargs)

    def recv(self, *args: Any, **kwargs: Any) -> Batch:
        return self._process(self._sender().recv(*args, **kwargs))

    async def recv_async(self, *args: Any, **kwargs: Any) -> Batch:
        return self._process(await self._sender().recv_async(*args, **kwargs))

    def _sender(self) -> Any:
        if not hasattr(self.env, "recv"):
            raise ConfigError(f"{type(self.env).__name__} has no send and recv. Use step.")
        return self.env


class RecordEpisodeStatistics(_RowWrapper):
    """Adds `infos["episode"]` with `r`, `l` and `t`, and in same-step mode to `final_info` too.

    An episode lost to a restart is left out.

    Args:
        env: A vector env of this package.
        buffer_length: How many episodes `return_queue`, `length_queue` and `time_queue` keep.
        stats_key: The info's name.
    """

    def __init__(
        self, env: VectorEnv, buffer_length: int = 100, stats_key: str = "episode"
    ) -> None:
        super().__init__(env)
        self._key = stats_key
        self.episode_count = 0
        self._counter = EpisodeCounter(self.num_envs)
        self.episode_returns, self.episode_lengths = self._counter.returns, self._counter.lengths
        self.episode_start_times = np.zeros(self.num_envs)
        self.return_queue: deque[float] = deque(maxlen=buffer_length)
        self.length_queue: deque[int] = deque(maxlen=buffer_length)
        self.time_queue: deque[float] = deque(maxlen=buffer_length)

    def reset(self, **kwargs: Any) -> Any:
        obs, infos = self.env.reset(**kwargs)
        for env_id in np.flatnonzero(infos["reset_only"]).tolist():
            self._counter.end(env_id, Ending.RESET)
        self.episode_start_times[infos["reset_only"]] = time.perf_counter()
        return obs, infos

    def _process(self, batch: Batch) -> Batch:
        results = batch.results()
        results.rewards = results.rewards * (batch.steps > 0)  # a wrapper may have changed a dummy
        if whole := [total for total in self._counter.count(results) if total.ending in WHOLE]:
            self._report(batch.env_ids, whole, batch.infos)
        begun = results.terminated | results.truncated | results.reset_only
        self.episode_start_times[batch.env_ids[begun]] = time.perf_counter()
        return batch

    def _report(self, ids: np.ndarray, totals: list[EpisodeTotal], infos: Infos) -> None:
        if self._key in infos:
            raise ConfigError(f"infos has {self._key!r} already. Pass another stats_key.")
        ended = np.isin(ids, [total.env_id for total in totals])  # both are in the batch's order
        times = np.round(time.perf_counter() - self.episode_start_times[ids], 6)
        columns = {"r": np.zeros(len(ids)), "l": np.zeros(len(ids), int), "t": times}
        columns["r"][ended] = [total.episode_return for total in totals]
        columns["l"][ended] = [total.length for total in totals]
        statistics = {key: np.where(ended, column, 0) for key, column in columns.items()}
        statistics |= {f"_{key}": ended.copy() for key in columns}
        for target in (infos, infos.get("final_info", infos)):
            if self._key not in target:
                target[self._key], target[f"_{self._key}"] = statistics, ended
        self.episode_count += int(ended.sum())
        queues: Any = self.return_queue, self.length_queue, self.time_queue
        for queue, column in zip(queues, columns.values(), strict=True):
            queue.extend(column[ended].tolist())


class NormalizeObservation(_RowWrapper):
    """Centres and scales observations, `final_obs` too.

    Set `update_running_mean` to False to freeze the statistics, which are in `obs_rms`.

    Args:
        env: A vector env of this package.
        epsilon: Added to the variance.

    Raises:
        ConfigError: The observation space is not a Box.
    """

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

    def _process(self, batch: Batch) -> Batch:
        infos = batch.infos
        obs = self._observe(batch.observations, infos["valid"] & ~infos["restarted"])
        for i in np.flatnonzero(infos.get("_final_obs", ())):
            infos["final_obs"][i] = self.normalize(infos["final_obs"][i])
        return replace(batch, observations=obs)


class NormalizeReward(_RowWrapper):
    """Scales rewards by the spread of each env's discounted return, as Gymnasium 1.4 does.

    Set `update_running_mean` to False to freeze the statistics, which are in `return_rms`.

    Args:
        env: A vector env of this package.
        gamma: The discount.
        epsilon: Added to the variance.
    """

    def __init__(self, env: VectorEnv, gamma: float = 0.99, epsilon: float = 1e-8) -> None:
        super().__init__(env)
        self.return_rms = RunningMeanStd(shape=())
        self.accumulated_reward = np.zeros(self.num_envs, np.float32)
        self._mode = AutoresetMode(self.metadata.get("autoreset_mode", "NextStep"))
        self.gamma, self.epsilon = gamma, epsilon
        self.update_running_mean = True

    def reset(self, **kwargs: Any) -> Any:
        self.accumulated_reward[:] = 0
        return self.env.reset(**kwargs)

    def _process(self, batch: Batch) -> Batch:
        real, returns = batch.steps > 0, self.accumulated_reward
        ids = batch.env_ids[real]
        discount = (self.gamma ** batch.steps[real]).astype(np.float32)
        returns[ids] = returns[ids] * discount * (1 - batch.terminated[real]) + batch.rewards[real]
        if self.update_running_mean and len(ids):
            self.return_rms.update(returns[ids])
        # In next-step mode, Gymnasium carries what is left of a return into the next episode.
        ended = batch.terminated | batch.truncated
        over = batch.infos["restarted"] if self._mode is AutoresetMode.NEXT_STEP else ended
        returns[batch.env_ids[over]] = 0
        return replace(batch, rewards=batch.rewards / np.sqrt(self.return_rms.var + self.epsilon))
