"""Start workers, as processes or threads, and hold the parent's end of each."""

import copy
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import cloudpickle
import gymnasium

from plugrl_async._base.processes import Helper, socket_pair
from plugrl_async.errors import ConfigError
from plugrl_async.vector import channel
from plugrl_async.vector.child import DUMP_SIGNAL
from plugrl_async.vector.memory import Arena
from plugrl_async.vector.settings import Settings
from plugrl_async.vector.worker import Worker

DESCRIPTORS_PER_WORKER = 5


class Handle:
    """One worker. Its sockets never block the parent."""

    def __init__(self, seat: int, commands: socket.socket, results: socket.socket) -> None:
        self.seat = seat
        self.commands, self.results = commands, results
        commands.setblocking(False)
        results.setblocking(False)
        self.frames = channel.Frames()
        self.unsent = bytearray()
        self.dump = bytearray()
        self.helper: Helper | None = None
        self.thread: threading.Thread | None = None
        self.ready = False
        self.draining = False
        self.heard_at = time.monotonic()  # its last sign of life, as of the last check
        self.frames_seen = 0

    def post(self, data: bytes) -> None:
        if not self.unsent:
            try:
                sent = self.commands.send(data)
            except OSError:  # full, or dead, which the next read finds out
                sent = 0
            if sent == len(data):
                return
            data = data[sent:]
        self.unsent += data

    def tell(self, *message: Any) -> None:
        self.post(channel.pickled(*message, by_value=True))

    def push(self) -> None:
        with suppress(OSError):
            del self.unsent[: self.commands.send(self.unsent)]

    def listen(self) -> bool:
        """Swallow bells and keep stack dumps. False once the worker has gone."""
        try:
            data = self.commands.recv(1 << 16)
        except BlockingIOError:
            return True
        except OSError:
            return False
        self.dump += data.replace(channel.BELL, b"")
        return bool(data)

    def stacks(self) -> str:
        """Where the worker's threads are now."""
        if self.helper is None:
            frames = sys._current_frames().values()
            stacks = ("".join(traceback.format_stack(frame)) for frame in frames)
            return "\n".join(stack for stack in stacks if "relay.py" in stack)
        if DUMP_SIGNAL is not None and self.ready:
            self.helper.signal(DUMP_SIGNAL)
            for _ in range(50):
                size = len(self.dump)
                time.sleep(0.02)
                self.listen()
                if size and size == len(self.dump):
                    break
        return self.last_words()

    def last_words(self) -> str:
        self.listen()
        return self.dump.decode(errors="replace").strip()

    def end(self, wait: float = 0.0, strays: Sequence[Any] = ()) -> None:
        if self.helper is not None:
            self.helper.exit_code(wait)
            self.helper.kill(strays)
        self.commands.close()
        self.results.close()
        if self.thread is not None and self.thread is not threading.current_thread():
            self.thread.join(wait)


class Launcher:
    def __init__(
        self, factories: Sequence[Callable[[], Any]], settings: Settings, context: str | None
    ) -> None:
        self._settings = settings
        self._context = context
        self._factories: list[Any] = list(factories)
        # A forked worker inherits its factories, so they need no pickle.
        self._inherited = context == "fork"
        if settings.own_process and not self._inherited:
            self._factories = _pickle_factories(factories)
            self._specs = _registered_specs()
        self.arena = Arena.create()

    def start(self, seat: int, units: Sequence[int]) -> Handle:
        (commands, their_commands), (results, their_results) = socket_pair(), socket_pair()
        factories = {unit: self._factories[unit] for unit in units}
        handle = Handle(seat, commands, results)
        if not self._settings.own_process:
            ends = (their_commands, their_results, Arena(os.dup(self.arena.fd)))
            handle.thread = threading.Thread(
                target=_run_thread, args=(*ends, self._settings, factories), daemon=True
            )
            handle.thread.start()
            return handle
        path = self.arena.path
        if path is None:
            socket.send_fds(commands, [b"\0"], [self.arena.fd])
        handle.helper = Helper(
            "plugrl_async.vector.child:main",
            [their_commands, their_results],
            [path, factories if self._inherited else None],
            context=self._context,
            litter=path,
        )
        handle.tell(self._settings, *(({}, {}) if self._inherited else (factories, self._specs)))
        return handle

    def close(self) -> None:
        self.arena.close()
        self.arena.unlink()


def _run_thread(commands: socket.socket, results: socket.socket, arena: Arena, *rest: Any) -> None:
    with commands, results:
        try:
            Worker(commands, results, arena, *rest).run()
        finally:
            arena.close()


def _pickle_factories(factories: Sequence[Callable[[], Any]]) -> list[bytes]:
    pickled: dict[int, bytes] = {}
    for k, factory in enumerate(factories):
        if id(factory) not in pickled:
            try:
                pickled[id(factory)] = cloudpickle.dumps(factory)
            except Exception as error:
                raise ConfigError(
                    f"env_fns[{k}] ({factory!r}) cannot be sent to a worker: {error}. Create such "
                    "objects inside the factory, or use backend='thread'."
                ) from None
    return [pickled[id(factory)] for factory in factories]


def _registered_specs() -> dict[str, bytes]:
    specs = {}
    for name, spec in gymnasium.registry.items():
        entry = spec.entry_point
        with suppress(Exception):
            if isinstance(entry, str) and entry.startswith("__main__:"):
                spec = copy.copy(spec)
                spec.entry_point = getattr(sys.modules["__main__"], entry.split(":")[1])
            specs[name] = cloudpickle.dumps(spec)
    return specs
