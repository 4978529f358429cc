"""Rollouts to which each env gives as many transitions as it had time for."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from plugrl_async._base.spaces import Tree
from plugrl_async.errors import ConfigError
from plugrl_async.learning.rollout_buffer import (
    Rollout,
    RolloutBuffer,
    as_float32,
    one_number_each,
)
from plugrl_async.learning.stream import Stream
from plugrl_async.transitions.columns import Columns
from plugrl_async.transitions.steps import Steps
from plugrl_async.vector.checks import action_columns

Policy = Callable[[Any], tuple[Any, np.ndarray, np.ndarray]]
"""From a batch of observations to actions, their log-probabilities, and values."""


class RolloutCollector:
    """Resets `envs`, and drives them from then on. Steps in flight carry over to the next call.

    Args:
        envs: As for `Stream`.
        gamma: The discount.
        gae_lambda: GAE's lambda.
        seed: For the first reset.
        info_keys: The infos of each step that the rollouts should have.
    """

    def __init__(
        self,
        envs: VectorEnv,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        seed: int | None = None,
        *,
        info_keys: Sequence[str] = (),
    ) -> None:
        self._stream = Stream(envs, seed)
        self._obs_tree = Tree(envs.single_observation_space)
        self._action_tree = Tree(envs.single_action_space)
        self._buffer = RolloutBuffer(
            gamma,
            gae_lambda,
            info_keys=info_keys,
            observation_space=envs.single_observation_space,
            action_space=envs.single_action_space,
        )
        self._size = envs.num_envs
        self._shown = Columns("observations", self._size)  # what each env last acted on
        self.version = 0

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
        self._buffer.clear(num_steps + self._size)
        while len(self._buffer) < num_steps:
            self._buffer.add(self._step(policy))
        rollout = self._buffer.rollout(value or (lambda observations: policy(observations)[2]))
        self.version += 1
        return rollout

    def _step(self, policy: Policy) -> Steps:
        """The policy sees a row for every env, so that its batches have one size."""
        ready, size, tree = self._stream.ready(), self._size, self._obs_tree
        ids, shown = ready.env_ids, tree.columns(ready.observations, "observations", (len(ready),))
        self._shown.put(ids, len(ids), tuple(map(as_float32, shown)))
        actions, log_probs, values = policy(tree.nest_batch(self._shown.take(np.arange(size))))
        columns = action_columns(self._action_tree, actions, (size,))
        return self._stream.act(
            self._action_tree.nest_batch([column[ids] for column in columns]),
            log_probs=one_number_each(log_probs, size, "The policy's log-probabilities")[ids],
            values=one_number_each(values, size, "The policy's values")[ids],
            versions=np.full(len(ids), self.version),
        )
