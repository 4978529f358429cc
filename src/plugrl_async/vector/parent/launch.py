"""Start workers, as processes or threads."""

import os
import socket
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np

from plugrl_async._base.bell import Bell
from plugrl_async._base.limits import check_fits
from plugrl_async._base.memory import Arena
from plugrl_async._base.processes import Helper, socket_pair
from plugrl_async._base.surroundings import Surroundings
from plugrl_async._base.system import free_descriptors, tuned
from plugrl_async._base.template import Template
from plugrl_async.errors import ConfigError
from plugrl_async.vector.parent.handle import Handle
from plugrl_async.vector.parent.inline import InlineHandle
from plugrl_async.vector.parent.packing import Packer
from plugrl_async.vector.shared.settings import Settings
from plugrl_async.vector.shared.setup import Setup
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
        check_fits(len(factories), num_workers * settings.own_process)
        needed, free = _DESCRIPTORS_PER_WORKER * num_workers + 16, free_descriptors()
        if needed > free:
            raise ConfigError(
                f"{num_workers} workers need about {needed} file descriptors, and {free} are "
                "free. Use fewer workers, or raise the limit (ulimit -n)."
            )
        # The factories of each worker, by their place in `env_fns`.
        self.seats = [x.tolist() for x in np.array_split(range(len(factories)), num_workers)]
        self._settings, self._context = settings, context
        self._surroundings = Surroundings.now()
        # A forked worker inherits its factories, and all that the program has set up.
        packer = Packer(factories) if settings.own_process and not settings.forked else None
        self._factories: list[Any] = packer.pickled if packer else list(factories)
        self.arena, self.bell = Arena.create(), Bell()
        self._template: Template | None = None
        try:
            self._fresh_start = packer and (Setup(), packer.store(self.arena))
        except BaseException:
            self.close()
            raise
        crowded = settings.own_process and not settings.core_each and context is None and tuned()
        if crowded:
            self._template = Template(f"{main.__name__}:preload", self._surroundings)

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
        inherited = factories if self._settings.forked else None
        start: Any = f"{main.__name__}:main", ends, [path, inherited]
        if self._template is None:
            handle.helper = Helper(
                *start, context=self._context, litter=path, surroundings=self._surroundings
            )
        else:
            handle.helper = self._template.start(*start)
        handle.tell(self._settings, self._fresh_start and (factories, *self._fresh_start))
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
