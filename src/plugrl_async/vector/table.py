"""The parent's view of the rows: which envs are pending, which have finished, and their results.

Invariant: an env is `pending` from the moment its job is accepted until `take` delivers the
result. In between, its id enters `finished` once.
"""

from array import array
from copy import deepcopy
from typing import Any

import numpy as np

from plugrl_async._base.spaces import Tree
from plugrl_async.vector import infos
from plugrl_async.vector.layout import Rows

Extras = dict[int, dict[str, Any]]
"""By env id, the parts of a result that have no shared row: `info`, `final_info`, `block_info`,
and `trace`, the (observation leaves, reward) of a chunk's earlier steps."""


class Table:
    def __init__(self, tree: Tree, rows: Rows) -> None:
        self.tree = tree
        self.rows = rows
        self.size = rows.num_envs
        self.everyone = np.arange(self.size)
        self.shown = 2 * self.everyone  # the row of each env's last delivered observation
        self.pending = np.zeros(self.size, bool)
        self.ended = np.zeros(self.size, bool)  # delivered a done row, and has not reset since
        self.finished = array("i")  # in order of arrival
        self.extras: Extras = {}
        self.schemas: dict[int, infos.Schema] = {}

    def finished_ids(self) -> np.ndarray:
        return np.frombuffer(self.finished.tobytes(), np.int32).astype(np.intp)

    def running(self) -> np.ndarray:
        mask = self.pending.copy()
        mask[self.finished_ids()] = False
        return mask

    def count(self, among: np.ndarray) -> int:
        """How many of the envs in the mask have finished."""
        return int(np.count_nonzero(among[self.finished_ids()])) if self.finished else 0

    def take(self, among: np.ndarray | None = None) -> tuple[np.ndarray, Extras]:
        """Deliver the finished envs, or those of them in a mask, in the order they finished.

        Their records and shown rows stay as they are until their next job is posted.
        """
        ids = self.finished_ids()
        del self.finished[:]
        if among is not None:
            chosen = among[ids]
            self.finished.frombytes(ids[~chosen].astype(np.int32).tobytes())
            ids = ids[chosen]
        if len(ids) == self.size:
            self.shown ^= 1
            self.pending.fill(False)
            extras, self.extras = self.extras, {}
        else:
            self.shown[ids] ^= 1
            self.pending[ids] = False
            extras = {i: self.extras.pop(i) for i in list(self.extras) if not self.pending[i]}
        return ids, extras

    def final_row(self, env_id: Any) -> Any:
        return 2 * self.size + env_id

    def leaves_at(self, row: int) -> list[Any]:
        """Private copies of one observation's leaves."""
        return [deepcopy(c[row]) if c.dtype.hasobject else c[row].copy() for c in self.rows.obs]

    def gather(self, rows: np.ndarray) -> list[np.ndarray]:
        """Private copies of many observations, a column per leaf."""
        columns = [column.take(rows, axis=0) for column in self.rows.obs]
        for k in self.tree.opaque:
            columns[k] = deepcopy(columns[k])
        return columns

    def repeat_last(self, env_id: int, as_final: bool) -> None:
        """Give a restart marker the last real observation."""
        shown = self.shown[env_id]
        for column in self.rows.obs:
            column[self.final_row(env_id) if as_final else shown ^ 1] = column[shown]

    def info_of(self, env_id: int, extras: Extras) -> dict[str, Any]:
        """The info that one delivered env returned last."""
        if schema := int(self.rows.schema[env_id]):
            return self.schemas[schema].one(env_id)
        for first, extra in extras.items():
            count, batched = extra.get("block_info", (0, None))
            if first <= env_id < first + count:
                return infos.split(batched, env_id - first)
        return extras.get(env_id, {}).get("info", {})

    def batch_infos(
        self, ids: np.ndarray, positions: np.ndarray, size: int, extras: Extras
    ) -> dict[str, Any]:
        """Gymnasium's batched infos, with env `ids[k]` in row `positions[k]` of `size`."""
        if not extras and not self.schemas:
            return {}
        if not extras and len(self.schemas) == 1 and ids is positions:
            return self._one_schema(ids)
        place = np.empty(self.size, np.intp)
        place[ids] = positions
        entries, blocks = [], []
        for env_id, extra in sorted(extras.items()):
            if "block_info" in extra:
                count, batched = extra["block_info"]
                blocks.append((place[env_id : env_id + count], batched))
            if "final_info" in extra:
                final = self.tree.nest(self.leaves_at(self.final_row(env_id)))
                ending = {"final_obs": final, "final_info": extra["final_info"]}
                entries.append((int(place[env_id]), ending))
            if "info" in extra:
                entries.append((int(place[env_id]), extra["info"]))
        packed = self._packed_infos(ids, positions, size, entries) if self.schemas else {}
        merged = {**packed, **infos.merge(size, entries)} if entries else packed
        return infos.join(size, [*blocks, (np.arange(size), merged)]) if blocks else merged

    def _one_schema(self, ids: np.ndarray) -> dict[str, Any]:
        """The usual case, in few array operations: each costs microseconds in a cold parent."""
        (schema,) = self.schemas.values()
        mask = np.zeros(self.size, bool)
        mask[ids] = self.rows.schema[ids]
        if not np.count_nonzero(mask):
            return {}
        batched = {}
        for key, _, column in schema.columns:
            batched[key] = values = np.zeros(self.size, column.dtype)
            np.copyto(values, column, where=mask)
            batched["_" + key] = mask.copy()
        return batched

    def _packed_infos(
        self, ids: np.ndarray, positions: np.ndarray, size: int, entries: list[tuple[int, Any]]
    ) -> dict[str, Any]:
        """Copy packed infos a column at a time. Those whose keys clash join `entries` instead."""
        used = self.rows.schema[ids]
        keys = {key for _, info in entries for key in info}
        groups = []
        clash = False
        for number in set(used.tolist()) - {0}:
            schema, chosen = self.schemas[number], used == number
            groups.append((schema, ids[chosen], positions[chosen]))
            for key, _, _ in schema.columns:
                clash |= key in keys
                keys.add(key)
        packed = {}
        for schema, group, at in groups:
            if clash:
                entries += zip(at.tolist(), map(schema.one, group.tolist()), strict=True)
                continue
            mask = np.zeros(size, bool)
            mask[at] = True
            for key, _, column in schema.columns:
                packed[key] = values = np.zeros(size, column.dtype)
                values[at] = column[group]
                packed[f"_{key}"] = mask.copy()
        return packed
