"""When enough rows are ready, and the two ways to wait for that: asleep, or in an event loop."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf
from time import monotonic

import numpy as np

from plugrl_async._base.wakeup import WakeUp
from plugrl_async.errors import EnvError, NotReady
from plugrl_async.vector.drop_in.exceptions import also_its_cause
from plugrl_async.vector.shared.rows import count
from plugrl_async.vector.table import Table

TICK = 0.1  # seconds between health checks
_SHORTEST = 0.001  # uvloop runs a shorter timer at once, so a wait would spin


@dataclass(slots=True)
class Quorum:
    """The one rule for "enough". Envs whose host is away count only for `at_least`."""

    among: np.ndarray | None = None  # a mask of the envs to look at; None for all
    leave: int | None = 0  # how many of them may still be running; None for any number
    at_least: int = 0  # how many of them must have finished
    max_lag: int | None = None  # an env that has been skipped this often must have finished
    patience: float = inf  # seconds without any result, after which `leave` no longer holds
    also: Callable[[], bool] | None = None  # a further condition, whose news comes with a wake-up
    _news: tuple[int, float] = (-1, 0.0)  # how many envs had finished, and since when

    def missing(self, table: Table) -> int:
        """At least how many more results must arrive."""
        if self.also is not None and not self.also():
            return table.size + 1
        pending, finished = table.pending, table.finished
        if self.patience < inf:
            if (seen := count(finished)) != self._news[0] or not seen:
                self._news = seen, monotonic()
            elif monotonic() >= self._news[1] + self.patience:
                self.leave, self.patience = table.size, inf
        if self.among is not None:
            pending, finished = pending & self.among, finished & self.among
        done = count(finished)
        if self.leave is None:
            return self.at_least - done
        if table.offline is None and self.max_lag is None:
            return max(self.at_least, count(pending) - self.leave) - done
        running = pending & ~(finished if table.offline is None else finished | table.offline)
        lag = 0 if table.lag is None else table.lag
        overdue = 0 if self.max_lag is None else count(running & (lag >= self.max_lag))
        return max(self.at_least - done, count(running) - self.leave, overdue)


class Waiting(ABC):
    table: Table

    def __init__(self, wake_up: WakeUp) -> None:
        """`wake_up` is signalled when there is something to absorb."""
        self.failure: BaseException | None = None
        self.wake_up = wake_up
        self._waiters: list[asyncio.Future[None]] = []
        self._watchers = 0
        self._timer: asyncio.TimerHandle | None = None  # while an event loop watches

    @abstractmethod
    def _absorb(self) -> None:
        """Take in what has arrived."""

    @abstractmethod
    def _expect(self, among: np.ndarray | None, short: int) -> bool:
        """Ask to be woken after `short` more results. False if they may be there already."""

    def _tick(self) -> float:
        """The longest sleep before the next `_absorb`."""
        return TICK

    def absorb(self) -> None:
        if self.failure is not None:
            raise self.failure
        self._absorb()

    def _absorb_for_caller(self) -> None:
        try:
            self.absorb()
        except EnvError as error:
            raise also_its_cause(error) from error.__cause__

    @contextmanager
    def _fatal(self) -> Iterator[None]:
        """Around what can be neither repeated nor left half done: dealing with faults."""
        try:
            yield
        except BaseException as error:
            self.failure = error
            if not isinstance(error, Exception):
                self.failure = NotReady(
                    f"{type(error).__name__} came while the engine was dealing with a fault, so it "
                    "cannot go on. Close it, and make a new one."
                )
            raise

    def ready(self, quorum: Quorum, timeout: float | None = None) -> bool:
        """Wait for the quorum. False if the time ran out."""
        left = inf if timeout is None else timeout
        deadline, short = monotonic() + left, quorum.missing(self.table)
        while True:
            if short > 0 and self._expect(quorum.among, short):
                self.wake_up.wait(max(0.0, min(self._tick(), left, quorum.patience)))
            self._absorb_for_caller()
            if (short := quorum.missing(self.table)) <= 0 or (left := deadline - monotonic()) <= 0:
                return short <= 0

    async def ready_async(self, quorum: Quorum, timeout: float | None = None) -> bool:
        """Several coroutines may wait at once. One that only polls still yields to the others."""
        deadline, late = inf if timeout is None else monotonic() + timeout, False
        while True:
            self.absorb()
            if (short := quorum.missing(self.table)) <= 0 or late:
                return short <= 0
            if self._expect(None, 1) if self._waiters else self._expect(quorum.among, short):
                with self.watched():
                    if (sleep := min(self._tick(), deadline - monotonic(), quorum.patience)) < TICK:
                        self._loop.call_later(max(sleep, _SHORTEST * (sleep > 0)), self.look_again)
                    self._waiters.append(self._loop.create_future())
                    await self._waiters[-1]
                late = monotonic() >= deadline

    def look_again(self) -> None:
        """Tell the coroutines that wait that their quorums, or the envs, may have changed."""
        while self._waiters:
            if not (waiter := self._waiters.pop(0)).done():
                waiter.set_result(None)

    @contextmanager
    def watched(self) -> Iterator[asyncio.Future[None]]:
        """Keep checking health in the running event loop. Gives a future that a failure ends."""
        if not self._watchers:
            self._loop = asyncio.get_running_loop()
            self._failed: asyncio.Future[None] = self._loop.create_future()
            self._loop.add_reader(self.wake_up.listener.fileno(), self._on_wake_up)
            self._timer = self._loop.call_later(TICK, self._on_timer)
        self._watchers += 1
        try:
            yield self._failed
        finally:
            self._watchers -= 1
            if not self._watchers:
                self._stop_watching()

    def _stop_watching(self) -> None:
        self.look_again()
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
            self._loop.remove_reader(self.wake_up.listener.fileno())

    def _on_wake_up(self) -> None:
        self.wake_up.wait(0.0)
        self.look_again()

    def _on_timer(self) -> None:
        try:
            self.absorb()
            self._timer = self._loop.call_later(self._tick(), self._on_timer)
        except Exception as error:
            self.failure = error  # each waiter raises it
            self._failed.set_result(None)
        self.look_again()
