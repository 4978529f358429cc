"""Number episodes, and keep a record of each."""

import itertools
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from plugrl_async._base.spaces import to_numpy
from plugrl_async.vector.delivery import Delivery

_KEPT = 100_000  # records that nobody has fetched; the oldest go first


def succeeded(last_info: Mapping[str, Any]) -> bool | None:
    """Whether an episode was a success, under either usual name.

    None if it does not say, or says something else than one truth value, such as a flag for each
    goal or the text "False".
    """
    for key in filter(last_info.__contains__, ("is_success", "success")):
        with suppress(TypeError, ValueError, RuntimeError):
            said = to_numpy(last_info[key])
            if said.size == 1 and said.dtype.kind in "biuf" and said.item() in (0, 1):
                return bool(said.item())
    return None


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
        self._ids, self._steps = np.full(size, -1, np.int64), np.zeros(size, np.int64)
        self._returns = np.zeros(size)
        self._open: dict[int, tuple[int | None, float]] = {}  # each env's seed and start
        self._numbers = itertools.count()
        self._finished: deque[EpisodeRecord] = deque(maxlen=_KEPT)
        self.next_seeds: dict[int, int | None] = {}

    def advance(self, delivery: Delivery, now: float) -> np.ndarray:
        """Count delivered rows in. Returns, by env, the episode that its row belongs to."""
        for i in np.flatnonzero(delivery.reset_only).tolist():
            if i in self._open and self._steps[i]:  # reset() cut it short
                self._finished.append(self._record(i, False, True, now, {}))
            self._begin(i, now)
        self._steps += delivery.steps()
        self._returns += delivery.rewards
        shown, begun = self._ids.copy(), delivery.begun()
        for i in np.flatnonzero(delivery.ended).tolist():
            flags = bool(delivery.terminated[i]), bool(delivery.truncated[i])
            self._finished.append(self._record(i, *flags, now, delivery.last_info(i)))
            if begun[i]:
                self._begin(i, now)
        return shown

    def drain(self) -> list[EpisodeRecord]:
        return [self._finished.popleft() for _ in range(len(self._finished))]

    def close(self, now: float) -> list[EpisodeRecord]:
        return [self._record(i, False, False, now, {}) for i in sorted(self._open)]

    def _begin(self, i: int, now: float) -> None:
        self._ids[i], self._steps[i], self._returns[i] = next(self._numbers), 0, 0.0
        self._open[i] = self.next_seeds.pop(i, None), now

    def _record(
        self, i: int, terminated: bool, truncated: bool, now: float, info: dict[str, Any]
    ) -> EpisodeRecord:
        (seed, start), totals = self._open.pop(i), (self._steps.item(i), self._returns.item(i))
        return EpisodeRecord(
            self._ids.item(i), seed, i, *totals, terminated, truncated, start, now, info
        )
