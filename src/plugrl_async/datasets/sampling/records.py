"""An episode as records of one size, one for each observation, which NumPy can gather at once.

A record has the small parts of its observation, the places of the large ones, and the step that was
taken there.
"""

import math
from typing import Any, BinaryIO

import numpy as np

from plugrl_async._base.spaces import Tree
from plugrl_async.datasets.sampling.blocks import PLACE, Blocks
from plugrl_async.datasets.shard_columns import LARGE
from plugrl_async.errors import ConfigError

_SUM = np.uint64(0x9E3779B97F4A7C15)  # any number but 0, which a page of zeros would have
_OUTCOMES = {"rewards": "rewards", "terminated": "terminations", "truncated": "truncations"}


def checked_dtype(fields: list[Any]) -> np.dtype:
    """Its first word is chosen so that all add up to one number. So a flipped bit is noticed."""
    return np.dtype([("check", "u8"), *fields], align=True)


def seal(records: np.ndarray) -> None:
    records["check"] += _SUM - _sums(records)


def are_whole(records: np.ndarray) -> np.ndarray:
    return _sums(records) == _SUM


def _sums(records: np.ndarray) -> np.ndarray:
    return records[..., None].view("u8").sum(-1)


def pad(file: BinaryIO, size: int) -> int:
    """Make the file's length a multiple of `size`. Returns that multiple."""
    file.write(bytes(-file.tell() % size))
    return file.tell() // size


class Records:
    def __init__(self, observations: Tree, actions: Tree) -> None:
        if actions.opaque:
            raise ConfigError(f"Sampling needs actions that are arrays, not {actions.space}.")
        self._observations, self._actions = observations, actions
        self._observed = {f"o{k}": leaf for k, leaf in enumerate(observations.leaves)}
        self._acted = {f"a{k}": leaf for k, leaf in enumerate(actions.leaves)}
        self._blocks = {
            name: Blocks(leaf)
            for name, leaf in self._observed.items()
            if leaf.opaque or math.prod(leaf.shape) >= LARGE
        }
        fields = [
            (name, PLACE) if name in self._blocks else (name, leaf.dtype, leaf.shape)
            for name, leaf in (self._observed | self._acted).items()
        ]
        self.dtype = checked_dtype(
            [*fields, ("rewards", "f8"), ("terminated", "?"), ("truncated", "?")]
        )

    def append(self, file: BinaryIO, episode: dict[str, Any]) -> int:
        """Returns the number of its first record, as if the whole file were records."""
        records = np.zeros(len(episode["rewards"]) + 1, self.dtype)
        for name, leaf in self._observed.items():
            values = leaf.pick(episode["observations"], "observations")
            if name in self._blocks:
                file.writelines(self._blocks[name].pack(values, records[name], file.tell()))
            else:
                records[name] = values
        for name, leaf in self._acted.items():
            records[name][:-1] = leaf.pick(episode["actions"], "actions")
        for name, key in _OUTCOMES.items():
            records[name][:-1] = episode[key]
        seal(records)
        first = pad(file, self.dtype.itemsize)
        file.write(records.view("u1").data)
        return first

    def read(
        self, file: Any, firsts: np.ndarray, steps: int, lead: tuple[int, ...]
    ) -> dict[str, Any]:
        """`steps` steps from each of these records on. `lead` is the result's leading shape."""
        size = self.dtype.itemsize
        words = np.ndarray((len(file) // size, size // 8), "u8", file)
        records = words.take(firsts[:, None] + np.arange(steps + 1), 0).view(self.dtype)[..., 0]
        if not are_whole(records).all():
            raise ValueError("it does not match its checksum")

        def shaped(column: np.ndarray) -> Any:
            column = column.reshape((*lead, *column.shape[2:]))
            return column.tolist() if column.dtype.hasobject else column[()]

        pairs = [
            self._blocks[name].read(file, records[name][:, :-1])
            if name in self._blocks
            else (records[name][:, :-1].copy(), records[name][:, 1:].copy())
            for name in self._observed
        ]
        taken = {name: shaped(records[name][:, :-1].copy()) for name in (*self._acted, *_OUTCOMES)}
        return {
            "observations": self._observations.nest([shaped(before) for before, _ in pairs]),
            "actions": self._actions.nest([taken[name] for name in self._acted]),
            "rewards": taken["rewards"],
            "next_observations": self._observations.nest([shaped(after) for _, after in pairs]),
            "terminated": taken["terminated"],
            "truncated": taken["truncated"],
        }
