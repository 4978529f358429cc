"""Keep a rollout's transitions, and work out their advantages (GAE).

Both collectors fill this. They differ only in where a transition goes, and in when they stop.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from plugrl_async.transitions.columns import Columns
from plugrl_async.transitions.steps import Steps

_NONE = -1  # in place of a row's number


class RolloutBuffer:
    """Each env's transitions form a chain, which an episode's end or the rollout's end cuts.

    A chain that is cut by anything but a termination is bootstrapped: the value of what its last
    transition led to stands for the rest of the episode.

    Args:
        num_envs: The number of envs.
        capacity: The most transitions that will be added.
    """

    def __init__(self, num_envs: int, capacity: int) -> None:
        self.rows = Columns("rollout", capacity)  # whatever the collector keeps of a transition
        self.rewards, self.values = np.zeros((2, capacity))
        self.terminated, self.truncated = np.zeros((2, capacity), bool)
        self._following = np.full(capacity, _NONE)  # the next row of the same chain
        self._newest = np.full(num_envs, _NONE)  # each env's last row, while its chain goes on
        self._reached = Columns("next_observations", num_envs)  # what that row led to
        self._cuts: list[tuple[np.ndarray, Any]] = []  # rows to bootstrap, and from what
        self._batches: list[np.ndarray] = []  # the rows of each `add`

    def add(self, steps: Steps, places: np.ndarray, row: Any, values: Any, reached: Any) -> None:
        """Add transitions, and cut the chains of restarted envs.

        Args:
            steps: The transitions.
            places: The row that each of them gets.
            row: What to keep of them in `rows`.
            values: The values of their observations.
            reached: What the value function needs to know of what each of them led to.
        """
        if count := len(steps):
            ids = steps.env_ids
            self.rows.put(places, count, row)
            self._reached.put(ids, count, reached)
            self.rewards[places], self.values[places] = steps.rewards, values
            self.terminated[places], self.truncated[places] = steps.terminated, steps.truncated
            before = self._newest[ids]
            self._following[before[before != _NONE]] = places[before != _NONE]
            self._newest[ids] = np.where(steps.terminated, _NONE, places)
            self._batches.append(places)
            self._cut(ids[steps.truncated])
        if len(steps.restarted_env_ids):
            self.truncated[self._cut(steps.restarted_env_ids)] = True

    def _cut(self, env_ids: np.ndarray) -> np.ndarray:
        """End these envs' chains. Returns their last rows."""
        env_ids = env_ids[self._newest[env_ids] != _NONE]
        places, self._newest[env_ids] = self._newest[env_ids], _NONE
        if len(places):
            self._cuts.append((places, self._reached.take(env_ids)))
        return places

    def advantages(
        self, value_of: Callable[[Any], np.ndarray], gamma: float, gae_lambda: float
    ) -> np.ndarray:
        """End all chains, and return each row's advantage. `value_of` gets rows of `reached`."""
        self._cut(np.arange(len(self._newest)))
        ahead_of_cuts, advantages = self._bootstraps(value_of), np.zeros(len(self.rewards))
        for places in reversed(self._batches):
            following = self._following[places]
            along_chain = self.values[following] + gae_lambda * advantages[following]
            ahead = np.where(following == _NONE, ahead_of_cuts[places], along_chain)
            advantages[places] = self.rewards[places] + gamma * ahead - self.values[places]
        return advantages

    def _bootstraps(self, value_of: Callable[[Any], np.ndarray]) -> np.ndarray:
        """The value function is called once, with the rows in the order of their places.

        A network may round differently for another batch, so the order must not depend on timing.
        """
        bootstraps = np.zeros(len(self.rewards))
        if self._cuts:
            places = np.sort(np.concatenate([cut for cut, _ in self._cuts]))
            batch = Columns("bootstraps", len(places))
            for cut, reached in self._cuts:
                batch.put(places.searchsorted(cut), len(cut), reached)
            bootstraps[places] = value_of(batch.columns)
        return bootstraps
