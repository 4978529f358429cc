"""Account for every env step: confirmed by the server, or reported as possibly lost.

Steps are counted per env from the start of the run. Feedback is confirmed by the next action.
"""

import numpy as np

from plugrl_async.recording.stats import Stats


class Receipts:
    def __init__(self, stats: Stats) -> None:
        self._stats = stats
        self._settled = stats.steps.copy()  # steps up to here are confirmed or reported
        self._fed = self._settled.copy()  # steps up to here are safe if an action comes

    def fed_back(self, ids: np.ndarray, held: np.ndarray | int = 0) -> None:
        """`held` steps of each env stay at risk, because the server has not passed them on."""
        self._fed[ids] = np.maximum(self._settled[ids], self._stats.steps[ids] - held)

    def release_held(self) -> None:
        self._fed = self._stats.steps.copy()

    def confirmed(self) -> None:
        np.maximum(self._settled, self._fed, out=self._settled)

    def lost(self, ids: np.ndarray, why: str) -> None:
        steps = self._stats.steps
        spans = [[i, int(self._settled[i]), int(steps[i])] for i in ids.tolist()]
        self._settled[ids] = self._fed[ids] = steps[ids]
        if spans := [span for span in spans if span[2] > span[1]]:
            count = sum(end - start for _, start, end in spans)
            self._stats.possibly_lost += count
            self._stats.event("lost", f"{count} steps may not have arrived: {why}", spans=spans)
