"""Account for every env step: confirmed by the server, or reported as possibly lost.

Steps are counted per env from the start of the run. Feedback is confirmed by the next action.
"""

from typing import Any

import numpy as np

from plugrl_async.recording.stats import Stats

# Feedbacks cost less to count together than one by one in a process that has just woken.
_BATCH = 32


class Receipts:
    def __init__(self, stats: Stats) -> None:
        self._stats = stats
        self._settled = stats.steps.copy()  # steps up to here are confirmed or reported
        self._feedbacks: list[tuple[np.ndarray, np.ndarray, Any]] = []  # not yet counted in
        self._confirmed = 0  # how many of them an action has followed

    def fed_back(self, fed: np.ndarray, held: np.ndarray | int = 0) -> None:
        """`held` steps of each env stay at risk, because the server has not passed them on."""
        self._feedbacks.append((fed, self._stats.steps.copy(), held))

    def release_held(self) -> None:
        self.fed_back(np.ones(len(self._settled), bool))

    def confirmed(self, but_last: int = 0) -> None:
        """`but_last` feedbacks were sent after the infer that has been answered."""
        self._confirmed = len(self._feedbacks) - but_last
        if self._confirmed >= _BATCH:
            self._settle()

    def _settle(self) -> None:
        for fed, steps, held in self._feedbacks[: self._confirmed]:
            np.maximum(self._settled, (steps - held) * fed, out=self._settled)
        self._feedbacks, self._confirmed = self._feedbacks[self._confirmed :], 0

    def lost(self, ids: np.ndarray, why: str) -> None:
        self._settle()
        steps = self._stats.steps
        spans = [[i, int(self._settled[i]), int(steps[i])] for i in ids.tolist()]
        self._settled[ids] = steps[ids]
        if spans := [span for span in spans if span[2] > span[1]]:
            count = sum(end - start for _, start, end in spans)
            self._stats.possibly_lost += count
            self._stats.event("lost", f"{count} steps may not have arrived: {why}", spans=spans)
