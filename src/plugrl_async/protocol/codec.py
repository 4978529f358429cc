"""msgpack with NumPy arrays, as PlugRL frames them.

`decode` trusts nothing: it raises `ProtocolError` or returns plain data and arrays, and its time
and memory are bounded by the size of the frame.
"""

import math
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgpack
import numpy as np

from plugrl_async.errors import ProtocolError

MAX_LIST = 4096
MAX_MAP = 1024
MAX_ITEMS = 200_000  # in all the lists and maps of one message
_MAX_DIMS = 32
_MAX_EXTENT = 1 << 40
_TYPESTR = re.compile(r"[<>|=]?[biufSU][0-9]{1,7}")
_ARRAY_START = b"\x84" + msgpack.packb({b"__ndarray__": True})[1:]


@dataclass(frozen=True)
class Gather:
    """`source[rows]`, reshaped. `encode` copies it once, straight into the frame."""

    source: np.ndarray
    rows: np.ndarray
    row_shape: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.row_shape)

    @property
    def dtype(self) -> np.dtype:
        return self.source.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.source.itemsize

    def array(self) -> np.ndarray:
        return self.source.take(self.rows, axis=0).reshape(self.shape)


def encode(message: Mapping[str, Any]) -> memoryview:
    parts: list[Any] = []
    _pack(message, msgpack.Packer(), parts)
    sizes = [len(part) if type(part) is bytes else part.nbytes for part in parts]
    frame = np.empty(sum(sizes), np.uint8)
    view, at = frame.data, 0
    for part, size in zip(parts, sizes, strict=True):
        if type(part) is bytes:
            view[at : at + size] = part
        elif size:
            target = frame[at : at + size].view(part.dtype)
            if isinstance(part, Gather):
                target = target.reshape(len(part.rows), *part.source.shape[1:])
                part.source.take(part.rows, axis=0, out=target, mode="clip")
            else:
                target.reshape(part.shape)[...] = part
        at += size
    return view


def _pack(value: Any, packer: Any, parts: list[Any]) -> None:
    if isinstance(value, (np.ndarray, Gather)):
        parts += (_array_header(value.dtype, value.shape), value)
    elif isinstance(value, Mapping):
        parts.append(packer.pack_map_header(len(value)))
        for key, item in value.items():
            parts.append(packer.pack(key))
            _pack(item, packer, parts)
    elif isinstance(value, (list, tuple)):
        parts.append(packer.pack_array_header(len(value)))
        for item in value:
            _pack(item, packer, parts)
    elif isinstance(value, np.generic):
        fields = {b"__npgeneric__": True, b"data": value.item(), b"dtype": _typestr(value.dtype)}
        parts.append(packer.pack(fields))
    else:
        parts.append(packer.pack(value))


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
    budget = MAX_ITEMS

    def count(container: Any) -> Any:
        nonlocal budget
        budget -= len(container) + 1
        if budget < 0:
            raise ProtocolError(f"The message has more than {MAX_ITEMS:,} items. Use arrays.")
        return container

    def on_map(fields: dict[Any, Any]) -> Any:
        count(fields)
        if b"__ndarray__" in fields:
            return _array(fields)
        return _scalar(fields) if b"__npgeneric__" in fields else fields

    try:
        message = msgpack.unpackb(
            frame,
            object_hook=on_map,
            list_hook=count,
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


def brief(value: Any) -> str:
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
    dtype, shape, data = _dtype(fields.get(b"dtype")), fields.get(b"shape"), fields.get(b"data")
    if not (
        isinstance(shape, list)
        and len(shape) <= _MAX_DIMS
        and all(type(n) is int and n >= 0 for n in shape)
        and math.prod(max(n, 1) for n in shape) <= _MAX_EXTENT
    ):
        raise ProtocolError(f"An array's shape must be a short list of sizes, not {brief(shape)}.")
    if not isinstance(data, bytes):
        raise ProtocolError(f"An array's data must be bytes, not {brief(data)}.")
    size = math.prod(shape) * dtype.itemsize
    if len(data) != size or not dtype.itemsize:
        raise ProtocolError(
            f"An array of {dtype} {shape} needs {size} bytes, but {len(data)} came with it."
        )
    if dtype.kind == "U" and data and np.frombuffer(data, f"{dtype.str[0]}u4").max() > 0x10FFFF:
        raise ProtocolError("A text array holds values that are not Unicode.")
    return np.frombuffer(data, dtype).reshape(shape)


def _scalar(fields: dict[Any, Any]) -> np.generic:
    dtype, data = _dtype(fields.get(b"dtype")), fields.get(b"data")
    allowed = {"U": (str,), "S": (bytes,)}.get(dtype.kind, (bool, int, float))
    if not isinstance(data, allowed):
        raise ProtocolError(f"{brief(data)} is not a {dtype} scalar.")
    with np.errstate(all="ignore"):
        return dtype.type(data)
