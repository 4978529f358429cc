"""Start workers, as processes or threads."""

import os
import socket
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np

from plugrl_async._base.limits import check_fits
from plugrl_async._base.memory import Arena
from plugrl_async._base.pickling import CommonObjects
from plugrl_async._base.processes import Helper, socket_pair
from plugrl_async._base.surroundings import Surroundings
from plugrl_async._base.system import allow_descriptors, free_descriptors, tuned
from plugrl_async._base.template import Template
from plugrl_async._base.wakeup import WakeUp
from plugrl_async.errors import ConfigError
from plugrl_async.vector.parent.handle import Handle
from plugrl_async.vector.parent.inline import InlineHandle
from plugrl_async.vector.parent.packing import Packer
from plugrl_async.vector.shared.log_records import LogSetup
from plugrl_async.vector.shared.settings import Settings
from plugrl_async.vector.shared.setup import Setup
from plugrl_async.vector.workers import main
from plugrl_async.vector.workers.commands import Worker
from plugrl_async.vector.workers.factories import Inheritance
from plugrl_async.vector.workers.handover import start_thread
from plugrl_async.vector.workers.inbox import Inbox
from plugrl_async.vector.workers.outbox import Outbox

_DESCRIPTORS_PER_WORKER = 5


def check_room(envs: int, workers: int, processes: bool, **estimate: Any) -> None:
    """Raise for workers that cannot fit. `estimate` goes to `check_fits`."""
    check_fits(envs, workers * processes, **estimate)
    needed = _DESCRIPTORS_PER_WORKER * workers + 16
    if needed > free_descriptors():
        allow_descriptors(needed)
    if needed > (free := free_descriptors()):
        raise ConfigError(
            f"{workers} workers need about {needed} file descriptors, and {free} are free. Raise "
            f"the limit (ulimit -n). {estimate.get('cure', 'Or use fewer workers.')}"
        )


class Launcher:
    def __init__(
        self, factories: Sequence[Any], num_workers: int, settings: Settings, context: str | None
    ) -> None:
        check_room(len(factories), num_workers, settings.own_process)
        # The factories of each worker, by their place in `env_fns`.
        self.assignments = [x.tolist() for x in np.array_split(range(len(factories)), num_workers)]
        self._settings, self._context = settings, context
        self._surroundings = Surroundings.now()
        self._factories: list[Any] = list(factories)
        self.common = CommonObjects() if settings.forked else None
        self._inherited: Inheritance | None = None
        self.template: Template | None = None
        packer = Packer(factories, self.common) if settings.own_process else None
        self.arena, self.wake_up = Arena.create(), WakeUp()
        try:
            if packer is not None:
                self._prepare_processes(packer)
        except BaseException:
            self.close()
            raise

    def _prepare_processes(self, packer: Packer) -> None:
        setup = None
        if self.common is not None:
            self.common.add_main_script()
            self._inherited = Inheritance(self._factories, self.common)
        else:
            setup = Setup(runs_main=self._context is None and os.name == "posix")
        self._briefing = self._settings, setup, LogSetup(), packer.store(self.arena)
        self._factories = packer.pickled
        if tuned() and self._context in (None, "fork"):
            preload = f"{main.__name__}:preload"
            self.template = Template(preload, self._surroundings, self._inherited)

    def start(self, worker_index: int) -> Handle:
        factories = {
            env_key: self._factories[env_key] for env_key in self.assignments[worker_index]
        }
        if self._settings.inline:
            return InlineHandle(self.wake_up.waker, self.arena, self._settings, factories)
        (commands, their_commands), (replies, their_replies) = socket_pair(), socket_pair()
        handle = Handle(worker_index, commands, replies)
        ends = [their_commands, their_replies, self.wake_up.waker.dup()]
        if not self._settings.own_process:
            own = *ends, Arena(os.dup(self.arena.fd)), self._settings, factories
            handle.thread = start_thread(_run_thread, *own)
            return handle
        path = self.arena.path
        if path is None:
            socket.send_fds(commands, [b"\0"], [self.arena.fd])
        target = f"{main.__name__}:main"
        if self.template is not None:
            handle.helper = self.template.start(target, ends, [path])
        else:
            handle.helper = Helper(
                target,
                ends,
                [path, self._inherited],
                context=self._context,
                temp_file=path,
                surroundings=self._surroundings,
            )
        handle.tell(*self._briefing, factories)
        return handle

    def close(self) -> None:
        if self.template is not None:
            self.template.close()
        self.wake_up.close()
        self.arena.close()
        self.arena.unlink()


def _run_thread(
    commands: socket.socket, replies: Any, waker: Any, arena: Arena, *rest: Any
) -> None:
    with commands, replies, waker, closing(arena):
        Worker(Inbox(commands), Outbox(replies, waker), arena, *rest).run()
