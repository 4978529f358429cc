"""Rollouts of `[T, N]` arrays, in which each env fills its own column at its own pace."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from plugrl_async._base.spaces import Batched, Misfit, Tree
from plugrl_async.errors import ConfigError
from plugrl_async.learning.rollout_buffer import RolloutBuffer
from plugrl_async.learning.stream import Ready, Stream
from plugrl_async.transitions.columns import Columns, map_columns
from plugrl_async.transitions.steps import Steps
from plugrl_async.vector.checks import Seed
from plugrl_async.vector.env import SkippingVectorEnv

Policy = Callable[[Ready, Any], tuple[Any, Mapping[str, Any]]]
"""From the ready envs and their recurrent state to actions and extras, a row for each.

The extra `state` is the next recurrent state, and `values` are needed for advantages.
"""

Value = Callable[[Any, Any], Any]
"""From observations and the recurrent state before them to their values."""


@dataclass(frozen=True)
class EvenRollout:
    """Every array is `[T, N, ...]`. Column `i` holds env `i`'s next `T` transitions.

    Attributes:
        first: The observation begins an episode, so its state is the initial one.
        states: The recurrent state that the policy was given. None without one.
        action_masks: The masks in the envs' infos. None if they give none.
        extras: All that the policy returned with its actions, except `state`.
        truncated: A time limit has cut the episode here, or a restart has followed this step.
        advantages: By GAE. None without a value function, like `returns`.
    """

    observations: Batched
    first: np.ndarray
    states: Batched
    action_masks: np.ndarray | None
    actions: Batched
    extras: dict[str, Batched]
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    advantages: np.ndarray | None
    returns: np.ndarray | None


@contextmanager
def own_pace(engine: SkippingVectorEnv) -> Iterator[None]:
    """Let an engine that skips any share skip only its stragglers.

    Every env must give the same number of steps in the end, so leaving others behind gains nothing.
    """
    skip = engine.skip
    engine.skip = skip and "auto"
    try:
        yield
    finally:
        engine.skip = skip


class EvenCollector:
    """Resets `envs`, and drives them from then on. No step is in flight between rollouts.

    Args:
        envs: As for `Stream`.
        gamma: The discount.
        gae_lambda: GAE's lambda.
        seed: For the first reset.
        initial_state: The recurrent state at an episode's start, with a row for each env.
        mask_key: The info that holds an action mask, or None to keep no masks.

    Raises:
        ConfigError: These envs can only be stepped all together.
    """

    def __init__(
        self,
        envs: VectorEnv,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        seed: Seed = None,
        *,
        initial_state: Batched = None,
        mask_key: str | None = "action_mask",
    ) -> None:
        self._stream = Stream(envs, seed)
        self._stream.check_can_hold_back()
        self._engine: Any = envs.unwrapped
        self._size = envs.num_envs
        self._values = np.zeros(self._size)  # that came with each env's latest action
        self._gamma, self._lambda = gamma, gae_lambda
        self._obs_tree = Tree(envs.single_observation_space)
        self._action_tree = Tree(envs.single_action_space)
        self._initial, self._state = (
            Columns("initial_state", self._size),
            Columns("state", self._size),
        )
        self._recurrent = initial_state is not None
        for store in (self._initial, self._state) if self._recurrent else ():
            _put(store, np.arange(self._size), self._size, initial_state)
        self._mask_key = mask_key if mask_key in self._stream.ready().infos else None

    def collect(self, policy: Policy, num_steps: int, value: Value | None = None) -> EvenRollout:
        """Collect `num_steps` transitions of every env, from actions that `policy` chooses now.

        Args:
            policy: From a `Ready` and those envs' recurrent state to their actions and extras.
            num_steps: The length of each column.
            value: From observations and recurrent state to values. With it, the policy must return
                the extra `values`, and the rollout has advantages.

        Raises:
            ConfigError: The policy or the value function returned something of the wrong form.
        """
        if num_steps < 1:
            raise ConfigError(f"num_steps must be 1 or more, not {num_steps}.")
        stream, buffer = self._stream, RolloutBuffer(self._size, num_steps * self._size)
        filled = np.zeros(self._size, np.intp)
        with own_pace(self._engine):
            # If an error ended the last rollout, some of its actions may still be running.
            while stream.in_flight.any():
                stream.wait()
            while (wanted := filled < num_steps).any():
                ready = stream.ready(wanted)
                steps = self._act(policy, ready, value) if ready else stream.wait()
                self._add(buffer, steps, filled[steps.env_ids] * self._size + steps.env_ids)
                filled[steps.env_ids] += 1
        return self._rollout(buffer, value)

    def _act(self, policy: Policy, ready: Ready, value: Value | None) -> Steps:
        ids, given = ready.env_ids, {"first": ready.first}
        if self._recurrent:
            if len(begun := ids[ready.first]):
                self._state.put(begun, len(begun), self._initial.take(begun))
            given["states"] = self._state.take(ids)
        if key := self._mask_key:
            if key not in ready.infos or not ready.infos[f"_{key}"].all():
                raise ConfigError(
                    f"Some infos have {key!r} and others do not. Give it with every reset and "
                    "step, or pass mask_key=None."
                )
            given["action_masks"] = ready.infos[key]
        actions, extras = policy(ready, self._state.take(ids))
        extras = dict(extras)
        if ("state" in extras) != self._recurrent:
            raise ConfigError(
                "A recurrent policy needs both initial_state and the extra 'state', its next one."
            )
        if value is not None:
            self._values[ids] = _values(extras.get("values"), len(ids), "The extra 'values'")
        if self._recurrent:
            _put(self._state, ids, len(ids), extras.pop("state"))
        return self._stream.act(actions, extras=extras, **given)

    def _add(self, buffer: RolloutBuffer, steps: Steps, places: np.ndarray) -> None:
        row, reached, lead = {}, {}, (len(steps),)
        if len(steps):
            row = {
                "observations": tuple(self._obs_tree.columns(steps.observations, "obs", lead)),
                "actions": tuple(self._action_tree.columns(steps.actions, "actions", lead)),
                **steps.extras,
            }
            after = self._obs_tree.columns(steps.next_observations, "obs", lead)
            reached = {"observations": tuple(after)}
            if self._recurrent:
                reached["state"] = self._state.take(steps.env_ids)
        buffer.add(steps, places, row, self._values[steps.env_ids], reached)

    def _rollout(self, buffer: RolloutBuffer, value: Value | None) -> EvenRollout:
        def value_of(reached: dict[str, Any]) -> np.ndarray:
            assert value is not None
            columns = reached["observations"]
            found = value(self._obs_tree.nest_batch(columns), reached.get("state"))
            return _values(found, len(columns[0]), "What `value` returned")

        def by_env(rows: Any) -> Any:
            return map_columns(
                lambda x: x.reshape(len(x) // self._size, self._size, *x.shape[1:]), rows
            )

        advantages = returns = None
        if value is not None:
            advantages = buffer.advantages(value_of, self._gamma, self._lambda)
            returns = advantages + buffer.values
        rows = by_env(buffer.rows.columns)
        return EvenRollout(
            observations=self._obs_tree.nest(rows["observations"]),
            first=rows["first"],
            states=rows.get("states"),
            action_masks=rows.get("action_masks"),
            actions=self._action_tree.nest(rows["actions"]),
            extras=rows["extras"],
            rewards=by_env(buffer.rewards),
            terminated=by_env(buffer.terminated),
            truncated=by_env(buffer.truncated),
            advantages=by_env(advantages),
            returns=by_env(returns),
        )


def _values(values: Any, rows: int, what: str) -> np.ndarray:
    array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    if array.size != rows or array.dtype.kind not in "fiu":
        raise ConfigError(f"{what} must be one number for each of {rows} rows, not {values!r}.")
    return array.reshape(rows)


def _put(store: Columns, ids: np.ndarray, rows: int, state: Any) -> None:
    try:
        store.put(ids, rows, state)
    except Misfit as error:
        raise ConfigError(f"{error}. Recurrent state has the envs on its first axis.") from None
