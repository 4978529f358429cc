"""`skip="auto"`: wait for the envs that are about to finish, and for no straggler.

It goes by what each delivery shows, so it serves local workers and remote hosts alike.
"""

import math
from time import monotonic

import numpy as np

from plugrl_async.vector.delivery import Delivery
from plugrl_async.vector.shared.rows import count, usual_step
from plugrl_async.vector.source import Tap
from plugrl_async.vector.table import Table
from plugrl_async.vector.waiting import Quorum

_SLOW, _MIN_SLOW = 3, 0.001  # a slow step takes this many usual ones, and this many seconds
_FIRST_PATIENCE, _MIN_PATIENCE = 0.5, 0.005
_MEMORY = 4096  # rows
_HEAVIEST = 250  # the most usual steps that a slow one counts as, so that one alone does nothing
_NOISE = 0.06  # the share of time that a busy machine takes from any env
_MOST = 0.4
_USUAL_WAIT = 1.3  # times the recent ones
_STALLED = 2  # calls in a row that have skipped an env


class AutoSkip(Tap):
    def __init__(self, table: Table) -> None:
        self._table = table
        self._usual = 0.0  # the median step
        self._slow = np.array(np.inf)
        self._lost = 0.0  # the time in slow steps for each row of late, in usual steps
        self._wait = 0.0  # how long a wait has taken of late
        self._asked_at = self._learn_at = 0.0
        self._calm, self._unseen = False, 0  # the last look saw nothing slow; the rows since

    def quorum(self, among: np.ndarray | None, at_least: int, max_lag: int | None) -> Quorum:
        """It leaves the stalled envs, and the share of the rest that slow steps will hold up."""
        table, self._asked_at = self._table, monotonic()
        pending = table.pending if among is None else table.pending & among
        leave = 0 if table.lag is None else count(pending & (table.lag >= _STALLED))
        if (share := min(_MOST, self._lost / (1 + self._lost) - _NOISE)) > 0:
            leave += math.ceil(share * (count(pending) - leave))
        patience = max(_MIN_PATIENCE, _SLOW * self._usual, self._wait / 2)
        return Quorum(among, leave, at_least, max_lag, patience if self._usual else _FIRST_PATIENCE)

    def delivered(self, delivery: Delivery) -> None:
        now, calm = monotonic(), self._calm and delivery.whole
        if self._asked_at:
            waited, self._asked_at = now - self._asked_at, 0.0
            self._wait = 0.9 * self._wait + 0.1 * waited
            if calm and waited < _USUAL_WAIT * self._wait and now < self._learn_at:
                self._unseen += self._table.size  # to look would cost cheap envs a few percent
                return
        seconds = delivery.rows.seconds
        if now >= self._learn_at and len(times := seconds[delivery.steps() > 0]):
            self._usual = max(1e-6, usual_step(times.tolist(), self._usual))
            self._slow[()], self._learn_at = max(_MIN_SLOW, _SLOW * self._usual), now + 0.1
        self._lost *= math.exp(-(self._unseen + count(delivery.mask)) / _MEMORY)
        self._unseen, self._calm = 0, delivery.whole
        if 1 in (slow := seconds > self._slow).tobytes():
            weights = np.minimum(seconds[slow & delivery.mask] / self._usual, _HEAVIEST)
            self._lost, self._calm = self._lost + float(weights.sum()) / _MEMORY, False
