"""A worker's end of the socket that brings the parent's commands."""

import os
import socket
from contextlib import suppress
from time import monotonic

from plugrl_async.vector.shared.messages import COMMAND

_STAY_AWAKE = 0.0005  # seconds


class Inbox:
    def __init__(self, commands: socket.socket) -> None:
        self._socket = commands
        self.has_core = False  # whether staying awake takes a core from no other worker
        self._waited = 0.0
        self._data = bytearray()

    def read(self) -> tuple[int, int, int, bytearray]:
        """The next command's ticket, region, horizon and payload.

        While commands follow each other closely, it stays awake a moment for the next. Waking a
        core that has halted costs the parent and the worker more than a cheap env's step.
        """
        data, began = self._data, monotonic()
        awake_until = began + _STAY_AWAKE * (self.has_core and self._waited < _STAY_AWAKE)
        while len(data) < COMMAND.size or len(data) < COMMAND.size + COMMAND.unpack_from(data)[0]:
            try:
                flags = socket.MSG_DONTWAIT if monotonic() < awake_until else 0
                if not (chunk := self._socket.recv(1 << 16, flags)):
                    raise ConnectionError("The parent has gone.")
                data += chunk
            except BlockingIOError:
                os.sched_yield()
        self._waited = monotonic() - began
        size, ticket, region, horizon = COMMAND.unpack_from(data)
        payload = data[COMMAND.size : COMMAND.size + size]
        del data[: COMMAND.size + size]
        return ticket, region, horizon, payload

    def free_descriptor(self) -> int | None:
        """The socket's, if the next command has yet to be read, and we would sleep until then."""
        return None if self._data or self.has_core else self._socket.fileno()

    def put_back(self, data: bytes) -> None:
        """What was read from that descriptor, and is left for `read`."""
        self._data += data

    def hang_up(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
