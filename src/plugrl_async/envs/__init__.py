"""The env families: a config, a factory, and observations that map onto images, states and text.

Config modules import nothing heavy. Simulators load inside `make`, which runs in a worker.
"""

from collections.abc import Mapping
from dataclasses import fields
from difflib import get_close_matches
from importlib import import_module
from typing import Any

from plugrl_async.envs.family import Family, Spot, unknown, wrappers_of
from plugrl_async.errors import ConfigError

__all__ = ["Family", "Spot"]

ENTRY_POINT_GROUP = "plugrl_async.families"
BUILT_IN = {
    "atari-v1": "atari.family:Atari",
    "mujoco-v1": "mujoco.family:MuJoCo",
    "classic-v1": "gym:Classic",
    "gym-v1": "gym:AnyGym",
    "dummy-v1": "synthetic.family:Dummy",
    "probe-v1": "synthetic.family:Probe",
    "d4rl-v1": "robots.d4rl:D4RL",
    "robomimic-v1": "robots.robomimic:Robomimic",
    "libero-v1": "robots.libero:Libero",
    "pettingzoo-v1": "games.family:PettingZoo",
    "socket-v1": "outside.family:Outside",
}


def family_names() -> list[str]:
    from importlib.metadata import entry_points

    return [*BUILT_IN, *sorted(entry_points(group=ENTRY_POINT_GROUP).names - BUILT_IN.keys())]


def configure_family(name: str, options: Mapping[str, Any]) -> Family:
    """A checked family, from its `--env.*` options as Python values."""
    kind = find_family(name)
    given = {key.replace("-", "_"): value for key, value in options.items()}
    known = [option.name for option in fields(kind)]
    for key in given.keys() - known:
        raise unknown(f"{name} option", key, known)
    family = kind(**given)
    if family.max_episode_steps is not None and not family.max_episode_steps > 0:
        raise ConfigError(f"max_episode_steps must be above 0, not {family.max_episode_steps}.")
    family.check()
    wrappers_of(family)
    return family


def find_family(name: str) -> type[Family]:
    if name.lower() in BUILT_IN:
        module, attribute = BUILT_IN[name.lower()].split(":")
        return getattr(import_module(f"{__name__}.{module}"), attribute)
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINT_GROUP, name=name):
        try:
            found = entry.load()
        except Exception as error:
            raise ConfigError(
                f"The family {name} ({entry.value}) failed to load: {error}"
            ) from None
        if not (isinstance(found, type) and issubclass(found, Family)):
            raise ConfigError(f"{entry.value} must be a subclass of plugrl_async.envs.Family.")
        return found
    names = family_names()
    near = get_close_matches(name, names, 1)
    hint = f"Did you mean {near[0]}?" if near else f"The families are {', '.join(names)}."
    raise ConfigError(f"There is no family or command {name!r}. {hint}")
