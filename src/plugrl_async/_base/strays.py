"""Find what a dead helper has started, even in a session of its own. For Linux.

Each helper has a mark in its environment, which its descendants inherit.
"""

import ctypes
import os
import signal
import sys
from contextlib import suppress

FORK_VARIABLE = "PLUGRL_ASYNC_FORK"  # a template holds room in it for the mark of each fork


def new_mark() -> str:
    return os.urandom(8).hex()


def variable_of(mark: str) -> dict[str, str]:
    """With a name of its own, so that a helper's helpers have both marks."""
    return {f"PLUGRL_ASYNC_HELPER_{mark}": "1"}


def mark_fork(mark: str) -> None:
    """In place, because /proc shows only the environment with which a program was started."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    if len(os.environ.get(FORK_VARIABLE, "")) == len(mark):
        ctypes.memmove(getenv(FORK_VARIABLE.encode()), mark.encode(), len(mark))
    os.environ.update(variable_of(mark))


def kill_marked(mark: str) -> None:
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        with suppress(OSError), open(f"/proc/{name}/environ", "rb") as file:
            if mark.encode() in file.read():
                os.kill(int(name), signal.SIGKILL)
