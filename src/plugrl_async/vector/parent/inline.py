"""The inline backend: a worker that runs in the parent's own thread, whenever the parent looks."""

import socket
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from plugrl_async._base.memory import Arena
from plugrl_async._base.wakeup import wake
from plugrl_async.vector.parent.handle import Handle
from plugrl_async.vector.shared.messages import COMMAND
from plugrl_async.vector.shared.settings import Settings
from plugrl_async.vector.workers.commands import Worker
from plugrl_async.vector.workers.inbox import Inbox
from plugrl_async.vector.workers.outbox import Outbox


class _Inbox(Inbox):
    def __init__(self) -> None:
        self.commands: deque[bytes] = deque()
        self.open = True

    def read(self) -> tuple[int, int, int, bytearray]:
        _, ticket, region, horizon = COMMAND.unpack_from(data := self.commands.popleft())
        return ticket, region, horizon, bytearray(data[COMMAND.size :])

    def hang_up(self) -> None:
        self.open = False


class _Outbox(Outbox):
    def __init__(self, waker: socket.socket) -> None:
        self.messages: deque[tuple[Any, ...]] = deque()
        self.wake, self.flag = partial(wake, waker), [0]

    def send(self, *message: Any) -> None:
        self.messages.append(message)
        self.flag[0] = 1


class InlineHandle(Handle):
    def __init__(
        self, waker: socket.socket, arena: Arena, settings: Settings, factories: Mapping[int, Any]
    ) -> None:
        super().__init__(0)
        self._inbox, self._outbox = _Inbox(), _Outbox(waker)
        self._worker: Any = Worker(self._inbox, self._outbox, arena, settings, factories)

    def assign(self, span: slice) -> None:
        self.span = span

    def post(self, data: bytes) -> None:
        self._inbox.commands.append(data)
        self.backlog.add(self)
        self._outbox.wake()

    def push(self) -> None:
        while self._inbox.open:
            self._worker.catch_up()
            if not self._inbox.commands:
                break
            self._worker.read_command()
        self.backlog.discard(self)

    def lives(self) -> bool:
        self.push()
        return self._inbox.open

    def read(self, on_reply: Callable[..., None]) -> None:
        while messages := self._outbox.messages:
            self._receive(messages[0], on_reply)
            messages.popleft()

    def end(self, wait: float, descendants: Any = ()) -> None:
        self._inbox.hang_up()
        self._worker = self._outbox.flag = None  # they keep the shared rows mapped
