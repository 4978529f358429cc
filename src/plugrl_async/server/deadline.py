"""A time limit that is started and stopped in every exchange, without a timer for each."""

import asyncio
from typing import Any, Self


class Deadline:
    """Its block ends with `TimeoutError` once a `start` has gone `seconds` without a `stop`."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._loop = seconds, asyncio.get_running_loop()
        self._timeout = asyncio.timeout(None)
        self._started: float | None = None

    def start(self) -> None:
        self._started = self._loop.time()

    def stop(self) -> None:
        self._started = None

    def _check(self) -> None:
        now = self._loop.time()
        due = (now if self._started is None else self._started) + self._seconds
        if due <= now:
            self._timeout.reschedule(now)
        else:
            self._timer = self._loop.call_at(due, self._check)

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        self._timer = self._loop.call_later(self._seconds, self._check)
        return self

    async def __aexit__(self, *ending: Any) -> None:
        self._timer.cancel()
        await self._timeout.__aexit__(*ending)
