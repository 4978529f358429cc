"""Map an observation space onto PlugRL's `images`, `states` and `text`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from plugrl_async._base.spaces import Leaf, Tree
from plugrl_async.errors import ConfigError
from plugrl_async.protocol.codec import Gather

_MAX_STACK = 16


@dataclass(frozen=True)
class _Field:
    group: str
    name: str
    leaf: int
    shape: tuple[int, ...]
    frame: int = 0
    frames: int = 1


class WireFormat:
    """uint8 pictures become images, a stack of them one image each, and other arrays states.

    A key is the leaf's path joined by dots, or "obs". Under a top-level "images" or "states" key,
    that key decides instead. A Text leaf is the text; without one, every row has `text`.
    """

    def __init__(self, tree: Tree, text: str = "") -> None:
        self._text = text
        self._text_leaf: int | None = None
        self._fields: list[_Field] = []
        for k, leaf in enumerate(tree.leaves):
            if isinstance(leaf.space, spaces.Text) and self._text_leaf is None:
                self._text_leaf = k
            elif leaf.opaque:
                raise ConfigError(
                    f"{leaf.name('observation')} is a {leaf.space}, and PlugRL carries only arrays "
                    "and one text. Wrap the env to turn it into arrays."
                )
            else:
                self._fields += _fields(k, leaf)
        if len({(field.group, field.name) for field in self._fields}) != len(self._fields):
            raise ConfigError(f"Two parts of {tree.space} get the same wire key. Rename one.")

    def observe(self, columns: Sequence[np.ndarray], rows: np.ndarray) -> dict[str, Any]:
        """The wire observation of these rows. Its `Gather`s read the columns when encoded."""
        obs: dict[str, Any] = {"images": {}, "states": {}}
        for field in self._fields:
            source = columns[field.leaf].reshape(len(columns[field.leaf]) * field.frames, -1)
            picked = rows if field.frames == 1 else rows * field.frames + field.frame
            obs[field.group][field.name] = Gather(source, picked, field.shape)
        if self._text_leaf is None:
            obs["text"] = np.full(len(rows), self._text, f"<U{max(1, len(self._text))}")
        else:
            obs["text"] = np.array([text or "" for text in columns[self._text_leaf][rows]], str)
        return obs

    def one(self, leaves: Sequence[Any]) -> dict[str, Any]:
        """One env's observation as plain arrays, without the row axis."""
        columns = [np.asarray(v, object if isinstance(v, str) else None)[None] for v in leaves]
        obs = self.observe(columns, np.zeros(1, np.intp))
        groups = {g: {k: v.array()[0] for k, v in obs[g].items()} for g in ("images", "states")}
        return {**groups, "text": str(obs["text"][0])}


def _fields(k: int, leaf: Leaf) -> list[_Field]:
    path, shape = [str(key) for key in leaf.path], leaf.shape
    group = path.pop(0) if len(path) > 1 and path[0] in ("images", "states") else None
    name = ".".join(path)
    if group != "states" and leaf.dtype == np.uint8 and isinstance(leaf.space, spaces.Box):
        if len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4):
            return [_Field("images", name or "obs", k, (*shape, 1)[:3])]
        if len(shape) in (3, 4) and shape[0] <= _MAX_STACK:
            prefix = f"{name}." if name else ""
            frame = (*shape[1:], 1)[:3]
            return [
                _Field("images", f"{prefix}{i}", k, frame, i, shape[0]) for i in range(shape[0])
            ]
    return [_Field("states", name or "obs", k, (math.prod(shape),))]
