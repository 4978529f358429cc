"""End a streaming run in good time, without cutting short what it could still finish."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

T = TypeVar("T")
GRACE = 3.0  # seconds that a stopping run waits for each of: the envs, an action


class GaveUp(Exception):
    """The run is stopping, and what it waited for did not come."""


class Stopper:
    """While a run goes on, its waits have no limit. Once it is stopping, each has a grace period.

    Attributes:
        is_stopping: What `check` last found.
    """

    def __init__(self, should_stop: Callable[[], bool]) -> None:
        self._should_stop, self.is_stopping = should_stop, False
        self._timeout: asyncio.Timeout
        self._grace: float | None = None  # of the wait that is under way

    def check(self) -> bool:
        """Whether the run is stopping. If that is news, the current wait's grace period begins."""
        if not self.is_stopping and self._should_stop():
            self.is_stopping = True
            self._start_grace()
        return self.is_stopping

    @asynccontextmanager
    async def limiting(self) -> AsyncIterator[None]:
        """The whole run goes in here. It ends quietly if a wait overruns its grace period."""
        try:
            async with asyncio.timeout(None) as self._timeout:
                yield
        except (TimeoutError, GaveUp):
            if not self.is_stopping:
                raise

    async def wait_for(self, work: Awaitable[T], grace: float | None = GRACE) -> T:
        """With `grace` None, not even a stop limits this wait."""
        self._grace = grace
        if self.is_stopping:
            self._start_grace()
        try:
            return await work
        finally:
            self._grace = None
            if self.is_stopping and not self._timeout.expired():
                self._timeout.reschedule(None)

    def _start_grace(self) -> None:
        if self._grace is not None:
            self._timeout.reschedule(asyncio.get_running_loop().time() + self._grace)
