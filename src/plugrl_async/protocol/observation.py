"""Map an observation space onto PlugRL's `images`, `states` and `text`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from plugrl_async._base.spaces import Leaf, Misfit, Tree
from plugrl_async.errors import ConfigError
from plugrl_async.protocol.codec import Gather
from plugrl_async.protocol.frames import MIN_FRAME, FramePacker

_MAX_STACK = 16


@dataclass(frozen=True)
class Field:
    group: str
    name: str
    leaf: int
    shape: tuple[int, ...]
    frame: int = 0
    frames: int = 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def gather(self, columns: Sequence[np.ndarray], rows: np.ndarray) -> Gather:
        column = columns[self.leaf]
        source = column.reshape(len(column) * self.frames, -1)
        picked = rows if self.frames == 1 else rows * self.frames + self.frame
        return Gather(source, picked, self.shape)


def large_pictures(tree: Tree) -> list[Field]:
    """The frames that are worth packing, in the order of the leaves."""
    fields = [f for k, leaf in enumerate(tree.leaves) if not leaf.opaque for f in _fields(k, leaf)]
    return [field for field in fields if field.group == "images" and field.size >= MIN_FRAME]


def picture_packer(tree: Tree, offered: bool) -> tuple[list[Field], FramePacker | None]:
    """The frames to pack for a peer, which has `offered` to take them or not, and their packer."""
    pictures = large_pictures(tree) if offered else []
    return pictures, FramePacker([picture.size for picture in pictures]) if pictures else None


class WireFormat:
    """uint8 pictures become images, a stack of them one image each, and other arrays states.

    A key is the leaf's path joined by dots, or "obs". Under a top-level "images" or "states" key,
    that key decides instead. A Text leaf is the text; without one, `text` is, for all or by env.
    """

    def __init__(self, tree: Tree, text: str | Sequence[str] = "") -> None:
        texts = [text] if isinstance(text, str) else text
        self._texts = np.array(texts, f"<U{max(1, *map(len, texts))}")
        self._text_leaf: int | None = None
        self._tree = tree
        fields: list[Field] = []
        for k, leaf in enumerate(tree.leaves):
            if isinstance(leaf.space, spaces.Text) and self._text_leaf is None:
                self._text_leaf = k
            elif leaf.opaque:
                raise ConfigError(
                    f"{leaf.name('observation')} is a {leaf.space}, and PlugRL carries only arrays "
                    "and one text. Wrap the env to turn it into arrays."
                )
            else:
                fields += _fields(k, leaf)
        if len({(field.group, field.name) for field in fields}) != len(fields):
            raise ConfigError(f"Two parts of {tree.space} get the same wire key. Rename one.")
        self._images = [field for field in fields if field.group == "images"]
        self._states = [field for field in fields if field.group == "states"]
        self._is_one_state = len(tree.leaves) == len(self._states) == 1

    def observe(
        self, columns: Sequence[np.ndarray], rows: np.ndarray, envs: np.ndarray
    ) -> dict[str, Any]:
        """The wire observation of these rows, of `envs`. Its images are read when encoded."""
        images, states = {}, {}
        for field in self._images:
            images[field.name] = field.gather(columns, rows)
        for field in self._states:
            picked = columns[field.leaf].take(rows, 0)
            flat = picked.ndim == 2
            states[field.name] = picked if flat else picked.reshape(len(rows), *field.shape)
        text: Any
        if self._text_leaf is None:
            text = self._texts.take(envs, None, None, "clip")
        else:
            listed = [str(text or "") for text in columns[self._text_leaf][rows]]
            # An array would drop the NULs at their ends. PlugRL's server batches only arrays well.
            text = listed if any(x.endswith("\0") for x in listed) else np.array(listed, str)
        return {"images": images, "states": states, "text": text}

    def leaves_of(self, obs: dict[str, Any]) -> list[np.ndarray]:
        """Undo `observe`: a column for each leaf, with the env's own shape and dtype."""
        if self._is_one_state and not obs["images"] and len(obs["states"]) == 1:
            (array,), leaf = obs["states"].values(), self._tree.leaves[0]
            if array.shape[1:] == leaf.shape and array.dtype == leaf.dtype:
                return [array]
        parts: dict[int, list[np.ndarray]] = {}
        fields, rows = self._images + self._states, len(obs["text"])
        sent = [*obs["images"].values(), *obs["states"].values()]
        for field in fields:  # another client may have its own name for its only array
            array = sent[0] if len(sent) == len(fields) == 1 else obs[field.group].get(field.name)
            if array is None or math.prod(array.shape[1:]) != field.size:
                raise Misfit(f"{field.group}[{field.name!r}] of {field.size} values was not sent")
            parts.setdefault(field.leaf, []).append(array.reshape(rows, field.size))
        return [
            _joined(parts[k]).reshape(rows, *leaf.shape).astype(leaf.dtype, copy=False)
            if k in parts
            else obs["text"]
            for k, leaf in enumerate(self._tree.leaves)
        ]

    def one(self, leaves: Sequence[Any], env_id: int = 0) -> dict[str, Any]:
        """One env's observation as plain arrays, without the row axis."""
        columns = [np.asarray(v, object if isinstance(v, str) else None)[None] for v in leaves]
        obs = self.observe(columns, np.zeros(1, np.intp), np.array([env_id]))
        return {
            "images": {name: image.array()[0] for name, image in obs["images"].items()},
            "states": {name: state[0] for name, state in obs["states"].items()},
            "text": str(obs["text"][0]),
        }


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, 1)


def _fields(k: int, leaf: Leaf) -> list[Field]:
    path, shape = [str(key) for key in leaf.path], leaf.shape
    group = path.pop(0) if len(path) > 1 and path[0] in ("images", "states") else None
    name = ".".join(path)
    has_pixels = leaf.dtype == np.uint8 and isinstance(leaf.space, spaces.Box) and all(shape)
    if group != "states" and has_pixels:
        if len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4):
            return [Field("images", name or "obs", k, (*shape, 1)[:3])]
        if len(shape) in (3, 4) and shape[0] <= _MAX_STACK:
            prefix = f"{name}." if name else ""
            frame = (*shape[1:], 1)[:3]
            return [Field("images", f"{prefix}{i}", k, frame, i, shape[0]) for i in range(shape[0])]
    return [Field("states", name or "obs", k, (math.prod(shape),))]
