"""Follow each env from idle to pending to finished, and back.

Invariant: an env is `pending` from the moment its job is accepted until its result is taken. Once
it is also `finished`, every part of that result has arrived. Ctrl-C leaves no change half made.

These are the array operations of every step. Each costs a parent that has just slept about a
microsecond, so `_tracker_kernel.c` has the same methods, where it could be compiled.
"""

from typing import Any

import numpy as np

from plugrl_async._base.signals import uninterrupted
from plugrl_async._base.system import kernel_named
from plugrl_async.vector.shared.rows import Rows


class Tracker:
    def __init__(self, rows: Rows, block_starts: np.ndarray | None) -> None:
        self.rows, self.block_starts = rows, block_starts
        self.everyone, self._ones = np.arange(rows.size), np.ones_like(rows.shown)
        self.pending, self.finished, self._none = np.zeros((3, rows.size), bool)
        self._env_of_flag = np.indices(rows.flags.shape)[1]
        # The kernel fills these, and returns copies.
        self.flags, self.rewards = np.zeros_like(rows.flags), np.zeros(rows.size)
        self.order = self.everyone.copy()

    def kernel(self) -> Any:
        """It works on our arrays. None if there is none."""
        compiled = kernel_named("vector._tracker_kernel")
        given = self.rows, next(iter(self.rows.obs), None), self.block_starts is not None
        return compiled and compiled.Kernel(self, *given, np.empty, np.dtype(object))

    def look(self) -> None:
        """See which envs are done. Their replies are then on their way, and must be read next."""
        rows = self.rows
        self.finished[...] = (
            rows.done if self.block_starts is None else rows.done[self.block_starts]
        )
        if rows.fence:
            rows.fence()

    def take(self, among: np.ndarray | None) -> tuple[Any, ...]:
        """Make the finished envs idle, and show their new observations.

        Returns the values of a `Delivery`'s attributes, in the order in which it assigns them. The
        entries of the other envs are zero.
        """
        rows, mask = self.rows, self.finished.copy() if among is None else self.finished & among
        if whole := 0 not in mask.tobytes():
            each, flags, rewards = None, rows.flags.copy(), rows.reward.copy()
        else:
            each = mask.take(self._env_of_flag)  # broadcasting would cost more
            flags, rewards = rows.flags & each, self.rewards.copy()
            np.putmask(rewards, mask, rows.reward)
        uninterrupted(self._release, mask, each, rows.shown ^ self._ones)
        terminated, truncated, reset_only, restarted = flags[0], flags[1], flags[2], flags[3]
        ended = terminated | truncated
        named = terminated, truncated, reset_only, restarted, mask
        return flags, *named, ended, rewards, whole, 1 in ended.tobytes()

    def _release(self, mask: np.ndarray, each: np.ndarray | None, turned: np.ndarray) -> None:
        rows = self.rows
        if each is None:
            rows.shown[...] = turned
            for flags in (rows.flags, self.pending, self.finished):
                flags.fill(False)
        else:  # `putmask` leaves the others alone, which the workers may be writing
            np.putmask(rows.shown, mask, turned)
            np.putmask(rows.flags, each, self._none)
            np.putmask(self.pending, mask, self._none)
            np.putmask(self.finished, mask, self._none)

    def in_order(self, mask: np.ndarray) -> np.ndarray:
        """The ids of these envs, in the order they finished."""
        ids = mask.nonzero()[0]
        owners = ids if self.block_starts is None else self.block_starts[ids]
        return ids[self.rows.finished_at[owners].argsort(0, "stable")]

    def finals(self, ended: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """For an observation that is one array: the final one of each of `ids` that has `ended`."""
        finals, column, first = np.empty(len(ids), object), self.rows.obs[0], self.rows.final_row(0)
        for k in ended.nonzero()[0].tolist():
            finals[k] = column[first + ids.item(k)].copy()
        return finals
