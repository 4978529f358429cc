"""Decode a connection's messages faster, by remembering their forms.

A client's messages mostly differ only in the numbers of their arrays. All the other bytes, with the
keys, dtypes and shapes, are a message's form. A message whose form has been decoded before needs no
parsing: its arrays are cut out at the same places.
"""

import struct
from typing import Any

import msgpack
from numpy import ndarray

from plugrl_async.protocol import codec

_LARGEST = 1 << 15  # bytes of a message. In a larger one, parsing is a small part of the work
_MOST_FORMS, _DEEPEST = 64, 5
_MISSES_PER_FORM = 16  # learning a form costs more than decoding, and it may never come again


class FormDecoder:
    def __init__(self) -> None:
        self._by_size: dict[int, list[_Form]] = {}
        self._count = 0
        self._misses = 4 * _MISSES_PER_FORM  # so that the first few forms are learned at once

    def decode(self, frame: bytes) -> dict[str, Any]:
        """The same as `codec.decode`, for any frame."""
        for form in self._by_size.get(len(frame), ()):
            if (message := form.decode(frame)) is not None:
                return message
        message = codec.decode(frame)
        self._misses += len(frame) <= _LARGEST
        if self._misses >= _MISSES_PER_FORM and len(frame) <= _LARGEST:
            self._misses -= _MISSES_PER_FORM
            self._learn(frame)
        return message

    def _learn(self, frame: bytes) -> None:
        if self._count >= _MOST_FORMS:
            self._by_size, self._count = {}, 0
        try:
            form = _Form(frame)
        except _Irregular:
            return
        self._by_size.setdefault(len(frame), []).append(form)
        self._count += 1


class _Irregular(Exception):
    """The message repeats a key, or holds something that two messages could not share."""


class _Form:
    def __init__(self, frame: bytes) -> None:
        self._maps: list[dict[Any, Any]] = []  # the message first
        self._links: list[tuple[int, Any, int]] = []  # a map, its key, and the map that it holds
        self._arrays: list[tuple[int, Any, tuple[int, ...], Any]] = []  # also shape and dtype
        self._cuts = [0]  # where the numbers of each array start and stop
        unpacker = msgpack.Unpacker()
        unpacker.feed(frame)
        self._walk(codec.decode(frame), unpacker, 0)
        sizes = [stop - start for start, stop in zip(self._cuts, [*self._cuts[1:], len(frame)])]
        self._split = struct.Struct("".join(f"{size}s" for size in sizes)).unpack
        self._between_arrays = self._split(frame)[::2]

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
            elif type(value) is list and any(isinstance(x, (dict, list)) for x in value):
                raise _Irregular
            else:
                unpacker.skip()

    def decode(self, frame: bytes) -> dict[str, Any] | None:
        """For a frame of this form's size. None if it has another form."""
        parts = self._split(frame)
        if parts[::2] != self._between_arrays:
            return None
        maps = [*map(dict.copy, self._maps)]
        for outer, key, inner in self._links:
            maps[outer][key] = maps[inner]
        for (outer, key, shape, dtype), numbers in zip(self._arrays, parts[1::2]):
            maps[outer][key] = ndarray(shape, dtype, numbers)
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
