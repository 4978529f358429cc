"""Turn masked steps into each env's own unbroken trajectory, with advantages."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from plugrl_async._base.spaces import Tree
from plugrl_async.errors import ConfigError
from plugrl_async.wrappers import transitions

__all__ = ["Rollout", "RolloutCollector"]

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
        mode = envs.metadata.get("autoreset_mode")
        if mode is AutoresetMode.DISABLED:
            raise ConfigError("The collector needs envs that reset by themselves.")
        self._envs, self._gamma, self._lambda = envs, gamma, gae_lambda
        self._same_step = mode is AutoresetMode.SAME_STEP
        self._obs_tree, self._action_tree = (
            Tree(envs.single_observation_space),
            Tree(envs.single_action_space),
        )
        self._size = envs.num_envs
        self._obs, infos = envs.reset(seed=seed)
        if "valid" not in infos:
            raise ConfigError("The collector needs infos['valid'], which these envs do not give.")
        self._accepting = infos["valid"]
        self._held: list[np.ndarray] = []  # what each env's accepted action came with
        self._after = [column.copy() for column in self._columns(self._obs)]
        self.version = 0

    def _columns(self, obs: Any) -> list[np.ndarray]:
        return self._obs_tree.columns(obs, "observations", (self._size,))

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
        cut: list[np.ndarray] = []  # rows that a restart cut short
        ends: list[tuple[np.ndarray, list[np.ndarray]]] = []  # rows to bootstrap, and from what
        count = 0
        while count < num_steps:
            rewards, terminated, truncated, infos = self._step(policy)
            ids = np.flatnonzero(transitions(infos))
            calls.append(
                [ids, rewards[ids], terminated[ids], truncated[ids], *(c[ids] for c in self._held)]
            )
            last[ids] = count + np.arange(len(ids))
            count += len(ids)
            for after, column in zip(self._after, self._columns(self._obs), strict=True):
                after[ids] = column[ids]
            if len(stopped := np.flatnonzero(truncated & ~terminated & (last >= 0))):
                for i in stopped[~infos["restarted"][stopped]] if self._same_step else ():
                    for after, leaf in zip(self._after, self._obs_tree.leaves, strict=True):
                        after[i] = leaf.pick(infos["final_obs"][i], "final_obs")
                ends.append((last[stopped], [after[stopped] for after in self._after]))
                cut.append(last[stopped])
            last[terminated | truncated] = -1
        going = np.flatnonzero(last >= 0)
        ends.append((last[going], [after[going] for after in self._after]))

        env_ids, rewards, terminated, truncated, log_probs, values, versions, *rest = map(
            np.concatenate, zip(*calls, strict=True)
        )
        for rows in cut:
            truncated[rows] = True
        bootstraps = np.zeros(count)
        rows = np.concatenate([rows for rows, _ in ends])
        if len(rows):
            batch = self._obs_tree.nest_batch([*map(np.concatenate, zip(*(c for _, c in ends)))])
            bootstraps[rows] = np.reshape(value(batch) if value else policy(batch)[2], -1)
        stops = terminated.copy()
        stops[rows] = True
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

    def _step(self, policy: Policy) -> tuple[np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        actions, log_probs, values = policy(self._obs)
        offered = [
            np.reshape(log_probs, self._size),
            np.reshape(values, self._size),
            np.full(self._size, self.version),
            *self._columns(self._obs),
            *self._action_tree.columns(actions, "actions", (self._size,)),
        ]
        self._held = self._held or [column.copy() for column in offered]
        for held, column in zip(self._held, offered, strict=True):
            held[self._accepting] = column[self._accepting]
        self._obs, rewards, terminated, truncated, infos = self._envs.step(actions)
        self._accepting = infos["valid"]
        return rewards, terminated, truncated, infos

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
