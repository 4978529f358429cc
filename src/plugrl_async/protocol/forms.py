"""Decode a connection's messages faster, by remembering their forms.

A client's messages mostly differ only in the numbers of their arrays. All the other bytes, with the
keys, dtypes and shapes, are a message's form. A message whose form has been decoded before needs no
parsing: its arrays are cut out at the same places.

Packed frames have another length in each message. So a form's last string of bytes may have any.
"""

import struct
from collections import deque
from contextlib import suppress
from typing import Any

import msgpack
from numpy import ndarray

from plugrl_async.protocol import codec

_LARGEST = 1 << 15  # bytes of a message. In a larger one, parsing is a small part of the work
_MOST_FORMS, _MOST_OF_ANY_SIZE, _DEEPEST = 64, 12, 5
_HEADER, _BIN_32 = struct.Struct(">BI"), 0xC6  # of a string of bytes, as our encoder writes it
_MISSES_PER_FORM = 16  # learning a form costs more than decoding, and it may never come again


class FormDecoder:
    def __init__(self) -> None:
        self._by_size: dict[int, list[_Form]] = {}
        self._of_any_size: deque[_Form] = deque(maxlen=_MOST_OF_ANY_SIZE)
        self._count = 0
        self._misses = 4 * _MISSES_PER_FORM  # so that the first few forms are learned at once

    def decode(self, frame: bytes) -> dict[str, Any]:
        """The same as `codec.decode`, for any frame."""
        if len(frame) > _LARGEST:
            return codec.decode(frame)
        for form in self._by_size.get(len(frame)) or self._of_any_size:
            if (message := form.decode(frame)) is not None:
                return message
        message = codec.decode(frame)
        self._misses += 1
        if self._misses >= _MISSES_PER_FORM:
            self._misses -= _MISSES_PER_FORM
            with suppress(_Irregular):
                self._keep(_Form(frame), len(frame))
        return message

    def _keep(self, form: "_Form", size: int) -> None:
        if form.has_any_size:
            self._of_any_size.appendleft(form)
            return
        if self._count >= _MOST_FORMS:
            self._by_size, self._count = {}, 0
        self._by_size.setdefault(size, []).append(form)
        self._count += 1


class _Irregular(Exception):
    """The message repeats a key, or nests its maps deeply."""


class _Form:
    def __init__(self, frame: bytes) -> None:
        self._maps: list[dict[Any, Any]] = []  # the message first
        self._links: list[tuple[int, Any, int]] = []  # a map, its key, and the map that it holds
        # A map, its key, and the array's shape and dtype. For a string of bytes, that is None.
        self._arrays: list[tuple[int, Any, tuple[int, ...], Any]] = []
        self._cuts = [0]  # where the bytes of each of those start and stop
        unpacker = msgpack.Unpacker()
        unpacker.feed(frame)
        self._walk(codec.decode(frame), unpacker, 0)
        # For the bytes of any length: the sizes of what is before and after them, and their place.
        self._free: tuple[int, int, int, Any] | None = None
        if self._arrays and self._arrays[-1][3] is None:
            frame = self._free_last_bytes(frame)
        sizes = [stop - start for start, stop in zip(self._cuts, [*self._cuts[1:], len(frame)])]
        self._split = struct.Struct("".join(f"{size}s" for size in sizes)).unpack
        self._between_arrays, self._size = self._split(frame)[::2], len(frame)

    def _free_last_bytes(self, frame: bytes) -> bytes:
        """Returns the frame without them, and without the header that has their length."""
        start, stop = self._cuts[-2:]
        if frame[start - _HEADER.size : start] != _HEADER.pack(_BIN_32, stop - start):
            return frame
        outer, key, *_ = self._arrays.pop()
        del self._cuts[-2:]
        self._free = start - _HEADER.size, len(frame) - stop, outer, key
        return frame[: start - _HEADER.size] + frame[stop:]

    @property
    def has_any_size(self) -> bool:
        return self._free is not None

    def _walk(self, fields: dict[Any, Any], unpacker: Any, depth: int) -> None:
        number = len(self._maps)
        self._maps.append(fields)
        if unpacker.read_map_header() != len(fields) or depth > _DEEPEST:
            raise _Irregular
        for key, value in fields.items():
            unpacker.skip()
            if type(value) is dict:
                self._links.append((number, key, len(self._maps)))
                self._walk(value, unpacker, depth + 1)
            elif type(value) is ndarray and value.dtype.kind != "U":  # text must pass a check
                self._arrays.append((number, key, value.shape, value.dtype))
                stop = _end_of_numbers(unpacker)
                self._cuts += stop - value.nbytes, stop
            elif type(value) is bytes:
                self._arrays.append((number, key, (), None))
                unpacker.skip()
                self._cuts += unpacker.tell() - len(value), unpacker.tell()
            else:  # later messages share this very value, and readers only change maps
                unpacker.skip()

    def decode(self, frame: bytes) -> dict[str, Any] | None:
        """None if the frame has another form."""
        whole = frame
        if self._free is not None:
            header, after, free_map, free_key = self._free
            length = len(frame) - self._size - _HEADER.size
            if length < 0 or not frame.startswith(_HEADER.pack(_BIN_32, length), header):
                return None
            frame = frame[:header] + frame[len(frame) - after :]
        parts = self._split(frame)
        if parts[::2] != self._between_arrays:
            return None
        maps = [*map(dict.copy, self._maps)]
        for outer, key, inner in self._links:
            maps[outer][key] = maps[inner]
        for (outer, key, shape, dtype), data in zip(self._arrays, parts[1::2]):
            maps[outer][key] = data if dtype is None else ndarray(shape, dtype, data)
        if self._free is not None:
            maps[free_map][free_key] = whole[header + _HEADER.size : len(whole) - after]
        return maps[0]


def _end_of_numbers(unpacker: Any) -> int:
    """Read past an array."""
    stop = 0
    for _ in range(unpacker.read_map_header()):
        key = unpacker.unpack()
        unpacker.skip()
        if key == b"data":
            stop = unpacker.tell()
    return stop
