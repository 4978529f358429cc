"""Check what callers pass to a vector env, before anything changes."""

import operator
from collections.abc import Iterator, Sequence, ValuesView
from functools import lru_cache
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from plugrl_async._base.spaces import Batched, Leaf, Misfit, Tree
from plugrl_async.errors import ConfigError, InvalidAction, WrongCount
from plugrl_async.vector.options import Skip, check_choice, check_not_negative, check_skip

Seed = int | Sequence[int | None] | None


def check_skipping(skip: Skip, max_lag: int | None, dummy: str) -> None:
    check_skip(skip)
    check_not_negative(max_lag=max_lag)
    check_choice("dummy", dummy, "last", "zeros")


def action_columns(tree: Tree, actions: Batched, lead: tuple[int, ...]) -> list[np.ndarray]:
    if type(actions) is not np.ndarray and isinstance(actions, (Iterator, ValuesView)):
        actions = list(actions)
    try:
        return tree.columns(actions, "actions", lead, _action_column)
    except Misfit as error:
        kind = InvalidAction
        try:
            column = tree.leaves[0].pick(actions, "actions")
            if len(column[0] if len(lead) > 1 else column) != lead[-1]:
                kind = WrongCount
        except (Misfit, TypeError):
            pass
        raise kind(f"{error}. No env was stepped.") from None


def _action_column(leaf: Leaf, value: Any, root: str, lead: tuple[int, ...]) -> np.ndarray:
    """Gymnasium hands actions on unchecked, so programs have come to rely on these two misfits."""
    array, shape = leaf.as_array(value, root), lead + leaf.shape
    but_for_ones = array.squeeze().shape == tuple(size for size in shape if size != 1)
    if but_for_ones and array.shape[: len(lead)] == lead:
        array = array.reshape(shape)
    try:
        return leaf.convert(array, root, lead)
    except Misfit:
        if array.shape == shape and array.dtype.kind in "iuf" and isinstance(leaf.space, Box):
            return array  # numbers that the space's dtype cannot hold
        raise


def env_id_array(env_ids: Sequence[int] | np.ndarray | None, size: int) -> np.ndarray:
    if env_ids is None:
        return np.arange(size)
    ids = np.asarray(env_ids)
    whole = ids.ndim == 1 and (ids.dtype.kind in "iu" or not ids.size)
    if not whole or len(_ids_below(size).intersection(ids.tolist())) != len(ids):
        raise InvalidAction(f"env_ids must be distinct integers from 0 to {size - 1}, not {ids}.")
    return ids.astype(np.intp)


@lru_cache(8)
def _ids_below(size: int) -> frozenset[int]:
    return frozenset(range(size))


def seed_list(seed: Any, size: int) -> list[int | None]:
    if seed is None:
        return [None] * size
    try:
        if np.ndim(seed) == 0:
            seed = range(seed, seed + size)
        seeds = [None if s is None else operator.index(s) for s in seed]
    except TypeError:
        raise ConfigError(f"seed must be an int, a list of ints or None, not {seed!r}.") from None
    if len(seeds) != size:
        raise WrongCount(f"Got {len(seeds)} seeds for {size} envs.")
    if any(s is not None and s < 0 for s in seeds):
        raise ConfigError("Seeds must be 0 or more.")
    return seeds


def buffer_view(
    buffer: Any, name: str, shape: tuple[int, ...], dtype: np.dtype | None
) -> np.ndarray:
    try:
        view = buffer.numpy() if hasattr(buffer, "numpy") else buffer
    except (TypeError, RuntimeError) as error:
        raise ConfigError(f"The {name} buffer must be a plain CPU tensor: {error}") from None
    if not (
        isinstance(view, np.ndarray)
        and view.shape == shape
        and view.flags.writeable
        and (dtype is None or view.dtype == dtype)
        and (name != "rewards" or view.dtype.kind == "f")
    ):
        kind = dtype or ("float" if name == "rewards" else "bool")
        raise ConfigError(f"The {name} buffer must be a writable {kind} array of shape {shape}.")
    return view
