"""See a nested space as a flat list of leaves.

A leaf is an array of fixed shape, or an opaque object (Text, Sequence, Graph, OneOf, custom).
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
OBJECT = np.dtype(object)

Batched: TypeAlias = Any
"""Values with a row for each env: arrays or tensors, which may be nested like a space."""


class Misfit(ValueError):
    """A value does not fit its space."""


@dataclass(frozen=True)
class Leaf:
    path: tuple[str | int, ...]
    space: Any
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def opaque(self) -> bool:
        return self.dtype == OBJECT

    def name(self, root: str) -> str:
        return root + "".join(f"[{key!r}]" for key in self.path)

    def pick(self, value: Batched, root: str) -> Batched:
        try:
            for key in self.path:
                value = value[key]
        except (KeyError, IndexError, TypeError):
            raise Misfit(f"{self.name(root)} is missing") from None
        return value

    def keeps(self, dtype: np.dtype) -> bool:
        """Whether `convert` leaves values of this dtype as they are."""
        return dtype == self.dtype or dtype.kind == self.dtype.kind == "f"

    def as_array(self, value: Batched, root: str) -> np.ndarray:
        try:
            return to_numpy(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise Misfit(f"{self.name(root)} is not an array: {error}") from None

    def observed(self, value: Batched, root: str, lead: tuple[int, ...] = ()) -> np.ndarray:
        """As `convert`, but for a space of floats it also rounds integers, as Gymnasium does."""
        array = self.as_array(value, root)
        if self.dtype.kind == "f" and array.dtype.kind in "iu":
            array = array.astype(self.dtype)
        return self.convert(array, root, lead)

    def convert(self, value: Batched, root: str, lead: tuple[int, ...] = ()) -> np.ndarray:
        """Return `value` as an array of shape `lead + shape`. Never broadcasts.

        Floats keep their width: storing them rounds them, as Gymnasium does. Any other change
        of dtype must keep every value.
        """
        array = self.as_array(value, root)
        if array.shape != lead + self.shape:
            raise Misfit(
                f"{self.name(root)} has shape {array.shape}, but its space needs "
                f"{lead + self.shape}"
            )
        if self.keeps(array.dtype):
            return array
        if array.dtype.kind in "biuf":
            with np.errstate(all="ignore"):
                cast = array.astype(self.dtype)
            if (cast == array).all():
                return cast
        raise Misfit(
            f"{self.name(root)} holds {array.dtype} values that its space's {self.dtype} "
            "cannot represent"
        )


class Tree:
    """The leaves of a space, and the way back from leaves to nested values."""

    def __init__(self, space: Any) -> None:
        self.space = space
        self.leaves = list(_walk(space, ()))
        self.opaque = [k for k, leaf in enumerate(self.leaves) if leaf.opaque]
        self.bare = not isinstance(space, (spaces.Dict, spaces.Tuple))
        self._outline = _outline_of(space)
        # The dtype and shape of a space that is one array.
        self.plain: Any = None
        if self.bare and not self.opaque:
            self.plain = self.leaves[0].dtype, self.leaves[0].shape

    def nest(self, values: Sequence[Any]) -> Batched:
        return values[0] if self.bare else _nest(self._outline, iter(values))

    def nest_batch(self, columns: Sequence[np.ndarray]) -> Batched:
        """Like `nest`, with opaque columns as tuples, which is how Gymnasium batches them."""
        if self.opaque:
            return self.nest([tuple(c) if c.dtype == OBJECT else c for c in columns])
        return self.nest(columns)

    def columns(
        self,
        batch: Batched,
        root: str,
        lead: tuple[int, ...],
        convert: Callable[..., Any] = Leaf.convert,
    ) -> list[np.ndarray]:
        """Check a nested batch, and return one array per leaf with the leading shape `lead`."""
        if type(batch) is np.ndarray and (plain := self.plain):  # noqa: SIM102
            if batch.dtype == plain[0] and batch.shape == lead + plain[1]:
                return [batch]
        return [
            _objects(leaf.pick(batch, root), lead, leaf.name(root))
            if self.opaque and leaf.opaque
            else convert(leaf, leaf.pick(batch, root), root, lead)
            for leaf in self.leaves
        ]


def to_numpy(value: Batched) -> np.ndarray:
    """Also for arrays that are on another device, need gradients, or have a dtype NumPy lacks."""
    try:
        array = np.asarray(value)
    except (TypeError, RuntimeError):
        if isinstance(value, (list, tuple)):
            return np.asarray([*map(to_numpy, value)])
        if hasattr(value, "detach"):  # torch
            value = value.detach().cpu()
            return np.asarray(value.float() if "bfloat" in str(value.dtype) else value)
        if hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):  # CuPy
            return value.get()
        raise
    if array.dtype.kind == "V" and np.can_cast(array.dtype, np.float32):  # JAX's bfloat16
        return array.astype(np.float32)
    return array


def _walk(space: Any, path: tuple[str | int, ...]) -> Iterator[Leaf]:
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        parts = space.spaces
        for key, child in parts.items() if isinstance(parts, Mapping) else enumerate(parts):
            yield from _walk(child, (*path, key))
    elif isinstance(space, _ARRAY_SPACES):
        # By name, to get NumPy's one instance of the dtype: the step loop compares with `is`.
        yield Leaf(path, space, tuple(space.shape or ()), np.dtype(str(space.dtype)))
    else:
        yield Leaf(path, space, (), OBJECT)


def _outline_of(space: Any) -> Any:
    """The nesting as plain dicts and tuples, which are quicker to walk. None stands for a leaf."""
    if isinstance(space, spaces.Dict):
        return {key: _outline_of(child) for key, child in space.spaces.items()}
    return tuple(map(_outline_of, space.spaces)) if isinstance(space, spaces.Tuple) else None


def _nest(outline: Any, values: Iterator[Any]) -> Any:
    if type(outline) is tuple:
        return tuple([next(values) if x is None else _nest(x, values) for x in outline])
    nested = {}
    for key, part in outline.items():
        nested[key] = next(values) if part is None else _nest(part, values)
    return nested


def _objects(values: Any, lead: tuple[int, ...], name: str) -> np.ndarray:
    if not hasattr(values, "__len__") or len(values) != lead[0]:
        raise Misfit(f"{name} must be a sequence of {lead[0]} values")
    column = np.empty(lead, OBJECT)
    for k, value in enumerate(values):
        column[k] = _objects(value, lead[1:], name) if lead[1:] else value
    return column
