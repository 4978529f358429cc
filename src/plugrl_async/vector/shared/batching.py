"""Turn infos into Gymnasium's batched form and back: an array per key, and a mask under `_key`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np


def merge(size: int, entries: Sequence[tuple[int, Mapping[Any, Any]]]) -> dict[str, Any]:
    """Batch (position, info) pairs."""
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


def object_column(size: int, positions: Sequence[int], values: Iterable[Any]) -> np.ndarray:
    column = np.empty(size, object)
    for position, value in zip(positions, values):
        column[position] = value
    return column


def overlay(infos: dict[str, Any], part: dict[str, Any]) -> bool:
    """Add a batch of the same size that fills other rows. False if a key's types differ."""
    for key, new in part.items():
        if (mask := part.get(f"_{key}")) is None:
            continue
        old = infos.setdefault(key, new)
        if old is new:
            infos[f"_{key}"] = mask
            continue
        if type(old) is dict or type(new) is dict:
            if type(old) is not type(new) or not overlay(old, new):
                return False
        elif (old.dtype, old.shape) == (new.dtype, new.shape):
            old[mask] = new[mask]
        else:
            return False
        infos[f"_{key}"] |= mask
    return True


def split(infos: Mapping[str, Any], position: int) -> dict[str, Any]:
    """The inverse of `merge`, for one row. A key without a mask belongs to every row."""
    info = {}
    for key, column in infos.items():
        if _is_mask(key, infos):
            continue
        mask = infos.get(f"_{key}")
        if mask is None or mask[position]:
            if isinstance(column, Mapping):
                info[key] = split(column, position)
            else:
                info[key] = column[position] if np.ndim(column) else column
    return info


def widen(infos: Mapping[str, Any], rows: slice | np.ndarray, size: int) -> dict[str, Any]:
    """Batched infos, at these rows of a larger batch."""
    wide: dict[str, Any] = {}
    for key, column in infos.items():
        if isinstance(column, Mapping):
            wide[key] = widen(column, rows, size)
        else:
            array = np.asarray(column)
            blank = None if array.dtype.hasobject else np.zeros((), array.dtype)
            wide[key] = np.full((size, *array.shape[1:]), blank, array.dtype)
            wide[key][rows] = array
        if f"_{key}" not in infos and not _is_mask(key, infos):
            wide[f"_{key}"] = mask = np.zeros(size, bool)
            mask[rows] = True
    return wide


def _is_mask(key: Any, infos: Mapping[str, Any]) -> bool:
    return isinstance(key, str) and key.startswith("_") and key[1:] in infos
