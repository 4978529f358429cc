"""What a test may not leave behind: processes, orphans among them, and descriptors."""

import gc
import os
import secrets
import time
from contextlib import contextmanager, suppress

import psutil

MARK = "PLUGRL_TEST_MARK"  # in the environment of whatever a test starts, however it was orphaned


def living(processes):
    alive = []
    for process in processes:
        with suppress(psutil.Error):
            helper_of_a_start_method = "multiprocess." in " ".join(process.cmdline())
            if process.status() != psutil.STATUS_ZOMBIE and not helper_of_a_start_method:
                alive.append(process)
    return alive


def _started(mark, older):
    found = []
    for pid in set(psutil.pids()) - older:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.ppid() == os.getpid() or process.environ().get(MARK) == mark:
                found.append(process)
    return living(found)


def _descriptors():
    """What each open descriptor leads to. Sockets and pipes have a number that is never reused."""
    found = set()
    for fd in os.listdir("/dev/fd"):
        with suppress(OSError):
            found.add((fd, os.readlink(f"/dev/fd/{fd}")))
    return found


@contextmanager
def nothing_left(seconds=10, descriptors=True):
    mark, older, held = secrets.token_hex(8), set(psutil.pids()), _descriptors()
    outer, os.environ[MARK] = os.environ.get(MARK, ""), mark
    yield
    os.environ[MARK], deadline = outer, time.monotonic() + seconds
    while left := [*_started(mark, older), *(_descriptors() - held if descriptors else ())]:
        if time.monotonic() > deadline:
            for process in _started(mark, older):
                process.kill()
            raise AssertionError(f"Left behind: {left}")
        gc.collect()
        time.sleep(0.02)
