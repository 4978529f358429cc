"""Deal with envs that raise, die, hang or are recycled: either raise, or bring them back.

A job is never lost: if its env goes away, the job is posted again to the env's next instance,
which answers with a restart marker or a reset, whichever is owed.

Noticing a fault only adds to `tasks`, and `advance` works on them.
"""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

import numpy as np
from loguru import logger

from plugrl_async.errors import EnvError
from plugrl_async.vector.catching import env_error
from plugrl_async.vector.delivery import Delivery
from plugrl_async.vector.parent.failures import Failures
from plugrl_async.vector.parent.handle import Handle
from plugrl_async.vector.parent.health import Hang, HangFinder, Task, death_of, dump_stacks, until
from plugrl_async.vector.parent.recycling import Recycler
from plugrl_async.vector.parent.workers import Workers, name_envs
from plugrl_async.vector.shared.raised import Raised
from plugrl_async.vector.shared.rows import DOING, STEPPING
from plugrl_async.vector.shared.settings import Settings
from plugrl_async.vector.source import Fault, Tap, fresh_seed, usable_rewards
from plugrl_async.vector.table import Table


class Supervisor(Tap):
    def __init__(
        self,
        workers: Workers,
        table: Table,
        settings: Settings,
        on_fault: Callable[[Fault], None],
        on_revived: Callable[[int], None],
        on_mail: Callable[..., None],
    ) -> None:
        self.tasks: dict[Any, Task] = {}  # at most one for a unit, and one for a worker
        self._workers, self._table, self._rows, self._limits = workers, table, table.rows, settings
        self._on_fault, self._on_revived, self._on_mail = on_fault, on_revived, on_mail
        self._resets: dict[int, bytes] = {}  # the argument of each unit's pending reset job
        self.forgives_resets = False
        self._tries: dict[int, int] = {}  # that such a job has left, if its arguments may be wrong
        self._refused: dict[int, str] = {}  # why it has lost them
        self._seeds: dict[int, tuple[int | None, int]] = {}  # each unit's seed, and rebuilds since
        self._hangs = HangFinder(workers, table, settings.timeouts)
        self._failures = Failures(settings.restarts or 0)
        self._recycler = Recycler(workers, settings, self.tasks, on_fault)

    def resetting(self, jobs: dict[int, bytes], seeds: Sequence[int | None], options: Any) -> None:
        self._resets |= jobs
        self._tries = {unit: n for unit, n in self._tries.items() if unit not in jobs}
        if self.forgives_resets:
            given = [u for u in jobs if seeds[u] is not None or options[u] is not None]
            self._tries |= dict.fromkeys(given, 2 if self._limits.restarts else 1)
        self._seeds |= {unit: (seeds[unit], 0) for unit in jobs if seeds[unit] is not None}

    def delivered(self, delivery: Delivery) -> None:
        """Keep score. Returns at once unless there is a score to keep."""
        if self._resets:
            self._resets = {i: job for i, job in self._resets.items() if not delivery.mask[i]}
            self._refused = {i: why for i, why in self._refused.items() if i in self._resets}
        if not (self._failures.unfinished or self._limits.recycle_episodes):
            return
        steps = delivery.steps()
        ended = set(np.flatnonzero(delivery.ended & (steps > 0)).tolist())
        self._failures.count_steps(steps, ended)
        self._recycler.count_episodes(ended)

    def advance(self) -> None:
        for key, task in list(self.tasks.items()):
            if self.tasks.get(key) is task and next(task, True):
                self.tasks.pop(key, None)

    def check(self, now: float) -> None:
        for handle in self._workers.handles:
            if not handle.lives():
                self.tasks.setdefault(handle, self._after_death(handle))
        for hang in self._hangs.hangs(now):
            self.tasks.setdefault(hang.handle, self._after_hang(hang))
        self._recycler.check_memory(now)

    def blame(self, unit: int, what: str, raised: Raised) -> Task:
        ids, owner = self._workers.ids_of([unit]), self._workers.owners[unit]
        if owner not in self.tasks:  # else it is ending, and our dump signal may be the cause
            self._judge("exception", env_error(f"{name_envs(ids)} {what}", ids, raised), [unit])
            self._revive(unit, owner)
        yield from ()

    def check_rewards(self) -> None:
        table = self._table
        if 0 not in (usable := usable_rewards(self._rows.reward)).tobytes():
            return
        for i in np.flatnonzero(table.finished & ~usable).tolist():
            unit, what = table.unit_of(i), "returned a reward that is NaN or infinite. Mend the env"
            self.tasks.setdefault(unit, self.reject(unit, what, "", EnvError))

    def reject(self, unit: int, what: str, text: str, error: type[EnvError]) -> Task:
        """Take a result back, once its worker has let go of the rows."""
        while not self._table.finished[unit]:
            yield
        ids = self._workers.env_ids[unit]
        if self._limits.restarts is None:
            raise error(f"{name_envs(ids)} {what}:\n{text}".strip(":\n"), tuple(ids))
        self._rows.flags[:, ids] = False
        self._table.finished[ids] = False
        yield from self.blame(unit, what, Raised(text))

    def move(self, unit: int) -> Task:
        old = self._workers.owners[unit]
        if self._holds_ending(unit):
            self._recycler.moved.add(unit)
        self._revive(unit, self._workers.current[old.seat])
        if not self._workers.units_of(old):
            old.tell("close", 0.0)
        yield from ()

    def _after_death(self, handle: Handle) -> Task:
        workers, rows = self._workers, self._rows
        yield from until(lambda: handle.exit_code() is not None, 1.0)
        if not (units := workers.units_of(handle)) and handle.draining:
            workers.remove(handle)
            return
        busy = [unit for unit in units if rows.since[unit]]
        # Without units it is a successor that no env has reached yet.
        units = units or [unit for unit in workers.owners if unit in range(rows.size)[handle.span]]
        during = ", ".join(f"env {i} was in {DOING[rows.phase[i]][0]}" for i in busy)
        name = f"Worker {handle.seat} ({name_envs(workers.ids_of(units)).lower()})"
        error = death_of(
            handle, name, during or "no env was running", workers.ids_of(busy or units)
        )
        yield from self._replace(handle, "death", error, busy or units)

    def _after_hang(self, hang: Hang) -> Task:
        if hang.handle.ready:
            yield from dump_stacks(hang.handle)
        error = hang.error(self._workers.ids_of(hang.units))
        yield from self._replace(hang.handle, "hang", error, hang.units)

    def _replace(self, handle: Handle, kind: str, error: EnvError, culprits: list[int]) -> Task:
        workers = self._workers
        if handle.helper is None:
            raise error  # a thread cannot be ended
        handle.helper.begin_kill()
        yield from until(lambda: handle.exit_code() is not None, 5.0)  # it writes no more rows
        self._judge(kind, error, culprits)
        handle.read(self._on_mail)
        if workers.current[handle.seat] is handle:
            workers.start(handle.seat)
        workers.remove(handle)
        for unit in workers.units_of(handle):
            self._revive(unit, workers.current[handle.seat])

    def _judge(self, kind: str, error: EnvError, culprits: list[int]) -> None:
        """Raise unless the culprits have another try."""
        if not (culprits := [unit for unit in culprits if not self._forgives(unit, error)]):
            return
        if self._limits.restarts is None:
            raise error
        self._on_fault(Fault(kind, error.env_ids, str(error)))
        for unit in culprits:
            self._failures.add(unit, error)
        logger.warning(f"{error}\nRestarting.")

    def _forgives(self, unit: int, error: EnvError) -> bool:
        if not (unit in self._resets and self._tries.get(unit)):
            return False
        self._tries[unit] -= 1
        if not self._tries[unit]:
            self._resets[unit] = self._workers.pickled(([None], None), "options")
            self._refused[unit] = str(error)
        logger.warning(str(error))
        return True

    def _holds_ending(self, unit: int) -> bool:
        """Whether a job recorded an episode's last step before it was cut short in the reset."""
        terminated, truncated, _, restarted, _ = self._rows.flags[:, unit]
        single = self._table.same_step and self._table.heads is None
        return single and (terminated or truncated) and not restarted

    def _revive(self, unit: int, handle: Handle) -> None:
        """Give a unit to `handle`, to be rebuilt with a fresh seed, and post its job again."""
        workers, table, rows = self._workers, self._table, self._rows
        ids = workers.env_ids[unit]
        rows.since[unit], rows.phase[unit] = 0.0, STEPPING
        ended = table.ended[ids]
        if rows.done[unit] and not table.same_step:
            ended = rows.terminated[ids] | rows.truncated[ids]
        base, life = self._seeds.get(unit, (None, 0))
        self._seeds[unit], workers.owners[unit] = (base, life + 1), handle
        handle.tell("adopt", unit, fresh_seed(base, life + 1), ended)
        self._on_revived(unit)
        if rows.done[unit] or not table.pending[unit]:
            return
        self.tasks.pop(unit, None)  # whatever else was wrong with this job
        if self._holds_ending(unit):
            table.extras.get(unit, {}).pop("info", None)
            workers.post_jobs("reopen", {unit: None})
            return
        rows.flags[:, ids] = False
        for i in ids:
            traced = [(k, v) for k, v in table.extras.get(i, {}).items() if k[0] == "trace"]
            table.extras[i] = dict(takewhile(lambda step: usable_rewards(step[1][1]), traced))
        if unit in self._refused:
            table.extras[unit]["refused"] = self._refused[unit]
        reset = self._resets.get(unit)
        workers.post_jobs("reset" if reset else "step", {unit: reset})
