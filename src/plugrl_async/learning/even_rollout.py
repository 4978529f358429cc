"""Rollouts of `[T, N]` arrays, in which each env fills its own column at its own pace."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from plugrl_async._base.spaces import Batched, Misfit, Tree
from plugrl_async.errors import ConfigError
from plugrl_async.learning.rollout_buffer import Rollout, RolloutBuffer, as_float32, one_number_each
from plugrl_async.learning.stream import Ready, Stream
from plugrl_async.transitions.columns import Columns, map_columns
from plugrl_async.transitions.infos import Infos
from plugrl_async.transitions.masks import ACTION_MASK
from plugrl_async.transitions.records import EpisodeRecord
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

    Floats are float32, except in `states`, `extras` and `infos`.

    Attributes:
        first: The observation begins an episode, so its state is the initial one.
        states: The recurrent state that the policy was given. None without one.
        action_masks: The masks in the envs' infos. None if they give none.
        extras: All that the policy returned with its actions, except `state`.
        truncated: A time limit has cut the episode here, or a restart has followed this step.
        advantages: By GAE. None without a value function, like `returns`.
        infos: Those of `info_keys` that each step returned. `_key` says which steps have one.
        episodes: A record of each episode that has ended, with its true return.
        tasks: Each step's game or task. None unless the envs are a family's.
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
    infos: Infos
    episodes: list[EpisodeRecord]
    tasks: np.ndarray | None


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
        info_keys: The infos of each step that the rollouts should have.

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
        mask_key: str | None = ACTION_MASK,
        info_keys: Sequence[str] = (),
    ) -> None:
        self._stream = Stream(envs, seed)
        self._stream.check_can_hold_back()
        self._engine: Any = envs.unwrapped
        self._size = envs.num_envs
        self._buffer = RolloutBuffer(
            gamma,
            gae_lambda,
            info_keys=info_keys,
            observation_space=envs.single_observation_space,
            action_space=envs.single_action_space,
        )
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
        stream, filled = self._stream, np.zeros(self._size, np.intp)
        self._buffer.clear(num_steps * self._size)
        with own_pace(self._engine):
            # If an error ended the last rollout, some of its actions may still be running.
            while stream.in_flight.any():
                stream.wait()
            while (wanted := filled < num_steps).any():
                ready = stream.ready(wanted)
                steps = self._act(policy, ready, value) if ready else stream.wait()
                ids = steps.env_ids
                self._buffer.add_at(steps, filled[ids] * self._size + ids, self._state.take(ids))
                filled[ids] += 1
        return self._by_env(self._buffer.rollout_with_states(value))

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
        shown = self._obs_tree.columns(ready.observations, "observations", (len(ids),))
        ready.observations = self._obs_tree.nest_batch([*map(as_float32, shown)])
        actions, extras = policy(ready, self._state.take(ids))
        extras = dict(extras)
        if ("state" in extras) != self._recurrent:
            raise ConfigError(
                "A recurrent policy needs both initial_state and the extra 'state', its next one."
            )
        values = np.zeros(len(ids)) if value is None else extras.get("values")
        given["values"] = one_number_each(values, len(ids), "The extra 'values'")
        if self._recurrent:
            _put(self._state, ids, len(ids), extras.pop("state"))
        return self._stream.act(actions, extras=extras, **given)

    def _by_env(self, flat: Rollout) -> EvenRollout:
        def by_env(rows: Any) -> Any:
            return map_columns(
                lambda x: x.reshape(len(x) // self._size, self._size, *x.shape[1:]), rows
            )

        def nested_by_env(tree: Tree, batch: Batched) -> Batched:
            columns = tree.columns(batch, "rollout", (len(flat),))
            return tree.nest(by_env(tuple(columns)))

        given = by_env(flat.extras)
        return EvenRollout(
            observations=nested_by_env(self._obs_tree, flat.observations),
            first=given["first"],
            states=given.get("states"),
            action_masks=given.get("action_masks"),
            actions=nested_by_env(self._action_tree, flat.actions),
            extras=given["extras"],
            rewards=by_env(flat.rewards),
            terminated=by_env(flat.terminated),
            truncated=by_env(flat.truncated),
            advantages=by_env(flat.advantages),
            returns=by_env(flat.returns),
            infos=by_env(flat.infos),
            episodes=flat.episodes,
            tasks=by_env(flat.tasks),
        )


def _put(store: Columns, ids: np.ndarray, rows: int, state: Any) -> None:
    try:
        store.put(ids, rows, state)
    except Misfit as error:
        raise ConfigError(f"{error}. Recurrent state has the envs on its first axis.") from None
