"""One growing file that the parent and all workers map.

On Linux it is a memfd: it has no name, cannot outlive its users, and does not count against
/dev/shm. Elsewhere it is a temporary file. Space is reserved up front, so a shortage is an error
at once and never a SIGBUS later.
"""

import math
import mmap
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from plugrl_async._base.limits import free_memory
from plugrl_async._base.system import memory_file
from plugrl_async.errors import ConfigError

Field = tuple[tuple[int, ...], str]  # shape and dtype
_CACHE_LINE = 64
_BINARY = getattr(os, "O_BINARY", 0) | getattr(os, "O_TEMPORARY", 0)


class Region(NamedTuple):
    offset: int
    fields: tuple[Field, ...]


def _starts(fields: Sequence[Field]) -> list[int]:
    """Where each field starts, then the total size."""
    starts = [0]
    for shape, dtype in fields:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        starts.append(starts[-1] + (size // _CACHE_LINE + 1) * _CACHE_LINE)
    return starts


class Arena:
    def __init__(self, fd: int, path: str | None = None) -> None:
        self.fd = fd
        self.path = path
        self._size = 0

    @classmethod
    def create(cls) -> "Arena":
        if (fd := memory_file("plugrl-async")) is not None:
            return cls(fd)
        fd, path = tempfile.mkstemp(prefix="plugrl-async-")
        os.close(fd)
        return cls.open(path)

    @classmethod
    def open(cls, path: str) -> "Arena":
        return cls(os.open(path, os.O_RDWR | _BINARY), path)

    def reserve(self, fields: Sequence[Field]) -> Region:
        page = mmap.ALLOCATIONGRANULARITY
        size = (_starts(fields)[-1] // page + 1) * page
        free = free_memory()
        try:
            if size > free:
                raise OSError("not enough memory")
            if self.path is None:
                os.posix_fallocate(self.fd, self._size, size)
            else:
                os.lseek(self.fd, self._size, os.SEEK_SET)
                left = size
                while left:
                    left -= os.write(self.fd, bytes(min(left, 1 << 20)))
        except OSError as error:
            raise ConfigError(
                f"The shared rows need {size / 1e6:,.0f} MB in {self.path or 'memory'}, with "
                f"{free / 1e6:,.0f} MB of memory free: {error}. Use fewer envs or smaller "
                "observations."
            ) from None
        region = Region(self._size, tuple(fields))
        self._size += size
        return region

    def map(self, region: Region, private: bool = False) -> list[np.ndarray]:
        """The region's arrays. The mapping lasts as long as any of them does.

        What is written to a `private` one goes to a copy of that page.
        """
        access = mmap.ACCESS_COPY if private else mmap.ACCESS_DEFAULT
        starts = _starts(region.fields)
        memory = mmap.mmap(self.fd, max(1, starts[-1]), access=access, offset=region.offset)
        return [
            np.frombuffer(memory, dtype, math.prod(shape), start).reshape(shape)
            for (shape, dtype), start in zip(region.fields, starts, strict=False)
        ]

    def unlink(self) -> None:
        if self.path is not None:
            with suppress(OSError):
                os.unlink(self.path)

    def close(self) -> None:
        os.close(self.fd)
