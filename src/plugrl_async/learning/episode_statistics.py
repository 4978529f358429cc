"""`RecordEpisodeStatistics`, as Gymnasium has it, but counting only real rows."""

import time
from collections import deque
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorRewardWrapper, VectorWrapper

from plugrl_async.errors import ConfigError
from plugrl_async.learning.normalizers import RewardNormalizer
from plugrl_async.learning.row_wrappers import RowWrapper
from plugrl_async.transitions.episodes import WHOLE, Ending, EpisodeCounter, EpisodeTotal
from plugrl_async.transitions.infos import Infos
from plugrl_async.vector.batch import Batch


class RecordEpisodeStatistics(RowWrapper):
    """Adds `infos["episode"]` with `r`, `l` and `t`, and in same-step mode to `final_info` too.

    An episode lost to a restart is left out. One that `set_state` has restored counts from its own
    start, and is left out if a vector wrapper beneath this one changes the rewards.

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
        self._incomplete: set[int] = set()  # the envs whose return we cannot know
        self.episode_returns, self.episode_lengths = self._counter.returns, self._counter.lengths
        self.episode_start_times = np.zeros(self.num_envs)
        self.return_queue: deque[float] = deque(maxlen=buffer_length)
        self.length_queue: deque[int] = deque(maxlen=buffer_length)
        self.time_queue: deque[float] = deque(maxlen=buffer_length)

    def reset(self, **kwargs: Any) -> Any:
        obs, infos = self.env.reset(**kwargs)
        for env_id in np.flatnonzero(infos["reset_only"]).tolist():
            self._counter.end(env_id, Ending.RESET)
            self._incomplete.discard(env_id)
        self.episode_start_times[infos["reset_only"]] = time.perf_counter()
        return obs, infos

    def _process(self, batch: Batch) -> Batch:
        results = batch.results()
        results.rewards = results.rewards * (batch.steps > 0)  # a wrapper may have changed a dummy
        totals = [x for x in self._counter.count(results) if x.ending in WHOLE]
        if whole := [x for x in totals if x.env_id not in self._incomplete]:
            self._report(batch.env_ids, whole, batch.infos)
        begun = results.terminated | results.truncated | results.reset_only
        self.episode_start_times[batch.env_ids[begun]] = time.perf_counter()
        if self._incomplete:
            self._incomplete.difference_update(batch.env_ids[begun].tolist())
        if batch.restored and _changes_rewards(self.env):
            self._incomplete.update(i for i, saved in batch.restored.items() if saved.length)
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


def _changes_rewards(envs: VectorEnv) -> bool:
    if isinstance(envs, (VectorRewardWrapper, RewardNormalizer)):
        return True
    return isinstance(envs, VectorWrapper) and _changes_rewards(envs.env)
