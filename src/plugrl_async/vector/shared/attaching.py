"""Pickle handles to what processes share, so that a worker reaches the same thing."""

import mmap
import os
import sys
from typing import Any

import numpy as np


def reduce_shared(value: Any) -> Any:
    """None for any other value."""
    if _is(value, "managers", "BaseProxy"):
        # Its manager may have a password of its own, which it hands only to a starting process.
        rebuild, (kind, token, serializer, options) = value.__reduce__()
        key = bytes(value._authkey)  # noqa: SLF001
        return rebuild, (kind, token, serializer, options | {"authkey": key})
    if _is(value, "shared_memory", "SharedMemory"):
        return _attach, (value.name,)
    if _is(value, "connection", "Connection"):  # it would arrive as a number, of another file
        raise TypeError("the end of a multiprocessing pipe can only be inherited")
    # What was written in mode "c" is not in the file.
    if type(value) is np.memmap and isinstance(value.base, mmap.mmap) and value.mode != "c":
        mode, order = "r" if value.mode == "r" else "r+", "F" if np.isfortran(value) else "C"
        if value.filename and os.path.exists(value.filename):
            return np.memmap, (value.filename, value.dtype, mode, value.offset, value.shape, order)
    return None


def _is(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(f"multiprocessing.{module}"), name, ()))


def _attach(name: str) -> Any:
    """Untracked, or the memory would be deleted when this worker ends."""
    from multiprocessing import resource_tracker, shared_memory

    if sys.version_info >= (3, 13):
        return shared_memory.SharedMemory(name, track=False)
    register, resource_tracker.register = resource_tracker.register, lambda name, rtype: None
    try:
        return shared_memory.SharedMemory(name)
    finally:
        resource_tracker.register = register
