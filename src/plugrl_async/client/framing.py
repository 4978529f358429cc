"""Build the client's messages from the engine's rows, and keep one connection's per-env state.

This runs twice in every exchange, with cold caches, so the usual case makes few NumPy calls.
"""

from typing import Any, NamedTuple

import numpy as np

from plugrl_async.client.plan import Group, Plan
from plugrl_async.protocol import codec, frames
from plugrl_async.protocol.observation import WireFormat, picture_packer
from plugrl_async.recording.stats import TOTALS, Stats
from plugrl_async.vector.delivery import Delivery
from plugrl_async.vector.table import Table


class Slots(NamedTuple):
    """The rows of one message."""

    envs: np.ndarray
    indices: np.ndarray  # on the wire
    real: np.ndarray


class Framer:
    def __init__(self, table: Table, wire: WireFormat, stats: Stats, plan: Plan) -> None:
        self._table, self._wire, self._stats, self._plan = table, wire, stats, plan
        self._indices = table.everyone.copy()  # for compact batches
        self._unused_index = table.size
        self._reusable = table.none.copy()
        self._pictures, self._packer = picture_packer(table.tree, plan.packed_frames)
        nobody = table.everyone[:0]
        self._no_observation = codec.Encoded(
            codec.encode(wire.observe(table.rows.obs, nobody, nobody))
        )
        self.late: list[dict[str, Any]] = []

    def slots(self, group: Group, chosen: np.ndarray) -> Slots:
        """`chosen` is a mask over all envs."""
        if not self._plan.padded:
            return self._compact(chosen)
        real = chosen.take(group.envs)
        if group.has_spare_slot:
            real[-1] = False
        return Slots(group.envs, group.slots, real)

    def _compact(self, chosen: np.ndarray) -> Slots:
        envs = chosen.nonzero()[0]
        return Slots(envs, self._indices.take(envs), self._table.all[: len(envs)])

    def infer(self, slots: Slots) -> bytes:
        envs, rows = slots.envs, self._table.rows
        message = self._head("infer", slots, self._stats.chunks.take(envs))
        if self._plan.reuse:
            message["reuse"] = reuse = self._reusable.take(envs) & slots.real
            if 0 not in reuse.tobytes():
                message["data"] = self._no_observation
                return codec.encode(message)
            envs = envs.compress(~reuse)
        message["data"] = obs = self._wire.observe(rows.obs, rows.shown.take(envs), envs)
        return self._encode(message, obs, envs)

    def feedback(self, delivery: Delivery, group: Group, fed: np.ndarray) -> bytes:
        """For the envs in the mask `fed`."""
        message = self._feedback(delivery, slots := self.slots(group, fed), fed)
        if not self.late:
            return self._encode(message, message["data"]["obs"], slots.envs)
        message, self.late = _concatenate([*self.late, message]), []
        return codec.encode(message)

    def postpone(self, delivery: Delivery, fed: np.ndarray) -> None:
        """Keep these envs' feedback for the next turn, and go on under fresh wire indices.

        For results that come after an empty feedback: the protocol then wants an infer, but not
        from an index that still owes feedback. The server sees one chain end and another begin.
        """
        slots = self._compact(fed)
        if count := len(slots.envs):
            self.late.append(_concatenate([self._feedback(delivery, slots, fed)]))
            self._indices[slots.envs] = self._unused_index + np.arange(count)
            self._unused_index += count
            self._reusable[slots.envs] = False

    def _encode(self, message: dict[str, Any], obs: dict[str, Any], envs: np.ndarray) -> bytes:
        if self._packer is not None:
            pictures = [obs["images"][picture.name] for picture in self._pictures]
            if packed := self._packer.pack(envs, pictures):
                shapes = {p.name: obs["images"][p.name].row_shape for p in self._pictures}
                obs["images"] = {k: None if k in shapes else v for k, v in obs["images"].items()}
                message[frames.KEY] = {**packed, "shapes": list(shapes.values())}
        return codec.encode(message)

    def _head(self, kind: str, slots: Slots, step_ids: np.ndarray) -> dict[str, Any]:
        head = {"message_type": kind, "env_indices": slots.indices, "step_ids": step_ids}
        if self._plan.padded:
            head["mask"] = slots.real
        return head

    def _feedback(self, delivery: Delivery, slots: Slots, fed: np.ndarray) -> dict[str, Any]:
        rows, stats, (envs, _, real) = delivery.rows, self._stats, slots
        flags, steps = delivery.flags.take(envs, 1), delivery.steps().take(envs)
        rewards = delivery.rewards().take(envs).astype(np.float32)
        if flags[4].tobytes() != real.tobytes():  # some were delivered, and yet are masked
            flags, steps, rewards = flags & real, steps * real, np.where(real, rewards, 0)
        terminated, truncated, restarted = flags[0], flags[1], flags[3]
        info = {"steps": steps, "restarted": restarted} if self._plan.step_info else {}
        shown, chunks = rows.shown.take(envs), stats.chunks.take(envs)
        self._reusable |= fed
        if delivery.any_ended or self.late or not info:
            self._reusable &= ~delivery.ended()
            ended = (terminated | truncated).nonzero()[0]
            shown[ended] = delivery.last_rows().take(envs.take(ended))
            chunks[ended] = stats.last_chunks.take(envs.take(ended))
            if len(ended) or self.late or not info:
                totals = np.zeros(len(envs), TOTALS)
                totals[ended] = stats.last_totals.take(envs.take(ended))
                info["episode"] = {name: totals[name] for name in ("r", "l", "s", "mask")}
        message = self._head("feedback", slots, chunks - real)
        message["data"] = {
            "obs": self._wire.observe(rows.obs, shown, envs),
            "rewards": rewards,
            "terminated": terminated,
            "truncated": truncated,
            "info": info if len(envs) else {},
        }
        return message


def _concatenate(parts: list[Any]) -> Any:
    """Join messages row-wise into one that no longer reads the shared rows."""
    if isinstance(parts[0], str):
        return parts[0]
    if isinstance(parts[0], dict):
        parts = [part for part in parts if part]  # an empty feedback has no info
        keys = [key for key in (parts[0] if parts else ()) if all(key in part for part in parts)]
        return {key: _concatenate([part[key] for part in parts]) for key in keys}
    return np.concatenate([p.array() if isinstance(p, codec.Gather) else p for p in parts])
