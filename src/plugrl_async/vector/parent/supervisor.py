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
from plugrl_async.vector.delivery import Delivery
from plugrl_async.vector.drop_in.exceptions import env_error
from plugrl_async.vector.options import TIMEOUTS
from plugrl_async.vector.parent.failures import Failures
from plugrl_async.vector.parent.handle import Handle
from plugrl_async.vector.parent.health import Hang, HangFinder, Task, death_of, dump_stacks, until
from plugrl_async.vector.parent.recycling import Recycler
from plugrl_async.vector.parent.workers import Workers, name_envs
from plugrl_async.vector.shared.raised import Raised
from plugrl_async.vector.shared.rows import DOING, STEPPING
from plugrl_async.vector.shared.settings import Settings
from plugrl_async.vector.source import Fault, FaultKind, Tap, fresh_seed, usable_rewards
from plugrl_async.vector.table import Table


class Supervisor(Tap):
    def __init__(
        self,
        workers: Workers,
        table: Table,
        settings: Settings,
        on_fault: Callable[[Fault], None],
        on_revived: Callable[[int], None],
        on_reply: Callable[..., None],
    ) -> None:
        self.tasks: dict[Any, Task] = {}  # at most one for an env key, and one for a worker
        self._workers, self._table, self._rows, self._limits = workers, table, table.rows, settings
        self._on_fault, self._on_revived, self._on_reply = on_fault, on_revived, on_reply
        self._resets: dict[int, Any] = {}  # the argument of each env's pending reset job
        self.forgives_resets = False
        self._tries: dict[int, int] = {}  # that such a job has left, if its arguments may be wrong
        self._refused: dict[int, str] = {}  # why it has lost them
        self._seeds: dict[int, tuple[int | None, int]] = {}  # each env's seed, and rebuilds since
        timeouts = {name: getattr(settings.options, name) for name in TIMEOUTS}
        self._hangs = HangFinder(workers, table, timeouts)
        self._failures = Failures(settings.restarts or 0)
        self._recycler = Recycler(workers, settings, self.tasks, on_fault)

    def resetting(self, jobs: dict[int, Any], seeds: Sequence[int | None], options: Any) -> None:
        self._resets |= jobs
        self._tries = {env_key: n for env_key, n in self._tries.items() if env_key not in jobs}
        if self.forgives_resets:
            given = [u for u in jobs if seeds[u] is not None or options[u] is not None]
            self._tries |= dict.fromkeys(given, 2 if self._limits.restarts else 1)
        self._seeds |= {
            env_key: (seeds[env_key], 0) for env_key in jobs if seeds[env_key] is not None
        }

    def delivered(self, delivery: Delivery) -> None:
        """Keep score. Returns at once unless there is a score to keep."""
        if self._resets:
            self._resets = {i: job for i, job in self._resets.items() if not delivery.mask[i]}
            self._refused = {i: why for i, why in self._refused.items() if i in self._resets}
        if not (self._failures.unfinished or self._limits.options.recycle_episodes):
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

    def blame(self, env_key: int, what: str, raised: Raised) -> Task:
        ids, owner = self._workers.ids_of([env_key]), self._workers.owners[env_key]
        # If the worker has a task, we are already ending it. The signal with which we asked for its
        # stacks may then be what made the env raise.
        if owner not in self.tasks:
            self._judge(
                FaultKind.EXCEPTION, env_error(f"{name_envs(ids)} {what}", ids, raised), [env_key]
            )
            self._revive(env_key, owner)
        yield from ()

    def check_rewards(self) -> None:
        table = self._table
        if 0 not in (usable := usable_rewards(self._rows.reward)).tobytes():
            return
        for i in np.flatnonzero(table.finished & ~usable).tolist():
            env_key = table.env_key_of(i)
            what = "returned a reward that is NaN or infinite. Mend the env"
            self.tasks.setdefault(env_key, self.reject(env_key, what, "", EnvError))

    def reject(self, env_key: int, what: str, text: str, error: type[EnvError]) -> Task:
        """Take a result back, once its worker has let go of the rows."""
        while not self._table.finished[env_key]:
            yield
        ids = self._workers.env_ids[env_key]
        if self._limits.restarts is None:
            raise error(f"{name_envs(ids)} {what}:\n{text}".strip(":\n"), tuple(ids))
        self._rows.flags[:, ids] = False
        self._table.finished[ids] = False
        yield from self.blame(env_key, what, Raised(text))

    def move(self, env_key: int) -> Task:
        old = self._workers.owners[env_key]
        if self._holds_ending(env_key):
            self._recycler.moved.add(env_key)
        self._revive(env_key, self._workers.current[old.worker_index])
        if not self._workers.env_keys_of(old):
            old.tell("close", 0.0)
        yield from ()

    def _after_death(self, handle: Handle) -> Task:
        workers, rows = self._workers, self._rows
        yield from until(lambda: handle.exit_code() is not None, 1.0)
        if not (env_keys := workers.env_keys_of(handle)) and handle.draining:
            workers.remove(handle)
            return
        busy = [env_key for env_key in env_keys if rows.since[env_key]]
        # A worker without envs is a successor that no env has moved to yet.
        env_keys = env_keys or [
            env_key for env_key in workers.owners if env_key in range(rows.size)[handle.span]
        ]
        during = ", ".join(f"env {i} was in {DOING[rows.phase[i]][0]}" for i in busy)
        name = f"Worker {handle.worker_index} ({name_envs(workers.ids_of(env_keys)).lower()})"
        error = death_of(
            handle, name, during or "no env was running", workers.ids_of(busy or env_keys)
        )
        yield from self._replace(handle, FaultKind.DEATH, error, busy or env_keys)

    def _after_hang(self, hang: Hang) -> Task:
        if hang.handle.ready:
            yield from dump_stacks(hang.handle)
        error = hang.error(self._workers.ids_of(hang.env_keys))
        yield from self._replace(hang.handle, FaultKind.HANG, error, hang.env_keys)

    def _replace(
        self, handle: Handle, kind: FaultKind, error: EnvError, culprits: list[int]
    ) -> Task:
        workers = self._workers
        if handle.helper is None:
            # A worker that is a thread cannot be killed and replaced, so its hang ends the engine.
            raise error
        handle.helper.begin_kill()
        yield from until(lambda: handle.exit_code() is not None, 5.0)  # it writes no more rows
        self._judge(kind, error, culprits)
        handle.read(self._on_reply)
        if workers.current[handle.worker_index] is handle:
            workers.start(handle.worker_index)
        workers.remove(handle)
        for env_key in workers.env_keys_of(handle):
            self._revive(env_key, workers.current[handle.worker_index])

    def _judge(self, kind: FaultKind, error: EnvError, culprits: list[int]) -> None:
        """Raise unless the culprits have another try."""
        if not (
            culprits := [env_key for env_key in culprits if not self._forgives(env_key, error)]
        ):
            return
        if self._limits.restarts is None:
            raise error
        self._on_fault(Fault(kind, error.env_ids, str(error)))
        for env_key in culprits:
            self._failures.add(env_key, error)
        logger.warning(f"{error}\nRestarting.")

    def _forgives(self, env_key: int, error: EnvError) -> bool:
        if not (env_key in self._resets and self._tries.get(env_key)):
            return False
        self._tries[env_key] -= 1
        if not self._tries[env_key]:
            self._resets[env_key] = self._workers.pickled(([None], None), "options")
            self._refused[env_key] = str(error)
        logger.warning(str(error))
        return True

    def _holds_ending(self, env_key: int) -> bool:
        """Whether a job recorded an episode's last step before it was cut short in the reset."""
        terminated, truncated, _, restarted, _ = self._rows.flags[:, env_key]
        single = self._table.same_step and self._table.block_starts is None
        return single and (terminated or truncated) and not restarted

    def _revive(self, env_key: int, handle: Handle) -> None:
        """Give an env to `handle`, to be rebuilt with a fresh seed, and post its job again."""
        workers, table, rows = self._workers, self._table, self._rows
        ids = workers.env_ids[env_key]
        rows.since[env_key], rows.phase[env_key] = 0.0, STEPPING
        ended = table.ended[ids]
        if rows.done[env_key] and not table.same_step:
            ended = rows.terminated[ids] | rows.truncated[ids]
        base, life = self._seeds.get(env_key, (None, 0))
        self._seeds[env_key], workers.owners[env_key] = (base, life + 1), handle
        handle.tell("adopt", env_key, fresh_seed(base, life + 1), ended)
        self._on_revived(env_key)
        if rows.done[env_key] or not table.pending[env_key]:
            return
        self.tasks.pop(env_key, None)  # whatever else was wrong with this job
        if self._holds_ending(env_key):
            table.extras.get(env_key, {}).pop("info", None)
            workers.post_jobs("reopen", {env_key: None})
            return
        rows.flags[:, ids] = False
        for i in ids:
            traced = [(k, v) for k, v in table.extras.get(i, {}).items() if k[0] == "trace"]
            table.extras[i] = dict(takewhile(lambda step: usable_rewards(step[1][1]), traced))
        if env_key in self._refused:
            table.extras[env_key]["refused"] = self._refused[env_key]
        reset = self._resets.get(env_key)
        workers.post_jobs("reset" if reset else "step", {env_key: reset})
