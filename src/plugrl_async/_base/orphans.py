"""Find what a dead helper has started, even in a session of its own. For Linux.

Each helper has a mark in its environment, which its descendants inherit.
"""

import mmap
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

from plugrl_async._base.system import memory_file

_mappings: list[mmap.mmap] = []


def new_mark() -> str:
    return os.urandom(8).hex()


def variable_of(mark: str) -> dict[str, str]:
    """With a name of its own, so that a helper's helpers have both marks."""
    return {f"PLUGRL_ASYNC_HELPER_{mark}": "1"}


def mark_fork(mark: str) -> None:
    """/proc shows only the environment with which a program was started.

    So a helper that is a fork also maps a file with the mark as its name, as its own forks will.
    """
    os.environ.update(variable_of(mark))
    if (descriptor := memory_file(mark)) is not None:
        os.ftruncate(descriptor, 1)
        _mappings.append(mmap.mmap(descriptor, 1))
        os.close(descriptor)


def kill_marked(mark: str) -> None:
    for pid in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        with suppress(OSError):
            if any(
                mark.encode() in Path("/proc", pid, x).read_bytes() for x in ("environ", "maps")
            ):
                os.kill(int(pid), signal.SIGKILL)
