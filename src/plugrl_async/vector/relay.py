"""Work through a queue of env jobs, passing it to a spare thread when one job overruns.

Invariant: exactly one thread, the runner, reads commands. A thread that was relieved finishes its
job, publishes it and becomes a spare. Two threads never hold the same env, because the parent
posts no job for an env until its last result has arrived.
"""

import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any

from plugrl_async.vector.alarm import make_alarm
from plugrl_async.vector.layout import Rows, cells
from plugrl_async.vector.outbox import Outbox

Job = tuple[Callable[[int, Any], bytes | None], int, Any, bool]
"""A slot's method, its row and argument, and whether the parent may be waiting for its result."""

_FIRST_PATIENCE = 0.02  # before any step has been timed
_MIN_PATIENCE = 0.0004
_OVERRUN = 2.5  # times the usual step
_CALM_PATIENCE = 0.003  # while no straggler has been seen: setting the alarm often is not free
_ALERT_FOR = 5.0  # seconds after a straggler
_FLUSH_EVERY = 0.0001
_HOLD_AT_MOST = 0.05
_NEVER = float("inf")


class Relay:
    def __init__(
        self,
        outbox: Outbox,
        rows: Rows,
        refill: Callable[[], None],
        fail: Callable[[int], None],
    ) -> None:
        """`refill` blocks until it has read commands. `fail` reports the current exception."""
        self.queue: deque[Job] = deque()
        self.handover = False
        self.barrier = False  # the parent wants all or nothing, and sleeps on the results socket
        self.closed = False
        self._outbox, self._refill, self._fail = outbox, refill, fail
        self._since, self._seconds = cells(rows.since), cells(rows.seconds)
        self._alarm = make_alarm()
        self._lock = threading.Lock()  # guards _runner, _reading and the counts
        self._watch = threading.Lock()  # held by the one spare that sleeps on the alarm
        self._runner = threading.get_ident()
        self._reading = True
        self._spares = 0
        self._threads = 1
        self._started = 0.0
        self._usual = self._alert_until = 0.0
        self._patience = _FIRST_PATIENCE

    def serve(self, as_spare: bool = False) -> None:
        me = threading.get_ident()
        try:
            while not (as_spare and not self._relieve(me)):
                self._run(me)
                as_spare = True
                with self._lock:
                    self._spares += 1
        except BaseException as error:
            if not isinstance(error, OSError):  # which only means that the parent is gone
                traceback.print_exc()
            self.close()
        finally:
            with self._lock:
                self._threads -= 1
                if not self._threads:
                    self._alarm.close()

    def close(self) -> None:
        self.closed = True
        self.queue.clear()
        self._alarm.arm(0)

    def _run(self, me: int) -> None:
        while True:
            with self._lock:
                if self._runner != me or self.closed:
                    return
                self._reading = not self.queue
            if self._reading:
                self._refill()
                self._started = time.monotonic()
                self._reading = False
            if self.handover and not self._spares:
                with self._lock:
                    self._spares += 1
                    self._threads += 1
                threading.Thread(target=self.serve, args=(True,), daemon=True).start()
            self._work(me)

    def _work(self, me: int) -> None:
        pop, finish, flush = self.queue.popleft, self._outbox.done.append, self._outbox.flush
        since, seconds, clock = self._since, self._seconds, time.monotonic
        barrier, handover = self.barrier, self.handover
        # Without a spare to publish for it, a result must be out before the next job can block.
        interval = _FLUSH_EVERY if handover else 0.0
        now = flushed = clock()
        arm_at = 0.0 if handover else _NEVER
        took = 0.0
        while self._runner == me:
            try:
                method, row, argument, due = pop()
            except IndexError:
                break
            if now >= arm_at:
                arm_at = self._arm(now, took)
            i = row >> 1
            since[i] = self._started = then = now
            try:
                token = method(row, argument)
            except BaseException:  # sys.exit() in an env is a fault too
                self._fail(i)
                token = None
            now = clock()
            if token is not None:
                since[i] = 0.0
                seconds[i] = took = now - then
                finish(token)
            if now - flushed >= (interval if due else _HOLD_AT_MOST) and self.queue:
                flush(barrier)
                now = flushed = clock()
        flush(barrier)
        if handover:
            self._learn(took)
            if self._runner != me:
                if took > 3 * max(_CALM_PATIENCE, _OVERRUN * self._usual):
                    self._alert_until = now + _ALERT_FOR
                if self._outbox.unheard:
                    self._outbox.ring()

    def _learn(self, took: float) -> None:
        """Track the lower envelope of step times: stragglers barely move it."""
        if took:
            usual = self._usual or took
            self._usual = usual = (usual + took) / 2 if took < usual else min(took, usual * 1.05)
            least = _MIN_PATIENCE if self._started < self._alert_until else _CALM_PATIENCE
            self._patience = max(least, _OVERRUN * usual)

    def _arm(self, now: float, took: float) -> float:
        """Set the alarm with some slack, so that it need not be set at every job."""
        self._learn(took)
        slack = self._patience / 2
        self._alarm.arm(self._patience + slack)
        return now + slack

    def _relieve(self, me: int) -> bool:
        """Sleep until the runner overruns, and take its place. False once closed."""
        with self._watch:
            while not self.closed:
                self._alarm.wait()
                with self._lock:
                    if self._reading or self.closed or not self.handover:
                        continue
                    left = self._started + self._patience - time.monotonic()
                    if left > 0:
                        self._alarm.arm(left)
                        continue
                    self._runner = me
                    self._spares -= 1
                    self._started = time.monotonic()
                break
        if self.closed:
            return False
        self._outbox.flush(self.barrier)
        return True
