"""Keep what becomes of stdout and stderr from harming a run."""

import io
import os
import sys
from contextlib import suppress
from typing import Any

_replaced: list[Any] = []  # kept, because a stream that is freed closes its descriptor


class _Forgiving(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data) or len(data)  # None if it would block
        except OSError:  # its reader has gone, or its disk is full
            return len(data)


def open_missing_streams() -> None:
    """Or the next file that is opened gets the number of stderr, and all that is printed."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        try:
            os.fstat(number)
        except OSError:
            # A new descriptor gets the lowest free number, which is that of the closed stream.
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115


def forgive_streams() -> None:
    """From now on, what cannot be printed is dropped."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not None and stream is getattr(sys, f"__{name}__") and os.name == "posix":
            raw = io.BufferedWriter(_Forgiving(stream.fileno(), "w", closefd=False))
            lines = stream.line_buffering or stream.write_through
            setattr(
                sys, name, io.TextIOWrapper(raw, stream.encoding, "backslashreplace", None, lines)
            )


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def reopen_streams() -> None:
    """For a fork: read nothing, and print to stderr.

    The parent's stream objects may be locked by a thread that the fork lacks, or be a notebook's.
    """
    _replaced.extend([sys.stdin, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__])
    os.dup2(os.open(os.devnull, os.O_RDWR), 0)
    os.dup2(2, 1)
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        mode = "w" if number else "r"
        stream = open(number, mode, buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
