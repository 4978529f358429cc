"""Run the user's code on threads, so that pings are answered meanwhile, and end when it fails."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from loguru import logger

from plugrl_async.policies.agent import StopServing
from plugrl_async.protocol import messages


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


class UserThread:
    """Makes calls in the order they are given. One that hangs does not keep the process alive."""

    def __init__(self, name: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._calls: SimpleQueue[Any] = SimpleQueue()
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def post(self, function: Callable[..., Any], *arguments: Any) -> None:
        """For a function that raises nothing."""
        self._calls.put((None, function, arguments))

    def call(self, function: Callable[..., Any], *arguments: Any) -> asyncio.Future[Any]:
        """Gives the result and None, or None and what it raised."""
        self._calls.put((future := self._loop.create_future(), function, arguments))
        return future

    def to_loop(self, function: Callable[..., Any], *arguments: Any) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(function, *arguments)

    def close(self) -> None:
        self._calls.put(None)

    def _run(self) -> None:
        for future, function, arguments in iter(self._calls.get, None):
            outcome: tuple[Any, Any]
            try:
                outcome = function(*arguments), None
            except BaseException as error:  # sys.exit() too
                outcome = None, error
            if future is not None:
                self.to_loop(_settle, future, outcome)


def _settle(future: asyncio.Future[Any], outcome: Any) -> None:
    if not future.done():
        future.set_result(outcome)
