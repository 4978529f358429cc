"""Follow what each env needs next, in any autoreset mode.

Invariant: a row is in one of three states. It is `idle` and needs an action, or it is `due` for a
reset that it must be started on, or it is running.
"""

import numpy as np
from gymnasium.vector import AutoresetMode

from plugrl_async.transitions.columns import Index
from plugrl_async.transitions.steps import Results


class Needs:
    """Each attribute is a mask over all rows.

    Args:
        size: The number of rows.
        mode: How the envs reset after an episode's end.
        block_starts: For each row, the first row of the env that owns it. A batched env owns
            several, which are restarted together. None means that each env owns one.
    """

    def __init__(self, size: int, mode: AutoresetMode, block_starts: np.ndarray | None) -> None:
        self._same_step, self._block_starts = mode is AutoresetMode.SAME_STEP, block_starts
        self.idle, self.due = np.zeros((2, size), bool)
        self.acting = np.zeros(size, bool)  # it is running on an action, rather than on a reset
        self.first = np.zeros(size, bool)  # its latest observation begins an episode

    def acted(self, index: Index) -> None:
        """These rows have been started on actions, and all that were due on their resets."""
        self.idle[index], self.acting[index] = False, True
        self.due.fill(False)

    def received(self, index: Index, results: Results, offline: np.ndarray | None) -> None:
        """`index` selects the results' rows. `offline` masks the results whose host is away."""
        ended = results.terminated | results.truncated
        boundary = ended | results.reset_only
        self.acting[index], self.first[index] = False, boundary
        if 1 not in boundary.tobytes():
            self.idle[index] = True
            return
        due = self._owe_a_reset(results, ended, offline)
        self.due[results.env_ids], self.idle[results.env_ids] = due, ~due

    def _owe_a_reset(
        self, results: Results, ended: np.ndarray, offline: np.ndarray | None
    ) -> np.ndarray:
        """Which of these rows have yet to show the start of their next episode."""
        restarted = results.restarted
        if self._same_step:  # the result shows that start, unless nobody was there to reset the env
            return restarted & (False if offline is None else offline)
        if self._block_starts is not None and restarted.any():
            owners = self._block_starts[results.env_ids]
            return ended | np.isin(owners, owners[restarted])
        return ended
