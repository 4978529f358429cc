"""Build the client's messages from the engine's rows, and keep one connection's per-env state."""

from typing import Any

import numpy as np

from plugrl_async.client.plan import Plan
from plugrl_async.protocol import codec
from plugrl_async.protocol.observation import WireFormat
from plugrl_async.recording.stats import Stats
from plugrl_async.vector.delivery import Delivery
from plugrl_async.vector.table import Table


class Framer:
    def __init__(self, table: Table, wire: WireFormat, stats: Stats, plan: Plan) -> None:
        self._table, self._wire, self._stats, self._plan = table, wire, stats, plan
        size = max(int(group.slots[-1]) for group in plan.groups) + 1
        self.wire_ids = np.arange(size)
        self._unused_id = size
        self._reusable = np.zeros(table.size, bool)
        self.late: list[dict[str, Any]] = []

    def infer(self, slots: np.ndarray, real: np.ndarray) -> memoryview:
        ids = self._envs(slots)
        message: dict[str, Any] = {"message_type": "infer", **self._head(slots, real)}
        if self._plan.reuse:
            message["reuse"] = reuse = self._reusable[ids] & real
            ids = ids[~reuse]
        message["data"] = self._wire.observe(self._table.rows.obs, self._table.rows.shown[ids])
        return codec.encode(message)

    def feedback(self, delivery: Delivery, slots: np.ndarray, real: np.ndarray) -> memoryview:
        message = self._feedback(delivery, slots, real)
        if self.late:
            message = _concatenate([*self.late, message])
            self.late = []
        return codec.encode({"message_type": "feedback", **message})

    def postpone(self, delivery: Delivery, ids: np.ndarray) -> None:
        """Keep these envs' feedback for the next turn, and go on under fresh wire indices.

        For results that come after an empty feedback: the protocol then wants an infer, but not
        from an index that still owes feedback. The server sees one chain end and another begin.
        """
        if len(ids):
            self.late.append(_concatenate([self._feedback(delivery, ids, np.ones(len(ids), bool))]))
            self.wire_ids[ids] = self._unused_id + np.arange(len(ids))
            self._unused_id += len(ids)
            self._reusable[ids] = False

    def _envs(self, slots: np.ndarray) -> np.ndarray:
        return np.minimum(slots, self._table.size - 1)

    def _head(self, slots: np.ndarray, real: np.ndarray) -> dict[str, Any]:
        head = {
            "env_indices": self.wire_ids[slots],
            "step_ids": self._stats.chunks[self._envs(slots)],
        }
        return {**head, "mask": real} if self._plan.padded else head

    def _feedback(self, delivery: Delivery, slots: np.ndarray, real: np.ndarray) -> dict[str, Any]:
        rows, stats, ids = delivery.rows, self._stats, self._envs(slots)
        terminated, truncated, _, restarted, _ = delivery.flags[:, ids] & real
        done = terminated | truncated
        self._reusable[ids[real]] = ~done[real]
        info: dict[str, Any] = {}
        if self._plan.step_info:
            info = {"steps": rows.steps[ids] * real, "restarted": restarted}
        if done.any() or self.late or not self._plan.step_info:
            info["episode"] = {
                "r": np.where(done, stats.last_return[ids], 0).astype(np.float32),
                "l": np.where(done, stats.last_length[ids], 0).astype(np.int32),
                "s": stats.last_success[ids] & done,
                "mask": done & ~restarted,
            }
        head = self._head(slots, real)
        head["step_ids"] = np.where(done, stats.last_chunks[ids], head["step_ids"]) - real
        shown = np.where(real, delivery.last_rows()[ids], rows.shown[ids])
        data = {
            "obs": self._wire.observe(rows.obs, shown),
            "rewards": np.where(real, rows.reward[ids], 0).astype(np.float32),
            "terminated": terminated,
            "truncated": truncated,
            "info": info if len(ids) else {},
        }
        return {**head, "data": data}


def _concatenate(parts: list[Any]) -> Any:
    """Join messages row-wise into one that no longer reads the shared rows."""
    if isinstance(parts[0], dict):
        parts = [part for part in parts if part]  # an empty feedback has no info
        keys = [key for key in (parts[0] if parts else ()) if all(key in part for part in parts)]
        return {key: _concatenate([part[key] for part in parts]) for key in keys}
    return np.concatenate([p.array() if isinstance(p, codec.Gather) else p for p in parts])
