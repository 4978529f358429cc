"""A worker's line to the parent.

Results go on one socket, which the parent does not sleep on. A bell on the other socket wakes it
only when there is enough to do. Invariant: an env's events are sent before its id.
"""

import select
import socket
import threading
from collections import deque
from typing import Any

from plugrl_async.vector import channel


class Outbox:
    def __init__(self, bell: socket.socket, results: socket.socket) -> None:
        self._bell = bell
        self._results = results
        results.setblocking(False)
        self._lock = threading.Lock()
        self._events: deque[bytes] = deque()
        self.done: deque[bytes] = deque()  # ids of finished envs, as int32
        self._hints: tuple[Any, Any, int] | None = None
        self._rang_for = -1
        self.unheard = False  # results were sent since the last bell

    def follow_hints(self, hints: tuple[Any, Any, int] | None) -> None:
        """Ring by (published, wanted, this worker's seat), or at every result if None."""
        self._hints = hints

    def event(self, *message: Any) -> None:
        self._events.append(channel.pickled(*message))

    def urgent(self, *message: Any) -> None:
        self.urgent_frame(channel.pickled(*message))

    def urgent_frame(self, frame: bytes) -> None:
        self._events.append(frame)
        self.flush()
        self.ring()

    def flush(self, quiet: bool = False) -> None:
        """Publish what has finished. `quiet` is for a parent that sleeps on the results socket."""
        with self._lock:
            # Pop one at a time, ids first: another thread may be appending to either.
            done, events = self.done, self._events
            ids = b"".join([done.popleft() for _ in range(len(done))])
            data = channel.raw(ids) if ids else b""
            if events:
                data = b"".join([*(events.popleft() for _ in range(len(events))), data])
            if data:
                self._send(data)
            if not ids or quiet:
                return
            self.unheard = True
            if self._hints is None:
                self.ring()
                return
            published, wanted, seat = self._hints
            published[seat] += len(ids) >> 2
            target = wanted[0]
            if target != self._rang_for and sum(published) >= target:
                self._rang_for = target
                self.ring()

    def ring(self) -> None:
        self.unheard = False
        try:
            self._bell.send(channel.BELL, _DONT_WAIT)
        except BlockingIOError:
            return  # the socket is full of bells already

    def _send(self, data: bytes | memoryview) -> None:
        while True:
            try:
                sent = self._results.send(data)
            except BlockingIOError:
                sent = 0
            if sent == len(data):
                return
            data = memoryview(data)[sent:]
            self.ring()
            _wait_writable(self._results)


_DONT_WAIT = getattr(socket, "MSG_DONTWAIT", 0)


def _wait_writable(sock: socket.socket) -> None:
    if hasattr(select, "poll"):  # select() cannot take descriptors above 1023
        poller = select.poll()
        poller.register(sock, select.POLLOUT)
        poller.poll()
    else:
        select.select([], [sock], [])
