"""What `transitions()` and `sequences()` return: a dataset's steps, by number."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from plugrl_async.datasets.sampling.cache import Cache


class Samples:
    """Has `len()`, and gives a dict for a number or an array of numbers. A `DataLoader` takes it.

    The keys are observations, actions, rewards, next_observations, terminated and truncated.
    """

    def __init__(self, cache: Cache, steps: int | None) -> None:
        """Each sample has `steps` steps, or with None one step and no axis for it."""
        self._cache, self._steps = cache, steps or 1
        self._step_axis = () if steps is None else (steps,)
        counts = np.maximum(cache.lengths - self._steps + 1, 0)
        self._ends = np.cumsum(counts)  # of each episode's samples
        self._to_record = cache.firsts - (self._ends - counts)  # added to a sample's number
        self._count = int(counts.sum())

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> dict[str, Any]:
        numbers = self._numbers(index)
        flat = numbers.reshape(-1)
        firsts = flat + self._to_record[self._ends.searchsorted(flat, "right")]
        return self._cache.read(firsts, self._steps, (*numbers.shape, *self._step_axis))

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """A `DataLoader` calls this for a batch, which is much quicker than sample by sample."""
        return _by_row(self[indices], len(indices))

    def _numbers(self, index: Any) -> np.ndarray:
        if isinstance(index, slice):
            return np.arange(*index.indices(self._count))
        numbers = np.asarray(index)
        if numbers.dtype == bool and numbers.shape == (self._count,):
            return numbers.nonzero()[0]
        if not numbers.size:
            return numbers.astype(np.int64)
        if numbers.dtype.kind not in "iu":
            raise TypeError(
                f"Samples are chosen by whole numbers, not by {index!r:.100}. For one key of many "
                'samples, write rows[numbers]["rewards"].'
            )
        for extreme in (int(numbers.min()), int(numbers.max())):
            if not -self._count <= extreme < self._count:
                raise IndexError(f"There is no sample {extreme:,}. There are {self._count:,}.")
        return numbers.astype(np.int64) % self._count


def _by_row(batch: Any, rows: int) -> list[Any]:
    if not isinstance(batch, (dict, tuple)):
        return list(batch)
    parts = [_by_row(x, rows) for x in (batch.values() if isinstance(batch, dict) else batch)]
    by_row = list(zip(*parts)) if parts else [()] * rows
    return [dict(zip(batch, row)) for row in by_row] if isinstance(batch, dict) else by_row
