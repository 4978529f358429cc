"""Run the user's code on threads, so that pings are answered meanwhile, and end when it fails."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from loguru import logger

from plugrl_async.policies.agent import StopServing
from plugrl_async.protocol import messages

_QUICK, _LONGEST_STANDSTILL = 0.0005, 0.002  # seconds


class Stopping(Exception):
    """The server is ending, so a request gets no answer."""


def asks_to_stop(error: BaseException) -> bool:
    return isinstance(error, StopServing) or (isinstance(error, SystemExit) and not error.code)


class Ending:
    """Whether the server is ending, and if it has failed, why. For the event loop's thread."""

    def __init__(self, culprit: str) -> None:
        self.event, self._culprit = asyncio.Event(), culprit
        self.failure: BaseException | None = None
        self.is_preempted = False  # its training is not over, so clients should come back

    def because_of(self, error: BaseException) -> Stopping:
        if not asks_to_stop(error):
            logger.opt(exception=error).error(f"{self._culprit} raised.")
            self.failure = self.failure or error
        self.event.set()
        return Stopping()

    def close_frame(self) -> tuple[int, str]:
        if self.failure is not None:
            return 1011, messages.INTERNAL_ERROR
        return (1012, messages.PREEMPTED) if self.is_preempted else (1001, messages.STOP)

    def message(self) -> str:
        return f"{self._culprit} raised {self.failure!r}."


Outcome = tuple[Any, BaseException | None]
"""A result and None, or None and what was raised."""


def outcome_of(function: Callable[..., Any], *arguments: Any) -> Outcome:
    try:
        return function(*arguments), None
    except BaseException as error:  # sys.exit() too
        return None, error


class _Call:
    __slots__ = ("arguments", "function", "future", "outcome", "running", "seconds")

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.function, self.arguments = function, arguments
        self.outcome: Outcome | None = None
        self.future: asyncio.Future[None] | None = None  # if the event loop has gone on meanwhile
        self.running, self.seconds = threading.Lock(), 0.0
        self.running.acquire()


class UserThread:
    """Makes calls in the order they are given. One that hangs does not keep the process alive."""

    def __init__(self, name: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._calls: SimpleQueue[_Call | None] = SimpleQueue()
        self._quick: set[str] = set()  # the functions whose last call was, by name
        self._awaited = 0  # calls
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def post(self, function: Callable[..., Any], *arguments: Any) -> None:
        """For a function that raises nothing."""
        self._calls.put(_Call(function, arguments))

    async def call(
        self, function: Callable[..., Any], *arguments: Any, meanwhile: Callable[[], Any] = bool
    ) -> Outcome:
        """`meanwhile` is work for the event loop, which is done only if the call takes a while."""
        self._calls.put(call := _Call(function, arguments))
        name = getattr(function, "__qualname__", "")
        # Two busy threads pass the GIL back and forth, which costs more than a quick call takes. So
        # the event loop stands still for a function that was quick the last time.
        if name in self._quick and not self._awaited:
            call.running.acquire(timeout=_LONGEST_STANDSTILL)
        if call.outcome is None:
            await self._wait_for(call, meanwhile)
        (self._quick.add if call.seconds < _QUICK else self._quick.discard)(name)
        assert call.outcome is not None
        return call.outcome

    async def _wait_for(self, call: _Call, meanwhile: Callable[[], Any]) -> None:
        call.future = self._loop.create_future()
        self._awaited += 1
        try:
            meanwhile()
            if call.outcome is None:  # else the thread may have finished before it saw the future
                await call.future
        finally:
            self._awaited -= 1

    def to_loop(self, function: Callable[..., Any], *arguments: Any) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(function, *arguments)

    def close(self) -> None:
        self._calls.put(None)

    def _run(self) -> None:
        for call in iter(self._calls.get, None):
            began = time.perf_counter()
            outcome = outcome_of(call.function, *call.arguments)
            call.seconds, call.outcome = time.perf_counter() - began, outcome
            call.running.release()
            if call.future is not None:
                self.to_loop(_settle, call.future)


def _settle(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
