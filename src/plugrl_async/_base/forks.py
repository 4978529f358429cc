"""Fork the user's own process, so that the child neither hangs nor holds our connections open."""

import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from plugrl_async._base.streams import flush_streams, reopen_streams

_own_sockets: dict[int, int] = {}  # the inode of each, by its descriptor


class ForkedProcess:
    """Runs `work` in a fork. It has the members of a `multiprocessing.Process` that we use.

    That class cannot be used, because it refuses to start from a pool's worker.
    """

    def __init__(self, work: Callable[[], None]) -> None:
        self.exitcode: int | None = None
        flush_streams()
        with _without_opencv_threads(), ignoring_threads():
            self.pid = os.fork()
        if not self.pid:
            run_to_exit(_leave_parent, work)

    def join(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while self.exitcode is None:
            try:
                ended, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # the program has collected it, or ignores SIGCHLD
                ended, status = self.pid, 0
            if ended:
                self.exitcode = os.waitstatus_to_exitcode(status)
            elif time.monotonic() >= deadline:
                return
            else:
                time.sleep(0.001)

    def close(self) -> None:
        """It holds nothing."""


@contextmanager
def ignoring_threads() -> Iterator[None]:
    """Python and JAX warn of a fork beside any thread, even where the child has no use for it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fork")
        yield


def run_to_exit(*steps: Callable[[], None]) -> None:
    """In a fork, which must never return into its parent's code."""
    try:
        for step in steps:
            step()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def keep_from_forks(sock: Any) -> None:
    """A fork that held this socket would keep its port or connection open after we close it."""
    with suppress(OSError):
        _own_sockets[sock.fileno()] = os.fstat(sock.fileno()).st_ino


def _leave_parent() -> None:
    reopen_streams()
    for descriptor, inode in _own_sockets.items():
        with suppress(OSError):
            # The socket may have been closed since, and its number given to another file.
            if os.fstat(descriptor).st_ino == inode:
                os.dup2(0, descriptor, inheritable=False)  # /dev/null, which keeps the number taken


@contextmanager
def _without_opencv_threads() -> Iterator[None]:
    """A child would wait for ever for the threads of OpenCV's pool."""
    cv2, parent = sys.modules.get("cv2"), os.getpid()
    if cv2 is None:
        yield
        return
    threads = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        if os.getpid() == parent:
            cv2.setNumThreads(threads)


def limit_inherited_pools() -> None:
    """OpenMP hangs in a child that asks for the threads which its parent had."""
    from threadpoolctl import threadpool_limits

    threadpool_limits(1, user_api="openmp")
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)


def begin_fork() -> None:
    """Give inherited `multiprocessing` queues and proxies their own connections."""
    if util := _multiprocessing():
        util._finalizer_registry.clear()  # noqa: SLF001
        util._run_after_forkers()  # noqa: SLF001


def end_fork() -> None:
    """Send what was put in `multiprocessing` queues."""
    if util := _multiprocessing():
        util._run_finalizers()  # noqa: SLF001


def _multiprocessing() -> Any:
    return sys.modules.get("multiprocessing.util")
