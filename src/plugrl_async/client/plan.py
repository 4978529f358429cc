"""How the envs are grouped and batched for one server."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from gymnasium import spaces
from loguru import logger

from plugrl_async._base.spaces import Tree
from plugrl_async.client.options import ClientOptions
from plugrl_async.client.run import RunSettings
from plugrl_async.errors import ConfigError
from plugrl_async.protocol import frames, messages
from plugrl_async.protocol.games import GamePolicy
from plugrl_async.vector.shared.rows import skip_count


@dataclass(frozen=True)
class Group:
    members: np.ndarray  # a mask over all envs
    slots: np.ndarray  # env ids; the last may be past the last env, and only ever hold dummies
    may_skip: int  # envs. A game counts as one, however many of the rows are its agents

    @cached_property
    def envs(self) -> np.ndarray:
        """The env that each slot shows."""
        return np.minimum(self.slots, len(self.members) - 1)

    @cached_property
    def spare_slots(self) -> int:
        return int((self.slots >= len(self.members)).sum())


@dataclass(frozen=True)
class Plan:
    groups: list[Group]
    padded: bool
    reuse: bool
    step_info: bool
    packed_frames: bool
    overlaps: bool  # a group may ask before the one before it has been answered
    info_keys: tuple[str, ...]  # that the server has asked for
    forwards_infos: bool  # all that the envs return, as PlugRL's own client does
    lockstep: bool
    auto: bool  # how many envs are skipped varies
    receipts: bool  # the server says which feedbacks it is done with
    tasks: bool  # it wants to know each env's game or task
    policy: str | None  # its name for what chooses the actions
    agents: tuple[str, ...] = ()  # those of one game, if it wants to know each row's
    rows_per_env: int = 1

    def describe(self) -> str:
        if self.lockstep:
            return "it runs in lockstep, so there is one group and no skipping"
        group, batching = self.groups[0], "padded" if self.padded else "compact"
        skipped = "stragglers" if self.auto else f"up to {group.may_skip}"
        return (
            f"{len(self.groups)} group(s) of {len(group.slots) // self.rows_per_env} envs, "
            f"{batching} batches, {skipped} skipped in each"
        )


def check_fit(metadata: messages.ServerMetadata, num_envs: int, actions: Tree) -> str | None:
    """Raises if the server cannot serve these envs. Returns a doubt, if there is only that."""
    if not actions.bare and messages.NESTED_ACTIONS not in metadata.features:
        raise ConfigError(
            f"This server sends one array per action, which {actions.space} is not. Use "
            "`plugrl-async serve-policy`, or wrap the env to take a single Box or Discrete action."
        )
    if metadata.lockstep and num_envs > (metadata.num_envs or num_envs):
        raise ConfigError(
            f"The server has {metadata.num_envs} env slots in all, so {num_envs} envs do not fit. "
            "Lower --num-envs, or start the server with more."
        )
    width = sum(math.prod(leaf.shape) for leaf in actions.leaves)
    choices = actions.space.n if isinstance(actions.space, spaces.Discrete) else None
    if metadata.action_dim in (None, width, choices):
        return None
    doubt = (
        f"The server's action_dim is {metadata.action_dim}, but {actions.space} has {width}. "
        "Check that its policy was made for this env."
    )
    # We cannot just try a lockstep server. Our first infer would claim its slots, and our failure
    # would then end its whole run.
    if metadata.lockstep:
        raise ConfigError(doubt)
    return doubt  # a server only reads the number off its policy, and may be wrong


def check_game(
    metadata: messages.ServerMetadata, options: ClientOptions, game: GamePolicy | None
) -> None:
    if game is None or not game.has_others:
        return
    several = f"This game has the policies {list(game.action_spaces)}"
    if messages.GAMES not in metadata.features:
        raise ConfigError(
            f"{several}, and a plain PlugRL server has one. Use `plugrl-async serve-policy`, or "
            "give all agents equal spaces and leave --env.policy-of out."
        )
    if options.batching == "compact":
        raise ConfigError(f"{several}, which need padded batches. Leave --batching out.")


def make_plan(
    metadata: messages.ServerMetadata,
    options: ClientOptions,
    settings: RunSettings,
    num_rows: int,
    skip: float | str,
) -> Plan:
    features, rows_per_env = metadata.features, settings.rows_per_env
    num_envs = num_rows // rows_per_env
    can_pad = {messages.MASKED_SLOTS, messages.STEP_INFO} <= features and not metadata.lockstep
    if options.batching == "padded" and not can_pad and not metadata.lockstep:
        raise ConfigError(
            f"--batching padded needs a server with the features {messages.MASKED_SLOTS} and "
            f"{messages.STEP_INFO}: this one would train on the dummies. Use --batching compact."
        )
    padded = can_pad and options.batching != "compact"
    # The policies of a game wait for each other's actions. If each also had groups, two could wait
    # for ever at different ones.
    has_one_group = metadata.lockstep or (settings.game is not None and settings.game.has_others)
    count = 1 if has_one_group else min(options.pipeline, num_envs // options.min_batch)
    # Dealt out in turn, so that every group has envs on every worker.
    total = -(-num_envs // count) * count if padded else num_envs
    groups = []
    for k in range(count):
        slots = np.arange(total * rows_per_env).reshape(total, -1)[k::count].ravel()
        members = np.isin(np.arange(num_rows), slots)
        size = int(members.sum()) // rows_per_env
        may_skip = 0 if metadata.lockstep else min(skip_count(skip, size), size - options.min_batch)
        groups.append(Group(members, slots, may_skip))
    auto = skip == "auto"
    wants_a_share = not (auto or metadata.lockstep) and skip_count(skip, num_envs)
    if wants_a_share and not groups[0].may_skip:
        logger.warning(
            f"--skip {skip:g} rounds down to no env in a group of "
            f"{len(groups[0].slots) // rows_per_env}. Raise --skip or --num-envs, or "
            "lower --pipeline or --min-batch."
        )
    return Plan(
        groups,
        padded,
        messages.REUSE in features,
        messages.STEP_INFO in features,
        frames.FEATURE in features,
        messages.OVERLAP in features and count > 1,
        metadata.info_keys,
        options.forward_infos and messages.STEP_INFO not in features,
        metadata.lockstep,
        auto,
        messages.RECEIPTS in features,
        messages.TASKS in features,
        metadata.policy,
        tuple(settings.agents) if messages.GAMES in features else (),
        rows_per_env,
    )
