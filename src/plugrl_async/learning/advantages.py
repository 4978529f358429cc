"""Link each env's transitions of a rollout, and work out their advantages (GAE)."""

from collections.abc import Callable
from typing import Any

import numpy as np

from plugrl_async.transitions.columns import Columns
from plugrl_async.transitions.steps import Steps

_NONE = -1  # in place of a row's number


class Chains:
    """Each env's transitions form a chain, which an episode's end or the rollout's end cuts.

    A chain that is cut by anything but a termination is bootstrapped: the value of what its last
    transition led to stands for the rest of the episode.

    Attributes:
        before_restarts: The rows after which their env was restarted.
    """

    def __init__(self) -> None:
        self._slots: dict[int, int] = {}  # by env id. Behind a server, those grow without end
        self._newest = np.zeros(0, np.intp)  # by slot: its last row, while its chain goes on
        self._reached = Columns("next_observations")  # by slot: what that row led to
        self._cuts: list[tuple[np.ndarray, Any]] = []  # rows to bootstrap, and from what
        self._links: list[tuple[np.ndarray, np.ndarray]] = []  # of each `add`: rows before, rows
        self.before_restarts: list[int] = []

    def add(self, steps: Steps, places: np.ndarray, reached: Any) -> None:
        """Add transitions, and cut the chains of envs that were reset or restarted.

        Args:
            places: The row that each of them has in the rollout.
            reached: What the value function needs to know of what each of them led to.
        """
        if len(steps.reset_env_ids):
            self.before_restarts += self._cut(self._slots_of(steps.reset_env_ids)).tolist()
        if len(steps):
            slots = self._slots_of(steps.env_ids)
            self._reached.put(slots, len(slots), reached)
            self._links.append((self._newest[slots], places))
            self._newest[slots] = np.where(steps.terminated, _NONE, places)
            self._cut(slots[steps.truncated])
        if len(steps.restarted_env_ids):
            self.before_restarts += self._cut(self._slots_of(steps.restarted_env_ids)).tolist()

    def _slots_of(self, env_ids: np.ndarray) -> np.ndarray:
        known = self._slots
        slots = np.array([known.setdefault(i, len(known)) for i in env_ids.tolist()])
        if (more := len(known) - len(self._newest)) > 0:
            self._newest = np.append(self._newest, np.full(more, _NONE))
        return slots

    def _cut(self, slots: np.ndarray) -> np.ndarray:
        """End these envs' chains. Returns their last rows."""
        slots = slots[self._newest[slots] != _NONE]
        places, self._newest[slots] = self._newest[slots], _NONE
        if len(places):
            self._cuts.append((places, self._reached.take(slots)))
        return places

    def advantages(
        self,
        rewards: np.ndarray,
        values: np.ndarray,
        discounts: np.ndarray,
        gae_lambda: float,
        value_of: Callable[[Any], np.ndarray],
    ) -> np.ndarray:
        """End all chains, and return each row's advantage. `value_of` gets rows of `reached`."""
        self._cut(np.arange(len(self._newest)))
        ahead, advantages = self._bootstraps(value_of, len(rewards)), np.zeros(len(rewards))
        for before, places in reversed(self._links):
            advantages[places] = (
                rewards[places] + discounts[places] * ahead[places] - values[places]
            )
            linked = places[before != _NONE]
            ahead[before[before != _NONE]] = values[linked] + gae_lambda * advantages[linked]
        return advantages

    def _bootstraps(self, value_of: Callable[[Any], np.ndarray], rows: int) -> np.ndarray:
        """The value function is called once, with the rows in the order of their places.

        A network may round differently for another batch, so the order must not depend on timing.
        """
        bootstraps = np.zeros(rows)
        if self._cuts:
            places = np.sort(np.concatenate([cut for cut, _ in self._cuts]))
            batch = Columns("bootstraps", len(places))
            for cut, reached in self._cuts:
                batch.put(places.searchsorted(cut), len(cut), reached)
            bootstraps[places] = value_of(batch.columns)
        return bootstraps
