"""Notice envs that raise, die, hang or leak, and either raise or bring them back.

A job is never lost: if its env goes away, the job is posted again to the env's next instance,
which answers with a restart marker or a reset, whichever is owed.
"""

import pickle
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import psutil
from gymnasium.vector import AutoresetMode
from loguru import logger

from plugrl_async._base.processes import explain_exit
from plugrl_async.errors import EnvError, EnvHung, WorkerDied
from plugrl_async.vector import layout
from plugrl_async.vector.launch import Handle
from plugrl_async.vector.source import Fault, fresh_seed

if TYPE_CHECKING:
    from plugrl_async.vector.pool import Pool

_DOING = {
    layout.STEPPING: ("step()", "step_timeout"),
    layout.RESETTING: ("reset()", "reset_timeout"),
    layout.BUILDING: ("its factory", "start_timeout"),
    layout.CALLING: ("a call", "reset_timeout"),
}
_HEALTHY_STEPS = 100  # these, or one whole episode, clear an env's record of failures
_WARN_AFTER = 60.0  # seconds, when there is no time limit
_NOTHING = pickle.dumps(None)


@dataclass(frozen=True)
class Limits:
    step: float | None
    reset: float | None
    start: float | None
    restarts: int
    recycle_episodes: int | None
    recycle_memory_mb: float | None


