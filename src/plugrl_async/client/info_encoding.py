"""The envs' own infos, as arrays that the wire can carry."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plugrl_async.protocol.codec import MAX_MAP
from plugrl_async.transitions import infos as batching
from plugrl_async.vector.delivery import Delivery


class ShownInfos:
    """The info that came with each env's latest observation, for a server that asks for some."""

    def __init__(self, size: int, of_reset: Mapping[str, Any]) -> None:
        self._latest = batching.LatestInfos(size)
        self._everyone = np.arange(size)
        self._keys: Sequence[str] = ()
        self._latest.put(self._everyone, batching.own(of_reset))

    def want(self, keys: Sequence[str]) -> None:
        self._keys = keys
        # While no key is wanted, we keep no infos. Forget the old ones, or a later server that
        # wants some would get stale values.
        if not keys:
            self._latest.put(self._everyone, {})

    def note(self, delivery: Delivery) -> None:
        if self._keys:
            ids = delivery.mask.nonzero()[0]
            self._latest.put(ids, batching.own(delivery.infos(ids)))

    def of(self, ids: np.ndarray) -> dict[str, Any]:
        return _as_arrays(self._latest.take(ids), self._keys)


def step_infos(delivery: Delivery, ids: np.ndarray, keys: Sequence[str] | None) -> dict[str, Any]:
    """What the last steps of these envs returned: these keys, or with None all."""
    infos = delivery.infos(delivered := delivery.mask.nonzero()[0])
    own = batching.own(infos)
    if "final_info" in infos:
        own = batching.of_steps(own, infos["final_info"], infos["_final_info"])
    if len(ids) < len(delivered):
        own = batching.select(own, delivered.searchsorted(ids))
    return _as_arrays(own, keys)


def _as_arrays(infos: Mapping[Any, Any], keys: Sequence[str] | None = None) -> dict[str, Any]:
    """Each key has its mask, as in Gymnasium. Those whose values make no array are left out."""
    arrays: dict[str, Any] = {}
    for key in infos if keys is None else keys:
        if type(key) is str and f"_{key}" in infos and len(arrays) < MAX_MAP - 4:
            value, mask = infos[key], infos[f"_{key}"]
            column = (_as_arrays(value) or None) if isinstance(value, dict) else _array(value, mask)
            if column is not None:
                arrays[key], arrays[f"_{key}"] = column, mask
    return arrays


def _array(column: np.ndarray, mask: np.ndarray) -> np.ndarray | None:
    if column.dtype.hasobject:
        values = column[mask].tolist()
        if not all(
            isinstance(x, (str, int, float, list, tuple, np.generic, np.ndarray)) for x in values
        ):
            return None
        try:
            present = np.array(values)
        except (ValueError, TypeError, RuntimeError):  # of different shapes
            return None
        if present.dtype.kind == "U" and present.tolist() != values:  # it has made numbers text
            return None
        column = np.zeros((len(mask), *present.shape[1:]), present.dtype)
        column[mask] = present
    return column if column.dtype.kind in "biufU" else None
