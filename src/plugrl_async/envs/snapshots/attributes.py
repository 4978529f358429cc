"""Tell which attributes of an env or a wrapper are a part of its state."""

import copyreg
from enum import Enum, auto
from functools import cache
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from plugrl_async.envs.snapshots.generators import spaces_in

_LIBRARIES = ("gymnasium", "ale_py", "plugrl_async")  # whose layers our tests save and restore
_OF_VALUES = (*_LIBRARIES, "builtins", "collections", "numpy", "mujoco", "pygame")
SETTINGS = frozenset(
    {"env", "spec", "_cached_spec", "_saved_kwargs", "metadata", "_metadata", "render_mode"}
    | {"_ezpickle_args", "_ezpickle_kwargs"}
)
LEFT_OUT = "left out"  # in a layer's state: the names of the attributes that it need not hold


class Role(Enum):
    """Of an attribute, by its type."""

    DATA = auto()
    SPACE = auto()
    SIMULATOR = auto()  # which is saved apart, and restored in place
    DRAWING = auto()


def is_known(layer: object) -> bool:
    return type(layer).__module__.partition(".")[0] in _LIBRARIES


def slots_of(layer: Any) -> list[str]:
    return copyreg._slotnames(type(layer))  # type: ignore[attr-defined]  # noqa: SLF001


def attributes_of(layer: Any) -> dict[str, Any]:
    slots = {name: getattr(layer, name) for name in slots_of(layer) if hasattr(layer, name)}
    return {name: x for name, x in (vars(layer) | slots).items() if not _is_setting(name, x)}


def _is_setting(name: str, value: Any) -> bool:
    """A user's env may use two of those names for something else."""
    if name == "env":
        return hasattr(value, "step")
    return isinstance(value, EnvSpec | None) if name == "spec" else name in SETTINGS


def role_of(value: object) -> Role:
    return _role_of_type(type(value))  # type: ignore[arg-type]


@cache
def _role_of_type(kind: Any) -> Role:
    package, name = kind.__module__.partition(".")[0], kind.__name__
    if issubclass(kind, gymnasium.Space):
        return Role.SPACE
    if package in ("mujoco", "ale_py") and name in ("MjModel", "MjData", "ALEInterface"):
        return Role.SIMULATOR
    is_pygames = package == "pygame" and name in ("Surface", "Clock", "Font")
    is_mujocos = name == "MujocoRenderer" or (package == "mujoco" and name == "Renderer")
    return Role.DRAWING if is_pygames or is_mujocos else Role.DATA


def is_known_value(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] in _OF_VALUES and not callable(value)


def is_fixed(value: Any) -> bool:
    return role_of(value) in (Role.SPACE, Role.SIMULATOR)


def changing(layer: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    state = {name: value for name, value in attributes.items() if may_change(layer, value)}
    if len(state) < len(attributes):
        state[LEFT_OUT] = [name for name in attributes if name not in state]
    return state


def may_change(layer: Any, value: Any) -> bool:
    """Whether an attribute is a part of its layer's state."""
    if type(value) in (list, tuple, dict):  # of sprites, perhaps
        first = next(iter(value.values() if type(value) is dict else value), None)
        value = first if role_of(first) is Role.DRAWING else value
    role = role_of(value)
    if role is Role.DATA:
        return True
    if role is Role.SPACE:
        return not is_known(layer) or any(vars(x).get("_np_random") for x in spaces_in(value))
    if role is Role.DRAWING and type(value).__name__ == "Surface":
        # An env that does not render looks at what it draws there itself.
        return getattr(layer, "render_mode", None) is None
    return False
