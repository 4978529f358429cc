"""When enough rows are ready, and the two ways to wait for that: asleep, or in an event loop."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf
from time import monotonic

import numpy as np

from plugrl_async.errors import NotReady
from plugrl_async.vector.shared.rows import count
from plugrl_async.vector.table import Table

TICK = 0.1  # seconds between health checks
_SHORTEST_TIMER = 0.001  # uvloop runs a shorter one at once, so a wait would spin


@dataclass(slots=True)
class Quorum:
    """The one rule for "enough". Envs whose host is away count only for `at_least`."""

    among: np.ndarray | None = None  # a mask of the envs to look at; None for all
    leave: int | None = 0  # how many of them may still be running; None for any number
    at_least: int = 0  # how many of them must have finished
    max_lag: int | None = None  # an env that has been skipped this often must have finished
    also: Callable[[], bool] | None = None  # a further condition, whose news rings the bell

    def missing(self, table: Table) -> int:
        """At least how many more results must arrive."""
        if self.also is not None and not self.also():
            return table.size + 1
        pending, finished = table.pending, table.finished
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

    def __init__(self) -> None:
        self.failure: BaseException | None = None
        self._waiters: dict[asyncio.Future[bool], tuple[Quorum, float]] = {}  # with deadlines
        self._failed: asyncio.Future[bool] | None = None  # while an event loop watches
        self._watchers = 0
        self._timer: asyncio.TimerHandle | None = None
        self._listening: list[int] = []

    @abstractmethod
    def _absorb(self, sleep: float | None) -> None:
        """Sleep on the bells for at most `sleep`, then take in what has arrived.

        With None the bells need not be read, because an event loop will say when one has rung.
        """

    @abstractmethod
    def _bells(self) -> list[int]:
        """Descriptors that turn readable when there is something to absorb."""

    def _expect(self, among: np.ndarray | None, short: int) -> bool:
        """Ask for a bell after `short` more results. False if they are there already."""
        return True

    def _tick(self) -> float:
        """The longest sleep before the next `_absorb`."""
        return TICK

    def absorb(self, sleep: float | None = 0.0) -> None:
        if self.failure is not None:
            raise self.failure
        self._absorb(sleep)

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
        deadline = None if timeout is None else monotonic() + timeout
        short = quorum.missing(self.table)
        while True:
            sleep = self._tick() if short > 0 and self._expect(quorum.among, short) else 0.0
            self.absorb(sleep if deadline is None else max(0, min(sleep, deadline - monotonic())))
            if (short := quorum.missing(self.table)) <= 0:
                return True
            if deadline is not None and monotonic() >= deadline:
                return False

    async def ready_async(self, quorum: Quorum, timeout: float | None = None) -> bool:
        if self._failed is None:
            with self.watched():
                return await self.ready_async(quorum, timeout)
        loop, deadline = self._failed.get_loop(), inf if timeout is None else monotonic() + timeout
        self._waiters[future := loop.create_future()] = quorum, deadline
        self._watchers += 1
        try:
            self._look(None, due=timeout is not None and timeout <= TICK)
            met = await future
        finally:
            del self._waiters[future]
            self._leave()
        if self.failure is not None:
            raise self.failure
        return met

    @contextmanager
    def watched(self) -> Iterator[asyncio.Future[bool]]:
        """Keep checking health in the running event loop. Gives a future that a failure ends."""
        if self._failed is None:
            self._failed = asyncio.get_running_loop().create_future()
            self._look_later(self._failed.get_loop())
        self._watchers += 1
        try:
            yield self._failed
        finally:
            self._leave()

    def _leave(self) -> None:
        self._watchers -= 1
        if not self._watchers:
            self._stop_watching()
            self._failed = None

    def look_again(self) -> None:
        """Tell the coroutines that wait that their quorums, or the pending envs, have changed."""
        if self._waiters:
            self._look(None)

    def _look(self, sleep: float | None = 0.0, due: bool = False) -> None:
        """Absorb, wake the waiters that are satisfied, and ask for a bell for the rest."""
        assert self._failed is not None
        try:
            while True:
                self.absorb(sleep)
                short, among = inf, self.table.none
                for future, (quorum, deadline) in self._waiters.items():
                    if future.done():
                        continue
                    late = sleep is not None and monotonic() >= deadline  # so a poll yields once
                    if (missing := quorum.missing(self.table)) <= 0 or late:
                        future.set_result(missing <= 0)
                    else:
                        mine = self.table.all if quorum.among is None else quorum.among
                        short, among = min(short, missing), mine if short is inf else among | mine
                if short is inf or self._expect(among, int(short)):
                    break
        except Exception as error:
            self.failure = error  # each waiter raises it
            self._stop_watching()
            for waiter in (*self._waiters, self._failed):
                if not waiter.done():
                    waiter.set_result(False)
            return
        loop = self._failed.get_loop()
        if not self._listening:
            self._listening = self._bells()
            for fd in self._listening:
                loop.add_reader(fd, self._look)
        if due or self._tick() < TICK:
            self._look_later(loop)

    def _look_later(self, loop: asyncio.AbstractEventLoop) -> None:
        """One timer serves the health checks and every deadline."""
        if self._timer is not None:
            self._timer.cancel()
        deadlines = [at for future, (_, at) in self._waiters.items() if not future.done()]
        delay = min(self._tick(), min(deadlines, default=inf) - monotonic())
        delay = max(delay, _SHORTEST_TIMER) if delay > 0 else 0
        self._timer = loop.call_later(delay, self._look, 0.0, True)

    def _bells_will_change(self) -> None:
        while self._listening and self._failed is not None:
            self._failed.get_loop().remove_reader(self._listening.pop())

    def _stop_watching(self) -> None:
        self._bells_will_change()
        if self._timer is not None:
            self._timer.cancel()
