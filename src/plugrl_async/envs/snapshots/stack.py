"""Save an env together with its wrappers, each of which is a layer.

A layer's state is what its `get_snapshot` returns, or else its attributes. They are put back into
the layers of an env that exists already, so whatever never changes can be left out.
"""

import pickle
import re
import sys
from collections.abc import Sequence
from functools import partial
from types import BuiltinFunctionType
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import EzPickle

from plugrl_async.envs.snapshots import careful_pickle
from plugrl_async.envs.snapshots.attributes import (
    LEFT_OUT,
    SETTINGS,
    Role,
    attributes_of,
    changing,
    is_fixed,
    is_known,
    is_known_value,
    may_change,
    role_of,
    slots_of,
)
from plugrl_async.envs.snapshots.generators import generator_in, generator_state
from plugrl_async.errors import ConfigError

CURE = "Give its class the methods get_snapshot() and set_snapshot(snapshot)."
_SIMULATED = ("gymnasium.envs.mujoco.", "ale_py.")  # envs whose simulators we save
_ONLY_WATCH = ("RecordVideo", "HumanRendering", "RenderCollection")
_USUAL_DATA = frozenset({type(None), bool, int, float, str, np.ndarray, np.random.Generator})
_ADDRESS = re.compile(r" at 0x\w+")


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
        attributes = [x for layer in self._by_attributes for x in attributes_of(layer).values()]
        self.is_known = not self._has_users_layer and all(map(is_known_value, attributes))
        # By the id of each of those layers, the attributes that a known one never changes.
        self._fixed = {
            id(layer): [k for k, x in vars(layer).items() if k in SETTINGS or is_fixed(x)]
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
            for value in attributes_of(layer).values():
                if role_of(value) is not Role.SIMULATOR or id(value) in found:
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
            return changing(layer, attributes_of(layer))
        state = vars(layer).copy()
        for name in self._fixed[id(layer)]:
            del state[name]
        if not _USUAL_DATA.issuperset(map(type, state.values())):
            state = changing(layer, {k: x for k, x in state.items() if k not in SETTINGS})
        if "_np_random" in state:
            state["_np_random"] = generator_state(state["_np_random"])
        return state

    def _put_back(self, layer: Any, state: dict[str, Any]) -> None:
        own, left_out = vars(layer), state.pop(LEFT_OUT, ())
        if "_np_random" in state:
            state["_np_random"] = generator_in(state["_np_random"], own.get("_np_random"))
        for name in () if self.is_known else state.keys() & slots_of(layer):
            setattr(layer, name, state.pop(name))
        own.update(state)
        if self.is_known and len(own) == len(state) + len(self._fixed[id(layer)]):
            return
        for name in own.keys() - state.keys() - SETTINGS - {*left_out}:  # the saved layer had none
            if role_of(own[name]) is Role.DATA and may_change(layer, own[name]):
                del own[name]


class _Emulator:
    def __init__(self, emulator: Any) -> None:
        from plugrl_async.envs.snapshots import ale

        self.save, self.restore = partial(ale.save, emulator), partial(ale.restore, emulator)


def saves_itself(layer: object) -> bool:
    """Looked up on the class, because a wrapper may pass unknown attributes on."""
    return hasattr(kind := type(layer), "get_snapshot") and hasattr(kind, "set_snapshot")


def release_of(module: str) -> str:
    return f"{module} {sys.modules[module].__version__}"


def describe_arguments(arguments: dict[str, Any]) -> str:
    chosen = sorted((k, x) for k, x in arguments.items() if k != "render_mode")
    return _ADDRESS.sub("", " ".join(f"{name}={value!r}" for name, value in chosen))


def _describe(layer: Any) -> str:
    if hasattr(type(layer), "snapshot_kind"):
        return layer.snapshot_kind()
    if not isinstance(spec := getattr(layer, "__dict__", {}).get("spec"), EnvSpec):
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
