"""The extension `packed-frames`: send only the frames that the other side does not hold.

A row is a list of frames, and belongs to a slot. Invariant: both ends of a connection hold the same
last row for every slot, which begins black. So each packed message must be unpacked, in order.
"""

import math
from collections.abc import Sequence
from typing import Any

import lz4.block
import numpy as np

from plugrl_async._base.system import kernel_named
from plugrl_async.errors import ProtocolError
from plugrl_async.protocol.codec import Gather, brief

FEATURE = "packed-frames"
KEY = "packed_frames"
MIN_FRAME = 1024  # bytes; smaller pictures travel as they are
HELD_BYTES = 256 << 20  # of all slots together
NO_SLOT = -1  # its last row is always black

# Where a frame comes from: the data, XORed with the slot's frame in that place; that frame; the
# slot's next frame, as when a stack moves on; or the frame before it in the same row.
CHANGED, KEPT, SHIFTED, REPEATED = range(4)

_MAX_DATA = 0x7E000000  # the most that LZ4 takes
_WORTHWHILE = 0.75  # of the plain size
_LONGEST_PAUSE = 256  # messages


class FramePacker:
    def __init__(self, sizes: Sequence[int]) -> None:
        """`sizes` has the bytes of each frame of a row."""
        self._sizes, self._row_bytes = list(sizes), sum(sizes)
        self._slots = HELD_BYTES // self._row_bytes
        self._black = [bytes(size) for size in sizes]
        kernel = kernel_named("protocol._packing_kernel")
        self._find_changes = find_changes if kernel is None else kernel.find_changes
        self._held: dict[int, list[bytes]] = {}
        self._pause, self._next_pause = 0, 1

    def pack(self, slots: np.ndarray, frames: Sequence[Gather]) -> dict[str, Any] | None:
        """None if these rows should travel plainly, as they do for a while after a poor try."""
        plain = len(slots) * self._row_bytes
        if not 0 < plain <= _MAX_DATA:
            return None
        if self._pause:
            self._pause -= 1
            return None
        ids = [slot if slot < self._slots else NO_SLOT for slot in slots.tolist()]
        origins, changes = self._find_changes(ids, [*frames], self._held, self._black)
        data = lz4.block.compress(changes, store_size=False)
        if len(data) > _WORTHWHILE * plain:
            self._pause = self._next_pause
        self._next_pause = min(2 * self._pause, _LONGEST_PAUSE) or 1
        slots = np.array(ids, np.int32)
        return {"sizes": self._sizes, "slots": slots, "origins": origins, "data": data}


def find_changes(
    slots: list[int], frames: list[Gather], held: dict[int, list[bytes]], black: list[bytes]
) -> tuple[bytes, bytearray]:
    """Each frame's origin, and the frames that have `CHANGED`, XORed with those they replace.

    It updates `held`, which has the last row of each slot that has had one.
    """
    origins = bytearray()
    new: list[bytes] = []
    old: list[bytes] = []
    alike = [len(a) == len(b) for a, b in zip(black, [*black[1:], b""])]  # to the next frame
    for slot, *given in zip(slots, *map(_rows_of, frames)):
        before, origin = held.get(slot, black), SHIFTED
        row: list[bytes] = []
        for k, frame in enumerate(given):
            # `startswith` is the one comparison of bytes with a view that uses memcmp.
            if alike[k] and before[k + 1].startswith(frame):
                origin, kept = SHIFTED, before[k + 1]
            elif origin != SHIFTED and alike[k - 1] and row[-1].startswith(frame):
                origin, kept = REPEATED, row[-1]
            elif before[k].startswith(frame):
                origin, kept = KEPT, before[k]
            else:
                origin, kept = CHANGED, frame.tobytes()
                new.append(kept)
                old.append(before[k])
            origins.append(origin)
            row.append(kept)
        if slot != NO_SLOT:
            held[slot] = row
    changes = bytearray().join(new)
    as_array = np.frombuffer(changes, np.uint8)
    as_array ^= np.frombuffer(b"".join(old), np.uint8)
    return bytes(origins), changes


def _rows_of(frame: Gather) -> list[memoryview]:
    view, size = frame.source.reshape(-1).data, frame.source.shape[1]
    return [view[start : start + size] for start in (frame.rows * size).tolist()]