class Supervisor:
    def __init__(self, pool: "Pool", limits: Limits) -> None:
        self._pool: Pool = weakref.proxy(pool)
        self._table = pool.table
        self._limits = limits
        by_phase = (limits.step, limits.reset, limits.start, limits.reset)
        self._allowed = np.array([limit or np.inf for limit in by_phase])
        self._base_seeds: dict[int, int] = {}
        self._lives: dict[int, int] = {}
        self._strikes: dict[int, list[int]] = {}  # unit -> [failures in a row, good steps since]
        self._episodes: dict[Handle, int] = {}
        self._suspects: dict[int, float] = {}
        self._warned: dict[int, float] = {}
        self._seen: dict[Handle, int] = {}
        self._weigh_at = self._checked_at = 0.0
        self._moved: set[int] = set()  # envs whose pending result ends an episode elsewhere

    def seeded(self, seeds: dict[int, int | None]) -> None:
        for first, seed in seeds.items():
            if seed is not None:
                self._base_seeds[first], self._lives[first] = seed, 0

    def delivered(self, ids: np.ndarray) -> None:
        """Keep score. Returns at once unless there is a score to keep."""
        pool, rows = self._pool, self._table.rows
        if pool.resets:
            for i in ids.tolist():
                pool.resets.pop(i, None)
        if not (self._strikes or self._limits.recycle_episodes):
            return
        real = ids[rows.steps[ids] > 0]
        ended = set(real[rows.terminated[real] | rows.truncated[real]].tolist())
        for i in self._strikes.keys() & set(real.tolist()):
            self._strikes[i][1] += int(rows.steps[i])
            if i in ended or self._strikes[i][1] >= _HEALTHY_STEPS:
                del self._strikes[i]
        if self._limits.recycle_episodes:
            for i in ended:
                if i in self._moved:
                    self._moved.discard(i)
                    continue
                owner = pool.owners[i]
                self._episodes[owner] = self._episodes.get(owner, 0) + 1
                if self._episodes[owner] >= self._limits.recycle_episodes:
                    self._recycle(owner, f"after {self._episodes[owner]} episodes")

    def env_raised(self, first: int, phase: int, text: str) -> None:
        ids = self._ids([first])
        error = EnvError(f"{_name(ids)} raised in {_DOING[phase][0]}:\n{text}".strip(), ids)
        self._judge("exception", error, [first])
        self._revive(first, self._pool.owners[first])

    def env_left(self, handle: Handle, first: int) -> None:
        self._revive(first, self._pool.current[handle.seat])
        if "final_info" in self._table.extras.get(first, ()):
            self._moved.add(first)
        if not self._units(handle):
            handle.tell("close")

    def worker_died(self, handle: Handle) -> None:
        code = handle.helper.exit_code(1.0) if handle.helper else None
        self._pool.crew.read(handle)
        units = self._units(handle)
        if not units and handle.draining:
            self._dismiss(handle)
            return
        units = units or self._pool.seats[handle.seat]  # a successor that no env has reached yet
        rows = self._table.rows
        busy = [first for first in units if rows.since[first]]
        during = ", ".join(f"env {i} was in {_DOING[rows.phase[i]][0]}" for i in busy)
        cure = "If nobody sent that, memory ran out: use fewer envs or raise the limit."
        error = WorkerDied(
            f"Worker {handle.seat} ({_name(self._ids(units)).lower()}) {explain_exit(code)} while "
            f"{during or 'no env was running'}. {cure if code == -9 else ''}\n"
            f"{handle.last_words()}".strip(),
            self._ids(busy or units),
        )
        self._replace(handle, "death", error, busy or units)

    def check(self) -> None:
        pool, now = self._pool, time.monotonic()
        for handle in pool.crew.handles:
            if handle.helper is not None and handle.helper.exit_code() is not None:
                self.worker_died(handle)  # a child of its own may hold its socket open
        self._check_envs(now)
        self._check_silence(now)
        if self._limits.recycle_memory_mb and now >= self._weigh_at:
            self._weigh_at = now + 0.5
            for handle in list(pool.current):
                with suppress(psutil.Error):
                    assert handle.helper is not None
                    used = psutil.Process(handle.helper.pid).memory_info().rss / 1e6
                    if used > self._limits.recycle_memory_mb:
                        self._recycle(handle, f"at {used:.0f} MB")

    def _check_envs(self, now: float) -> None:
        rows = self._table.rows
        phases, since = rows.phase.copy(), rows.since.copy()
        ages = np.where(since > 0, now - since, 0)
        allowed = self._allowed[phases]
        # Seen twice, so that a run that was suspended and resumed is not taken for hung.
        before, self._suspects = self._suspects, {}
        for i in np.flatnonzero(ages > allowed).tolist():
            self._suspects[i] = since[i]
            if before.get(i) == since[i] == rows.since[i]:
                doing, option = _DOING[phases[i]]
                what = f"{_name(self._ids([i]))} has been in {doing} for more than {allowed[i]:g} s"
                self._hung(self._pool.owners[i], what, option, [i])
                return
        for i in np.flatnonzero((ages > _WARN_AFTER) & np.isinf(allowed)).tolist():
            if self._warned.get(i) != since[i]:
                self._warned[i] = since[i]
                doing, option = _DOING[phases[i]]
                logger.warning(f"Env {i} has been in {doing} for a minute. {option} would end it.")

    def _check_silence(self, now: float) -> None:
        """Find a worker that has jobs but runs none, such as one that was stopped."""
        if not (self._limits.step or self._limits.start):
            return
        away, self._checked_at = now - self._checked_at > 1.0, now  # busy elsewhere, or suspended
        running, busy = self._table.running(), self._table.rows.since > 0
        for handle in self._pool.crew.handles:
            mine = self._pool.hosted_by(handle)
            limit = self._limits.step if handle.ready else self._limits.start
            waiting = (running & mine).any() and not (busy & mine).any()
            if away or not waiting or self._seen.get(handle) != handle.frames_seen:
                self._seen[handle], handle.heard_at = handle.frames_seen, now
            elif limit and now - handle.heard_at > limit:
                option = "step_timeout" if handle.ready else "start_timeout"
                what = f"Worker {handle.seat} has not started its jobs in {limit:g} s"
                self._hung(handle, what, option, self._units(handle))

    def _hung(self, handle: Handle, what: str, option: str, units: list[int]) -> None:
        error = EnvHung(
            f"{what}. Raise {option} if that is normal.\n{handle.stacks()}".strip(),
            self._ids(units),
        )
        self._replace(handle, "hang", error, units)

    def _replace(self, handle: Handle, kind: str, error: EnvError, culprits: list[int]) -> None:
        pool = self._pool
        if handle.helper is None:
            raise error  # a thread cannot be ended
        handle.helper.kill()
        self._judge(kind, error, culprits)
        pool.crew.read(handle)
        successor = pool.hire(handle.seat) if pool.current[handle.seat] is handle else None
        self._dismiss(handle)
        for first in self._units(handle):
            self._revive(first, successor or pool.current[handle.seat])

    def _dismiss(self, handle: Handle) -> None:
        self._pool.crew.remove(handle)
        handle.end()
        self._episodes.pop(handle, None)
        self._seen.pop(handle, None)

    def _judge(self, kind: str, error: EnvError, culprits: list[int]) -> None:
        """Raise unless the culprits have another try."""
        if not self._pool.settings.restart:
            raise error
        self._pool.on_fault(Fault(kind, error.env_ids, str(error)))
        for first in culprits:
            failures = self._strikes.get(first, [0])[0] + 1
            self._strikes[first] = [failures, 0]
            if failures > self._limits.restarts:
                raise type(error)(
                    f"Env {first} failed {failures} times in a row, so restarting does not help. "
                    f"Mend the cause, or raise max_restarts. The last time: {error}",
                    error.env_ids,
                )
        logger.warning(f"{error}\nRestarting.")

    def _recycle(self, handle: Handle, why: str) -> None:
        if handle.draining or not self._units(handle):  # a successor that no env has reached yet
            return
        handle.draining = True
        message = f"Recycling worker {handle.seat} {why}. Its envs move as their episodes end."
        logger.info(message)
        self._pool.on_fault(Fault("recycle", self._ids(self._units(handle)), message))
        handle.tell("drain")
        self._pool.hire(handle.seat)

    def _revive(self, first: int, handle: Handle) -> None:
        """Give a unit to `handle`, to be rebuilt with a fresh seed, and post its job again."""
        pool, table = self._pool, self._table
        span = slice(first, first + pool.counts[first])
        rows = table.rows
        rows.since[first], rows.phase[first] = 0.0, layout.STEPPING
        running = bool(table.pending[first]) and first not in table.finished
        ended = table.ended[span]
        if table.pending[first] and not running and pool.mode is not AutoresetMode.SAME_STEP:
            ended = rows.terminated[span] | rows.truncated[span]
        life = self._lives[first] = self._lives.get(first, 0) + 1
        pool.assign(first, handle)
        handle.tell("adopt", first, fresh_seed(self._base_seeds.get(first), life), ended.copy())
        if first in pool.asked:
            pool.asked.discard(first)
            pool.replies[first] = (False, "It was restarted during the call. Call again.")
        if not running:
            return
        extras = table.extras.get(first, {})
        extras.pop("info", None)
        if first in pool.resets:
            pool.post_jobs("reset", {first: pool.resets[first]})
        elif "final_info" in extras and pool.heads is None:
            pool.post_jobs("reopen", {first: _NOTHING})
        else:
            for i in range(span.start, span.stop):
                trace = table.extras.pop(i, {}).get("trace")
                if trace:
                    table.extras[i] = {"trace": trace}
            pool.post_jobs("step", {first: _NOTHING})

    def _units(self, handle: Handle) -> list[int]:
        return [first for first, owner in self._pool.owners.items() if owner is handle]

    def _ids(self, units: list[int]) -> tuple[int, ...]:
        return tuple(i for u in units for i in range(u, u + self._pool.counts[u]))


def _name(ids: tuple[int, ...]) -> str:
    if len(ids) == 1:
        return f"Env {ids[0]}"
    if ids[-1] - ids[0] == len(ids) - 1:
        return f"Envs {ids[0]} to {ids[-1]}"
    return f"Envs {list(ids)}"
