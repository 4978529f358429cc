"""The ways in which papers and libraries turn an Atari game into an env."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

Style = Literal["plugrl", "sb3", "gymnasium"]
"""Whose frames these are, to the bit. Each makes them gray in its own way."""


class Cartridge(NamedTuple):
    """A game, with the settings of the console's switches. None is the game's default."""

    rom: str
    mode: int | None = None
    difficulty: int | None = None


@dataclass(frozen=True)
class Protocol:
    """The defaults are PlugRL's. `Atari` describes each setting."""

    style: Style = "plugrl"
    episodic_life: bool = True
    clip_rewards: bool = False
    sticky_actions: float | None = None  # None leaves it to the game's id
    full_action_space: bool = False
    noop_max: int = 30
    fire_reset: bool = True
    frame_skip: int = 4
    screen_size: int = 84
    frame_stack: int = 4
    stack_padding: Literal["reset", "zero"] = "reset"
    max_frames: int = 108_000


_GYMNASIUM = Protocol(style="gymnasium", episodic_life=False, fire_reset=False)
PRESETS = {
    "plugrl": Protocol(),
    "sb3": Protocol(style="sb3", clip_rewards=True, stack_padding="zero"),
    "gymnasium": _GYMNASIUM,
    "machado": replace(
        _GYMNASIUM,
        sticky_actions=0.25,
        full_action_space=True,
        noop_max=0,
        frame_skip=5,
        max_frames=18_000,
    ),
}
