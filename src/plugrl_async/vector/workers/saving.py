"""Save and restore one env in its worker, with whatever of its state lies outside its layers."""

import hashlib
import random
from typing import Any

import lz4.block
import numpy as np
from gymnasium import Wrapper

from plugrl_async import __version__
from plugrl_async._base import pickling
from plugrl_async.envs.layers import layers_of
from plugrl_async.envs.snapshots.generators import spaces_in
from plugrl_async.envs.snapshots.stack import CURE, Stack, saves_itself
from plugrl_async.errors import ConfigError
from plugrl_async.vector.shared.env_state import Kind
from plugrl_async.vector.shared.libraries import COMPUTE_OR_DRAW
from plugrl_async.vector.workers.sharing import DRAWS_GLOBALLY, SAMPLES_SHARED_SPACE, SharingRule
from plugrl_async.vector.workers.unscaled import RewardSum

# Envs use these on their own attributes. To reach a module, they would raise another doubt.
_AIMED_AT_ITSELF = tuple(f"it calls {name}()" for name in ("setattr", "delattr", "vars"))
_FORMAT = 1  # raise it with any change to what a state holds


class Saver:
    """Raises `ConfigError`, as may any method, for an env that cannot be saved.

    Args:
        has_own_process: No other env, and not the program itself, uses the global generators.
    """

    def __init__(self, env: Any, has_own_process: bool) -> None:
        self._layers = layers = _layers_to_save(env)
        self._stack, self._has_own_process = Stack(layers), has_own_process
        self._draws_globally = False
        self._shared_spaces: list[Any] = []  # whose generators are global too
        self._shared_values: dict[str, Any] = {}  # of modules and classes, which the env uses
        self._kind: Kind | None = None
        self.is_known = self._stack.is_known
        if not self.is_known:
            self._look_for_outside_state(env, layers)

    def is_outdated(self, env: Any) -> bool:
        """A user's wrapper may put another env beneath itself."""
        return not self.is_known and [*map(id, _layers_to_save(env))] != [*map(id, self._layers)]

    def _look_for_outside_state(self, env: Any, layers: list[Any]) -> None:
        """An env that may share a process has none, so the same rule tells."""
        rule, by_attributes = SharingRule(), {id(x) for x in layers if not saves_itself(x)}
        exempt = [layer for layer in layers_of(env) if id(layer) not in by_attributes]
        for doubt in rule.doubts(env, None, exempt):
            if doubt in _AIMED_AT_ITSELF:
                continue
            if doubt in rule.shared_values:
                self._shared_values.update([rule.shared_values[doubt]])
            elif rule.package_of_doubt.get(doubt) in COMPUTE_OR_DRAW:
                self._draws_globally |= self._has_own_process
            elif doubt.startswith((DRAWS_GLOBALLY, SAMPLES_SHARED_SPACE)):
                if not self._has_own_process:
                    raise ConfigError(
                        f"{doubt}, and it has no process of its own. Draw from self.np_random, or "
                        "leave num_workers and backend out."
                    )
                self._draws_globally = True
                self._shared_spaces = [
                    x for _, whole in rule.shared_spaces for x in spaces_in(whole)
                ]
            else:
                raise ConfigError(
                    f"{type(layers[-1]).__name__} may have state beyond its attributes: {doubt}. "
                    f'{CURE} If it has no such state, declare metadata["shares_process"] = True.'
                )

    def kind(self) -> Kind:
        """Most shared values are constants. A state does not fit once one of them has changed."""
        if self._kind is None or not self.is_known:
            shared = [
                f"{name} {_digest(name, x)}" for name, x in sorted(self._shared_values.items())
            ]
            parts = self._stack.kind(), *shared, f"plugrl-async {__version__} (format {_FORMAT})"
            self._kind = Kind(", ".join(parts), self.is_known)
        return self._kind

    def save(self, extra: Any) -> bytes:
        """`restore` returns `extra`."""
        generators = None
        if self._draws_globally:
            of_spaces = [vars(space).get("_np_random") for space in self._shared_spaces]
            generators = np.random.get_state(), random.getstate(), of_spaces
        return lz4.block.compress(self._stack.dumps((self._stack.save(), generators, extra)))

    def restore(self, data: bytes) -> Any:
        saved, generators, extra = self._stack.loads(lz4.block.decompress(data))
        self._stack.restore(saved)
        if self._draws_globally and generators is not None:
            np.random.set_state(generators[0])
            random.setstate(generators[1])
            for space, generator in zip(self._shared_spaces, generators[2], strict=True):
                vars(space)["_np_random"] = generator
        return extra


def _layers_to_save(env: Any) -> list[Any]:
    """An env that saves itself speaks for all that it holds, and a wrapper only for itself."""
    layers = [layer for layer in layers_of(env) if not isinstance(layer, RewardSum)]
    for count, layer in enumerate(layers, 1):
        if saves_itself(layer) and not isinstance(layer, Wrapper):
            return layers[:count]
    return layers


def _digest(name: str, value: Any) -> str:
    try:
        data = pickling.by_value(sorted(map(repr, value)) if type(value) is set else value)
    except Exception as error:
        raise ConfigError(f"it uses {name}, which cannot be pickled: {error}. {CURE}") from None
    return f"with the checksum {hashlib.blake2b(data, digest_size=4).hexdigest()}"