class FrameUnpacker:
    """Trusts nothing. After a `ProtocolError` the connection must end."""

    def __init__(self, limit: int) -> None:
        """`limit` is the most bytes that one message may expand to."""
        self.limit = limit
        self._sizes: list[int] | None = None
        self._held: dict[int, list[np.ndarray]] = {}

    def unpack(self, packed: Any) -> np.ndarray:
        """Read-only bytes, [rows, the sum of the sizes]."""
        sizes, slots, origins = self._checked(packed)
        count = len(sizes)
        wanted = sum(size * origins[k::count].count(CHANGED) for k, size in enumerate(sizes))
        changes, at = _decompress(packed.get("data"), wanted), 0
        zeros = np.zeros(max(sizes), np.uint8)
        black, everything = [zeros[:size] for size in sizes], []
        for start, slot in zip(range(0, len(origins), count), slots):
            held, row = self._held.get(slot, black), []
            for k, origin in enumerate(origins[start : start + count]):
                if origin == CHANGED:
                    row.append(changes[at : (at := at + sizes[k])] ^ held[k])
                else:
                    row.append(row[-1] if origin == REPEATED else held[k + (origin == SHIFTED)])
            everything += row
            if slot != NO_SLOT:
                self._held[slot] = row
        return np.frombuffer(b"".join(everything), np.uint8).reshape(len(slots), -1)  # type: ignore[arg-type]

    def _checked(self, packed: Any) -> tuple[list[int], list[int], bytes]:
        if not isinstance(packed, dict):
            raise ProtocolError(f"{KEY} must be a map, not {brief(packed)}.")
        sizes, slots, origins = packed.get("sizes"), packed.get("slots"), packed.get("origins")
        listed = isinstance(sizes, list) and sizes
        if not (listed and all(type(size) is int and size >= MIN_FRAME for size in listed)):
            raise ProtocolError(f"{KEY}.sizes must list sizes of {MIN_FRAME} bytes or more.")
        if listed != (self._sizes or listed):
            raise ProtocolError(f"{KEY}.sizes changed.")
        if not (isinstance(slots, np.ndarray) and slots.dtype.kind == "i" and slots.ndim == 1):
            raise ProtocolError(f"{KEY}.slots must be int [n], not {brief(slots)}.")
        if not 0 < (total := len(slots) * sum(listed)) <= self.limit:
            raise ProtocolError(
                f"The frames would expand to {total:,} bytes. The limit (--max-message-mb) is "
                f"{self.limit:,}."
            )
        ids, count, room = slots.tolist(), len(listed), HELD_BYTES // sum(listed)
        if min(ids) < NO_SLOT or max(ids) >= room:
            raise ProtocolError(f"{KEY}.slots must be from {NO_SLOT} to {room - 1}.")
        if not isinstance(origins, bytes) or len(origins) != len(ids) * count:
            raise ProtocolError(f"{KEY}.origins must have a byte for each frame.")
        for k, size in enumerate(listed):
            allowed = {CHANGED, KEPT}
            allowed |= {SHIFTED} if listed[k + 1 : k + 2] == [size] else set()
            allowed |= {REPEATED} if k and listed[k - 1] == size else set()
            if not allowed.issuperset(origins[k::count]):
                raise ProtocolError(
                    f"{KEY}.origins names a frame that is missing, or does not fit."
                )
        self._sizes = listed
        return listed, ids, origins


def _decompress(data: Any, size: int) -> np.ndarray:
    # LZ4 expands at most 255 times, so nothing is allocated for a claim that cannot be true.
    if isinstance(data, bytes) and size <= min(255 * len(data), _MAX_DATA):
        try:
            changes = lz4.block.decompress(data, uncompressed_size=size) if size else b""
            if len(changes) == size:
                return np.frombuffer(changes, np.uint8)
        except (lz4.block.LZ4BlockError, OverflowError):
            pass
    raise ProtocolError(f"{KEY}.data must be an LZ4 block of {size:,} bytes.")


def split(rows: np.ndarray, shapes: Sequence[Sequence[int]]) -> list[np.ndarray]:
    """Cut unpacked rows into arrays of these shapes, each with the row axis in front."""
    sizes = [math.prod(shape) for shape in shapes]
    if sum(sizes) != rows.shape[1]:
        raise ProtocolError(f"The pictures have {sum(sizes)} bytes, the frames {rows.shape[1]}.")
    ends = np.cumsum(sizes).tolist()
    return [
        rows[:, end - size : end].reshape(len(rows), *shape)
        for shape, size, end in zip(shapes, sizes, ends)
    ]
