"""Run jobs one after another, hand each result to the parent, and wake it when it has enough.

`_job_kernel.c` has the same loop, where it could be compiled.
"""

from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol

import numpy as np

from plugrl_async._base.spaces import Tree
from plugrl_async._base.system import kernel_named
from plugrl_async.vector.shared.rows import Rows

Job = tuple[int, Callable[[Any], bool], Any]
"""An env's id, a method of its slot that returns whether there is a result, and the argument."""

_INSTANT = 1e-7


class Thread(Protocol):
    has_turn: bool
    env_id: int  # of its latest job


class JobLoop:
    def __init__(
        self,
        rows: Rows,
        tree: Tree,
        wake: Callable[[], None],
        report_fault: Callable[[int, BaseException], None],
    ) -> None:
        self._rows, self._wake, self._report_fault = rows, wake, report_fault
        self._cells: Any = [a.data for a in (rows.since, rows.seconds, rows.finished_at, rows.done)]
        self.kernel: Any = None
        if not tree.opaque and (compiled := kernel_named("vector.workers._job_kernel")):
            leaves = [(leaf.path, column.data) for leaf, column in zip(tree.leaves, rows.obs)]
            self.kernel = compiled.Kernel(rows, (*leaves,), np.ndarray)

    def run(self, thread: Thread, jobs: deque[Job], only_one: bool) -> float:
        """Until the thread loses its turn, or the engine closes. Returns the last job's seconds."""
        if self.kernel:
            return self.kernel.run(thread, jobs, only_one, self._wake, self._report_fault)
        since, seconds, finished_at, done = self._cells
        fence, slack, closing = self._rows.fence, self._rows.slack, self._rows.closing
        now = began = monotonic()
        while True:
            try:
                i, method, argument = jobs.popleft()
            except IndexError:
                break
            thread.env_id = i
            since[i] = began = now
            try:
                finished = method(argument)
            except BaseException as error:  # sys.exit() in an env is a fault too
                self._report_fault(i, error)
                finished = False
            now = monotonic()
            if finished:
                since[i], seconds[i], finished_at[i] = 0.0, now - began, now
                if fence:
                    fence()
                done[i] = True  # last: from here on the rows are the parent's
                if len(jobs) <= slack[0]:
                    self._wake_if_enough()
            if only_one or closing[0] or not (jobs and thread.has_turn):
                break
        return now - began

    def step_alone(
        self,
        commands: int,
        ticket: int,
        env_id: int,
        step: Callable[[Any], bool],
        regions: dict[int, np.ndarray],
    ) -> tuple[int, bytes]:
        """Step a worker's only env for as long as the commands are single steps. Needs the kernel.

        Many such workers take turns on a core, so each finds its caches cold. The general way
        from a command to a job would then cost as much as a cheap env does.

        Args:
            commands: The descriptor of the socket to read.
            ticket: The latest so far.
            regions: By the number of an action region, an array of just this env's action.

        Returns:
            The latest ticket, and the bytes that it has read but not acted on.
        """
        hooks = self._wake, self._report_fault
        return self.kernel.step_alone(commands, ticket, env_id, step, regions, *hooks)

    def finish(self, ids: np.ndarray, seconds: float) -> None:
        """For a job that has stepped several envs: what `run` does for one."""
        rows = self._rows
        # Envs are queued in the order of their finishing times. Those of one job get distinct
        # times, or the same ones would always come last and be skipped.
        rows.finished_at[ids] = monotonic() + np.arange(-len(ids), 0) * _INSTANT
        rows.seconds[ids] = seconds
        if rows.fence:
            rows.fence()
        rows.done[ids] = True
        if rows.slack[0] >= 0:
            self._wake_if_enough()

    def _wake_if_enough(self) -> None:
        if self._rows.enough_done():
            self._rows.slack[0] = -1  # one wake-up is enough
            self._wake()
