"""Account for every env step: confirmed by the server, or reported as possibly lost.

Steps are counted per env from the start of the run. Feedback is confirmed by the next action.
"""

import numpy as np

from plugrl_async.recording.stats import Stats


class Receipts:
    def __init__(self, stats: Stats) -> None:
        self._stats = stats
        self._reported = stats.steps.copy()  # steps up to here are confirmed or reported
        self._fed = stats.steps.copy()  # steps up to here are safe if an action comes
        self._confirmed = self._fed  # neither of the two is changed in place

    def fed_back(self, fed: np.ndarray, held: np.ndarray | None = None) -> None:
        """`held` steps of each env stay at risk, because the server has not passed them on."""
        steps = self._stats.steps
        self._fed = np.where(fed, steps if held is None else steps - held, self._fed)

    def release_held(self) -> None:
        self._fed = self._stats.steps.copy()

    def confirmed(self) -> None:
        self._confirmed = self._fed

    def lost(self, ids: np.ndarray, why: str) -> None:
        steps, settled = self._stats.steps, np.maximum(self._reported, self._confirmed)
        spans = [[i, int(settled[i]), int(steps[i])] for i in ids.tolist()]
        self._reported[ids] = steps[ids]
        if spans := [span for span in spans if span[2] > span[1]]:
            count = sum(end - start for _, start, end in spans)
            self._stats.possibly_lost += count
            self._stats.event("lost", f"{count} steps may not have arrived: {why}", spans=spans)
