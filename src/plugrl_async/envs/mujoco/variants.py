"""Let one model stand for many envs whose fields are randomized.

Each env's record keeps its own variant: the scaled fields, and all that MuJoCo derives from them.
It is copied into the shared model before that env's step.
"""

import copy
from itertools import accumulate, pairwise
from typing import Any

import mujoco
import numpy as np
from numpy.lib.stride_tricks import as_strided

from plugrl_async.envs.mujoco.randomizing import Randomizer, Values, owner_of, set_values
from plugrl_async.envs.mujoco.ranges import Ranges

_ONLY_FOR_RENDERING = ("cam_", "light_")


class Variants:
    """`start` is the place in a record from which a variant lies there."""

    def __init__(self, model: Any, ranges: Ranges, start: int) -> None:
        self.randomizer = Randomizer(model, ranges)
        self.scaled = slice(start, start + self.randomizer.size)
        names = [*ranges, *_derived_from(model, ranges), "meaninertia"]
        sizes = {name: np.size(getattr(_owner(model, name), name)) for name in names}
        ends = [*accumulate(sizes.values(), initial=start)]
        self.at = {name: slice(*span) for name, span in zip(sizes, pairwise(ends))}
        self.span = slice(start, ends[-1])

    def values_in(self, records: np.ndarray) -> Values:
        """The scaled fields, of one record or of a batch."""
        return self.randomizer.by_field(records[..., self.scaled].copy())


class VariedModel:
    """One thread's copy of the model."""

    def __init__(self, model: Any, variants: Variants) -> None:
        self.model = model = copy.copy(model)
        self._variants = variants
        self.arrays: list[tuple[np.ndarray, slice]] = []  # with their places in a record
        self.numbers: list[tuple[Any, str, int]] = []  # each one's owner, name and place
        for name, place in variants.at.items():
            owner = _owner(model, name)
            if isinstance(value := getattr(owner, name), np.ndarray):
                self.arrays.append((value, place))
            else:
                self.numbers.append((owner, name, place.start))
        self._memory, self._in_memory = _one_view_of([array for array, _ in self.arrays])
        places = [k for _, place in self.arrays for k in range(place.start, place.stop)]
        self._in_record = np.array(places, np.intp)

    def vary(self, record: np.ndarray, data: Any, generator: np.random.Generator) -> None:
        """Draw a new variant, for the model and the record. `data` is left in no useful state."""
        self._save(record)  # `mj_setConst` must start from a valid model
        record[self._variants.scaled] = self._variants.randomizer.draw(generator)
        self.load(record)
        mujoco.mj_setConst(self.model, data)
        self._save(record)

    def _save(self, record: np.ndarray) -> None:
        record[self._in_record] = self._memory[self._in_memory]
        for owner, name, index in self.numbers:
            record[index] = getattr(owner, name)

    def load(self, record: np.ndarray) -> None:
        self._memory[self._in_memory] = record[self._in_record]
        for owner, name, index in self.numbers:
            setattr(owner, name, record.item(index))


def _one_view_of(arrays: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """A view from the first of these arrays in memory to the last, and where their numbers are.

    One assignment then fills them all, in a fraction of the time of one for each. What lies between
    them is not ours, so the view may be used only at those places.
    """
    if not arrays:
        return np.empty(0), np.empty(0, np.intp)
    if not all(array.dtype == float and array.flags.carray for array in arrays):
        raise TypeError("A model's field is not a plain array of doubles.")
    first = min(arrays, key=lambda array: array.ctypes.data)
    starts = [(array.ctypes.data - first.ctypes.data) // first.itemsize for array in arrays]
    places = np.concatenate([start + np.arange(x.size) for start, x in zip(starts, arrays)])
    return as_strided(first, (int(places.max()) + 1,), (first.itemsize,)), places


def _owner(model: Any, name: str) -> Any:
    return model.stat if name == "meaninertia" else owner_of(model, name)


def _derived_from(model: Any, ranges: Ranges) -> list[str]:
    """The arrays that `mj_setConst` changes with these fields. They vary by MuJoCo's version."""
    trials = copy.copy(model), copy.copy(model)
    wide = Randomizer(model, dict.fromkeys(ranges, (0.5, 2.0)))
    for seed, trial in enumerate(trials):
        values = wide.by_field(wide.draw(np.random.default_rng(seed)))
        set_values(trial, mujoco.MjData(trial), values)
    return [
        name
        for name in dir(model)
        if not name.startswith(("_", *_ONLY_FOR_RENDERING))
        and name not in ranges
        and isinstance(first := getattr(trials[0], name), np.ndarray)
        and first.tobytes() != getattr(trials[1], name).tobytes()
    ]
