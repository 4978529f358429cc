"""Start workers, as processes or threads."""

import copy
import os
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Any

import cloudpickle
import gymnasium
import numpy as np

from plugrl_async._base.bell import Bell
from plugrl_async._base.memory import Arena
from plugrl_async._base.processes import Helper, socket_pair
from plugrl_async._base.system import free_descriptors, tuned
from plugrl_async._base.template import Template
from plugrl_async.errors import ConfigError
from plugrl_async.vector.parent.handle import Handle
from plugrl_async.vector.parent.inline import InlineHandle
from plugrl_async.vector.shared.settings import Settings
from plugrl_async.vector.workers import main
from plugrl_async.vector.workers.commands import Worker
from plugrl_async.vector.workers.handover import start_thread
from plugrl_async.vector.workers.inbox import Inbox
from plugrl_async.vector.workers.outbox import Outbox

_DESCRIPTORS_PER_WORKER = 5


class Launcher:
    def __init__(
        self, factories: Sequence[Any], num_workers: int, settings: Settings, context: str | None
    ) -> None:
        needed, free = _DESCRIPTORS_PER_WORKER * num_workers + 16, free_descriptors()
        if needed > free:
            raise ConfigError(
                f"{num_workers} workers need about {needed} file descriptors, and {free} are "
                "free. Use fewer workers, or raise the limit (ulimit -n)."
            )
        # The factories of each worker, by their place in `env_fns`.
        self.seats = [x.tolist() for x in np.array_split(range(len(factories)), num_workers)]
        self._settings, self._context = settings, context
        self._factories: list[Any] = list(factories)
        # A forked worker inherits its factories, so they need no pickle.
        self._inherited = context == "fork"
        if settings.own_process and not self._inherited:
            self._factories = _pickle_factories(factories)
            self._specs = _registered_specs()
        self.arena, self.bell = Arena.create(), Bell()
        crowded = settings.own_process and not settings.core_each and context is None and tuned()
        self._template = Template(f"{main.__name__}:preload") if crowded else None

    def start(self, seat: int) -> Handle:
        factories = {unit: self._factories[unit] for unit in self.seats[seat]}
        if self._settings.inline:
            return InlineHandle(self.bell.ringer, self.arena, self._settings, factories)
        (commands, their_commands), (mail, their_mail) = socket_pair(), socket_pair()
        handle = Handle(seat, commands, mail)
        ends = [their_commands, their_mail, self.bell.ringer.dup()]
        if not self._settings.own_process:
            own = *ends, Arena(os.dup(self.arena.fd)), self._settings, factories
            handle.thread = start_thread(_run_thread, *own)
            return handle
        path = self.arena.path
        if path is None:
            socket.send_fds(commands, [b"\0"], [self.arena.fd])
        inherited = factories if self._inherited else None
        start: Any = f"{main.__name__}:main", ends, [path, inherited]
        if self._template is None:
            handle.helper = Helper(*start, context=self._context, litter=path)
        else:
            handle.helper = self._template.start(*start)
        handle.tell(self._settings, *(({}, {}) if self._inherited else (factories, self._specs)))
        return handle

    def close(self) -> None:
        if self._template is not None:
            self._template.close()
        self.bell.close()
        self.arena.close()
        self.arena.unlink()


def _run_thread(commands: socket.socket, mail: Any, ringer: Any, arena: Arena, *rest: Any) -> None:
    with commands, mail, ringer, closing(arena):
        Worker(Inbox(commands), Outbox(mail, ringer), arena, *rest).run()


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
