"""Number episodes, and keep a record of each."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from plugrl_async.vector.delivery import Delivery

_KEPT = 100_000  # records that nobody has fetched; the oldest go first


def succeeded(last_info: Mapping[str, Any]) -> bool:
    """Whether an episode was a success, under either of the names that envs use."""
    return bool(last_info.get("is_success", last_info.get("success", False)))


@dataclass(frozen=True)
class EpisodeRecord:
    id: int
    seed: int | None  # what `reset` was given; None after an autoreset
    env_index: int
    steps: int
    episode_return: float
    terminated: bool
    truncated: bool
    start: float  # Unix time at which its first row was delivered
    end: float
    final_info: dict[str, Any]

    @property
    def duration(self) -> float:
        return self.end - self.start


class EpisodeLog:
    def __init__(self, size: int) -> None:
        self._ids = np.full(size, -1, np.int64)
        self._open = np.zeros(size, bool)
        self._steps = np.zeros(size, np.int64)
        self._returns = np.zeros(size)
        self._starts = np.zeros(size)
        self._seeds: list[int | None] = [None] * size
        self._next_seeds: dict[int, int | None] = {}
        self._count = 0
        self._finished: deque[EpisodeRecord] = deque(maxlen=_KEPT)

    def seeded(self, ids: np.ndarray, seeds: Sequence[int | None]) -> None:
        self._next_seeds.update({i: seeds[i] for i in ids.tolist()})

    def advance(self, delivery: Delivery, now: float) -> np.ndarray:
        """Count delivered rows in. Returns, by env, the episode that its row belongs to."""
        for i in np.flatnonzero(delivery.reset_only).tolist():
            if self._open[i] and self._steps[i]:  # reset() cut it short
                self._finished.append(self._record(i, False, True, now, {}))
            self._begin(i, now)
        self._steps += delivery.steps()
        self._returns += delivery.rewards()
        shown, begun = self._ids.copy(), delivery.begun()
        for i in np.flatnonzero(delivery.ended()).tolist():
            flags = bool(delivery.terminated[i]), bool(delivery.truncated[i])
            self._finished.append(self._record(i, *flags, now, delivery.last_info(i)))
            if begun[i]:
                self._begin(i, now)
        return shown

    def drain(self) -> list[EpisodeRecord]:
        records = list(self._finished)
        self._finished.clear()
        return records

    def close(self, now: float) -> list[EpisodeRecord]:
        return [self._record(i, False, False, now, {}) for i in np.flatnonzero(self._open).tolist()]

    def _begin(self, i: int, now: float) -> None:
        self._ids[i], self._count = self._count, self._count + 1
        self._open[i], self._steps[i], self._returns[i], self._starts[i] = True, 0, 0.0, now
        self._seeds[i] = self._next_seeds.pop(i, None)

    def _record(
        self, i: int, terminated: bool, truncated: bool, now: float, info: dict[str, Any]
    ) -> EpisodeRecord:
        self._open[i] = False
        return EpisodeRecord(
            id=int(self._ids[i]),
            seed=self._seeds[i],
            env_index=i,
            steps=int(self._steps[i]),
            episode_return=float(self._returns[i]),
            terminated=terminated,
            truncated=truncated,
            start=float(self._starts[i]),
            end=now,
            final_info=info,
        )
