"""Notice envs that raise, die, hang or leak, and either raise or bring them back.

A job is never lost: if its env goes away, the job is posted again to the env's next instance,
which answers with a restart marker or a reset, whichever is owed.

Noticing a fault only adds to `tasks`, and `advance` works on them. One that has to wait for a
process yields instead, so that the other workers, and any event loop, go on.
"""

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from time import monotonic
from typing import Any

import numpy as np
import psutil
from loguru import logger

from plugrl_async._base.processes import explain_exit
from plugrl_async.errors import EnvError, EnvHung, WorkerDied
from plugrl_async.vector.catching import env_error
from plugrl_async.vector.delivery import Delivery
from plugrl_async.vector.parent.calls import pickled
from plugrl_async.vector.parent.handle import Handle
from plugrl_async.vector.parent.workers import Workers, name_envs
from plugrl_async.vector.shared.messages import DUMP_SIGNAL
from plugrl_async.vector.shared.raised import Raised
from plugrl_async.vector.shared.rows import DOING, STEPPING
from plugrl_async.vector.shared.settings import Settings
from plugrl_async.vector.source import MAX_REWARD, Fault, Tap, fresh_seed
from plugrl_async.vector.table import Table
from plugrl_async.vector.workers import handover

Task = Iterator[None]
_HEALTHY_STEPS = 100  # these, or one whole episode, clear an env's record of failures
_MAX_REWARD = np.array(MAX_REWARD)
_LONG_STEPS = 10_000  # failures that are fewer steps apart count until an episode is finished
_WARN_AFTER = 60.0  # seconds, when there is no time limit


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
        self._allowed = np.array([settings.timeouts.get(option) or np.inf for _, option in DOING])
        self._resets: dict[int, bytes] = {}  # the argument of each unit's pending reset job
        self.forgives_resets = False
        self._tries: dict[int, int] = {}  # that such a job has left, if its arguments may be wrong
        self._refused: dict[int, str] = {}  # why it has lost them
        self._seeds: dict[int, tuple[int | None, int]] = {}  # each unit's seed, and rebuilds since
        self._strikes: dict[int, list[int]] = {}  # unit -> [failures in a row, good steps since]
        self._unfinished: dict[int, list[int]] = {}  # the same since its last episode's end
        self._moved: set[int] = set()  # envs whose pending result ends an episode elsewhere
        self._suspects: dict[int, float] = {}
        self._warned: dict[int, float] = {}
        self._weigh_at = self._checked_at = 0.0
        self._warned_of_memory = False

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
        if not (self._unfinished or self._limits.recycle_episodes):
            return
        steps = delivery.steps()
        ended = set(np.flatnonzero(delivery.ended & (steps > 0)).tolist())
        for record, enough in ((self._strikes, _HEALTHY_STEPS), (self._unfinished, _LONG_STEPS)):
            for i, strikes in list(record.items()):
                strikes[1] += int(steps[i])
                if i in ended or strikes[1] >= enough:
                    del record[i]
        if limit := self._limits.recycle_episodes:
            for owner in [self._workers.owners[i] for i in ended - self._moved]:
                owner.episodes += 1
                if owner.episodes >= limit:
                    self._recycle(owner, f"after {owner.episodes} episodes")
            self._moved -= ended

    def advance(self) -> None:
        for key, task in list(self.tasks.items()):
            if self.tasks.get(key) is task and next(task, True):
                self.tasks.pop(key, None)

    def check(self, now: float) -> None:
        for handle in self._workers.handles:
            if not handle.lives():
                self.tasks.setdefault(handle, self._after_death(handle))
        self._check_envs(now)
        if any(self._limits.timeouts.values()):
            self._check_silence(now)
        if self._limits.recycle_memory_mb and now >= self._weigh_at:
            self._weigh_at = now + 0.5
            for handle in self._workers.current.values():
                with suppress(psutil.Error):
                    assert handle.helper is not None
                    used = psutil.Process(handle.helper.pid).memory_info().rss / 1e6
                    self._weigh(handle, used, self._limits.recycle_memory_mb)

    def _weigh(self, handle: Handle, used: float, limit: float) -> None:
        if used <= limit:
            whole = len(self._workers.units_of(handle)) == len(self._workers.seats[handle.seat])
            handle.has_fitted |= whole
            return
        if not (handle.has_fitted or self._warned_of_memory):
            self._warned_of_memory = True
            logger.warning(
                f"A fresh worker takes {used:.0f} MB already, so with recycle_memory_mb at "
                f"{limit:g}, workers are replaced without end. Raise it, or use more workers."
            )
        self._recycle(handle, f"at {used:.0f} MB")

    def _check_envs(self, now: float) -> None:
        phases, since = self._rows.phase.copy(), self._rows.since.copy()
        allowed = self._allowed[phases]
        slow = (since > 0) & (now - since > np.minimum(allowed, _WARN_AFTER))
        # Seen twice, so that a run that was suspended and resumed is not taken for hung.
        before, self._suspects = self._suspects, {i: since[i] for i in slow.nonzero()[0].tolist()}
        for i, began in self._suspects.items():
            doing, option = DOING[phases[i]]
            if before.get(i) == began and now - began > allowed[i]:
                name = name_envs(self._workers.env_ids[i])
                what = f"{name} has been in {doing} for more than {allowed[i]:g} s"
                self._hung(self._workers.owners[i], what, option, [i])
            elif np.isinf(allowed[i]) and self._warned.get(i) != began:
                self._warned[i] = began
                logger.warning(f"Env {i} has been in {doing} for a minute. {option} would end it.")

    def _check_silence(self, now: float) -> None:
        """Find a worker that has jobs but runs none, such as one that was stopped."""
        away, self._checked_at = now - self._checked_at > 1.0, now  # busy elsewhere, or suspended
        running, rows = self._table.running(), self._rows
        for handle in self._workers.handles:
            option = "step_timeout" if handle.ready else "start_timeout"
            span, limit = handle.span, self._limits.timeouts[option]
            if away or not running[span].any() or rows.since[span].any():
                handle.heard_at = now
            elif limit and now - max(handle.heard_at, rows.finished_at[span].max()) > limit:
                what = f"Worker {handle.seat} has not started its jobs in {limit:g} s"
                if running[units := self._workers.units_of(handle)].any():  # not its successor's
                    self._hung(handle, what, option, units)

    def _hung(self, handle: Handle, what: str, option: str, units: list[int]) -> None:
        what = f"{what}. Raise {option} if that is normal."
        self.tasks.setdefault(handle, self._after_hang(handle, what, units))

    def _recycle(self, handle: Handle, why: str) -> None:
        self.tasks.setdefault(("recycle", handle), self._drain(handle, why))

    def blame(self, unit: int, what: str, raised: Raised) -> Task:
        ids, owner = self._workers.ids_of([unit]), self._workers.owners[unit]
        if owner not in self.tasks:  # else it is ending, and our dump signal may be the cause
            self._judge("exception", env_error(f"{name_envs(ids)} {what}", ids, raised), [unit])
            self._revive(unit, owner)
        yield from ()

    def check_rewards(self) -> None:
        table = self._table
        if 0 not in (usable := abs(self._rows.reward) < _MAX_REWARD).tobytes():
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
            self._moved.add(unit)
        self._revive(unit, self._workers.current[old.seat])
        if not self._workers.units_of(old):
            old.tell("close", 0.0)
        yield from ()

    def _drain(self, handle: Handle, why: str) -> Task:
        # Without units it is a successor that no env has reached yet.
        units = [] if handle.draining or handle in self.tasks else self._workers.units_of(handle)
        if units:
            handle.draining = True
            message = f"Recycling worker {handle.seat} {why}. Its envs move as their episodes end."
            logger.info(message)
            self._on_fault(Fault("recycle", self._workers.ids_of(units), message))
            handle.tell("switch_on", "draining")
            self._workers.start(handle.seat)
        yield from ()

    def _after_death(self, handle: Handle) -> Task:
        workers, rows = self._workers, self._rows
        yield from _until(lambda: handle.exit_code() is not None, 1.0)
        if not (units := workers.units_of(handle)) and handle.draining:
            workers.remove(handle)
            return
        busy = [unit for unit in units if rows.since[unit]]
        # Without units it is a successor that no env has reached yet.
        units = units or [unit for unit in workers.owners if unit in range(rows.size)[handle.span]]
        during = ", ".join(f"env {i} was in {DOING[rows.phase[i]][0]}" for i in busy)
        code, name = handle.exit_code(), name_envs(workers.ids_of(units)).lower()
        cure = "If nobody sent that, memory ran out: use fewer envs or raise the limit."
        error = WorkerDied(
            f"Worker {handle.seat} ({name}) {explain_exit(code)} while "
            f"{during or 'no env was running'}. {cure if code == -9 else ''}\n"
            f"{handle.last_words()}".strip(),
            workers.ids_of(busy or units),
        )
        yield from self._replace(handle, "death", error, busy or units)

    def _after_hang(self, handle: Handle, what: str, units: list[int]) -> Task:
        if handle.ready:
            yield from dump_stacks(handle)
        error = EnvHung(f"{what}\n{handle.last_words()}".strip(), self._workers.ids_of(units))
        yield from self._replace(handle, "hang", error, units)

    def _replace(self, handle: Handle, kind: str, error: EnvError, culprits: list[int]) -> Task:
        workers = self._workers
        if handle.helper is None:
            raise error  # a thread cannot be ended
        handle.helper.begin_kill()
        yield from _until(lambda: handle.exit_code() is not None, 5.0)  # it writes no more rows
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
            for record, allowed, how in (
                (self._strikes, self._limits.restarts, "in a row"),
                (self._unfinished, 3 * self._limits.restarts, "without finishing an episode"),
            ):
                record[unit] = [failures := record.get(unit, [0])[0] + 1, 0]
                if failures > allowed:
                    raise type(error)(
                        f"Env {unit} failed {failures} times {how}, so restarting does not help. "
                        f"Mend the cause, or raise max_restarts. The last time: {error}",
                        error.env_ids,
                    ) from error.__cause__
        logger.warning(f"{error}\nRestarting.")

    def _forgives(self, unit: int, error: EnvError) -> bool:
        if not (unit in self._resets and self._tries.get(unit)):
            return False
        self._tries[unit] -= 1
        if not self._tries[unit]:
            self._resets[unit], self._refused[unit] = pickled(([None], None), "options"), str(error)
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
            table.extras[i] = dict(takewhile(lambda step: abs(step[1][1]) < MAX_REWARD, traced))
        if unit in self._refused:
            table.extras[unit]["refused"] = self._refused[unit]
        reset = self._resets.get(unit)
        workers.post_jobs("reset" if reset else "step", {unit: reset})


def dump_stacks(handle: Handle) -> Task:
    """Add where the worker's threads are now to its last words."""
    if handle.helper is None:
        for frame in sys._current_frames().values():
            if handover.__file__ in (stack := "".join(traceback.format_stack(frame))):
                handle.dump += f"{stack}\n".encode()
    elif DUMP_SIGNAL is not None:
        handle.helper.signal(DUMP_SIGNAL)
        yield from _until(lambda: bool(handle.last_words()), 1.0)
        yield from _until(lambda: False, 0.05)  # for the rest of it


def _until(condition: Callable[[], bool], seconds: float) -> Task:
    deadline = monotonic() + seconds
    while not condition() and monotonic() < deadline:
        yield
