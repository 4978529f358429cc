"""Find envs and workers that hang, and say why a worker hung or died."""

import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from time import monotonic
from typing import NamedTuple

import numpy as np
from loguru import logger

from plugrl_async._base.processes import explain_exit
from plugrl_async.errors import EnvHung, WorkerDied
from plugrl_async.vector.parent.handle import Handle
from plugrl_async.vector.parent.workers import Workers, name_envs
from plugrl_async.vector.shared.messages import DUMP_SIGNAL
from plugrl_async.vector.shared.rows import DOING
from plugrl_async.vector.table import Table
from plugrl_async.vector.workers import handover

Task = Iterator[None]
"""Work that yields where it would have to wait, so that the other workers go on."""

_WARN_AFTER = 60.0  # seconds, when there is no time limit


class Hang(NamedTuple):
    handle: Handle
    what: str
    option: str  # the time limit that ran out
    env_keys: list[int]

    def error(self, ids: tuple[int, ...]) -> EnvHung:
        text = f"{self.what}. Raise {self.option} if that is normal.\n{self.handle.last_words()}"
        return EnvHung(text.strip(), ids)


def death_of(
    handle: Handle, name: str, during: str, ids: tuple[int, ...], cure: str = ""
) -> WorkerDied:
    if (code := handle.exit_code()) == -9:
        cure = "If nobody sent that, memory ran out: use fewer envs or raise the limit."
    text = f"{name} {explain_exit(code)} while {during}. {cure}\n{handle.last_words()}"
    return WorkerDied(text.strip(), ids)


class HangFinder:
    def __init__(
        self, workers: Workers, table: Table, timeouts: Mapping[str, float | None]
    ) -> None:
        self._workers, self._timeouts = workers, timeouts
        self._table, self._rows = table, table.rows
        self._allowed = np.array([timeouts.get(option) or np.inf for _, option in DOING])
        self._suspects: dict[int, float] = {}
        self._warned: dict[int, float] = {}
        self._checked_at = self._due_at = 0.0
        # A hang is found a little after its limit. Looking more often would only cost time.
        self._pause = min([0.5, *(limit / 20 for limit in self._timeouts.values() if limit)])

    def hangs(self, now: float) -> Iterator[Hang]:
        if now < self._due_at:
            return
        self._due_at = now + self._pause
        yield from self._slow_envs(now)
        if any(self._timeouts.values()):
            yield from self._silent_workers(now)

    def _slow_envs(self, now: float) -> Iterator[Hang]:
        phases, since = self._rows.phase.copy(), self._rows.since.copy()
        allowed = self._allowed[phases]
        slow = (since > 0) & (now - since > np.minimum(allowed, _WARN_AFTER))
        # When a whole run is suspended and resumed, every step seems overdue for a moment. So a
        # step counts as hung only if two looks in a row find it overdue.
        before, self._suspects = self._suspects, {i: since[i] for i in slow.nonzero()[0].tolist()}
        for i, began in self._suspects.items():
            doing, option = DOING[phases[i]]
            if before.get(i) == began and now - began > allowed[i]:
                name = name_envs(self._workers.env_ids[i])
                what = f"{name} has been in {doing} for more than {allowed[i]:g} s"
                yield Hang(self._workers.owners[i], what, option, [i])
            elif np.isinf(allowed[i]) and self._warned.get(i) != began:
                self._warned[i] = began
                logger.warning(f"Env {i} has been in {doing} for a minute. {option} would end it.")

    def _silent_workers(self, now: float) -> Iterator[Hang]:
        """Those that have jobs but run none, such as one that was stopped."""
        away, self._checked_at = now - self._checked_at > 1.0, now  # busy elsewhere, or suspended
        running, rows = self._table.running(), self._rows
        for handle in self._workers.handles:
            option = "step_timeout" if handle.ready else "start_timeout"
            span, limit = handle.span, self._timeouts[option]
            if away or not running[span].any() or rows.since[span].any():
                handle.heard_at = now
            elif limit and now - max(handle.heard_at, rows.finished_at[span].max()) > limit:
                what = f"Worker {handle.worker_index} has not started its jobs in {limit:g} s"
                env_keys = self._workers.env_keys_of(handle)
                if running[env_keys].any():  # else the jobs are its successor's
                    yield Hang(handle, what, option, env_keys)


def dump_stacks(handle: Handle) -> Task:
    """Add where the worker's threads are now to its last words."""
    if handle.helper is None:
        for frame in sys._current_frames().values():
            if handover.__file__ in (stack := "".join(traceback.format_stack(frame))):
                handle.dump += f"{stack}\n".encode()
    elif DUMP_SIGNAL is not None:
        handle.helper.signal(DUMP_SIGNAL)
        yield from until(lambda: bool(handle.last_words()), 1.0)
        yield from until(lambda: False, 0.05)  # for the rest of it


def until(condition: Callable[[], bool], seconds: float) -> Task:
    deadline = monotonic() + seconds
    while not condition() and monotonic() < deadline:
        yield
