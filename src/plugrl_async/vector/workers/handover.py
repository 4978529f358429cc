"""Work through a worker's jobs, passing the queue to another thread when one job overruns.

Invariant: only the thread whose turn it is takes from the queue, and reads commands once that is
empty. A thread that loses its turn finishes its job and waits. Two threads never hold the same
env, because the parent posts no job for an env until its last one is done.
"""

import threading
from collections import deque
from collections.abc import Callable
from contextvars import copy_context
from queue import SimpleQueue
from time import monotonic, sleep
from typing import Any, Protocol

from plugrl_async.vector.shared.rows import CALLING, Rows, usual_step
from plugrl_async.vector.workers.job_loop import Job, JobLoop

MAX_THREADS = 64
_OVERRUN = 2.5  # times the usual step
_FIRST_PATIENCE = 0.5  # before any step has been timed
_MIN_PATIENCE = 0.003
_ALERT_FOR = 5.0  # seconds after a straggler, in which the two values below hold instead
_ALERT_OVERRUN, _ALERT_PATIENCE = 1.5, 0.0003
_SHORT_PAUSE, _LONG_PAUSE = 0.001, 0.01  # between looks at the running job
_LEARN_EVERY = 0.1


class Owner(Protocol):
    def read_command(self) -> None: ...
    def inspect(self) -> None: ...


def start_thread(work: Callable[..., None], *arguments: Any) -> threading.Thread:
    """It has this thread's context variables, which hold such settings as `np.seterr`."""
    thread = threading.Thread(target=copy_context().run, args=(work, *arguments), daemon=True)
    thread.start()
    return thread


class _Thread:
    def __init__(self) -> None:
        self.working = self.has_turn = False
        self.env_id = 0
        self.wake: SimpleQueue[None] = SimpleQueue()


class JobRunner:
    def __init__(
        self, owner: Owner, loop: JobLoop, rows: Rows, span: slice, handover: bool
    ) -> None:
        self.queue: deque[Job] = deque()
        self.main_only: deque[Job] = deque()  # for the thread that builds and closes the envs
        self.handover = handover  # may be turned off later
        self._owner, self._loop, self._rows, self._span = owner, loop, rows, span
        self._lock = threading.Lock()  # guards the turn, and each thread's `working`
        self._turn = self._main = _Thread()
        self._main.has_turn, self._threads = True, [self._main]
        self._closed = False
        self._usual = self._alert_until = self._learn_at = 0.0
        self._patience = _FIRST_PATIENCE
        self._busy = threading.Event()  # while it is clear, the watcher sleeps for good
        if handover:
            start_thread(self._watch)

    def serve(self, me: _Thread | None = None) -> None:
        """Until `close`. The main thread gives no argument."""
        main = self._main
        me = me or main
        while not self._closed:
            with self._lock:
                if me is self._turn is not main and not (main.working and self.handover):
                    self._give_turn(main)
                jobs = self.main_only if me is main and self.main_only else self.queue
                my_turn = me.has_turn
                me.working = bool(jobs) and (my_turn or jobs is self.main_only)
            if me.working:
                if not self._busy.is_set():
                    self._busy.set()
                self._work(me, jobs)
            elif my_turn:
                self._owner.read_command()
            else:
                me.wake.get()
        me.working = False

    def run_queued(self) -> None:
        """Instead of `serve`, where there is only one thread."""
        self._work(self._main, self.queue)

    def close(self, deadline: float) -> tuple[set[int], bool]:
        """Wait for the jobs that run. Returns the envs that are left, and if main has one."""
        self._closed = True
        self._drop_jobs()
        self._busy.set()
        for thread in self._threads:
            thread.wake.put(None)
        while (busy := [t for t in self._threads if t.working]) and monotonic() < deadline:
            sleep(0.005)
        return {thread.env_id for thread in busy}, self._main in busy

    def _work(self, me: _Thread, jobs: deque[Job]) -> None:
        any_turn, took = jobs is self.main_only, 0.0
        while jobs and (me.has_turn or any_turn):
            if self._rows.closing[0]:
                self._drop_jobs()
            if (untimed := self.handover and not self._usual) and self._learn(monotonic()):
                self._owner.inspect()  # an env may make its GL context in its first step
            took = self._loop.run(me, jobs, untimed)
        if not me.has_turn and took > 3 * max(_MIN_PATIENCE, _OVERRUN * self._usual):
            self._alert_until = monotonic() + _ALERT_FOR

    def _learn(self, now: float) -> float:
        """The usual step, from each env's latest."""
        steps, seconds = self._rows.steps[self._span].tolist(), self._rows.seconds[self._span]
        if times := [t / n for t, n in zip(seconds.tolist(), steps) if t and n]:
            self._usual, self._learn_at = usual_step(times, self._usual), now + _LEARN_EVERY
            self._patience = max(_MIN_PATIENCE, _OVERRUN * self._usual)
            if now < self._alert_until:
                self._patience = max(_ALERT_PATIENCE, _ALERT_OVERRUN * self._usual)
        return self._usual

    def _drop_jobs(self) -> None:
        self.queue.clear()
        self.main_only.clear()

    def _watch(self) -> None:
        """Look at the running job now and then.

        Beside envs that hold the GIL, a look comes late, because it waits for that. This costs
        nothing, and ends the moment an env blocks. Looks that come on time must be rarer, and
        rarer still while there are no stragglers.
        """
        due = handed_at = 0.0
        while not self._closed and self._busy.wait():
            with self._lock:
                i, now, left = self._turn.env_id, monotonic(), self._patience
                if self._closed or not self.handover:
                    return
                if self._usual and now >= self._learn_at:
                    self._learn(now)
                if not self._turn.working:
                    self._busy.clear()
                # The parent does not wait for a `done` flag after a call. So this env's next job
                # may be in the queue already, and must not run at the same time.
                elif (began := self._rows.since[i]) and self._rows.phase[i] != CALLING:
                    if began + left > now:
                        left += began - now
                    else:
                        self._hand_over()
                        handed_at = now
            shortest = 0.0 if now > due + _ALERT_PATIENCE else _SHORT_PAUSE
            if now > handed_at + _ALERT_FOR:
                shortest = _LONG_PAUSE
            due = now + min(max(left, shortest), _LONG_PAUSE)
            sleep(due - now)

    def _hand_over(self) -> None:
        spare = next((thread for thread in self._threads if not thread.working), None)
        if spare is None and len(self._threads) < MAX_THREADS:
            self._threads.append(spare := _Thread())
            start_thread(self.serve, spare)
        if spare is not None:
            self._patience *= 1 if self._usual else 2  # perhaps every step takes this long
            self._give_turn(spare)

    def _give_turn(self, thread: _Thread) -> None:
        self._turn.has_turn = False
        self._turn, thread.has_turn = thread, True
        thread.wake.put(None)
