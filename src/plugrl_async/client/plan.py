"""How the envs are grouped and batched for one server."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from loguru import logger

from plugrl_async.client.options import ClientOptions
from plugrl_async.errors import ConfigError
from plugrl_async.protocol import frames, messages
from plugrl_async.vector.shared.rows import skip_count


@dataclass(frozen=True)
class Group:
    members: np.ndarray  # a mask over all envs
    slots: np.ndarray  # env ids; the last may be past the last env, and only ever holds a dummy
    may_skip: int

    @cached_property
    def envs(self) -> np.ndarray:
        """The env that each slot shows."""
        return np.minimum(self.slots, len(self.members) - 1)

    @cached_property
    def has_spare_slot(self) -> bool:
        return bool(self.slots[-1] >= len(self.members))


@dataclass(frozen=True)
class Plan:
    groups: list[Group]
    padded: bool
    reuse: bool
    step_info: bool
    packed_frames: bool
    lockstep: bool
    auto: bool  # how many envs are skipped varies

    def describe(self) -> str:
        if self.lockstep:
            return "it runs in lockstep, so there is one group and no skipping"
        group, batching = self.groups[0], "padded" if self.padded else "compact"
        skipped = "stragglers" if self.auto else f"up to {group.may_skip}"
        return (
            f"{len(self.groups)} group(s) of {len(group.slots)} envs, {batching} batches, "
            f"{skipped} skipped in each"
        )


def make_plan(
    metadata: messages.Metadata, options: ClientOptions, num_envs: int, skip: float | str
) -> Plan:
    can_pad = messages.MASKED_SLOTS in metadata.features and not metadata.lockstep
    if options.batching == "padded" and not can_pad and not metadata.lockstep:
        raise ConfigError(
            f"--batching padded needs a server with the feature {messages.MASKED_SLOTS}: this one "
            "would train on the dummies. Use --batching compact."
        )
    padded = can_pad and options.batching != "compact"
    count = 1 if metadata.lockstep else min(options.pipeline, num_envs // options.min_batch)
    # Dealt out in turn, so that every group has envs on every worker.
    total = -(-num_envs // count) * count if padded else num_envs
    groups = []
    for k in range(count):
        slots = np.arange(k, total, count)
        members = np.isin(np.arange(num_envs), slots)
        size = int(members.sum())
        may_skip = 0 if metadata.lockstep else min(skip_count(skip, size), size - options.min_batch)
        groups.append(Group(members, slots, may_skip))
    auto = skip == "auto"
    wants_a_share = not (auto or metadata.lockstep) and skip_count(skip, num_envs)
    if wants_a_share and not groups[0].may_skip:
        logger.warning(
            f"--skip {skip:g} rounds down to no env in a group of {len(groups[0].slots)}. Raise "
            "--skip or --num-envs, or lower --pipeline or --min-batch."
        )
    features = metadata.features
    return Plan(
        groups,
        padded,
        messages.REUSE in features,
        messages.STEP_INFO in features,
        frames.FEATURE in features,
        metadata.lockstep,
        auto,
    )
