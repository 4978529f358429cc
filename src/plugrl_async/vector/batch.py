"""`Batch`: the finished rows of some envs."""

from dataclasses import dataclass, field

import numpy as np

from plugrl_async._base.spaces import Batched
from plugrl_async.transitions import infos as batching
from plugrl_async.transitions.columns import take
from plugrl_async.transitions.infos import Infos
from plugrl_async.transitions.steps import Restored, Results


@dataclass(frozen=True)
class Batch:
    """What `recv` returns: real rows only. Row `k` belongs to env `env_ids[k]`.

    Attributes:
        infos: Batched as in Gymnasium, with the masks `reset_only` and `restarted`.
        steps: The env steps behind each row: 0 for a reset or a restart, and more for a chunk.
    """

    env_ids: np.ndarray
    observations: Batched
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: Infos
    steps: np.ndarray
    restored: Restored | None = field(default=None, repr=False)  # not public

    def results(self) -> Results:
        """Not public. Its rewards and flags, for the ledger or the episode counter."""
        flags = self.terminated, self.truncated, self.infos["reset_only"], self.infos["restarted"]
        return Results(self.env_ids, self.rewards, self.steps, *flags, restored=self.restored)

    def rows(self, rows: np.ndarray) -> "Batch":
        """Not public. Some of its rows, as copies."""
        return Batch(
            self.env_ids[rows],
            take(self.observations, rows),
            self.rewards[rows],
            self.terminated[rows],
            self.truncated[rows],
            batching.select(self.infos, rows),
            self.steps[rows],
        )

    def shown_by(self, env_ids: np.ndarray) -> tuple[Batched, Infos]:
        """Not public. The observations and infos of a batch that is sorted, in another order."""
        is_in_order = env_ids.tobytes() == self.env_ids.tobytes()
        batch = self if is_in_order else self.rows(self.env_ids.searchsorted(env_ids))
        return batch.observations, batch.infos

    def __len__(self) -> int:
        return len(self.env_ids)
