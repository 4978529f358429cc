"""The columns of the shards format, to Arrow and back.

A small array is a list. A large one is its bytes. If that is a stack of frames which has moved on
by one since the row before, the cell has only the newest frame.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from plugrl_async._base.spaces import Leaf
from plugrl_async.datasets.episodes import About

LARGE = 1024  # values
_MOST_FRAMES = 16
_TYPES = {"rewards_sum": pa.float64(), "ended_at": pa.float64()}
_TYPES |= dict.fromkeys(("ending", "env", "run", "agent", "game", "player", "policy"), pa.string())
_TYPES |= dict.fromkeys(("seed", "env_seed"), pa.uint64())  # Minari draws them with 64 bits
INDEX = pa.schema(
    (name, _TYPES.get(name, pa.int64()))
    for name in ("id", "shard", "episode", "row", *About._fields)
)


def column_name(root: str, leaf: Leaf) -> str:
    return ".".join([root, *map(str, leaf.path)])


def stack_axis(shape: tuple[int, ...]) -> int | None:
    if len(shape) >= 2 and 1 < shape[0] <= _MOST_FRAMES:
        return 0
    return -1 if len(shape) == 3 and 1 < shape[2] <= _MOST_FRAMES else None


def to_arrow(leaf: Leaf, blocks: Sequence[Any], first: np.ndarray) -> Any:
    """`blocks` hold consecutive rows. `first` marks those that must stand alone, as row 0 does."""
    if leaf.opaque:
        return pa.array([*chain(*blocks)], pa.string())
    if not leaf.shape:
        return pa.array(np.concatenate(blocks, dtype=leaf.dtype))
    if 0 < (size := math.prod(leaf.shape)) < LARGE:
        values = np.concatenate(blocks, dtype=leaf.dtype)
        return pa.FixedSizeListArray.from_arrays(values.reshape(-1), size)
    cells = [*_cells(leaf.shape, chain(*blocks), first.tolist())]
    offsets = np.cumsum([0, *map(len, cells)], dtype=np.int32)
    buffers = map(pa.py_buffer, (offsets, b"".join(cells)))
    return pa.Array.from_buffers(pa.binary(), len(cells), [None, *buffers])


def _cells(
    shape: tuple[int, ...], rows: Iterable[np.ndarray], first: list[bool]
) -> Iterator[bytes]:
    axis, before = stack_axis(shape), b""
    if axis is None:
        yield from map(np.ndarray.tobytes, rows)
        return
    for row, is_first in zip(rows, first):
        # Compared as bytes, so that NaN equals itself and -0.0 is not 0.0.
        frames = (row.transpose(2, 0, 1) if axis else row).tobytes()
        frame_size = len(frames) // shape[axis]
        if before and not is_first and frames.startswith(memoryview(before)[frame_size:]):
            yield frames[-frame_size:]
        else:
            yield row.tobytes() if axis else frames
        before = frames


class Decoded:
    """One column of a row group."""

    def __init__(self, column: Any, shape: tuple[int, ...] = (), dtype: Any = None) -> None:
        array, self._shape, self._dtype = column.combine_chunks(), shape, dtype
        self.values: Any = array
        self._is_bytes = pa.types.is_binary(array.type)
        if pa.types.is_string(array.type):
            self.values = array.to_pylist()
        elif not self._is_bytes:
            flat = array.flatten() if shape else array
            self.values = flat.to_numpy(zero_copy_only=False).reshape(-1, *shape)

    def rows(self, start: int, stop: int) -> Any:
        """`start` is the first row of an episode, or of the group."""
        if not self._is_bytes:
            return self.values[start:stop].copy()
        rows, axis = np.empty((stop - start, *self._shape), self._dtype), stack_axis(self._shape)
        frames = rows if axis != -1 else np.moveaxis(rows, -1, 1)
        for k, cell in enumerate(self.values[start:stop].to_pylist()):
            values = np.frombuffer(cell, self._dtype)
            if values.size == rows[k].size:
                rows[k] = values.reshape(self._shape)
            else:
                frames[k, :-1], frames[k, -1] = frames[k - 1, 1:], values.reshape(frames.shape[2:])
        return rows
