"""Add up the time that steps take, for many deliveries at once."""

import threading
from collections import deque
from typing import Any

import numpy as np

BUCKETS = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 60.0, 600.0)
"""Upper bounds, in seconds, of the step and round-trip histograms."""
_BATCH = 1 << 13  # entries


class StepTimes:
    def __init__(self, size: int) -> None:
        self._busy = np.zeros(size)
        self._histogram = np.zeros(len(BUCKETS) + 1, np.int64)
        self._waiting: deque[tuple[bytes, bytes]] = deque()
        self._lock = threading.Lock()

    def add(self, steps: np.ndarray, seconds: np.ndarray) -> None:
        """By env, as int32 and float64. Where there are no steps, the seconds are ignored."""
        self._waiting.append((steps.tobytes(), seconds.tobytes()))
        if len(self._waiting) * len(steps) >= _BATCH:
            self._count()

    def _count(self) -> None:
        with self._lock:
            if entries := [self._waiting.popleft() for _ in range(len(self._waiting))]:
                steps, seconds = map(np.frombuffer, map(b"".join, zip(*entries)), ("i4", "f8"))
                places = steps.nonzero()[0]
                steps, seconds, size = steps[places], seconds[places], len(self._busy)
                self._busy += np.bincount(places % size, seconds, size)
                buckets = np.searchsorted(BUCKETS, seconds / steps)
                self._histogram += np.bincount(buckets, minlength=len(self._histogram))

    def totals(self) -> dict[str, Any]:
        """Any thread may call this."""
        self._count()
        return {"busy": self._busy.tolist(), "step_times": self._histogram.tolist()}
