"""The first thing a worker process runs. It sets thread limits before NumPy loads."""

import faulthandler
import os
import pickle
import socket
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

from plugrl_async._base.forks import begin_fork, limit_inherited_pools
from plugrl_async.vector.shared.messages import DUMP_SIGNAL
from plugrl_async.vector.workers.inbox import Inbox

_THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)


_is_preloaded = False


def main(
    commands: socket.socket, replies: Any, waker: Any, arena_path: str | None, inherited: Any
) -> None:
    """`inherited` is an `Inheritance` in a fork of the program, and else None."""
    if not _is_preloaded:
        preload(inherited)
    if inherited is not None:
        begin_fork()
    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = _refuse_breakpoint
    with suppress(OSError, AttributeError):
        # A worker that wakes must not take the core from a parent that has others to wake.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    commands.setblocking(True)
    faulthandler.enable(commands.fileno())
    if DUMP_SIGNAL is not None:
        faulthandler.register(DUMP_SIGNAL, commands.fileno())

    from plugrl_async._base.memory import Arena
    from plugrl_async.vector.shared import messages
    from plugrl_async.vector.workers.commands import Worker
    from plugrl_async.vector.workers.factories import Factories
    from plugrl_async.vector.workers.outbox import Outbox

    if arena_path is None:
        arena = Arena(socket.recv_fds(commands, 1, 1)[1][0])
        os.set_inheritable(arena.fd, False)
    else:
        arena = Arena.open(arena_path)
    inbox, outbox = Inbox(commands), Outbox(replies, waker)
    settings, setup, logs, data, copies = pickle.loads(inbox.read()[-1])
    if inherited is None:
        setup.apply()
    else:
        messages.share_with_parent(inherited.common)
        logs.drop_inherited_handlers()
    factories = Factories(arena, outbox, logs, data, inherited).of(copies)
    Worker(inbox, outbox, arena, settings, factories).run()


def preload(inherited: Any) -> None:
    """What a template does once, for all the workers that are forked from it."""
    global _is_preloaded
    _is_preloaded = True
    if inherited is not None:
        limit_inherited_pools()
    _limit_threads()
    for module in ("workers.commands", "shared.setup"):
        import_module(f"plugrl_async.vector.{module}")


def _limit_threads() -> None:
    unset = [name for name in _THREAD_LIMITS if name not in os.environ]
    # BLAS libraries fall back on OMP_NUM_THREADS, so a user who set that has set them all.
    for name in unset if "OMP_NUM_THREADS" in unset else {"OPENCV_FOR_THREADS_NUM"} & {*unset}:
        os.environ[name] = "1"
    if "numpy" in sys.modules and {"OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"} <= {*unset}:
        from threadpoolctl import threadpool_limits

        # With fork or spawn, these libraries were loaded before we could set their variables.
        threadpool_limits(1)
    if "cv2" in sys.modules and "OPENCV_FOR_THREADS_NUM" in unset:
        sys.modules["cv2"].setNumThreads(1)


def _refuse_breakpoint(*_: Any, **__: Any) -> None:
    from plugrl_async.vector.shared.raised import DEBUG_HINT

    raise RuntimeError(f"The env reached a breakpoint(). {DEBUG_HINT}")
