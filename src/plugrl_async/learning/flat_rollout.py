"""Rollouts to which each env gives as many transitions as it had time for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from plugrl_async._base.spaces import Batched, Tree
from plugrl_async.errors import ConfigError
from plugrl_async.learning.rollout_buffer import RolloutBuffer
from plugrl_async.learning.stream import Stream
from plugrl_async.transitions.columns import Columns, take
from plugrl_async.transitions.steps import Steps
from plugrl_async.vector.checks import action_columns

Policy = Callable[[Any], tuple[Any, np.ndarray, np.ndarray]]
"""From a batch of observations to actions, their log-probabilities, and values."""


@dataclass(frozen=True)
class Rollout:
    """Real transitions as flat arrays, in order of arrival, which keeps each env's own order.

    Attributes:
        log_probs: What the policy returned with each action, like `values`.
        versions: The number of the `collect` call whose policy chose the action.
        truncated: A time limit has cut the episode here, or a restart has followed this step.
        advantages: By GAE along each env. `returns` are these plus `values`.
    """

    env_ids: np.ndarray
    observations: Batched
    actions: Batched
    log_probs: np.ndarray
    values: np.ndarray
    versions: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    advantages: np.ndarray
    returns: np.ndarray

    def __len__(self) -> int:
        return len(self.env_ids)

    def equal_share_weights(self, max_weight: float = np.inf) -> np.ndarray:
        """Weights that give every env the same total, however many rows it has.

        Args:
            max_weight: A cap. 1 is that of Variable Experience Rollout (Wijmans et al., 2022).
        """
        counts = np.bincount(self.env_ids)
        return np.minimum(max_weight, len(self) / np.count_nonzero(counts) / counts[self.env_ids])


class RolloutCollector:
    """Resets `envs`, and drives them from then on. Steps in flight carry over to the next call.

    Args:
        envs: As for `Stream`.
        gamma: The discount.
        gae_lambda: GAE's lambda.
        seed: For the first reset.
    """

    def __init__(
        self,
        envs: VectorEnv,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        seed: int | None = None,
    ) -> None:
        self._stream, self._gamma, self._lambda = Stream(envs, seed), gamma, gae_lambda
        self._obs_tree = Tree(envs.single_observation_space)
        self._action_tree = Tree(envs.single_action_space)
        self._size = envs.num_envs
        self._shown = Columns("observations", self._size)  # what each env last acted on
        self.version = 0

    def _columns(self, obs: Any, rows: int) -> tuple[np.ndarray, ...]:
        return tuple(self._obs_tree.columns(obs, "observations", (rows,)))

    def collect(
        self, policy: Policy, num_steps: int, value: Callable[[Any], Any] | None = None
    ) -> Rollout:
        """Collect at least `num_steps` transitions.

        Args:
            policy: From a row of observations for every env to actions, their log-probabilities,
                and values.
            num_steps: The least number of transitions, of all envs together.
            value: From observations to values, for bootstrapping. Default: the policy's values.
        """
        if num_steps < 1:
            raise ConfigError(f"num_steps must be 1 or more, not {num_steps}.")
        buffer, count = RolloutBuffer(self._size, num_steps + self._size), 0
        while count < num_steps:
            steps = self._step(policy)
            rows = len(steps)
            row = {
                "env_ids": steps.env_ids,
                "observations": self._columns(steps.observations, rows),
                "actions": tuple(self._action_tree.columns(steps.actions, "actions", (rows,))),
                **steps.extras,
            }
            reached = self._columns(steps.next_observations, rows)
            buffer.add(steps, np.arange(count, count + rows), row, steps.extras["values"], reached)
            count += rows

        def value_of(reached: tuple[np.ndarray, ...]) -> np.ndarray:
            batch = self._obs_tree.nest_batch(reached)
            return np.reshape(value(batch) if value else policy(batch)[2], -1)

        advantages = buffer.advantages(value_of, self._gamma, self._lambda)[:count]
        kept = take(buffer.rows.columns, slice(count))
        self.version += 1
        return Rollout(
            env_ids=kept["env_ids"],
            observations=self._obs_tree.nest_batch(kept["observations"]),
            actions=self._action_tree.nest_batch(kept["actions"]),
            log_probs=kept["log_probs"],
            values=kept["values"],
            versions=kept["versions"],
            rewards=buffer.rewards[:count],
            terminated=buffer.terminated[:count],
            truncated=buffer.truncated[:count],
            advantages=advantages,
            returns=advantages + kept["values"],
        )

    def _step(self, policy: Policy) -> Steps:
        """The policy sees a row for every env, so that its batches have one size."""
        ready, size = self._stream.ready(), self._size
        ids, shown = ready.env_ids, self._columns(ready.observations, len(ready))
        self._shown.put(ids, len(ids), shown)
        actions, log_probs, values = policy(
            self._obs_tree.nest_batch(self._shown.take(np.arange(size)))
        )
        columns = action_columns(self._action_tree, actions, (size,))
        return self._stream.act(
            self._action_tree.nest_batch([column[ids] for column in columns]),
            log_probs=np.asarray(log_probs).reshape(size)[ids],
            values=np.asarray(values).reshape(size)[ids],
            versions=np.full(len(ids), self.version),
        )
