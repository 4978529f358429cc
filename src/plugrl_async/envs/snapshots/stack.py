"""Save an env together with its wrappers, each of which is a layer.

A layer's state is what its `get_snapshot` returns, or else its attributes. They are put back into
the layers of an env that exists already, so whatever never changes can be left out.
"""

import copyreg
import pickle
import re
import sys
from collections.abc import Sequence
from enum import Enum, auto
from functools import cache, partial
from types import BuiltinFunctionType
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import EzPickle

from plugrl_async.envs.snapshots import careful_pickle
from plugrl_async.errors import ConfigError

CURE = "Give its class the methods get_snapshot() and set_snapshot(snapshot)."
_LIBRARIES = ("gymnasium", "ale_py", "plugrl_async")  # whose layers our tests save and restore
_OF_VALUES = (*_LIBRARIES, "builtins", "collections", "numpy", "mujoco", "pygame")
_SIMULATED = ("gymnasium.envs.mujoco.", "ale_py.")  # envs whose simulators we save
_ONLY_WATCH = ("RecordVideo", "HumanRendering", "RenderCollection")
_SETTINGS = frozenset(
    {"env", "spec", "_cached_spec", "_saved_kwargs", "metadata", "_metadata", "render_mode"}
    | {"_ezpickle_args", "_ezpickle_kwargs"}
)
_USUAL_DATA = frozenset({type(None), bool, int, float, str, np.ndarray, np.random.Generator})
_LEFT_OUT = "left out"  # in a layer's state: the names of the attributes that it need not hold
_ADDRESS = re.compile(r" at 0x\w+")


class _Role(Enum):
    """Of an attribute, by its type."""

    DATA = auto()
    SPACE = auto()
    SIMULATOR = auto()  # which is saved apart, and restored in place
    DRAWING = auto()


