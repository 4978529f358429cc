"""msgpack with NumPy arrays, as PlugRL frames them.

`decode` trusts nothing: it raises `ProtocolError` or returns plain data and arrays, and its time
and memory are bounded by the size of the frame.
"""

import math
import re
import struct
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import msgpack
import numpy as np
from numpy import ndarray

from plugrl_async.errors import ProtocolError

MAX_LIST = 4096
MAX_MAP = 1024
MAX_ITEMS = 200_000  # in all the lists and maps of one message
_LARGE_ROW = 2048  # bytes
_MAX_DIMS = 32
_MAX_EXTENT = 1 << 40
_TYPESTR = re.compile(r"[<>|=]?[biufSU][0-9]{1,7}")
_ARRAY_START = b"\x84" + msgpack.packb({b"__ndarray__": True})[1:]


class Gather(NamedTuple):
    """`source[rows]`, reshaped. `encode` copies large rows once, straight into the frame."""

    source: np.ndarray
    rows: np.ndarray
    row_shape: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.row_shape)

    def array(self) -> np.ndarray:
        return self.source.take(self.rows, axis=0).reshape(self.shape)


class Encoded(bytes):
    """A part of a message that is always the same, and has been through `encode` already."""


def encode(message: Mapping[str, Any]) -> bytes:
    parts: list[Any] = []
    _pack(message, parts)
    return b"".join(parts)


def _pack(value: Any, parts: list[Any]) -> None:
    if (kind := type(value)) is dict:
        parts.append(_header("map", len(value)))
        for key, item in value.items():
            if type(item) is ndarray:  # nearly all that there is
                parts += (_entry_header(key, item.dtype, item.shape), item.tobytes())
            else:
                parts.append(_word(key))
                _pack(item, parts)
    elif kind is Encoded:
        parts.append(value)
    elif value is None or kind is int or (kind is str and len(value) < 32):
        parts.append(_word(value))
    elif kind is float:
        parts.append(struct.pack(">Bd", 0xCB, value))
    elif kind is bytes:
        parts += (struct.pack(">BI", 0xC6, len(value)), value)
    elif kind is Gather:
        source, rows, _ = value
        parts.append(_array_header(source.dtype, value.shape))
        if source.strides[0] >= _LARGE_ROW:
            parts += map(source.__getitem__, rows.tolist())
        elif len(rows):
            parts.append(source.take(rows, 0).tobytes())
    elif isinstance(value, ndarray):
        parts += (_array_header(value.dtype, value.shape), value.tobytes())
    elif isinstance(value, (list, tuple)):
        parts.append(_header("array", len(value)))
        for item in value:
            _pack(item, parts)
    elif isinstance(value, Mapping):
        _pack(dict(value), parts)
    elif isinstance(value, np.generic):
        fields = {b"__npgeneric__": True, b"data": value.item(), b"dtype": _typestr(value.dtype)}
        parts.append(msgpack.packb(fields))
    else:
        parts.append(msgpack.packb(value))


_word = lru_cache(maxsize=1024, typed=True)(msgpack.packb)


@lru_cache(maxsize=1024)
def _header(kind: str, length: int) -> bytes:
    return getattr(msgpack.Packer(), f"pack_{kind}_header")(length)


