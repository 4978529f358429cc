"""Build the client's messages from the engine's rows, and keep one connection's per-env state.

This runs twice in every exchange, just after the process has slept. Each NumPy call then costs
several times what it does in a loop, so the usual case makes few.
"""

from typing import Any, NamedTuple

import numpy as np

from plugrl_async.client.episode_reports import TOTALS, EpisodeReports
from plugrl_async.client.info_encoding import ShownInfos, step_infos
from plugrl_async.client.plan import Group, Plan
from plugrl_async.protocol import codec, frames
from plugrl_async.protocol.messages import AGENTS, ENV_INFO, MAX_ENVS, MAX_NAME, TASKS
from plugrl_async.protocol.observation import WireFormat, picture_packer
from plugrl_async.recording.files import as_text
from plugrl_async.vector.delivery import Delivery
from plugrl_async.vector.table import Table


class Slots(NamedTuple):
    """The rows of one message."""

    envs: np.ndarray
    indices: np.ndarray  # on the wire
    real: np.ndarray


class Framer:
    def __init__(
        self, table: Table, wire: WireFormat, reports: EpisodeReports, plan: Plan, infos: ShownInfos
    ) -> None:
        self._infos, self.used_up = infos, False
        self._table, self._wire, self._reports, self._plan = table, wire, reports, plan
        self._indices = table.everyone.copy()  # for compact batches
        self._unused_index = table.size
        self._reusable = table.none.copy()
        self._pictures, self._packer = picture_packer(table.tree, plan.packed_frames)
        self._names: dict[str, np.ndarray] = {}  # each env's task and agent, as the wire has them
        if plan.tasks and table.tasks is not None:
            self._names[TASKS] = np.array([as_text(task)[:MAX_NAME] for task in table.tasks])
        if plan.agents:
            self._names[AGENTS] = np.resize([agent[:MAX_NAME] for agent in plan.agents], table.size)
        # The indices whose names the server has yet to hear.
        self._untold = set(range(table.size) if self._names else ())
        nobody = table.everyone[:0]
        self._no_observation = codec.Encoded(
            codec.encode(wire.observe(table.rows.obs, nobody, nobody))
        )

    def slots(self, group: Group, chosen: np.ndarray) -> Slots:
        """`chosen` is a mask over all envs."""
        if not self._plan.padded:
            return self._compact(chosen)
        real = chosen.take(group.envs)
        if group.spare_slots:
            real[-group.spare_slots :] = False
        return Slots(group.envs, group.slots, real)

    def _compact(self, chosen: np.ndarray) -> Slots:
        envs = chosen.nonzero()[0]
        return Slots(envs, self._indices.take(envs), self._table.all[: len(envs)])

    def infer(self, slots: Slots) -> bytes:
        envs, rows = slots.envs, self._table.rows
        message = self._head("infer", slots, self._reports.step_ids.take(envs))
        if self._untold and not self._untold.isdisjoint(real := slots.indices[slots.real].tolist()):
            self._untold.difference_update(real)
            message |= {key: names.take(envs) for key, names in self._names.items()}
        if self._plan.info_keys:
            message[ENV_INFO] = self._infos.of(envs[slots.real])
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
        if self._plan.info_keys:
            message[ENV_INFO] = step_infos(delivery, fed.nonzero()[0], self._plan.info_keys)
        elif self._plan.forwards_infos and len(slots.envs):
            own = step_infos(delivery, slots.envs, None)
            own.pop("_episode", None)
            message["data"]["info"] = own | message["data"]["info"]
        return self._encode(message, message["data"]["obs"], slots.envs)

    def give_up(self, ids: np.ndarray) -> None:
        """These envs go on under fresh indices. To the server, the old ones never finish a step."""
        self._indices[ids], self._reusable[ids] = self._fresh(len(ids)), False

    def spare_slots(self, envs: np.ndarray) -> Slots:
        """For an infer that only takes the protocol's turn. Its indices are never fed back."""
        self._reusable[envs] = False
        return Slots(envs, self._fresh(len(envs)), self._table.all[: len(envs)])

    def _fresh(self, count: int) -> np.ndarray:
        self._unused_index += count
        # A server keeps something for every index until the connection closes.
        self.used_up = self._unused_index > max(
            MAX_ENVS - 3 * self._table.size, 2 * self._table.size
        )
        indices = np.arange(self._unused_index - count, self._unused_index)
        if self._names:
            self._untold.update(indices.tolist())
        return indices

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
        rows, reports, (envs, _, real) = delivery.rows, self._reports, slots
        flags, steps = delivery.flags.take(envs, 1), delivery.steps().take(envs)
        rewards = delivery.rewards.take(envs).astype(np.float32)
        if delivery.mask.take(envs).tobytes() != real.tobytes():  # delivered, and yet masked
            flags, steps, rewards = flags & real, steps * real, np.where(real, rewards, 0)
        terminated, truncated, reset_only, restarted, _ = flags
        # An env whose host has come back answers one action with a reset, which is no step either.
        if self._table.offline is not None:
            restarted = restarted | reset_only
        info = {"steps": steps, "restarted": restarted} if self._plan.step_info else {}
        shown, step_ids = rows.shown.take(envs), reports.step_ids.take(envs)
        self._reusable |= fed
        if delivery.any_ended or not info:
            self._reusable &= ~delivery.ended
            ended = (terminated | truncated).nonzero()[0]
            shown[ended] = delivery.last_rows().take(envs.take(ended))
            step_ids[ended] = reports.last_step_ids.take(envs.take(ended))
            if len(ended) or not info:
                totals = np.zeros(len(envs), TOTALS)
                totals[ended] = reports.last_totals.take(envs.take(ended))
                info["episode"] = {name: totals[name] for name in ("r", "l", "s", "mask")}
        message = self._head("feedback", slots, step_ids - real)
        message["data"] = {
            "obs": self._wire.observe(rows.obs, shown, envs),
            "rewards": rewards,
            "terminated": terminated,
            "truncated": truncated,
            "info": info if len(envs) else {},
        }
        return message
