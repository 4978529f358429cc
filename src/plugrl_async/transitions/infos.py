"""Batch infos as Gymnasium does, pick rows out of a batch, and put batches together.

A batch has an array for each key, and under `_key` a mask of the rows that have that key. Shared
memory, the wire and the disk each have a thin encoder beside their other code.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Infos = dict[str, Any]
"""A batch of infos."""

_ENGINE_KEYS = frozenset(
    prefix + key
    for key in ("valid", "reset_only", "restarted", "offline", "final_obs", "final_info")
    for prefix in ("", "_")
) | {"episode_id", "_episode_id"}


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


def own(infos: Mapping[str, Any]) -> dict[str, Any]:
    """Without the keys that the engine adds."""
    return {key: column for key, column in infos.items() if key not in _ENGINE_KEYS}


def select(infos: Mapping[str, Any], rows: np.ndarray) -> dict[str, Any]:
    """A key that none of the rows has is left out."""
    picked: dict[str, Any] = {}
    for key, column in infos.items():
        if isinstance(column, Mapping):
            picked[key] = select(column, rows)
        else:
            picked[key] = np.asarray(column)[rows] if np.ndim(column) else column
    for key in [key for key in picked if f"_{key}" in picked and not picked[f"_{key}"].any()]:
        del picked[key], picked[f"_{key}"]
    return picked


def join(size: int, parts: Sequence[tuple[np.ndarray, Mapping[str, Any]]]) -> dict[str, Any]:
    """Each part is the places that its rows get, and their infos."""
    joined: dict[str, Any] = {}
    if all(overlay(joined, widen(part, at, size)) for at, part in parts):
        return joined
    rows = [(i, split(part, k)) for at, part in parts for k, i in enumerate(at.tolist())]
    return merge(size, rows)  # a key has several types


def of_steps(infos: dict[str, Any], finals: dict[str, Any], ended: np.ndarray) -> dict[str, Any]:
    """The infos that the steps themselves returned, in same-step mode.

    There, the row of an episode's end has the info of the next episode's reset. The info of the
    step is in `finals`.
    """
    sources = ((~ended).nonzero()[0], infos), (ended.nonzero()[0], finals)
    return join(len(ended), [(rows, select(source, rows)) for rows, source in sources])


@dataclass(eq=False)
class _Batch:
    env_ids: np.ndarray  # in ascending order
    infos: dict[str, Any]


class LatestInfos:
    """Each env's latest info.

    The same envs are usually put and then taken together. So a batch is kept whole, and is split
    only when other envs are asked for.
    """

    def __init__(self, size: int) -> None:
        self._batches = np.empty(size, object)
        self._newest = _Batch(np.zeros(0, np.intp), {})  # not in `_batches` until it must be

    def put(self, ids: np.ndarray, infos: dict[str, Any]) -> None:
        if ids.tobytes() != self._newest.env_ids.tobytes():
            self._batches[self._newest.env_ids] = self._newest
        self._newest = _Batch(ids, infos)

    def take(self, ids: np.ndarray) -> dict[str, Any]:
        if ids.tobytes() == self._newest.env_ids.tobytes():
            return dict(self._newest.infos)
        self._batches[self._newest.env_ids] = self._newest
        batches = self._batches[ids].tolist()
        if batches and batches.count(batch := batches[0]) == len(ids):
            return select(batch.infos, batch.env_ids.searchsorted(ids))
        places: dict[_Batch, list[int]] = {}
        for k, batch in enumerate(batches):
            places.setdefault(batch, []).append(k)
        parts = [
            (np.array(at), select(batch.infos, batch.env_ids.searchsorted(ids[at])))
            for batch, at in places.items()
            if batch.infos
        ]
        return join(len(ids), parts)
