"""Give an agent its transitions on a thread of its own, and say when it has fallen behind.

Invariant: nothing is dropped. A full queue holds actions back, so it can grow by at most the
transitions of two more actions for each env.

The collectors wait for the next batch, so pairing is put off until the agent works on that. If
the agent is too quick for that, pairing is done every few milliseconds. All that has been put off
then goes to the thread at once, because each wake-up of that costs as much as a message.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

from plugrl_async.policies.agent import Agent, AgentSteps
from plugrl_async.server.stats import ServerStats
from plugrl_async.server.user_code import Ending, UserThread, asks_to_stop

_MAX_BYTES = 1 << 30
_LATEST = 0.01  # seconds for which work is put off


class Learner:
    def __init__(
        self, agent: Agent, ending: Ending, stats: ServerStats, on_room: Callable[[], None]
    ) -> None:
        self._agent, self._ending, self._stats, self._on_room = agent, ending, stats, on_room
        self._thread = UserThread("learn")
        self._put_off: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._for_thread: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        self._timer: asyncio.TimerHandle | None = None
        # Each of these has one thread that writes it.
        self._bytes_in = self._bytes_out = 0
        self._raised = self._has_failed = self._awaited = False

    def later(self, work: Callable[..., None], *arguments: Any) -> None:
        """Have the event loop do it soon, in this order."""
        self._put_off.append((work, arguments))
        self._timer = self._timer or asyncio.get_running_loop().call_later(_LATEST, self._on_timer)

    def catch_up(self) -> None:
        while self._put_off:
            work, arguments = self._put_off.popleft()
            try:
                work(*arguments)
            except Exception as error:
                # The learner would silently miss transitions, so this ends the server.
                self._ending.because_of(error)
        if self._for_thread:
            self._thread.post(_call_each, self._for_thread)
            self._for_thread = []

    def _on_timer(self) -> None:
        self._timer = None
        self.catch_up()

    def is_full(self) -> bool:
        """If so, `on_room` will be called in the event loop."""
        self._awaited = True  # first, or the thread could empty the queue unnoticed
        rows, size = self._stats.queued, self._bytes_in - self._bytes_out
        self._awaited = is_full = rows >= self._agent.max_queue or size >= _MAX_BYTES
        if is_full:
            self.catch_up()
        return is_full

    def expect(self, rows: int) -> None:
        """Count transitions as queued from now on. Work that was put off will `add` them."""
        self._stats.transitions += rows

    def add(self, steps: AgentSteps, size: int, on_learned: Callable[[], Any]) -> None:
        """`on_learned` is called on the learner's thread, unless the agent has ended before."""
        self._bytes_in += size
        self._for_thread.append((self._learn, (steps, size, on_learned)))

    def tell(self, method: Callable[..., None], *arguments: Any) -> None:
        """After the transitions so far."""
        self.later(self._pass_call_on, method, *arguments)

    def _pass_call_on(self, *call: Any) -> None:
        self._for_thread.append((self._call, call))

    async def wait_for(self, method: Callable[[], Any]) -> None:
        """As `tell`, and until it has returned."""
        self.catch_up()
        await self._thread.call(self._call, method)

    async def finish(self, *methods: Callable[[], None]) -> None:
        """These are called even if an earlier call has raised."""
        for method in methods:
            if error := (await self._thread.call(method))[1]:
                self._ending.because_of(error)
        self._thread.close()

    def _learn(self, steps: AgentSteps, size: int, on_learned: Callable[[], Any]) -> None:
        stats, rows = self._stats, len(steps)
        stats.lag += rows * self._agent.version - sum(steps.versions.tolist())
        if not self._raised:
            self._call(self._agent.learn, steps)
            if not self._has_failed:
                on_learned()
        stats.learned += rows
        self._bytes_out += size
        if self._awaited:
            self._thread.to_loop(self._on_room)

    def _call(self, method: Callable[..., None], *arguments: Any) -> None:
        if self._raised:
            return
        try:
            with self._stats.times["learn"]:
                method(*arguments)
        except BaseException as error:
            self._raised, self._has_failed = True, not asks_to_stop(error)
            self._thread.to_loop(self._ending.because_of, error)


def _call_each(calls: list[tuple[Callable[..., None], tuple[Any, ...]]]) -> None:
    calls.reverse()
    while calls:  # each is dropped once it is made, which frees its transitions
        function, arguments = calls.pop()
        function(*arguments)
