"""Account for every env step: confirmed by the server, or reported as possibly lost.

Steps are counted per env from the start of the run. Our server says how many feedbacks have reached
its learner. From any other, the next action confirms a feedback.
"""

from collections import deque
from typing import Any

import numpy as np

from plugrl_async.recording.stats import Stats

# Confirmed feedbacks are counted this many at a time. One by one they would cost much more, because
# the process has just slept each time.
_BATCH = 32


class Receipts:
    def __init__(self, stats: Stats) -> None:
        self._stats = stats
        self._settled = stats.steps.copy()  # steps up to here are confirmed or reported
        self._feedbacks: deque[tuple[np.ndarray, np.ndarray, Any]] = deque()  # not yet counted in
        self.sent = self._confirmed = 0  # feedbacks on this connection

    def fed_back(self, fed: np.ndarray, held: np.ndarray | int = 0) -> None:
        """`held` steps of each env stay at risk, because the server has not passed them on."""
        self._feedbacks.append((fed, self._stats.steps.copy(), held))
        self.sent += 1

    def confirmed(self, feedbacks: int) -> None:
        """That many, of those on this connection."""
        self._confirmed = min(feedbacks, self.sent)
        if self._uncounted() >= _BATCH:
            self._settle()

    def confirm_everything(self) -> None:
        """At a clean close, at which a server passes on what it has held back."""
        self._settled[:] = self._stats.steps

    def _uncounted(self) -> int:
        return self._confirmed - (self.sent - len(self._feedbacks))

    def _settle(self) -> None:
        for _ in range(self._uncounted()):
            fed, steps, held = self._feedbacks.popleft()
            np.maximum(self._settled, (steps - held) * fed, out=self._settled)

    def connection_ended(self, why: str) -> None:
        self.lost(np.arange(len(self._settled)), why)
        self._feedbacks.clear()
        self.sent = self._confirmed = 0

    def lost(self, ids: np.ndarray, why: str) -> None:
        self._settle()
        steps = self._stats.steps
        spans = [[i, int(self._settled[i]), int(steps[i])] for i in ids.tolist()]
        self._settled[ids] = steps[ids]
        if spans := [span for span in spans if span[2] > span[1]]:
            count = sum(end - start for _, start, end in spans)
            self._stats.possibly_lost += count
            self._stats.event("lost", f"{count} steps may not have arrived: {why}", spans=spans)
