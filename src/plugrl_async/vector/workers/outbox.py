"""How a worker reaches the parent: it wakes it, and sends replies for what has no shared row.

Invariant: the replies of a result are sent before its env is marked done.
"""

import os
import pickle
import socket
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from plugrl_async._base.wakeup import wake
from plugrl_async.vector.shared import messages
from plugrl_async.vector.shared.env_state import EnvState
from plugrl_async.vector.shared.info_layouts import Layout, fields_of, layout_of, read_one
from plugrl_async.vector.shared.rows import Rows

Schema = tuple[int, list[Any], Layout]  # its number, columns and layout
_NO_SCHEMA: Schema = 0, [], ()
_MESSAGE_BYTES = 1 << 16
_MAX_LAYOUTS = 256  # an info whose shape always changes must not fill the memory


class Outbox:
    def __init__(self, replies: socket.socket, waker: socket.socket) -> None:
        replies.setblocking(False)
        waker.setblocking(False)
        self._replies, self.wake = replies, partial(wake, waker)
        self._lock = threading.RLock()
        self._sending, self._pid = False, os.getpid()
        self.flag: Any = [0]  # `Rows.replies`, once there are rows

    def send(self, *message: Any) -> None:
        """A reply that can wait until the parent wakes."""
        payload = pickle.dumps(message, 5)
        data = memoryview(messages.REPLY_SIZE.pack(len(payload)) + payload)
        # If the parent has gone, the thread that reads its commands notices, and ends the worker.
        with self._lock, suppress(OSError):
            self._sending = True
            while True:
                with suppress(BlockingIOError):
                    data = data[self._replies.send(data) :]
                self.flag[0] = 1
                if not data:
                    self._sending = False
                    return
                self.wake()
                self._replies.setblocking(True)
                data = data[self._replies.send(data[:1]) :]  # which waits for room
                self._replies.setblocking(False)

    def log(self, *message: Any) -> bool:
        """False in a process that an env forked, or in a finalizer that interrupts a `send`."""
        if os.getpid() != self._pid:
            return False
        with self._lock:
            if free := not self._sending:
                self.send("log", *message)
            return free

    def urgent(self, *message: Any) -> None:
        self.send(*message)
        self.wake()

    def part(self, env_id: int, key: Any, value: Any) -> None:
        """A part of an env's result; see `Extras`."""
        self.send("part", env_id, key, messages.dumps(value))


class Answers:
    """Gathers what the envs of one worker answer to a call, to send it in few messages."""

    def __init__(self, outbox: Outbox, ticket: int, count: int) -> None:
        self._outbox, self._ticket, self._missing = outbox, ticket, count
        self._answers: dict[int, Any] = {}
        self._bytes, self._lock = 0, threading.Lock()

    def add(self, env_key: int, answer: Any) -> None:
        """An env that has failed adds None, because the parent hears of it in another way."""
        with self._lock:
            self._missing -= 1
            if answer is not None:
                self._answers[env_key] = answer
                self._bytes += _size_of(answer)
            if not self._missing or self._bytes >= _MESSAGE_BYTES:
                self._outbox.urgent("answers", self._ticket, self._answers)
                self._answers, self._bytes = {}, 0


def _size_of(answer: Any) -> int:
    if type(answer) is list and type(answer[0]) is EnvState:
        return len(answer[0].data)
    return len(answer) if type(answer) is bytes else 0


class InfoWriter:
    """Pickles infos until the parent has made a schema for their layout, if it can have one."""

    def __init__(self, rows: Rows, outbox: Outbox) -> None:
        self._size, self._outbox, self._schema = rows.size, outbox, rows.schema
        self._numbers: Any = rows.schema.data
        self._schemas: dict[Layout, Schema] = {}
        self._flat: dict[Any, Schema] = {}  # the same, by keys and types alone
        self._by_number: dict[int, tuple[Layout, list[np.ndarray]]] = {}
        self._by_column: dict[Any, tuple[int, Any]] = {}
        self.latest = _NO_SCHEMA  # the kernel writes the infos that fit this one
        self.unshared: dict[int, Any] = {}  # by record: its last info that had to be pickled

    def write(self, record: int, info: Mapping[str, Any] | None) -> None:
        self._numbers[record] = 0
        if not info:
            self.unshared.pop(record, None)
            return
        leaves: Any = info.values()
        if (found := self._flat.get(kinds := (*info, *map(type, leaves)))) is None:
            layout = layout_of(info, leaves := [])
            found = self._schemas.get(layout) or self._ask_for(layout)
            if found[0] and all(detail is None for _, _, detail in layout):
                self._flat[kinds] = found
        number, columns, _ = self.latest = found
        try:
            for column, value in zip(columns, leaves):
                column[record] = value
        except ValueError:  # an int beyond 64 bits
            number = 0
        if number:
            self._numbers[record] = number
        else:
            final, env_id = divmod(record, self._size)
            self.unshared[record] = info = dict(info)
            self._outbox.part(env_id, "final_info" if final else "info", info)

    def read(self, record: int) -> dict[str, Any]:
        """The info that was written last."""
        if not (number := self._numbers[record]):
            return self.unshared.get(record, {})
        layout, columns = self._by_number[number]
        return read_one(layout, iter(columns), record)

    def write_columns(self, records: np.ndarray, infos: Mapping[str, np.ndarray]) -> None:
        """Flat infos of one layout, with a row for each record."""
        kinds = (*infos, *[(column.dtype, column.shape[1:]) for column in infos.values()])
        if (found := self._by_column.get(kinds)) is None:
            layout = layout_of({key: column[0] for key, column in infos.items()}, [])
            if not (number := self._schemas.get(layout, _NO_SCHEMA)[0]):
                for k, record in enumerate(records.tolist()):
                    self.write(record, {key: column[k] for key, column in infos.items()})
                return
            found = self._by_column[kinds] = number, [*map(np.asarray, self._schemas[layout][1])]
        self._schema[records] = found[0]
        for target, column in zip(found[1], infos.values()):
            target[records] = column

    def add_schema(self, number: int, layout: Layout, columns: list[np.ndarray]) -> None:
        quick = [c.data if c.ndim == 1 and c.dtype != "f2" else c for c in columns]
        self._schemas[layout] = number, quick, layout
        self._by_number[number] = layout, columns

    def _ask_for(self, layout: Layout) -> Schema:
        if len(self._schemas) < _MAX_LAYOUTS:
            self._schemas.setdefault(layout, _NO_SCHEMA)
            if fields_of(layout, self._size) is not None:
                self._outbox.send("layout", layout)
        return _NO_SCHEMA
