"""Compress large observations and texts a few steps at a time, so that any step is quick to read.

A block has the observations before and after each of its steps, so its last row is the next one's
first. Where its rows are a stack of frames that moves on by one, it has each frame once.
"""

import json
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
        ("offset", "i8"),  # of the step's block in the file
        ("size", "u4"),
        ("crc", "u4"),
        ("position", "u1"),  # of the step in its block
        ("steps", "u1"),  # of the block
        ("is_strip", "?"),  # the block has each frame once
    ]
)
"""Where a step's values are."""

_STEPS = 2  # of a block. More would take less room, and longer to read


class Blocks:
    """Those of one leaf of the observation."""

    def __init__(self, leaf: Leaf) -> None:
        self._leaf, self._axis = leaf, stack_axis(leaf.shape)
        row = np.empty(leaf.shape, leaf.dtype)
        frame = 0 if self._axis is None else row.nbytes // leaf.shape[self._axis]
        self._frame_bytes, strip = frame, row.strides
        if self._axis == -1:
            strip = (leaf.shape[1] * row.itemsize, row.itemsize, frame)
        self._strides = {False: (row.nbytes, *row.strides), True: (frame, *strip)}

    def pack(self, values: Any, places: np.ndarray, offset: int) -> Iterator[bytes]:
        """Yields an episode's blocks, to be written from `offset` on, and fills in `places`."""
        for start in range(0, len(values) - 1, _STEPS):
            rows = values[start : start + _STEPS + 1]
            raw, is_strip = self._as_bytes(rows)
            block, steps = lz4.block.compress(raw), len(rows) - 1
            said = offset, len(block), zlib.crc32(block)
            for k in range(steps):
                places[start + k] = (*said, k, steps, is_strip)
            offset += len(block)
            yield block

    def _as_bytes(self, rows: Any) -> tuple[bytes, bool]:
        if self._leaf.opaque:
            return json.dumps(list(rows)).encode(), False
        rows = np.asarray(rows, self._leaf.dtype)
        if self._axis is not None:
            stacks = [x.tobytes() for x in (np.moveaxis(rows, -1, 1) if self._axis else rows)]
            frame = self._frame_bytes
            if all(new.startswith(old[frame:]) for old, new in pairwise(stacks)):
                return b"".join([stacks[0], *(stack[-frame:] for stack in stacks[1:])]), True
        return rows.tobytes(), False

    def read(self, file: Any, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For `places` of [windows, steps]: the values before each step, and after it."""
        steps, leaf = places.shape[1], self._leaf
        # As one array. If two of this size are freed together, the C library returns their memory
        # to the system, and each batch must then have its pages mapped anew.
        before, after = np.empty((2, *places.shape, *leaf.shape), leaf.dtype)
        for k, window in enumerate(places.tolist()):
            done = 0
            while done < steps:
                rows = self._rows_from(file, steps - done, *window[done])
                end = done + len(rows) - 1
                before[k, done:end], after[k, done:end], done = rows[:-1], rows[1:], end
        return before, after

    def _rows_from(self, file: Any, most_steps: int, *place: Any) -> Any:
        """The rows of a step, and of those after it in its block."""
        (offset, size, crc, position, steps, is_strip), leaf = place, self._leaf
        if zlib.crc32(block := file[offset : offset + size]) != crc:
            raise ValueError("it does not match its checksum")
        raw, rows = lz4.block.decompress(block), min(most_steps, steps - position) + 1
        if leaf.opaque:
            return json.loads(raw)[position : position + rows]
        strides = self._strides[is_strip]
        return np.ndarray((rows, *leaf.shape), leaf.dtype, raw, position * strides[0], strides)
