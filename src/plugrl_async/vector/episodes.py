"""Number an engine's episodes, and make a record of each."""

import time
from collections import deque
from typing import Any

import numpy as np

from plugrl_async.transitions.episodes import Ending, EpisodeCounter, EpisodeTotal
from plugrl_async.transitions.records import EpisodeRecord
from plugrl_async.vector.delivery import Delivery

KEPT_RECORDS = 100_000  # that nobody has fetched; the oldest go first


class OpenEpisodes:
    """Each env's open episode.

    Attributes:
        ids: By env, the number of that episode.
        next_seeds: By env, the seed of a reset that has not been delivered yet.
    """

    def __init__(self, size: int, tasks: np.ndarray | None) -> None:
        self.ids, self._counter = np.full(size, -1, np.int64), EpisodeCounter(size)
        self._tasks, self._begun = tasks, 0
        self._open: dict[int, tuple[int | None, float]] = {}  # each env's seed and start
        self.next_seeds: dict[int, int | None] = {}

    def note_seeds(self, mask: np.ndarray, seeds: list[int | None]) -> None:
        self.next_seeds |= {i: seeds[i] for i in np.flatnonzero(mask).tolist()}

    def begin(self, env_ids: list[int]) -> None:
        now = time.time()
        for i in env_ids:
            self.ids[i], self._begun = self._begun, self._begun + 1
            self._open[i] = self.next_seeds.pop(i, None), now

    def count(self, delivery: Delivery) -> list[tuple[EpisodeTotal, EpisodeRecord]]:
        """Count delivered rows in. Returns the episodes that they end."""
        ended = []
        for total in self._counter.count(delivery.results()):
            i = total.env_id
            if total.ending is Ending.RESET:
                ended.append((total, self._record(total, False, True, {})))
            else:
                flags = bool(delivery.terminated[i]), bool(delivery.truncated[i])
                ended.append((total, self._record(total, *flags, delivery.last_info(i))))
        if ended or 1 in delivery.reset_only.tobytes():
            self.begin(delivery.begun().nonzero()[0].tolist())
        return ended

    def close(self) -> list[EpisodeRecord]:
        totals = [self._counter.end(i, Ending.STOPPED) for i in sorted(self._open)]
        return [self._record(total, False, False, {}) for total in totals]

    def _record(
        self, total: EpisodeTotal, terminated: bool, truncated: bool, info: dict[str, Any]
    ) -> EpisodeRecord:
        seed, start = self._open.pop(total.env_id)
        return EpisodeRecord(
            id=self.ids.item(total.env_id),
            seed=seed,
            env_index=total.env_id,
            steps=total.length,
            episode_return=total.episode_return,
            terminated=terminated,
            truncated=truncated,
            start=start,
            end=time.time(),
            final_info=info,
            task=None if self._tasks is None else self._tasks[total.env_id],
        )


class EpisodeLog:
    """For `record_episodes=True`: it keeps the records until they are fetched."""

    def __init__(self, size: int, tasks: np.ndarray | None) -> None:
        self.open = OpenEpisodes(size, tasks)
        self._finished: deque[EpisodeRecord] = deque(maxlen=KEPT_RECORDS)

    def advance(self, delivery: Delivery) -> np.ndarray:
        """Count delivered rows in. Returns, by env, the episode that its row belongs to."""
        # In same-step mode a row ends one episode and begins the next. It belongs to the first.
        ids_before = self.open.ids.copy()
        self._finished.extend(record for _, record in self.open.count(delivery))
        return np.where(delivery.ended, ids_before, self.open.ids)

    def drain(self) -> list[EpisodeRecord]:
        return [self._finished.popleft() for _ in range(len(self._finished))]
