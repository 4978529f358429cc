"""The parent's end of one worker. It never blocks, and Ctrl-C cannot make it lose a byte."""

import pickle
import socket
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from plugrl_async._base.processes import Helper
from plugrl_async.vector.shared.messages import REPLY_SIZE, command

_SENT_WHOLE = 2048  # a socket takes a message of this size all at once, or not at all
_READ = 1 << 16


class Handle:
    def __init__(self, worker_index: int, *sockets: socket.socket) -> None:
        self.worker_index = (
            worker_index  # which of the engine's workers this is; a successor has the same
        )
        if sockets:
            self.commands, self.replies = sockets
            self.commands.setblocking(False)
            self.replies.setblocking(False)
        self.span = slice(0)  # the ids of its envs
        self.helper: Helper | None = None
        self.thread: threading.Thread | None = None
        self.ready = self.draining = False
        self.episodes = 0
        self.has_fitted = False  # within the memory limit, with all its envs
        self.heard_at = time.monotonic()  # its last sign of life, as of the last check
        self.dump = bytearray()
        self.backlog: set[Handle] = set()  # shared by all: the handles that must `push`
        self._unsent: deque[tuple[memoryview, list[int]]] = deque()  # and the sizes that went out
        self._unread = [b""]
        self.line: tuple[Any, ...] = ()

    def assign(self, span: slice) -> None:
        self.span = span
        # For the kernel, which does what `post` does.
        self.line = self.commands.fileno(), span.start, span.stop, self._unsent, self.backlog

    def post(self, data: bytes) -> None:
        if not self._unsent and len(data) <= _SENT_WHOLE:
            try:
                self.commands.send(data)
                return
            except OSError:  # full, or dead, which the next `lives` finds out
                pass
        self.backlog.add(self)
        self._unsent.append((memoryview(data), []))
        self.push()

    def tell(self, *message: Any) -> None:
        self.post(command(*message))

    def push(self) -> None:
        with suppress(OSError):
            while self._unsent:
                data, sizes = self._unsent[0]
                if rest := data[sum(sizes) :]:
                    sizes.extend(map(self.commands.send, [rest]))  # no handler runs inside `extend`
                else:
                    self._unsent.popleft()
            self.backlog.discard(self)

    def lives(self) -> bool:
        """Also sends what is unsent, and keeps its stack dumps."""
        self.push()
        try:
            while data := self.commands.recv(_READ):
                self.dump += data
        except OSError as error:
            # The end of the socket does not prove that a worker lives, because a process that it
            # started may hold that open after its death.
            return isinstance(error, BlockingIOError) and self.exit_code() is None
        return False

    def read(self, on_reply: Callable[..., None]) -> None:
        """After a Ctrl-C in here, the next call gives `on_reply` some messages a second time."""
        chunks = self._unread
        with suppress(OSError):
            while True:
                chunks.extend(map(self.replies.recv, [_READ]))
                if len(chunks[-1]) < _READ:
                    break
        if len(chunks[0]) >= REPLY_SIZE.size and _end(chunks[0], 0) > sum(map(len, chunks)):
            return  # a large message is joined once, when all of it is here
        data, at = b"".join(chunks), 0
        while len(data) - at >= REPLY_SIZE.size and (end := _end(data, at)) <= len(data):
            self._receive(pickle.loads(data[at + REPLY_SIZE.size : end]), on_reply)
            at = end
        self._unread = [data[at:]]

    def _receive(self, message: tuple[Any, ...], on_reply: Callable[..., None]) -> None:
        self.ready |= message[0] == "ready"
        if message[0] != "log":
            on_reply(self, *message)
            return
        try:
            message[1](*message[2:])
        except Exception:  # the program's own handler has raised, which must not hold replies up
            traceback.print_exc()

    def exit_code(self, wait: float = 0.0) -> int | None:
        return None if self.helper is None else self.helper.exit_code(wait)

    def last_words(self) -> str:
        self.lives()
        return self.dump.decode(errors="replace").strip()

    def end(self, wait: float, descendants: Sequence[Any] = ()) -> None:
        self.backlog.discard(self)
        if self.helper is not None:
            self.helper.kill(descendants, wait)
        self.commands.close()
        self.replies.close()
        if self.thread is not None and self.thread is not threading.current_thread():
            self.thread.join(min(wait, 0.1))


def _end(data: bytes, at: int) -> int:
    return at + REPLY_SIZE.size + REPLY_SIZE.unpack_from(data, at)[0]
