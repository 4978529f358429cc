"""The info keys that an agent asks for, as columns that every client's rows can share.

Invariant: a key keeps the shape that it first came in. So one client cannot spoil a batch.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plugrl_async.policies.agent import Mismatch
from plugrl_async.protocol.codec import brief
from plugrl_async.transitions.columns import Flat
from plugrl_async.transitions.masks import ACTION_MASK
from plugrl_async.transitions.wanted_infos import WantedInfos

MAX_ROW_BYTES = 1 << 18  # of all the keys together
_MAX_COLUMNS, _MAX_DEPTH = 256, 8
_MAP = np.zeros(0, "V1")  # stands for a nested map


class InfoColumns:
    def __init__(self, keys: Sequence[str], with_masks: bool = False) -> None:
        """`with_masks` also asks for a game's action masks, which it need not have."""
        self.keys = [*dict.fromkeys([*keys, *[ACTION_MASK] * with_masks])]
        self.wanted = WantedInfos(keys)
        self.row_bytes = 0
        self._blanks: Flat = {}  # by path: an array without rows

    def read(self, infos: Mapping[Any, Any], rows: int) -> Flat:
        """By path, each key's values, and under `_key` which rows have it."""
        flat: Flat = {}
        self._collect(infos, self.keys, (), rows, flat)
        blanks = dict(self._blanks)
        for path, array in flat.items():
            blank = blanks.setdefault(path, array[:0].copy())
            if _form(blank) != _form(array):
                raise Mismatch(
                    f"info{list(path)} has rows of {brief(array[:0])}, but had {brief(blank)}. "
                    "A key that the agent asks for must keep one shape in all envs."
                )
            if array.itemsize > blank.itemsize:
                blanks[path] = array[:0].copy()
        size = sum(int(np.prod(x.shape[1:])) * x.itemsize for x in blanks.values())
        if size > MAX_ROW_BYTES or len(blanks) > _MAX_COLUMNS:
            raise Mismatch(f"The infos {self.keys} exceed {MAX_ROW_BYTES:,} bytes for each env.")
        self._blanks, self.row_bytes = blanks, size
        if self.wanted.missing:
            self.wanted.note([path[0] for path in flat])
        return self.filled(flat, rows)

    def _collect(
        self, infos: Any, keys: Any, above: tuple[str, ...], rows: int, flat: Flat
    ) -> None:
        for key in keys:
            value, path = infos.get(key), (*above, key)
            if isinstance(value, dict) and len(path) < _MAX_DEPTH:
                flat[path] = _MAP
                own = [k for k in value if type(k) is str and not (k[:1] == "_" and k[1:] in value)]
                self._collect(value, own, path, rows, flat)
            elif _has_rows(value, rows):
                flat[path] = value
            else:
                continue
            mask = infos.get(f"_{key}")
            stated = _has_rows(mask, rows) and mask.ndim == 1 and mask.dtype == bool
            flat[(*above, f"_{key}")] = mask.view("u1") > 0 if stated else np.ones(rows, bool)

    def filled(self, flat: Flat, rows: int) -> Flat:
        """With zeros, and so false masks, for the known keys that it lacks."""
        return {
            path: flat[path] if path in flat else np.zeros((rows, *blank.shape[1:]), blank.dtype)
            for path, blank in self._blanks.items()
            if blank.dtype != _MAP.dtype
        }


def nested(flat: Flat) -> dict[str, Any]:
    infos: dict[str, Any] = {}
    for (*above, key), array in flat.items():
        inner = infos
        for name in above:
            inner = inner.setdefault(name, {})
        inner[key] = array
    return infos


def _has_rows(value: Any, rows: int) -> bool:
    return isinstance(value, np.ndarray) and value.shape[:1] == (rows,) and value.dtype.kind != "S"


def _form(array: np.ndarray) -> Any:
    return array.shape[1:], "number" if array.dtype.kind in "biuf" else array.dtype.kind
