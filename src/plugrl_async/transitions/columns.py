"""Keep values by row: arrays or tensors, alone or nested in dicts and tuples."""

from collections.abc import Callable, Iterator, Mapping
from types import EllipsisType
from typing import Any

import numpy as np

from plugrl_async._base.spaces import Batched, Misfit
from plugrl_async.transitions.infos import object_column

Index = np.ndarray | EllipsisType | slice | int | tuple[np.ndarray, ...]
"""Selects rows, as in NumPy."""

Flat = dict[Any, np.ndarray]
"""Arrays with the same number of rows, under any keys."""


class Columns:
    """Rows go in and out as copies. A row that was never put is zero.

    The first value that is put fixes the nesting and the shapes.

    Args:
        name: What errors call the values.
        lead: The leading shape, such as the number of envs. Without it, the columns grow to hold
            any row that is named, and a dict may bring new keys or lack some.
    """

    def __init__(self, name: str, *lead: int) -> None:
        self._name, self._lead, self._grows = name, lead or (0,), not lead
        self.columns: Any = None  # nested like the values, with the leading shape `lead`
        self._flat: Any = None  # its parts, if they are all arrays: the usual case, which is tuned
        self._keys: list[Any] | None = None  # of those parts, unless they are a tuple's
        self._forms: list[tuple[np.dtype, tuple[int, ...]]] = []  # their dtypes and row shapes

    def put(self, index: Any, rows: int, value: Batched) -> None:
        """Write `rows` rows, at the places of the leading shape that `index` selects."""
        try:
            if self._put_flat(index, rows, value):
                return
        except IndexError:
            if not self._grows:
                raise
        if self._grows:
            self._make_room(index)
        self._replace(self._put(self.columns, index, rows, value, self._name))

    def take(self, index: Any) -> Batched:
        """`index` is an array of places on the first axis, or a tuple with one for each axis.

        Before anything was put, the result is None.
        """
        if self._flat is None or type(index) is tuple:
            if self._grows and self.columns is not None:
                self._make_room(index)
            return take(self.columns, index)
        try:
            parts = [column.take(index, 0) for column in self._flat]
        except IndexError:
            if not (self._grows and self._make_room(index)):
                raise
            return self.take(index)
        return tuple(parts) if self._keys is None else dict(zip(self._keys, parts))

    def reserve(self, rows: int) -> None:
        """Make room for this many rows at once, in columns that grow."""
        self._make_room(np.array([rows - 1]))

    def _replace(self, columns: Any) -> None:
        self.columns, self._flat = columns, None
        if not isinstance(columns, (dict, tuple)):
            return
        parts = [*_parts(columns).values()]
        if all(type(part) is np.ndarray for part in parts):
            self._flat, self._keys = parts, [*columns] if isinstance(columns, dict) else None
            self._forms = [(part.dtype, part.shape[len(self._lead) :]) for part in parts]

    def _make_room(self, index: np.ndarray) -> bool:
        """Whether it had to."""
        needed, size = max(index.tolist(), default=-1) + 1, self._lead[0]
        if needed <= size:
            return False
        self._lead = (max(needed, size * 3 // 2),)
        if self.columns is not None:
            old, self.columns = self.columns, None
            self._replace(self._put(None, slice(size), size, old, self._name))
        return True

    def _put_flat(self, index: Any, rows: int, value: Any) -> bool:
        """False unless `value` is just like the flat columns, so that `_put` must look closer."""
        if self._flat is None or type(value) is not type(self.columns):
            return False
        if len(value) != len(self._flat) or not (self._keys is None or [*value] == self._keys):
            return False
        parts = value if self._keys is None else value.values()
        for column, (dtype, shape), new in zip(self._flat, self._forms, parts):
            if type(new) is not np.ndarray or new.dtype is not dtype or new.shape != (rows, *shape):
                return False
            column[index] = new
        return True

    def _put(self, column: Any, index: Any, rows: int, value: Any, name: str) -> Any:
        if type(value) is not np.ndarray:
            if isinstance(value, (Mapping, tuple)):
                return self._put_parts(column, index, rows, value, name)
            value = value.detach() if hasattr(value, "detach") else _array(value)
        if value.shape[:1] != (rows,):
            raise Misfit(f"{name} has shape {tuple(value.shape)}, but must have {rows} rows first")
        plain, shape = type(value) is np.ndarray, (*self._lead, *value.shape[1:])
        if column is None:
            column = np.zeros(shape, value.dtype) if plain else value.new_zeros(shape)
        elif isinstance(column, np.ndarray) != plain or getattr(column, "shape", None) != shape:
            raise Misfit(f"{name} has another type or row shape than it had at first")
        elif column.dtype != value.dtype:
            if not plain:
                raise Misfit(f"{name} is {value.dtype}, but was {column.dtype} at first")
            column = column.astype(np.result_type(column, value), copy=False)
        column[index] = value
        return column

    def _put_parts(self, column: Any, index: Any, rows: int, value: Any, name: str) -> Any:
        parts = _parts(value)
        old = dict.fromkeys(parts) if column is None else _parts(column)
        if old.keys() != parts.keys() and not self._grows:
            raise Misfit(f"{name} has the parts {list(parts)}, but had {list(old)} at first")
        new = dict(old)
        for key, part in parts.items():
            new[key] = self._put(old.get(key), index, rows, part, f"{name}[{key!r}]")
        return tuple(new.values()) if isinstance(value, tuple) else new


def take(value: Batched, index: Index) -> Batched:
    """Rows of every array in `value`. An array or mask as the index gives copies."""
    if isinstance(value, dict):
        return {
            key: part[index] if type(part) is np.ndarray else take(part, index)
            for key, part in value.items()
        }
    if isinstance(value, tuple):
        return tuple(take(part, index) for part in value)
    return None if value is None else value[index]


def map_columns(change: Callable[[Any], Any], value: Batched) -> Batched:
    """Apply `change` to every array or tensor in `value`."""
    if isinstance(value, dict):
        return {key: map_columns(change, part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map_columns(change, part) for part in value)
    return None if value is None else change(value)


def concatenate(values: list[Any]) -> Any:
    """The rows of values that are nested alike, one value after another."""
    first = values[0]
    if isinstance(first, dict):
        return {key: concatenate([value[key] for value in values]) for key in first}
    if isinstance(first, tuple):
        return tuple(concatenate([*parts]) for parts in zip(*values, strict=True))
    if first is None or isinstance(first, np.ndarray):
        return None if first is None else np.concatenate(values)
    import torch  # a column that is no array is a tensor

    return torch.cat(values)


def leaves_in(value: Batched, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """What lies in nested dicts and tuples, each with its path."""
    if isinstance(value, (Mapping, tuple)):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves_in(part, (*path, key))
    else:
        yield path, value


def nested_like(value: Batched, path: tuple[Any, ...], leaves: Mapping[Any, Any]) -> Batched:
    """Undo `leaves_in`, with other leaves."""
    if isinstance(value, Mapping):
        return {key: nested_like(part, (*path, key), leaves) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(nested_like(part, (*path, k), leaves) for k, part in enumerate(value))
    return leaves[path]


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, tuple):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else {}


def _array(value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError:  # rows of different lengths
        return object_column(len(value), range(len(value)), value)