class Stack:
    """The layers of one env, from the outside in.

    Attributes:
        is_known: Every layer is a library's that we know, and holds no code or object of another's.

    Raises:
        ConfigError: A layer cannot be saved. So may any method.
    """

    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers = [x for x in layers if not (is_known(x) and _name(x) in _ONLY_WATCH)]
        self._by_attributes = [x for x in self._layers if not saves_itself(x)]
        for layer in self._by_attributes:
            _check_has_attributes(layer)
        self._has_users_layer = not all(map(is_known, self._layers))
        attributes = [x for layer in self._by_attributes for x in _attributes_of(layer).values()]
        self.is_known = not self._has_users_layer and all(map(_is_known_value, attributes))
        # By the id of each of those layers, the attributes that a known one never changes.
        self._fixed = {
            id(layer): [k for k, x in vars(layer).items() if k in _SETTINGS or _is_fixed(x)]
            for layer in self._by_attributes
        }
        self._arrays: dict[int, Any] = {}  # by the id of a MuJoCo model or its data
        self._simulators = self._find_simulators()

    def kind(self) -> str:
        """Only envs of the same kind can take each other's states."""
        self._look_again()
        parts = [_describe(layer) for layer in self._layers]
        if arrays := [self._arrays[id(x)] for x in self._simulators if id(x) in self._arrays]:
            parts.append(f"a model of {sum(x.size for x in arrays):,} bytes")
        modules = {"gymnasium", *(type(x).__module__.partition(".")[0] for x in self._simulators)}
        return ", ".join([*parts, *map(release_of, sorted(modules))])

    def save(self) -> tuple[list[Any], list[Any]]:
        """It refers to the env's own objects, so pickle it at once."""
        self._look_again()
        layers = [
            self._state_of(x) if id(x) in self._fixed else x.get_snapshot() for x in self._layers
        ]
        return layers, [self._saver_of(x).save() for x in self._simulators]

    def restore(self, saved: Sequence[list[Any]]) -> None:
        for simulator, state in zip(self._simulators, saved[1], strict=True):
            self._saver_of(simulator).restore(state)
        for layer, state in reversed([*zip(self._layers, saved[0], strict=True)]):
            if id(layer) in self._fixed:
                self._put_back(layer, state)
            else:
                layer.set_snapshot(state)

    def dumps(self, value: Any) -> bytes:
        """Pickle something that holds what `save` returned."""
        try:
            if self.is_known:
                return pickle.dumps(value, 5)
            return careful_pickle.dumps(value, self._in_place())
        except Exception as error:
            raise ConfigError(f"{self._culprit()} cannot be pickled: {error}. {CURE}") from None

    def loads(self, data: bytes) -> Any:
        self._look_again()
        return careful_pickle.loads(data, self._in_place)

    def _culprit(self) -> str:
        for layer in self._layers:
            parts = {"get_snapshot()": layer.get_snapshot()} if saves_itself(layer) else None
            for name, value in (parts or self._state_of(layer)).items():
                try:
                    careful_pickle.dumps(value, self._in_place())
                except Exception:
                    return f"{_name(layer)}.{name}"
        return "its info or one of its attributes"

    def _in_place(self) -> list[Any]:
        owners = [self._arrays[id(x)] for x in self._simulators if id(x) in self._arrays]
        return [*self._layers, *self._simulators, *(x for owner in owners for x in owner.arrays)]

    def _look_again(self) -> None:
        """A user's env may load another model for each episode."""
        if self._has_users_layer:
            self._simulators = self._find_simulators()

    def _find_simulators(self) -> list[Any]:
        found, arrays = {}, {}
        for layer in self._by_attributes:
            for value in _attributes_of(layer).values():
                if _role_of(value) is not _Role.SIMULATOR or id(value) in found:
                    continue
                found[id(value)] = value
                if _name(value) == "ALEInterface":
                    from plugrl_async.envs.snapshots import ale

                    ale.check_can_save(value, vars(self._layers[-1]).get("_game", ""))
                else:
                    from plugrl_async.envs.snapshots.mujoco import Arrays

                    known = self._arrays.get(id(value))
                    arrays[id(value)] = known or Arrays(value, self._has_users_layer)
        self._arrays = arrays
        return list(found.values())

    def _saver_of(self, simulator: Any) -> Any:
        return self._arrays.get(id(simulator)) or _Emulator(simulator)

    def _state_of(self, layer: Any) -> dict[str, Any]:
        if not self.is_known:
            return _changing(layer, _attributes_of(layer))
        state = vars(layer).copy()
        for name in self._fixed[id(layer)]:
            del state[name]
        if not _USUAL_DATA.issuperset(map(type, state.values())):
            state = _changing(layer, {k: x for k, x in state.items() if k not in _SETTINGS})
        if "_np_random" in state:
            state["_np_random"] = generator_state(state["_np_random"])
        return state

    def _put_back(self, layer: Any, state: dict[str, Any]) -> None:
        own, left_out = vars(layer), state.pop(_LEFT_OUT, ())
        if "_np_random" in state:
            state["_np_random"] = generator_in(state["_np_random"], own.get("_np_random"))
        for name in () if self.is_known else state.keys() & _slots_of(layer):
            setattr(layer, name, state.pop(name))
        own.update(state)
        if self.is_known and len(own) == len(state) + len(self._fixed[id(layer)]):
            return
        for name in own.keys() - state.keys() - _SETTINGS - {*left_out}:  # the saved layer had none
            if _role_of(own[name]) is _Role.DATA and _may_change(layer, own[name]):
                del own[name]


class _Emulator:
    def __init__(self, emulator: Any) -> None:
        from plugrl_async.envs.snapshots import ale

        self.save, self.restore = partial(ale.save, emulator), partial(ale.restore, emulator)


def saves_itself(layer: object) -> bool:
    """Looked up on the class, because a wrapper may pass unknown attributes on."""
    return hasattr(kind := type(layer), "get_snapshot") and hasattr(kind, "set_snapshot")


def is_known(layer: object) -> bool:
    return type(layer).__module__.partition(".")[0] in _LIBRARIES


def generator_state(generator: Any) -> Any:
    """Plain data for the usual kind of generator, which is much quicker to pickle."""
    bits = getattr(generator, "bit_generator", None)
    return bits.state if type(bits) is np.random.PCG64 else generator


