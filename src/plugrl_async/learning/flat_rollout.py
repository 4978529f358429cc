"""Rollouts to which each env gives as many transitions as it had time for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from plugrl_async._base.spaces import Tree
from plugrl_async.errors import ConfigError
from plugrl_async.learning.steps import Steps
from plugrl_async.learning.store import Store
from plugrl_async.learning.stream import Stream
from plugrl_async.vector.checks import action_columns

Policy = Callable[[Any], tuple[Any, np.ndarray, np.ndarray]]
"""From a batch of observations to actions, their log-probabilities, and values."""


@dataclass(frozen=True)
class Rollout:
    """Real transitions only, flat, in order of arrival, which keeps each env's own order."""

    env_ids: np.ndarray
    observations: Any
    actions: Any
    log_probs: np.ndarray
    values: np.ndarray
    versions: np.ndarray  # the number of the `collect` call whose policy chose the action
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    advantages: np.ndarray
    returns: np.ndarray

    def __len__(self) -> int:
        return len(self.env_ids)

    def equal_share_weights(self, max_weight: float = np.inf) -> np.ndarray:
        """Weights that give every env the same total, however many rows it has.

        `max_weight=1` is the truncation of Variable Experience Rollout (Wijmans et al., 2022).
        """
        counts = np.bincount(self.env_ids)
        return np.minimum(max_weight, len(self) / np.count_nonzero(counts) / counts[self.env_ids])


class RolloutCollector:
    """Resets `envs`, and drives them from then on. Steps in flight carry over to the next call."""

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
        self._shown = Store("observations", self._size)  # what each env last acted on
        self._after = Store("observations", self._size)  # what its last transition led to
        self.version = 0

    def _columns(self, obs: Any, rows: int) -> tuple[np.ndarray, ...]:
        return tuple(self._obs_tree.columns(obs, "observations", (rows,)))

    def collect(
        self, policy: Policy, num_steps: int, value: Callable[[Any], Any] | None = None
    ) -> Rollout:
        """At least `num_steps` transitions.

        Chain ends are bootstrapped with `value`, or with the values that `policy` gives.
        """
        if num_steps < 1:
            raise ConfigError(f"num_steps must be 1 or more, not {num_steps}.")
        calls: list[list[np.ndarray]] = []
        last = np.full(self._size, -1)  # each env's newest row, while its episode goes on
        cut: list[np.ndarray] = []  # rows that a time limit or a restart cut short
        ends: list[tuple[np.ndarray, Any]] = []  # rows to bootstrap, and from what
        count = 0
        while count < num_steps:
            steps = self._step(policy)
            ids, rows = steps.env_ids, len(steps)
            outcome = ids, steps.rewards, steps.terminated, steps.truncated, *steps.extras.values()
            taken = self._action_tree.columns(steps.actions, "actions", (rows,))
            calls.append([*outcome, *self._columns(steps.observations, rows), *taken])
            last[ids] = count + np.arange(rows)
            count += rows
            self._after.put(ids, rows, self._columns(steps.next_observations, rows))
            last[ids[steps.terminated]] = -1
            stopped = np.union1d(ids[steps.truncated], steps.restarted_env_ids)
            if len(stopped := stopped[last[stopped] >= 0]):
                ends.append((last[stopped], self._after.take(stopped)))
                cut.append(last[stopped])
                last[stopped] = -1
        going = np.flatnonzero(last >= 0)
        ends.append((last[going], self._after.take(going)))

        env_ids, rewards, terminated, truncated, log_probs, values, versions, *rest = map(
            np.concatenate, zip(*calls, strict=True)
        )
        for places in cut:
            truncated[places] = True
        bootstraps = np.zeros(count)
        places = np.concatenate([places for places, _ in ends])
        if len(places):
            batch = self._obs_tree.nest_batch([*map(np.concatenate, zip(*(c for _, c in ends)))])
            bootstraps[places] = np.reshape(value(batch) if value else policy(batch)[2], -1)
        stops = terminated.copy()
        stops[places] = True
        advantages = self._advantages(
            [call[0] for call in calls], rewards, values, stops, bootstraps
        )
        self.version += 1
        split = len(self._obs_tree.leaves)
        observations, actions = (
            self._obs_tree.nest_batch(rest[:split]),
            self._action_tree.nest_batch(rest[split:]),
        )
        return Rollout(
            env_ids,
            observations,
            actions,
            log_probs,
            values,
            versions,
            rewards,
            terminated,
            truncated,
            advantages,
            advantages + values,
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

    def _advantages(
        self,
        calls: list[np.ndarray],
        rewards: np.ndarray,
        values: np.ndarray,
        stops: np.ndarray,
        bootstraps: np.ndarray,
    ) -> np.ndarray:
        """GAE, backwards over the calls. An env that a call skipped keeps its running terms."""
        advantages, end = np.zeros(len(rewards)), len(rewards)
        next_value, next_advantage = np.zeros((2, self._size))
        for ids in reversed(calls):
            rows = slice(end - len(ids), end)
            end = rows.start
            ahead = np.where(
                stops[rows], bootstraps[rows], next_value[ids] + self._lambda * next_advantage[ids]
            )
            advantages[rows] = rewards[rows] + self._gamma * ahead - values[rows]
            next_value[ids], next_advantage[ids] = values[rows], advantages[rows]
        return advantages
