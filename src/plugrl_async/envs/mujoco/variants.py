"""Let one model stand for many envs whose fields are randomized.

Each env's record keeps its own variant: the scaled fields, and all that MuJoCo derives from them.
It is copied into the shared model before that env's step.
"""

import copy
from itertools import accumulate, pairwise
from typing import Any

import mujoco
import numpy as np

from plugrl_async.envs.mujoco.randomizing import Randomizer, Values, owner_of, set_values
from plugrl_async.envs.mujoco.ranges import Ranges

_ONLY_FOR_RENDERING = ("cam_", "light_")


class Variants:
    """`start` is the place in a record from which a variant lies there."""

    def __init__(self, model: Any, ranges: Ranges, start: int) -> None:
        self.randomizer = Randomizer(model, ranges)
        self._shapes = {x: np.shape(getattr(owner_of(model, x), x)) for x in ranges}
        names = [*ranges, *_derived_from(model, ranges), "meaninertia"]
        sizes = {name: np.size(getattr(_owner(model, name), name)) for name in names}
        ends = [*accumulate(sizes.values(), initial=start)]
        self.at = {name: slice(*span) for name, span in zip(sizes, pairwise(ends))}
        self.span = slice(start, ends[-1])

    def values_in(self, records: np.ndarray) -> Values:
        """The scaled fields, of one record or of a batch."""
        lead = records.shape[:-1]
        return {
            field: records[..., self.at[field]].reshape(lead + shape).copy()[()]
            for field, shape in self._shapes.items()
        }


class VariedModel:
    """One thread's copy of the model."""

    def __init__(self, model: Any, variants: Variants) -> None:
        self.model = model = copy.copy(model)
        self._arrays, self._numbers = [], []
        for name, place in variants.at.items():
            owner = _owner(model, name)
            if isinstance(value := getattr(owner, name), np.ndarray):
                self._arrays.append((value.reshape(-1).data, place))
            else:
                self._numbers.append((owner, name, place.start))

    def save(self, record: np.ndarray) -> None:
        for array, place in self._arrays:
            record[place] = array
        for owner, name, index in self._numbers:
            record[index] = getattr(owner, name)

    def load(self, record: np.ndarray) -> None:
        given = record.data  # memoryviews copy a few numbers much faster than NumPy does
        for array, place in self._arrays:
            array[:] = given[place]
        for owner, name, index in self._numbers:
            setattr(owner, name, given[index])


def _owner(model: Any, name: str) -> Any:
    return model.stat if name == "meaninertia" else owner_of(model, name)


def _derived_from(model: Any, ranges: Ranges) -> list[str]:
    """The arrays that `mj_setConst` changes with these fields. They vary by MuJoCo's version."""
    trials = copy.copy(model), copy.copy(model)
    wide = Randomizer(model, dict.fromkeys(ranges, (0.5, 2.0)))
    for seed, trial in enumerate(trials):
        set_values(trial, mujoco.MjData(trial), wide.draw(np.random.default_rng(seed)))
    return [
        name
        for name in dir(model)
        if not name.startswith(("_", *_ONLY_FOR_RENDERING))
        and name not in ranges
        and isinstance(first := getattr(trials[0], name), np.ndarray)
        and first.tobytes() != getattr(trials[1], name).tobytes()
    ]
