"""The one structure that an agent's observations have, and whether a client's envs suit it."""

from typing import Any

import numpy as np
from gymnasium import spaces

from plugrl_async._base.spaces import Misfit, Tree
from plugrl_async.errors import ConfigError
from plugrl_async.policies.agent import Mismatch
from plugrl_async.protocol.observation import WireFormat
from plugrl_async.transitions.columns import Flat

_CURE = "Start the collector with the env and wrappers that the agent is for."


class Structure:
    def __init__(self, space: Any, as_sent: bool = False) -> None:
        """With `as_sent`, the space is that of a plain client's images, states and text."""
        self.space, self._tree = space, Tree(space)
        self._wire = None if as_sent else WireFormat(self._tree)
        self.parts = range(len(self._tree.leaves))

    @classmethod
    def of_client(cls, stated: Any, obs: dict[str, Any]) -> "Structure":
        if stated is not None:
            try:
                return cls(stated)
            except ConfigError as error:
                raise Mismatch(str(error)) from None
        groups: Any = {
            group: spaces.Dict({name: _box_for(array) for name, array in obs[group].items()})
            for group in ("images", "states")
        }
        return cls(spaces.Dict(groups | {"text": spaces.Text(4096, min_length=0)}), as_sent=True)

    def check(self, stated: Any) -> None:
        if self._wire is not None:
            check_alike("observation", stated, self.space)

    def leaves(self, obs: dict[str, Any]) -> Flat:
        """By the leaf's number. Keys that the structure lacks are left out."""
        if not (rows := len(obs["text"])):
            return {}
        try:
            if self._wire is not None:
                return dict(enumerate(self._wire.leaves_of(obs)))
            return {
                k: obs["text"]
                if leaf.opaque
                else leaf.convert(leaf.pick(obs, "obs"), "obs", (rows,)).astype(
                    leaf.dtype, copy=False
                )
                for k, leaf in enumerate(self._tree.leaves)
            }
        except Misfit as error:
            raise Mismatch(f"The observation does not suit the agent: {error}. {_CURE}") from None

    def nest(self, flat: Flat) -> Any:
        columns = [flat[k] for k in self.parts]
        if self._wire is None:
            return self._tree.nest(columns)
        for k in self._tree.opaque:
            columns[k] = columns[k].astype(object)
        return self._tree.nest_batch(columns)


def check_alike(what: str, stated: Any, wanted: Any) -> None:
    """The bounds of a Box, and the width of its floats, may differ."""

    def form(space: Any) -> dict[Any, Any]:
        return {
            leaf.path: (leaf.shape, "f" if leaf.dtype.kind == "f" else leaf.dtype.str)
            if isinstance(leaf.space, (spaces.Box, spaces.Text))
            else leaf.space
            for leaf in Tree(space).leaves
        }

    ours, theirs = form(wanted), form(stated)
    if ours != theirs or (what == "action" and [*ours] != [*theirs]):  # they travel in that order
        raise Mismatch(
            f"This env has the {what} space {stated!s:.500}, and the agent {wanted!s:.500}. {_CURE}"
        )


def _box_for(array: np.ndarray) -> spaces.Box:
    dtype, shape = array.dtype.newbyteorder("="), array.shape[1:]
    if dtype.kind in "iu":
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype.type)
    low, high = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    return spaces.Box(low, high, shape, dtype.type)
