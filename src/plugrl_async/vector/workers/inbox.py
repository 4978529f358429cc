"""A worker's end of the socket that brings the parent's commands."""

import os
import socket
from time import monotonic

from plugrl_async._base.polling import poller
from plugrl_async.vector.shared.messages import COMMAND

_STAY_AWAKE = 0.0005  # seconds


class Inbox:
    def __init__(self, commands: socket.socket) -> None:
        self.socket, self._poll = commands, poller([commands.fileno()])
        self.has_core = False  # whether staying awake takes a core from no other worker
        self._waited = 0.0
        self._data = bytearray()

    def read(self) -> tuple[int, int, int, bytearray]:
        """The next command's ticket, region, horizon and payload."""
        data = self._data
        if not data:
            self._wait()
        while len(data) < COMMAND.size:
            self._receive()
        size, ticket, region, horizon = COMMAND.unpack_from(data)
        end = COMMAND.size + size
        while len(data) < end:
            self._receive()
        payload = data[COMMAND.size : end]
        del data[:end]
        return ticket, region, horizon, payload

    def _wait(self) -> None:
        """While commands follow each other closely, stay awake a moment for the next.

        Waking a core that has halted costs the parent and the worker more than a cheap env's step.
        """
        began = monotonic()
        if self.has_core and self._waited < _STAY_AWAKE:
            while not self._poll(0) and monotonic() < began + _STAY_AWAKE:
                os.sched_yield()
        self._receive()
        self._waited = monotonic() - began

    def _receive(self) -> None:
        if not (chunk := self.socket.recv(1 << 16)):
            raise ConnectionError("The parent has gone.")
        self._data += chunk
