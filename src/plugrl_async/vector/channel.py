"""Frames on the private sockets between the parent and its own workers."""

import pickle
import struct
from typing import Any

import cloudpickle

HEADER = struct.Struct("=Q")  # payload length * 2, plus 1 if it is a pickle
STEP = struct.Struct("=H?xIi")  # action region, barrier, chunk length or 0, tolerance or -1
BELL = b"\0"  # any other byte on that socket is part of a stack dump


def raw(payload: bytes) -> bytes:
    return HEADER.pack(len(payload) << 1) + payload


def dumps(value: Any) -> bytes:
    try:
        return pickle.dumps(value, 5)
    except Exception:  # a lambda, or a class that came from the parent's __main__
        return cloudpickle.dumps(value, 5)


def pickled(*message: Any, by_value: bool = False) -> bytes:
    """`by_value` is for users' objects on their way to a worker, which lacks their __main__."""
    payload = cloudpickle.dumps(message, 5) if by_value else dumps(message)
    return HEADER.pack(len(payload) << 1 | 1) + payload


class Frames:
    """Cuts a byte stream into (is_pickle, payload) pairs."""

    def __init__(self) -> None:
        self._rest = bytearray()

    def feed(self, chunk: bytes) -> list[tuple[int, Any]]:
        rest = self._rest
        data: bytes | bytearray = chunk
        if rest:
            rest += chunk
            data = rest
        frames = []
        at, size = 0, len(data)
        while size - at >= 8:
            (word,) = HEADER.unpack_from(data, at)
            end = at + 8 + (word >> 1)
            if end > size:
                break
            frames.append((word & 1, data[at + 8 : end]))
            at = end
        if rest:
            del rest[:at]
        elif at < size:
            rest += chunk[at:]
        return frames
