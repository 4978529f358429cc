"""Start a successor for a worker that has run too many episodes, or has grown too large."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil
from loguru import logger

from plugrl_async.vector.parent.handle import Handle
from plugrl_async.vector.parent.health import Task
from plugrl_async.vector.parent.workers import Workers
from plugrl_async.vector.shared.settings import Settings
from plugrl_async.vector.source import Fault, FaultKind


class Recycler:
    def __init__(
        self,
        workers: Workers,
        settings: Settings,
        tasks: dict[Any, Task],
        on_fault: Callable[[Fault], None],
    ) -> None:
        """`tasks` are the supervisor's."""
        self._workers, self._settings, self._tasks, self._on_fault = (
            workers,
            settings,
            tasks,
            on_fault,
        )
        self.moved: set[int] = set()  # envs whose pending result ends an episode elsewhere
        self._weigh_at = 0.0
        self._warned_of_memory = False

    def count_episodes(self, ended: set[int]) -> None:
        if limit := self._settings.options.recycle_episodes:
            for owner in [self._workers.owners[i] for i in ended - self.moved]:
                owner.episodes += 1
                if owner.episodes >= limit:
                    self._recycle(owner, f"after {owner.episodes} episodes")
            self.moved -= ended

    def check_memory(self, now: float) -> None:
        if self._settings.options.recycle_memory_mb and now >= self._weigh_at:
            self._weigh_at = now + 0.5
            for handle in self._workers.current.values():
                with suppress(psutil.Error):
                    assert handle.helper is not None
                    used = psutil.Process(handle.helper.pid).memory_info().rss / 1e6
                    self._weigh(handle, used, self._settings.options.recycle_memory_mb)

    def _weigh(self, handle: Handle, used: float, limit: float) -> None:
        if used <= limit:
            whole = len(self._workers.env_keys_of(handle)) == len(
                self._workers.assignments[handle.worker_index]
            )
            handle.has_fitted |= whole
            return
        if not (handle.has_fitted or self._warned_of_memory):
            self._warned_of_memory = True
            logger.warning(
                f"A fresh worker takes {used:.0f} MB already, so with recycle_memory_mb at "
                f"{limit:g}, workers are replaced without end. Raise it, or use more workers."
            )
        self._recycle(handle, f"at {used:.0f} MB")

    def _recycle(self, handle: Handle, why: str) -> None:
        self._tasks.setdefault(("recycle", handle), self._drain(handle, why))

    def _drain(self, handle: Handle, why: str) -> Task:
        # A worker without envs is a successor that no env has moved to yet.
        env_keys = (
            [] if handle.draining or handle in self._tasks else self._workers.env_keys_of(handle)
        )
        if env_keys:
            handle.draining = True
            worker = f"worker {handle.worker_index}"
            message = f"Recycling {worker} {why}. Its envs move as their episodes end."
            logger.info(message)
            self._on_fault(Fault(FaultKind.RECYCLE, self._workers.ids_of(env_keys), message))
            handle.tell("switch_on", "draining")
            self._workers.start(handle.worker_index)
        yield from ()