def generator_in(state: Any, spare: Any) -> Any:
    """The inverse of `generator_state`. It reuses the generator `spare`, if there is one."""
    if type(state) is not dict:
        return state
    if type(getattr(spare, "bit_generator", None)) is not np.random.PCG64:
        spare = np.random.Generator(np.random.PCG64(0))
    spare.bit_generator.state = state
    return spare


def spaces_in(space: Any) -> list[Any]:
    """Itself and all its parts, each of which has a generator of its own."""
    parts = getattr(space, "spaces", ())
    parts = parts.values() if isinstance(parts, dict) else parts
    return [space, *(inner for part in parts for inner in spaces_in(part))]


def release_of(module: str) -> str:
    return f"{module} {sys.modules[module].__version__}"


def describe_arguments(arguments: dict[str, Any]) -> str:
    chosen = sorted((k, x) for k, x in arguments.items() if k != "render_mode")
    return _ADDRESS.sub("", " ".join(f"{name}={value!r}" for name, value in chosen))


def _describe(layer: Any) -> str:
    if hasattr(type(layer), "snapshot_kind"):
        return layer.snapshot_kind()
    if (spec := getattr(layer, "__dict__", {}).get("spec")) is None:
        return _name(layer)
    return f"{_name(layer)} {spec.id} {describe_arguments(spec.kwargs)}".strip()


def _name(value: Any) -> str:
    return type(value).__name__


def _check_has_attributes(layer: Any) -> None:
    """Raise for a layer whose state lies elsewhere."""
    bases = type(layer).__mro__[:-1]
    is_native = any(isinstance(vars(x).get("__new__"), BuiltinFunctionType) for x in bases)
    if is_native or not hasattr(layer, "__dict__"):
        raise ConfigError(f"{_name(layer)} is a native object, or has no __dict__. {CURE}")
    if isinstance(layer, EzPickle) and not any(x.__module__.startswith(_SIMULATED) for x in bases):
        raise ConfigError(
            f"{_name(layer)} is an EzPickle, which pickling would only make anew from its "
            f"arguments. {CURE}"
        )


def _slots_of(layer: Any) -> list[str]:
    return copyreg._slotnames(type(layer))  # type: ignore[attr-defined]  # noqa: SLF001


def _attributes_of(layer: Any) -> dict[str, Any]:
    slots = {name: getattr(layer, name) for name in _slots_of(layer) if hasattr(layer, name)}
    return {name: x for name, x in (vars(layer) | slots).items() if name not in _SETTINGS}


def _role_of(value: object) -> _Role:
    return _role_of_type(type(value))  # type: ignore[arg-type]


@cache
def _role_of_type(kind: Any) -> _Role:
    package, name = kind.__module__.partition(".")[0], kind.__name__
    if issubclass(kind, gymnasium.Space):
        return _Role.SPACE
    if package in ("mujoco", "ale_py") and name in ("MjModel", "MjData", "ALEInterface"):
        return _Role.SIMULATOR
    is_pygames = package == "pygame" and name in ("Surface", "Clock", "Font")
    is_mujocos = name == "MujocoRenderer" or (package == "mujoco" and name == "Renderer")
    return _Role.DRAWING if is_pygames or is_mujocos else _Role.DATA


def _is_known_value(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] in _OF_VALUES and not callable(value)


def _is_fixed(value: Any) -> bool:
    return _role_of(value) in (_Role.SPACE, _Role.SIMULATOR)


def _changing(layer: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    state = {name: value for name, value in attributes.items() if _may_change(layer, value)}
    if len(state) < len(attributes):
        state[_LEFT_OUT] = [name for name in attributes if name not in state]
    return state


def _may_change(layer: Any, value: Any) -> bool:
    """Whether an attribute is a part of its layer's state."""
    if type(value) in (list, tuple, dict):  # of sprites, perhaps
        first = next(iter(value.values() if type(value) is dict else value), None)
        value = first if _role_of(first) is _Role.DRAWING else value
    role = _role_of(value)
    if role is _Role.DATA:
        return True
    if role is _Role.SPACE:
        return not is_known(layer) or any(vars(x).get("_np_random") for x in spaces_in(value))
    if role is _Role.DRAWING and type(value).__name__ == "Surface":
        return layer.render_mode is None  # then the env itself looks at what it draws there
    return False
