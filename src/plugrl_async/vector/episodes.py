"""Number an engine's episodes, and keep a record of each, for `record_episodes=True`."""

import itertools
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from plugrl_async.transitions.episodes import Ending, EpisodeCounter, EpisodeTotal
from plugrl_async.vector.delivery import Delivery

_KEPT = 100_000  # records that nobody has fetched; the oldest go first


@dataclass(frozen=True)
class EpisodeRecord:
    """One episode of one env.

    Attributes:
        id: Its number, as in `infos["episode_id"]`.
        seed: What `reset` was given, or None after an autoreset.
        env_index: The env that played it.
        steps: Its length.
        episode_return: The sum of its rewards.
        terminated: The env has ended it.
        truncated: A time limit, a fault or a `reset` has cut it. If neither flag is true, it was
            still open at `close`.
        start: The Unix time at which its first row was delivered.
        end: The Unix time at which its last row was.
        final_info: The info of its last step.
    """

    id: int
    seed: int | None
    env_index: int
    steps: int
    episode_return: float
    terminated: bool
    truncated: bool
    start: float
    end: float
    final_info: dict[str, Any]

    @property
    def duration(self) -> float:
        """In seconds."""
        return self.end - self.start


class EpisodeLog:
    def __init__(self, size: int) -> None:
        self._ids, self._counter = np.full(size, -1, np.int64), EpisodeCounter(size)
        self._open: dict[int, tuple[int | None, float]] = {}  # each env's seed and start
        self._numbers = itertools.count()
        self._finished: deque[EpisodeRecord] = deque(maxlen=_KEPT)
        self.next_seeds: dict[int, int | None] = {}

    def advance(self, delivery: Delivery, now: float) -> np.ndarray:
        """Count delivered rows in. Returns, by env, the episode that its row belongs to."""
        for total in self._counter.count(delivery.results()):
            i = total.env_id
            if total.ending is Ending.RESET:
                self._finished.append(self._record(total, False, True, now, {}))
            else:
                flags = bool(delivery.terminated[i]), bool(delivery.truncated[i])
                self._finished.append(self._record(total, *flags, now, delivery.last_info(i)))
        # In same-step mode a row ends one episode and begins the next. It belongs to the first.
        ended_ids = self._ids.copy()
        for i in np.flatnonzero(delivery.begun()).tolist():
            self._ids[i] = next(self._numbers)
            self._open[i] = self.next_seeds.pop(i, None), now
        return np.where(delivery.ended, ended_ids, self._ids)

    def drain(self) -> list[EpisodeRecord]:
        return [self._finished.popleft() for _ in range(len(self._finished))]

    def close(self, now: float) -> list[EpisodeRecord]:
        totals = [self._counter.end(i, Ending.STOPPED) for i in sorted(self._open)]
        return [self._record(total, False, False, now, {}) for total in totals]

    def _record(
        self,
        total: EpisodeTotal,
        terminated: bool,
        truncated: bool,
        now: float,
        info: dict[str, Any],
    ) -> EpisodeRecord:
        seed, start = self._open.pop(total.env_id)
        return EpisodeRecord(
            id=self._ids.item(total.env_id),
            seed=seed,
            env_index=total.env_id,
            steps=total.length,
            episode_return=total.episode_return,
            terminated=terminated,
            truncated=truncated,
            start=start,
            end=now,
            final_info=info,
        )
