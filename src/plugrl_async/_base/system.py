"""What this machine offers: cores, memory, descriptors and an event loop."""

import ctypes
import math
import os
import sys
import time
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from plugrl_async._base.limits import CGROUPS, MEMBERSHIP, cgroup_folders, own_limit

T = TypeVar("T")


def tuned() -> bool:
    """Whether to use Linux's own calls. PLUGRL_ASYNC_PORTABLE=1 takes the other systems' path."""
    return sys.platform == "linux" and os.environ.get("PLUGRL_ASYNC_PORTABLE") != "1"


def kernel_named(name: str) -> Any:
    """One of the engine's compiled modules, or None where its plain Python has to do."""
    try:
        return import_module(f"plugrl_async.{name}") if tuned() else None
    except ImportError:  # it was installed without a compiler
        return None


def memory_file(name: str) -> int | None:
    """The descriptor of a new memfd, or None where there are none."""
    if not tuned():
        return None
    # From the C library, because conda's builds of Python lack `os.memfd_create`.
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    close_on_exec = 1
    descriptor = -1 if create is None else create(name.encode(), close_on_exec)
    return descriptor if descriptor >= 0 else None


@contextmanager
def byte_locked(descriptor: int, place: int) -> Iterator[None]:
    """A lock between processes, on one byte of a file. It is freed if its holder dies."""
    import fcntl

    fcntl.lockf(descriptor, fcntl.LOCK_EX, 1, place)
    try:
        yield
    finally:
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, place)


def usable_cores() -> int:
    """The cores this process may really use, given its affinity and cgroup quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.ceil(min(cores or 1, cgroup_quota())))


def cgroup_quota(root: Path = CGROUPS, membership: Path = MEMBERSHIP) -> float:
    """The tightest CPU quota, in cores, of this process's cgroup and those above it."""
    quota = math.inf
    for folder in cgroup_folders("cpu", root, membership):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # no such file, or "max"
                limit, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                if limit > 0:
                    quota = min(quota, limit / period)
    return quota


def free_descriptors() -> float:
    """How many more files this process may open."""
    allowed = own_limit("RLIMIT_NOFILE")
    return allowed if allowed == math.inf else allowed - len(os.listdir("/dev/fd"))


def allow_descriptors(more: int) -> None:
    """Raise this process's limit on open files, as far as it may."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = math.inf if hard == resource.RLIM_INFINITY else hard
        if soft != resource.RLIM_INFINITY:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (int(min(soft + more, most)), hard))


def tree_memory(pid: int | None = None) -> int:
    """Bytes used by a process and its descendants: PSS on Linux, RSS elsewhere."""
    import psutil

    total = 0
    with suppress(psutil.Error):
        top = psutil.Process(pid)
        for process in (top, *top.children(recursive=True)):
            with suppress(psutil.Error):
                linux = sys.platform == "linux"
                total += process.memory_full_info().pss if linux else process.memory_info().rss
    return total


def private_memory(pid: int) -> int:
    """Bytes that a process has written to, and so shares with no other. 0 if that is unknown."""
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
            if line.startswith("Private_Dirty:"):
                return 1024 * int(line.split()[1])
    return 0


def run_loop(main: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on uvloop, or where that is missing on a loop that can watch sockets."""
    import asyncio

    if _loop_is_running():
        return _run_in_thread(main)
    factory: Any = asyncio.SelectorEventLoop
    if sys.platform != "win32":
        from uvloop import new_event_loop as factory
    with asyncio.Runner(loop_factory=factory) as runner:
        return runner.run(main)


def _loop_is_running() -> bool:
    import asyncio

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _run_in_thread(main: Coroutine[Any, Any, T]) -> T:
    """For a thread that runs a loop already, as a notebook's does. Ctrl-C cancels `main`."""
    import asyncio
    from concurrent.futures import Future, ThreadPoolExecutor, wait

    interrupted: Future[None] = Future()

    async def until_interrupted() -> T:
        task = asyncio.ensure_future(main)
        asyncio.wrap_future(interrupted).add_done_callback(task.cancel)
        return await task

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(run_loop, until_interrupted())
        try:
            while not running.done():
                # A signal may be delivered to another thread, and would then not end an unlimited
                # wait here. So we wake regularly to run its handler.
                wait([running], 0.1)
            return running.result()
        finally:
            if not running.done():
                interrupted.cancel()


def process_age() -> float:
    """Seconds since this process started, its imports included."""
    import psutil

    if sys.platform == "linux":  # psutil's start time is off by up to a second there
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.time() - psutil.Process().create_time()


def keep_large_buffers() -> None:
    """Have glibc reuse freed megabyte buffers, instead of mapping and faulting them in anew.

    Every message of images passes through several. Only for processes that are wholly ours.
    """
    if tuned():
        trim_threshold, mmap_threshold = -1, -3
        with suppress(OSError, AttributeError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(mmap_threshold, 32 << 20)
            mallopt(trim_threshold, 128 << 20)
