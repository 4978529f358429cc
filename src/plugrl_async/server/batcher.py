"""Decide which requests go into the next batch, and when.

A batch waits only for the connections that are `expected`: those that came back in time after
their last answer. One that misses a batch is not waited for again until it has been quick. So a
slow or stopped collector costs the others one wait.
"""

import asyncio
from collections import deque
from dataclasses import dataclass
from functools import cached_property
from time import monotonic

import numpy as np

from plugrl_async.server.row_format import RowFormat
from plugrl_async.transitions.columns import Flat

_MAX_WAIT = 0.01
_SHORTEST = 0.001  # the event loop has no finer timer


@dataclass(slots=True)
class Request:
    """Some of one connection's envs, no more than fit a batch."""

    answer: asyncio.Future[Flat | None]  # None if the server is ending
    connection: int
    format: RowFormat
    env_ids: np.ndarray
    first: np.ndarray
    tasks: np.ndarray
    agents: np.ndarray
    observations: Flat
    infos: Flat


class Batcher:
    def __init__(self, max_rows: int, max_wait: float | None) -> None:
        self.max_rows, self._max_wait = max_rows, max_wait
        self.waiting: deque[Request] = deque()
        self._rows = 0
        self._expected: set[int] = set()
        self._quick: set[int] = set()
        self._answered_at: dict[int, float] = {}
        self._since = 0.0  # from when the next batch could have begun
        self._act_seconds = 0.0  # of late
        self._news: asyncio.Future[None] | None = None

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()  # each call of this takes a system call

    @property
    def _wait(self) -> float:
        """Waiting pays only while it takes clearly less than another call would."""
        return min(_MAX_WAIT, self._act_seconds / 2) if self._max_wait is None else self._max_wait

    def arrived(self, connection: int) -> None:
        self._expected.add(connection)

    def left(self, connection: int) -> None:
        self._expected.discard(connection)
        self._quick.discard(connection)
        self._answered_at.pop(connection, None)
        self.wake()

    def add(self, request: Request) -> None:
        now, connection, alone = monotonic(), request.connection, not self.waiting
        quick = now - self._answered_at.get(connection, now) <= self._wait
        (self._quick.add if quick else self._quick.discard)(connection)
        self._expected.discard(connection)
        self.waiting.append(request)
        self._rows += len(request.env_ids)
        if alone:
            self._since = now
        if alone or not self._expected or self._rows >= self.max_rows:
            self.wake()

    def time_left(self) -> float:
        """For which the requests that wait should go on waiting."""
        if not self._expected or self._rows >= self.max_rows:
            return 0.0
        if (left := self._since + self._wait - monotonic()) >= _SHORTEST:
            return left
        self._expected.clear()
        return 0.0

    def take(self) -> list[Request]:
        """The oldest requests that fit a batch, of those that have the format of the first."""
        batch, others, room = list[Request](), list[Request](), self.max_rows
        while self.waiting and len(self.waiting[0].env_ids) <= room:
            if batch and self.waiting[0].format is not batch[0].format:
                others.append(self.waiting.popleft())
            else:
                batch.append(self.waiting.popleft())
                room -= len(batch[-1].env_ids)
        self.waiting.extendleft(reversed(others))
        self._rows -= self.max_rows - room
        return batch

    def answered(self, batch: list[Request], seconds: float) -> None:
        self._since = now = monotonic()
        # This is a running mean that follows a drop at once. A first call may take very long, as it
        # compiles the model, and must not make later batches wait.
        self._act_seconds = min(2 * seconds, 0.8 * (self._act_seconds or seconds) + 0.2 * seconds)
        for request in batch:
            self._answered_at[request.connection] = now
            if request.connection in self._quick:
                self._expected.add(request.connection)
        if self.waiting:  # such a connection will send no more until these are answered too
            self._expected -= {request.connection for request in self.waiting}

    def wake(self) -> None:
        if self._news is not None and not self._news.done():
            self._news.set_result(None)

    async def news(self, timeout: float | None = None) -> None:
        """Until `wake`."""
        self._news = self._loop.create_future()
        timer = None if timeout is None else self._loop.call_later(timeout, self.wake)
        await self._news
        if timer is not None:
            timer.cancel()
