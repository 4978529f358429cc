"""Lay out one batch of transitions.

Invariant: an env's record has one owner. It is the worker's from the moment a job is posted
until the parent reads the env's id from the worker's socket, else the parent's.

Env `i` has three observation rows. Rows `2i` and `2i + 1` take turns: the worker writes one while
the other still shows the last delivered observation. That one is the dummy of a skipped env, and
it survives the worker's death untorn. Row `2n + i` holds the final observation of an episode.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from plugrl_async._base.spaces import OBJECT, Tree
from plugrl_async.vector.memory import Field

INFO_BYTES = 192
STEPPING, RESETTING, BUILDING, CALLING = range(4)

_RECORD = {
    "reward": "f8",
    "steps": "i4",  # env steps behind this result
    "seconds": "f8",  # time in the env behind this result
    "schema": "i8",  # how to read `info`; 0 if there is none here
    "since": "f8",  # when the running env call began; 0 if none runs
    "phase": "u1",  # which call that is
}


def cells(array: np.ndarray) -> Any:
    """A view that reads and writes single elements several times faster than NumPy does."""
    return array.data


class Rows:
    """Named arrays, shared or private."""

    reward: np.ndarray
    steps: np.ndarray
    seconds: np.ndarray
    schema: np.ndarray
    since: np.ndarray
    phase: np.ndarray

    @staticmethod
    def fields(tree: Tree, num_envs: int, num_workers: int) -> list[Field]:
        return [
            *(((num_envs,), dtype) for dtype in _RECORD.values()),
            ((4, num_envs), "?"),
            ((num_envs, INFO_BYTES), "u1"),
            ((num_workers,), "i8"),
            ((1,), "i8"),
            *(((3 * num_envs, *x.shape), x.dtype.str) for x in tree.leaves if not x.opaque),
        ]

    def __init__(self, tree: Tree, arrays: Sequence[np.ndarray]) -> None:
        rest = iter(arrays)
        for name in _RECORD:
            setattr(self, name, next(rest))
        self.num_envs = len(self.reward)
        self.flags = next(rest)
        self.terminated, self.truncated, self.reset_only, self.restarted = self.flags
        self.info = next(rest)
        # A worker wakes the parent once the sum of `published` reaches `wanted`. Both are only
        # hints: rows change hands through the sockets, which also order the memory writes.
        self.published = cells(next(rest))
        self.wanted = cells(next(rest))
        # Opaque leaves travel pickled, so their column is private to each process.
        self.obs = [
            np.empty(3 * self.num_envs, OBJECT) if leaf.opaque else next(rest)
            for leaf in tree.leaves
        ]
