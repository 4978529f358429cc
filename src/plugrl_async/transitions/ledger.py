"""Pair each result with the action that caused it.

With skipping, a result arrives some calls after its action, in a batch with other envs than it left
with. An env has at most one action out at a time. So the ledger keeps that action in the env's own
row, with the observation that it was chosen on, until the env's next result.

`Stream`, the dataset, an agent and a hook all get their transitions from here.
"""

from typing import Any

import numpy as np

from plugrl_async._base.spaces import Batched
from plugrl_async.transitions import infos as batching
from plugrl_async.transitions.columns import Columns, Index, take
from plugrl_async.transitions.steps import NO_ENVS, Results, Steps, are_steps


class Ledger:
    """For each env in turn: `show` its observation, note its action with `act`, and `settle`.

    Observations, actions and extras may be anything that `Columns` keeps, and come back in the
    form in which they were given. A caller that needs no `Steps.observations` never calls `show`.

    Args:
        size: The number of envs. Without it, the ledger grows to hold any id.
    """

    def __init__(self, size: int | None = None) -> None:
        lead = () if size is None else (size,)
        self._observations = Columns("observations", *lead)
        self._actions, self._extras = Columns("actions", *lead), Columns("extras", *lead)
        self._everyone = None if size is None else np.arange(size).tobytes()

    def show(self, env_ids: np.ndarray, observations: Batched) -> None:
        """Note what these envs' next actions will be chosen on."""
        self._observations.put(self.index(env_ids), len(env_ids), observations)

    def shown(self, env_ids: np.ndarray) -> Batched:
        return self._observations.take(env_ids)

    def act(
        self, env_ids: np.ndarray, actions: Batched, extras: dict[str, Any] | None = None
    ) -> None:
        """Note the actions that these envs have been given.

        Raises:
            Misfit: The extras are not like those of earlier calls. No action was noted.
        """
        index = self.index(env_ids)
        if extras is not None:
            self._extras.put(index, len(env_ids), extras)
        self._actions.put(index, len(env_ids), actions)

    def last_actions(self, env_ids: np.ndarray) -> Batched:
        return self._actions.take(env_ids)

    def last_extras(self, env_ids: np.ndarray) -> dict[str, Any]:
        return self._extras.take(env_ids) or {}

    def settle(self, results: Results) -> Steps:
        """The transitions that these results complete. Call this before showing what they led to.

        A reset or a restart completes none: the action that the env had is dropped.
        """
        env_ids, infos, restarted = results.env_ids, results.infos, NO_ENVS
        outcome = results.rewards, results.terminated, results.truncated, results.steps
        after = results.observations
        if 1 in results.reset_only.tobytes() or 1 in results.restarted.tobytes():
            restarted = env_ids[results.restarted]
            rows = are_steps(results.reset_only, results.restarted).nonzero()[0]
            env_ids, infos = env_ids[rows], batching.select(infos, rows)
            outcome, after = take(outcome, rows), take(after, rows)
        rewards, terminated, truncated, steps = outcome
        return Steps(
            env_ids,
            self._observations.take(env_ids),
            self._actions.take(env_ids),
            rewards,
            after,
            terminated,
            truncated,
            infos,
            self._extras.take(env_ids) or {},
            steps,
            restarted,
        )

    def index(self, env_ids: np.ndarray) -> Index:
        """`...` if these are all envs in order, because assigning to that is much cheaper."""
        return ... if env_ids.tobytes() == self._everyone else env_ids
