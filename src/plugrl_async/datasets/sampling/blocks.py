"""Compress large observations and texts a few rows at a time, so that any row is quick to read.

Where the rows of a block are a stack of frames that moves on by one, each frame is in it once.
"""

import zlib
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import lz4.block
import numpy as np

from plugrl_async._base.spaces import Leaf
from plugrl_async.datasets.shard_columns import stack_axis

PLACE = np.dtype(
    [
        ("offset", "i8"),  # of the row's block in the file
        ("size", "u4"),
        ("crc", "u4"),
        ("position", "u1"),  # of the row in its block
        ("rows", "u1"),  # of the block
        ("is_strip", "?"),  # the block has each frame once
    ]
)
"""Where a row's value is."""

_ROWS = 4  # more would take less room, and longer to read
_LARGEST_SHARING = 1 << 16  # bytes of a row. LZ4 looks no further back for what repeats


class Blocks:
    """Those of one leaf of the observation."""

    def __init__(self, leaf: Leaf) -> None:
        self._leaf, self._axis = leaf, stack_axis(leaf.shape)
        row = np.empty(leaf.shape, leaf.dtype)
        frame = 0 if self._axis is None else row.nbytes // leaf.shape[self._axis]
        self._rows = 1 if leaf.opaque or (frame or row.nbytes) > _LARGEST_SHARING else _ROWS
        self._frame_bytes, strip = frame, row.strides
        if self._axis == -1:
            strip = (leaf.shape[1] * row.itemsize, row.itemsize, frame)
        self._strides = {False: (row.nbytes, *row.strides), True: (frame, *strip)}

    def pack(self, values: Any, places: np.ndarray, offset: int) -> Iterator[bytes]:
        """Yields an episode's blocks, to be written from `offset` on, and fills in `places`."""
        for start in range(0, len(values), self._rows):
            rows = values[start : start + self._rows]
            raw, is_strip = self._as_bytes(rows)
            block = lz4.block.compress(raw)
            said = offset, len(block), zlib.crc32(block)
            for k in range(len(rows)):
                places[start + k] = (*said, k, len(rows), is_strip)
            offset += len(block)
            yield block

    def _as_bytes(self, rows: Any) -> tuple[bytes, bool]:
        if self._leaf.opaque:
            return rows[0].encode(), False
        rows = np.asarray(rows, self._leaf.dtype)
        if self._axis is not None and len(rows) > 1:
            stacks = [x.tobytes() for x in (np.moveaxis(rows, -1, 1) if self._axis else rows)]
            frame = self._frame_bytes
            if all(new.startswith(old[frame:]) for old, new in pairwise(stacks)):
                return b"".join([stacks[0], *(stack[-frame:] for stack in stacks[1:])]), True
        return rows.tobytes(), False

    def read(self, file: Any, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For `places` of [windows, steps + 1]: the values before each step, and after it."""
        steps, leaf = places.shape[1] - 1, self._leaf
        shape = (len(places), steps, *leaf.shape)
        before, after = np.empty(shape, leaf.dtype), np.empty(shape, leaf.dtype)
        for k, window in enumerate(places.tolist()):
            rows = self._rows_from(file, *window[0])
            if steps == 1:  # the usual case, without the slices
                before[k, 0] = rows[0]
                after[k, 0] = rows[1] if len(rows) > 1 else self._rows_from(file, *window[1])[0]
                continue
            before[k, 0], rows, filled = rows[0], rows[1:], 0
            while filled + len(rows) < steps:
                after[k, filled : filled + len(rows)] = rows
                filled += len(rows)
                rows = self._rows_from(file, *window[filled + 1])
            after[k, filled:] = rows[: steps - filled]
            before[k, 1:] = after[k, :-1]
        return before, after

    def _rows_from(
        self, file: Any, offset: int, size: int, crc: int, position: int, rows: int, is_strip: bool
    ) -> Any:
        """A row, and those after it in its block."""
        if zlib.crc32(block := file[offset : offset + size]) != crc:
            raise ValueError("it does not match its checksum")
        raw, leaf = lz4.block.decompress(block), self._leaf
        if leaf.opaque:
            return [raw.decode()]
        strides = self._strides[is_strip]
        shape = (rows - position, *leaf.shape)
        return np.ndarray(shape, leaf.dtype, raw, position * strides[0], strides)
