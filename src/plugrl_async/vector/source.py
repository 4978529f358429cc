"""Where results come from: local workers or remote hosts. Also the two ways to wait for them."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from plugrl_async._base.spaces import Tree
from plugrl_async.errors import CallTimeout
from plugrl_async.vector.table import Extras, Table

TICK = 0.1  # seconds between health checks

Missing = Callable[[], int]
"""At least how many more results must arrive before a wait is over."""


@dataclass(frozen=True)
class Fault:
    kind: str  # exception, death, hang, recycle or offline
    env_ids: tuple[int, ...]
    message: str


def fresh_seed(base: int | None, life: int) -> int:
    """The seed of an env's `life`th rebuild. It has 30 bits, as native envs take a C int."""
    entropy = np.random.SeedSequence(None if base is None else [base, life])
    return int(entropy.generate_state(1)[0] >> 2)


class Tap:
    """Sees every action that is accepted and every result that is delivered."""

    def accepted(self, ids: np.ndarray, columns: Sequence[np.ndarray], horizon: int) -> None:
        """Called before the actions are posted, with the arguments of `Source.submit`."""

    def delivered(self, ids: np.ndarray, extras: Extras) -> None:
        """The envs' records and shown rows can be read now."""

    def congested(self) -> bool:
        """Whether new steps should wait until this tap has caught up."""
        return False


class Source(ABC):
    table: Table
    actions: Tree
    mode: AutoresetMode
    metadata: dict[str, Any]
    render_mode: str | None = None
    heads: np.ndarray | None = None  # with blocks: the first env id of each env's block
    offline: np.ndarray | None = None  # envs whose host is away

    tracks_ends = False  # whether anything reads `table.ended`
    tolerance: int | None = None  # how many envs the wait after this submit will leave running

    def __init__(self) -> None:
        self.failure: BaseException | None = None
        self.on_fault: Callable[[Fault], None] = lambda fault: None
        self.taps: list[Tap] = []
        self._watch: _Watch | None = None

    def submit(
        self, ids: np.ndarray, columns: Sequence[np.ndarray], horizon: int, barrier: bool = False
    ) -> None:
        """Post actions to idle envs. Columns are [n, ...], or [horizon, n, ...] for chunks.

        `barrier` says that these are all the envs, and that only the whole batch will be awaited.
        """
        for tap in self.taps:
            tap.accepted(ids, columns, horizon)
        self._submit(ids, columns, horizon, barrier)

    @abstractmethod
    def _submit(
        self, ids: np.ndarray, columns: Sequence[np.ndarray], horizon: int, barrier: bool
    ) -> None: ...

    @abstractmethod
    def reset(self, ids: np.ndarray, seeds: Sequence[int | None], options: Any) -> None:
        """Post resets to idle envs. `seeds` has an entry for every env."""

    @abstractmethod
    def call(self, verb: str, name: str, args: Any, kwargs: Any, ids: Sequence[int]) -> list[Any]:
        """Use an attribute of envs that are not running. For "set", `args` has a value per id."""

    @abstractmethod
    def close(self, timeout: float = 3.0) -> None: ...

    @abstractmethod
    def _absorb(self, sleep: float) -> None:
        """Sleep on the bells for at most `sleep`, then take in what has arrived."""

    @abstractmethod
    def _bells(self) -> list[int]:
        """Descriptors that turn readable when there is something to absorb."""

    def _expect(self, count: int) -> bool:
        """Ask for a bell after `count` more results. False if they are on their way already."""
        return True

    def take(self, among: np.ndarray | None = None) -> tuple[np.ndarray, Extras]:
        """Deliver finished envs; see `Table.take`."""
        table = self.table
        ids, extras = table.take(among)
        if self.tracks_ends:
            rows = table.rows
            table.ended[ids] = (rows.terminated | rows.truncated)[ids]
        for tap in self.taps:
            tap.delivered(ids, extras)
        return ids, extras

    def absorb(self, sleep: float = 0.0) -> None:
        if self.failure is not None:
            raise self.failure
        self._absorb(sleep)

    def wait(self, missing: Missing, timeout: float | None = None) -> bool:
        """False if the time ran out."""
        deadline = None if timeout is None else time.monotonic() + timeout
        if timeout is not None or missing() <= 0:
            self.absorb()
        while (short := missing()) > 0:
            left = TICK if deadline is None else min(TICK, deadline - time.monotonic())
            if left <= 0:
                return False
            self.absorb(left if self._expect(short) else 0.0)
        return True

    def settle(self, among: np.ndarray, timeout: float | None = None) -> None:
        """Wait until none of the envs in a mask is running."""
        table = self.table
        if not self.wait(lambda: int(np.count_nonzero(self.awaitable(among))), timeout):
            late = np.flatnonzero(table.running() & among).tolist()
            raise CallTimeout(f"Envs {late} were still running after {timeout} s. They go on.")

    def awaitable(self, among: np.ndarray) -> np.ndarray:
        running = self.table.running() & among
        return running if self.offline is None else running & ~self.offline

    async def wait_async(self, missing: Missing, timeout: float | None = None) -> bool:
        async with self.watched() as watch:
            return await watch.wait(missing, timeout)

    @asynccontextmanager
    async def watched(self) -> AsyncIterator["_Watch"]:
        """Keep absorbing results and checking health while the event loop runs."""
        watch = self._watch = self._watch or _Watch(self)
        watch.users += 1
        try:
            yield watch
        finally:
            watch.users -= 1
            if not watch.users:
                watch.stop()
                self._watch = None

    def look_again(self) -> None:
        """Tell the coroutines that wait that what they wait for has changed."""
        if self._watch is not None:
            self._watch.look()

    def _bells_will_change(self) -> None:
        if self._watch is not None:
            self._watch.unlisten()


class _Watch:
    def __init__(self, source: Source) -> None:
        self.users = 0
        self._source = source
        self._loop = asyncio.get_running_loop()
        self._waiters: dict[asyncio.Future[None], Missing] = {}
        self._listening: list[int] = []
        self.failed: asyncio.Future[None] = self._loop.create_future()
        self._timer = self._loop.call_later(TICK, self._tick)

    async def wait(self, missing: Missing, timeout: float | None = None) -> bool:
        future = self._loop.create_future()
        self._waiters[future] = missing
        try:
            self.look()
            if not future.done():
                await asyncio.wait([future], timeout=timeout)
        finally:
            del self._waiters[future]
        self._source.absorb()
        return missing() <= 0

    def look(self) -> None:
        """Absorb, wake the waiters that are satisfied, and ask for a bell for the rest."""
        source = self._source
        try:
            while True:
                source.absorb()
                shorts = []
                for future, missing in self._waiters.items():
                    if future.done():
                        continue
                    if (short := missing()) > 0:
                        shorts.append(short)
                    else:
                        future.set_result(None)
                if not shorts or source._expect(min(shorts)):
                    break
        except Exception as error:
            source.failure = error  # each waiter raises it
            self.stop()
            for future in (*self._waiters, self.failed):
                if not future.done():
                    future.set_result(None)
            return
        if not self._listening:
            self._listening = source._bells()
            for fd in self._listening:
                self._loop.add_reader(fd, self.look)

    def _tick(self) -> None:
        self._timer = self._loop.call_later(TICK, self._tick)
        self.look()

    def unlisten(self) -> None:
        while self._listening:
            self._loop.remove_reader(self._listening.pop())

    def stop(self) -> None:
        self._timer.cancel()
        self.unlisten()