@lru_cache(maxsize=4096, typed=True)
def _entry_header(key: Any, dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    return _word(key) + _array_header(dtype, shape)


@lru_cache(maxsize=1024)
def _array_header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    size = math.prod(shape) * dtype.itemsize
    if size >= 1 << 32:
        raise ProtocolError(f"An array of {size:,} bytes exceeds msgpack's 4 GiB. Use fewer envs.")
    described = msgpack.packb({b"dtype": _typestr(dtype), b"shape": shape})[1:]
    return _ARRAY_START + described + msgpack.packb(b"data") + struct.pack(">BI", 0xC6, size)


def _typestr(dtype: np.dtype) -> str:
    if dtype.kind not in "biufSU":
        raise ProtocolError(f"The dtype {dtype} cannot go on the wire. Use numbers or text.")
    return dtype.str


def decode(frame: bytes | bytearray | memoryview) -> dict[str, Any]:
    # The budget limits the items in a message. An item takes at least a byte and uses at most two
    # of the budget, so a short frame needs no counting.
    on_map, on_list = (_on_map, None) if 2 * len(frame) <= MAX_ITEMS else _counting_hooks()
    try:
        message = msgpack.unpackb(
            frame,
            object_hook=on_map,
            list_hook=on_list,
            ext_hook=_refuse_extension,
            max_array_len=MAX_LIST,
            max_map_len=MAX_MAP,
            max_ext_len=0,
        )
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        detail = str(error)[:200] or type(error).__name__
        raise ProtocolError(f"The frame is not valid msgpack: {detail}.") from None
    if not isinstance(message, dict):
        raise ProtocolError(f"A message must be a map, not {type(message).__name__}.")
    return message


def _on_map(fields: dict[Any, Any]) -> Any:
    if b"__ndarray__" in fields:
        return _array(fields)
    return _scalar(fields) if b"__npgeneric__" in fields else fields


def _counting_hooks() -> tuple[Any, Any]:
    budget = MAX_ITEMS

    def count(container: Any) -> Any:
        nonlocal budget
        budget -= len(container) + 1
        if budget < 0:
            raise ProtocolError(f"The message has more than {MAX_ITEMS:,} items. Use arrays.")
        return container

    return lambda fields: _on_map(count(fields)), count


def brief(value: object) -> str:
    """A short description of a peer's value that is safe to log, however large or deep it is."""
    if isinstance(value, np.ndarray):
        return f"{value.dtype} {list(value.shape)}"
    if isinstance(value, (str, bytes)):
        return repr(value[:60])
    if isinstance(value, (dict, list)):
        return f"a {'map' if isinstance(value, dict) else 'list'} of {len(value)}"
    return repr(value)[:60]


def _refuse_extension(code: int, _: bytes) -> None:
    raise ProtocolError(f"The message holds a msgpack extension ({code}), which is refused.")


def _dtype(name: Any) -> np.dtype:
    if isinstance(name, str) and _TYPESTR.fullmatch(name):
        try:
            return np.dtype(name)
        except TypeError:
            pass
    raise ProtocolError(f"The dtype {brief(name)} is refused. Use bool, numbers or text.")


def _array(fields: dict[Any, Any]) -> np.ndarray:
    name, shape, data = fields.get(b"dtype"), fields.get(b"shape"), fields.get(b"data")
    if type(shape) is not list or len(shape) > _MAX_DIMS:
        raise ProtocolError(f"An array's shape must be a short list of sizes, not {brief(shape)}.")
    try:
        dtype, size = _form(name, *shape)
    except TypeError:  # what cannot be a key of the cache gets the same checks
        dtype, size = _form.__wrapped__(name, *shape)
    if type(data) is not bytes:
        raise ProtocolError(f"An array's data must be bytes, not {brief(data)}.")
    if len(data) != size or not dtype.itemsize:
        raise ProtocolError(
            f"An array of {dtype} {shape} needs {size} bytes, but {len(data)} came with it."
        )
    if dtype.kind == "U" and data and np.frombuffer(data, f"{dtype.str[0]}u4").max() > 0x10FFFF:
        raise ProtocolError("A text array holds values that are not Unicode.")
    return ndarray(shape, dtype, data)


@lru_cache(maxsize=1024, typed=True)
def _form(name: Any, *shape: Any) -> tuple[np.dtype, int]:
    """An array's dtype and bytes."""
    dtype = _dtype(name)
    sizes = all(type(n) is int and n >= 0 for n in shape)
    # An array without values takes no bytes, whatever the number of rows that it claims.
    vast = sizes and (math.prod(max(n, 1) for n in shape) > _MAX_EXTENT or _is_hollow(shape))
    if not sizes or vast:
        raise ProtocolError("An array's shape must be a short list of sizes, and not a vast one.")
    return dtype, math.prod(shape) * dtype.itemsize


def _is_hollow(shape: tuple[int, ...]) -> bool:
    return 0 in shape and math.prod(shape[: shape.index(0)]) > MAX_ITEMS


def _scalar(fields: dict[Any, Any]) -> np.generic:
    dtype, data = _dtype(fields.get(b"dtype")), fields.get(b"data")
    allowed = {"U": (str,), "S": (bytes,)}.get(dtype.kind, (bool, int, float))
    if not isinstance(data, allowed):
        raise ProtocolError(f"{brief(data)} is not a {dtype} scalar.")
    with np.errstate(all="ignore"):
        return dtype.type(data)
