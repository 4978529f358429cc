"""Carry envs' info dicts, and merge them into Gymnasium's batched form.

A flat dict of numbers is packed into the env's shared record; only its schema is ever pickled.
"""

import hashlib
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from plugrl_async.vector.layout import INFO_BYTES, Rows

PACKED_TYPES: dict[type, str] = {
    bool: "?",
    int: "q",
    float: "d",
    **{np.dtype(code).type: code for code in "bBhHiIfd"},
    np.int64: "q",
    np.uint64: "Q",
}
_MAX_SCHEMAS = 256

Kinds = tuple[tuple[str, ...], tuple[type, ...]]


class InfoPacker:
    """The worker's side."""

    def __init__(self, rows: Rows, announce: Callable[..., None]) -> None:
        self._memory = rows.info.reshape(-1).data
        self._announce = announce
        self._known: dict[Kinds, tuple[int, Any]] = {}

    def pack(self, env_id: int, info: Mapping[str, Any]) -> int:
        """Return the id of the schema used, or 0 if `info` needs a pickle."""
        values = info.values()
        kinds = (tuple(info), tuple(map(type, values)))
        schema, pack_into = self._known.get(kinds) or self._learn(kinds)
        if schema:
            try:
                pack_into(self._memory, env_id * INFO_BYTES, *values)
            except struct.error:  # an int beyond 64 bits
                return 0
        return schema

    def _learn(self, kinds: Kinds) -> tuple[int, Any]:
        keys, types = kinds
        if len(self._known) >= _MAX_SCHEMAS:
            return 0, None
        entry: tuple[int, Any] = (0, None)
        if all(type(key) is str for key in keys) and all(kind in PACKED_TYPES for kind in types):
            packer = struct.Struct("=" + "".join(PACKED_TYPES[kind] for kind in types))
            if packer.size <= INFO_BYTES:
                # A digest, so that all workers agree on the id without talking.
                digest = hashlib.blake2b(repr(kinds).encode(), digest_size=7).digest()
                entry = (int.from_bytes(digest) + 1, packer.pack_into)
                self._announce("schema", entry[0], kinds)
        self._known[kinds] = entry
        return entry


class Schema:
    """The parent's side: one column view of the shared records per key."""

    def __init__(self, rows: Rows, kinds: Kinds) -> None:
        self.columns: list[tuple[str, type, np.ndarray]] = []
        at = 0
        for key, kind in zip(*kinds, strict=True):
            dtype = np.dtype(PACKED_TYPES[kind])
            column = rows.info[:, at : at + dtype.itemsize].view(dtype)[:, 0]
            self.columns.append((key, kind, column))
            at += dtype.itemsize
        self.size = at

    def one(self, env_id: int) -> dict[str, Any]:
        return {key: kind(column[env_id]) for key, kind, column in self.columns}


def merge(size: int, entries: Sequence[tuple[int, Mapping[Any, Any]]]) -> dict[str, Any]:
    """Batch (position, info) pairs: an array per key, and a mask under `_key`."""
    columns: dict[Any, tuple[list[int], list[Any]]] = {}
    for position, info in entries:
        for key, value in info.items():
            if key not in columns:
                columns[key] = ([], [])
            columns[key][0].append(position)
            columns[key][1].append(value)
    merged: dict[str, Any] = {}
    for key, (positions, values) in columns.items():
        if key == "final_obs":
            merged[key] = object_column(size, positions, values)
        elif all(isinstance(value, dict) for value in values):
            merged[key] = merge(size, list(zip(positions, values, strict=True)))
        else:
            merged[key] = _column(size, positions, values)
        merged[f"_{key}"] = mask = np.zeros(size, bool)
        mask[positions] = True
    return merged


def _column(size: int, positions: list[int], values: list[Any]) -> np.ndarray:
    """A typed array if that keeps every value exactly, else an array of objects."""
    kinds = set(map(type, values))
    numbers = all(kind in (bool, int, float) or issubclass(kind, np.number) for kind in kinds)
    if numbers or (kinds == {np.ndarray} and len({(v.shape, v.dtype) for v in values}) == 1):
        stacked = np.array(values)
        if not numbers or kinds == {float} or _same(stacked.tolist(), values):
            column = np.zeros((size, *stacked.shape[1:]), stacked.dtype)
            column[positions] = stacked
            return column
    return object_column(size, positions, values)


def _same(stored: list[Any], values: list[Any]) -> bool:
    plain = [value.item() if isinstance(value, np.generic) else value for value in values]
    return all(a == b or a != a for a, b in zip(stored, plain, strict=True))


def object_column(size: int, positions: Sequence[int], values: Sequence[Any]) -> np.ndarray:
    column = np.empty(size, object)
    for position, value in zip(positions, values, strict=True):
        column[position] = value
    return column


def split(infos: Mapping[str, Any], position: int) -> dict[str, Any]:
    """The inverse of `merge`, for one row. A key without a mask belongs to every row."""
    info = {}
    for key, column in infos.items():
        if isinstance(key, str) and key.startswith("_") and key[1:] in infos:
            continue
        mask = infos.get(f"_{key}")
        if mask is None or mask[position]:
            if isinstance(column, Mapping):
                info[key] = split(column, position)
            else:
                info[key] = column[position] if np.ndim(column) else column
    return info


def join(size: int, parts: Sequence[tuple[np.ndarray, Mapping[str, Any]]]) -> dict[str, Any]:
    """Put infos that are batched already, each with its positions, into one batch."""
    joined: dict[str, Any] = {}
    for key in dict.fromkeys(key for _, infos in parts for key in infos):
        if key.startswith("_") and any(key[1:] in infos for _, infos in parts):
            continue
        having = [(at, infos) for at, infos in parts if key in infos]
        mask = np.zeros(size, bool)
        for at, infos in having:
            mask[at] = infos.get(f"_{key}", True)
        if all(isinstance(infos[key], Mapping) for _, infos in having):
            joined[key] = join(size, [(at, infos[key]) for at, infos in having])
        else:
            arrays = [np.asarray(infos[key]) for _, infos in having]
            dtype = np.result_type(*arrays)
            shape = (size, *arrays[0].shape[1:])
            joined[key] = np.empty(shape, dtype) if dtype.hasobject else np.zeros(shape, dtype)
            for (at, _), array in zip(having, arrays, strict=True):
                joined[key][at] = array
        joined[f"_{key}"] = mask
    return joined
