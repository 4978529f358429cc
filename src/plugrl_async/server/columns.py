"""Keep values for each of a connection's envs, as flat arrays under any keys."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

Flat = dict[Any, np.ndarray]


class Columns:
    """A row for each slot. They grow on demand, and a row that was never put is zero."""

    def __init__(self) -> None:
        self._columns: Flat = {}
        self._size = 0

    def put(self, slots: np.ndarray, values: Flat) -> None:
        self._reach(slots)
        for key, array in values.items():
            if (column := self._columns.get(key)) is None:
                column = self._columns[key] = np.zeros((self._size, *array.shape[1:]), array.dtype)
            elif column.dtype != array.dtype:  # text may get longer
                dtype = np.promote_types(column.dtype, array.dtype)
                column = self._columns[key] = column.astype(dtype, copy=False)
            column[slots] = array

    def get(self, slots: np.ndarray) -> Flat:
        self._reach(slots)
        return {key: column.take(slots, 0) for key, column in self._columns.items()}

    def _reach(self, slots: np.ndarray) -> None:
        if (size := max(slots.tolist(), default=-1) + 1) > self._size:
            self._size = max(size, self._size * 3 // 2)
            for key, column in self._columns.items():
                self._columns[key] = np.zeros((self._size, *column.shape[1:]), column.dtype)
                self._columns[key][: len(column)] = column


def rows_of(values: Flat, chosen: Any) -> Flat:
    return {key: array[chosen] for key, array in values.items()}


def with_reused(seen: Columns, slots: np.ndarray, reuse: np.ndarray, sent: Flat) -> Flat:
    """All the rows of an infer: those that were `sent`, and among them those to `reuse`."""
    if 1 not in reuse.tobytes():
        return sent
    flat = seen.get(slots)
    for key, array in sent.items():
        column = flat.get(key, np.zeros((len(slots), *array.shape[1:]), array.dtype))
        flat[key] = column.astype(np.promote_types(column.dtype, array.dtype), copy=False)
        flat[key][~reuse] = array
    return flat


def leaves_in(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """What lies in nested dicts and tuples, each with its path."""
    if isinstance(value, (Mapping, tuple)):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves_in(part, (*path, key))
    else:
        yield path, value


def nested_like(value: Any, path: tuple[Any, ...], leaves: Mapping[Any, Any]) -> Any:
    """Undo `leaves_in`, with other leaves."""
    if isinstance(value, Mapping):
        return {key: nested_like(part, (*path, key), leaves) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(nested_like(part, (*path, k), leaves) for k, part in enumerate(value))
    return leaves[path]
