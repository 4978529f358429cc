"""What a fork of the user's own process needs, so that it neither hangs nor shares connections."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def without_thread_pools() -> Iterator[None]:
    """Fork in here. A child would wait for ever for the threads of OpenCV's pool."""
    cv2 = sys.modules.get("cv2")
    if cv2 is None:
        yield
        return
    threads = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        cv2.setNumThreads(threads)


def begin_fork() -> None:
    from threadpoolctl import threadpool_limits

    # OpenMP hangs in a child that asks for the threads which its parent had.
    threadpool_limits(1, user_api="openmp")
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)
    if util := _multiprocessing():  # gives inherited queues and proxies their own connections
        util._finalizer_registry.clear()  # noqa: SLF001
        util._run_after_forkers()  # noqa: SLF001


def end_fork() -> None:
    """Send what was put in `multiprocessing` queues."""
    if util := _multiprocessing():
        util._run_finalizers()  # noqa: SLF001


def _multiprocessing() -> Any:
    return sys.modules.get("multiprocessing.util")
