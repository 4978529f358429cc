"""The transitions that a `Stream` returns, and how batches of results become them."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from plugrl_async._base.spaces import Tree
from plugrl_async.learning import infos as info_rows


@dataclass(slots=True)
class Steps:
    """Real transitions, at most one of each env."""

    env_ids: np.ndarray
    observations: Any
    actions: Any
    rewards: np.ndarray
    next_observations: Any  # at an episode's end, its last observation
    terminated: np.ndarray
    truncated: np.ndarray
    infos: dict[str, Any]  # that these steps returned
    extras: dict[str, Any]  # that were given with these actions
    restarted_env_ids: np.ndarray  # a fault ended their episodes after their last transition

    def __len__(self) -> int:
        return len(self.env_ids)


@dataclass(slots=True)
class Results:
    """What some envs observed before and after a step, with a column for each leaf."""

    env_ids: np.ndarray
    before: list[np.ndarray]
    after: list[np.ndarray]
    outcome: list[np.ndarray]  # rewards, terminated and truncated
    infos: dict[str, Any]
    restarted: list[int] = field(default_factory=list)

    def use_finals(self, tree: Tree, infos: dict[str, Any], ended: np.ndarray) -> None:
        """In same-step mode, the row of an episode's end shows the next one's start."""
        if not len(ends := ended.nonzero()[0]):
            return
        for leaf, column in zip(tree.leaves, self.after):
            for k in ends.tolist():
                column[k] = leaf.pick(infos["final_obs"][k], "final_obs")
        if self.infos or infos["final_info"]:
            self.infos = info_rows.of_steps(self.infos, infos["final_info"], ended)

    def keep(self, real: np.ndarray) -> None:
        if 0 in real.tobytes():
            rows = real.nonzero()[0]
            self.env_ids, self.infos = self.env_ids[rows], info_rows.select(self.infos, rows)
            for columns in (self.before, self.after, self.outcome):
                columns[:] = [column[rows] for column in columns]

    def extend(self, other: Self) -> None:
        ours, size = len(self.env_ids), len(self.env_ids) + len(other.env_ids)
        parts = (np.arange(ours), self.infos), (np.arange(ours, size), other.infos)
        self.infos = info_rows.join(size, parts)
        self.env_ids = np.concatenate([self.env_ids, other.env_ids])
        self.restarted += other.restarted
        for name in ("before", "after", "outcome"):
            pairs = zip(getattr(self, name), getattr(other, name))
            setattr(self, name, [np.concatenate(pair) for pair in pairs])
