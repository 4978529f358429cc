"""Keep infos of a fixed shape in shared columns, so that they need no pickle.

A layout is the shape of an info: its keys, nesting, types and array shapes. A schema holds the
infos of one layout. Its record `i` is env `i`'s info, `n + i` its final info, and `2n` is blank.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from plugrl_async._base.memory import Field

Layout = tuple[tuple[str, type, Any], ...]
"""For each key: the value's type, and a dict's own layout or an array's (dtype, shape)."""

_SCALARS = {bool, int, float, *(np.dtype(code).type for code in "?bBhHiIlLqQefd")}
_NUMPY_BOOLS = np.array([None, np.False_, np.True_], object)


def layout_of(info: Mapping[str, Any], leaves: list[Any]) -> Layout:
    """Also appends the values, depth first, to `leaves`."""
    layout: list[Any] = []
    for key, value in info.items():
        kind = type(value)
        if kind is dict:
            layout.append((key, kind, layout_of(value, leaves)))
        else:
            layout.append((key, kind, (value.dtype, value.shape) if kind is np.ndarray else None))
            leaves.append(value)
    return tuple(layout)


def fields_of(layout: Layout, size: int) -> list[Field] | None:
    """A column for each leaf. None if some value needs a pickle."""
    fields: list[Field] = []
    for key, kind, detail in layout:
        if type(key) is not str or key == "final_obs":  # which Gymnasium batches as objects
            return None
        if kind is dict and (inner := fields_of(detail, size)) is not None:
            fields += inner
        elif kind is np.ndarray and detail[0].type in _SCALARS and detail[0].isnative:
            fields.append(((2 * size + 1, *detail[1]), detail[0].str))
        elif kind in _SCALARS:
            fields.append(((2 * size + 1,), np.dtype(kind).str))
        else:
            return None
    return fields


def read_one(layout: Layout, columns: Iterator[np.ndarray], record: int) -> dict[str, Any]:
    """The info as the env returned it."""
    info: dict[str, Any] = {}
    for key, kind, detail in layout:
        if kind is dict:
            info[key] = read_one(detail, columns, record)
        else:
            column = next(columns)
            info[key] = column[record, ...].copy() if detail else kind(column[record])
    return info


def read_batch(
    layout: Layout, columns: Iterator[np.ndarray], records: np.ndarray, mask: np.ndarray
) -> dict[str, Any]:
    """Gymnasium's batched form, with a row per record. Those outside `mask` are the blank."""
    infos: dict[str, Any] = {}
    for key, kind, detail in layout:
        if kind is dict:
            infos[key] = read_batch(detail, columns, records, mask)
        else:
            infos[key] = values = next(columns).take(records, 0)
            if kind is np.bool_:  # Gymnasium batches these as objects
                infos[key] = _NUMPY_BOOLS.take(values.view("u1") + mask.view("u1"))
        infos["_" + key] = mask.copy()
    return infos
