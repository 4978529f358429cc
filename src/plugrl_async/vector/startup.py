"""Wait for the workers to build their envs, and check that the envs agree."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector import AutoresetMode

from plugrl_async._base.processes import explain_exit
from plugrl_async._base.spaces import Tree
from plugrl_async.errors import ConfigError, EnvError, EnvHung, WorkerDied
from plugrl_async.vector.crew import Crew
from plugrl_async.vector.describe import Description
from plugrl_async.vector.launch import Handle
from plugrl_async.vector.source import TICK


def build_envs(
    crew: Crew,
    seats: Sequence[Sequence[int]],
    timeout: float | None,
    progress: Callable[[int, int], None] | None,
) -> list[Description]:
    found: dict[int, Description] = {}
    total = sum(map(len, seats))

    def building(handle: Handle) -> int | None:
        return next((unit for unit in seats[handle.seat] if unit not in found), None)

    def on_event(handle: Handle, name: str, unit: int, value: Any) -> None:
        if name == "unbuilt":
            raise EnvError(f"Env {unit} raised while it was being built:\n{value}", (unit,))
        if value.spaces[0] is None:
            value.spaces = found[unit - 1].spaces
        found[unit] = value
        handle.heard_at = time.monotonic()

    def on_gone(handle: Handle) -> None:
        unit = building(handle)
        code = handle.helper.exit_code(1.0) if handle.helper else None
        raise WorkerDied(
            f"Worker {handle.seat} {explain_exit(code)} while it was building env {unit}. Call "
            f"that env's factory on its own to see why.\n{handle.last_words()}".strip(),
            () if unit is None else (unit,),
        )

    crew.on_event, crew.on_gone = on_event, on_gone
    for handle in crew.handles:
        handle.tell("build")
    while len(found) < total:
        crew.absorb(TICK, True)
        if progress is not None:
            progress(len(found), total)
        for handle in crew.handles:
            unit = building(handle)
            if handle.helper and handle.helper.exit_code() is not None:
                crew.read(handle)
                on_gone(handle)
            if unit is not None and timeout and time.monotonic() - handle.heard_at > timeout:
                handle.ready = True
                raise EnvHung(
                    f"Env {unit} took more than {timeout:g} s to build. Raise start_timeout if "
                    f"that is normal.\n{handle.stacks()}".strip(),
                    (unit,),
                )
    return [found[unit] for unit in range(total)]


def check_agreement(found: Sequence[Description], mode: AutoresetMode, same_spaces: bool) -> None:
    first = found[0]
    checked = set()
    for unit, other in enumerate(found):
        if (other.block is None) != (first.block is None):
            raise ConfigError("env_fns mixes single and batched envs. Use one kind.")
        if other.block is not None and other.block[1] is not mode:
            raise ConfigError(
                f"Batched env {unit} resets its episodes in {other.block[1]}, and the engine in "
                f"{mode}. Pass autoreset_mode={other.block[1]}."
            )
        if id(other.spaces) in checked or other is first:
            continue
        checked.add(id(other.spaces))
        (obs, action), (other_obs, other_action) = first.spaces, other.spaces
        if other_action != action:
            raise ConfigError(
                f"Env {unit} has the action space {other_action}, but env 0 has {action}. "
                "All envs need the same one."
            )
        if other_obs != obs and (same_spaces or not is_space_dtype_shape_equiv(other_obs, obs)):
            raise ConfigError(
                f"Env {unit} has the observation space {other_obs}, but env 0 has {obs}. If only "
                "the bounds differ, pass observation_mode='different'."
            )
    if first.block is not None:
        if mode is AutoresetMode.DISABLED:
            raise ConfigError("A batched env must reset its own episodes. Turn its autoreset on.")
        if any(Tree(space).opaque for space in first.spaces):
            raise ConfigError("A batched env needs spaces made of arrays. Host its envs singly.")
