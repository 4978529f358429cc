"""Pick rows out of batched infos, and put rows of several batches together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from plugrl_async.vector.shared import batching

_ENGINE_KEYS = frozenset(
    prefix + key
    for key in ("valid", "reset_only", "restarted", "offline", "final_obs", "final_info")
    for prefix in ("", "_")
) | {"episode_id", "_episode_id"}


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
    if all(batching.overlay(joined, batching.widen(part, at, size)) for at, part in parts):
        return joined
    rows = [(i, batching.split(part, k)) for at, part in parts for k, i in enumerate(at.tolist())]
    return batching.merge(size, rows)  # a key has several types


def of_steps(infos: dict[str, Any], finals: dict[str, Any], ended: np.ndarray) -> dict[str, Any]:
    """In same-step mode, a row that has `ended` shows a reset's info, and its step's is final."""
    sources = ((~ended).nonzero()[0], infos), (ended.nonzero()[0], finals)
    return join(len(ended), [(rows, select(source, rows)) for rows, source in sources])


@dataclass(eq=False)
class _Batch:
    env_ids: np.ndarray  # in ascending order
    infos: dict[str, Any]


class LatestInfos:
    """Each env's latest info. It stays in the batch that it came in, as most are taken whole."""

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
