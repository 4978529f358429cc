"""Rollouts of `[T, N]` arrays, in which each env fills its own column at its own pace."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from plugrl_async._base.spaces import Misfit, Tree
from plugrl_async.errors import ConfigError
from plugrl_async.learning.steps import Steps
from plugrl_async.learning.store import Store, take
from plugrl_async.learning.stream import Ready, Stream

Policy = Callable[[Ready, Any], tuple[Any, Mapping[str, Any]]]
"""From the ready envs and their recurrent state to actions and extras, a row for each.

The extra `state` is the next recurrent state, and `values` are needed for advantages.
"""

Value = Callable[[Any, Any], Any]
"""From observations and the recurrent state before them to their values."""


@dataclass(frozen=True)
class EvenRollout:
    """Every array is `[T, N, ...]`. Column `i` holds env `i`'s next `T` transitions."""

    observations: Any
    first: np.ndarray  # the observation begins an episode, so its state is the initial one
    states: Any  # the recurrent state that the policy was given; None without one
    action_masks: np.ndarray | None
    actions: Any
    extras: dict[str, Any]  # all but `state`
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray  # by a time limit, or by a restart that followed this step
    advantages: np.ndarray | None  # this and `returns` need a value function
    returns: np.ndarray | None


@contextmanager
def own_pace(engine: Any) -> Iterator[None]:
    """No column can gain on another, so a share has no use: if `engine` skips, it skips `auto`."""
    skip = engine.skip
    engine.skip = skip and "auto"
    try:
        yield
    finally:
        engine.skip = skip


class EvenCollector:
    """Resets `envs`, and drives them from then on. No step is in flight between rollouts."""

    def __init__(
        self,
        envs: VectorEnv,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        seed: Any = None,
        *,
        initial_state: Any = None,
        mask_key: str | None = "action_mask",
    ) -> None:
        """`initial_state` is the recurrent state at an episode's start, with a row for each env."""
        self._stream = Stream(envs, seed)
        self._stream.check_can_hold_back()
        self._engine, self._size = envs.unwrapped, envs.num_envs
        self._gamma, self._lambda = gamma, gae_lambda
        self._obs_tree = Tree(envs.single_observation_space)
        self._action_tree = Tree(envs.single_action_space)
        self._initial, self._state = Store("initial_state", self._size), Store("state", self._size)
        self._recurrent = initial_state is not None
        for store in (self._initial, self._state) if self._recurrent else ():
            _put(store, np.arange(self._size), self._size, initial_state)
        self._mask_key = mask_key if mask_key in self._stream.ready().infos else None

    def collect(self, policy: Policy, num_steps: int, value: Value | None = None) -> EvenRollout:
        """`num_steps` transitions of every env, all from actions that `policy` chose just now."""
        if num_steps < 1:
            raise ConfigError(f"num_steps must be 1 or more, not {num_steps}.")
        stream = self._stream
        table = _Table(num_steps, self._obs_tree, self._action_tree, self._size)
        with own_pace(self._engine):
            while stream.in_flight.any():  # of a rollout that an error ended
                stream.wait()
            while (wanted := table.filled < num_steps).any():
                ready = stream.ready(wanted)
                steps = self._act(policy, ready, table, value) if ready else stream.wait()
                table.add(steps, self._state)
        return table.rollout(value, self._gamma, self._lambda)

    def _act(self, policy: Policy, ready: Ready, table: "_Table", value: Value | None) -> Steps:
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
            table.latest_values[ids] = _values(extras.get("values"), len(ids), "The extra 'values'")
        if self._recurrent:
            _put(self._state, ids, len(ids), extras.pop("state"))
        return self._stream.act(actions, extras=extras, **given)


class _Table:
    """One rollout, while it is filled."""

    def __init__(self, length: int, observations: Tree, actions: Tree, size: int) -> None:
        self._obs_tree, self._action_tree, self._shape = observations, actions, (length, size)
        self._rows = Store("rollout", length, size)
        self.filled = np.zeros(size, np.intp)
        self.latest_values = np.zeros(size)  # that came with each env's latest action
        self._values, self._bootstraps = np.zeros((2, length, size))
        self._terminated, self._truncated = np.zeros((2, length, size), bool)
        self._ends: list[tuple[np.ndarray, Any]] = []  # flat places to bootstrap, and from what

    def add(self, steps: Steps, state: Store) -> None:
        for i in steps.restarted_env_ids.tolist():
            # The lost action was chosen on what the env's last transition led to.
            last = self.filled[i] - 1, i
            if last[0] >= 0 and not (self._terminated[last] or self._truncated[last]):
                self._truncated[last], self._bootstraps[last] = True, self.latest_values[i]
        if not (count := len(steps)):
            return
        ids, (length, size) = steps.env_ids, self._shape
        at = self.filled[ids], ids
        self.filled[ids] += 1
        row = {
            "observations": tuple(self._obs_tree.columns(steps.observations, "obs", (count,))),
            "actions": tuple(self._action_tree.columns(steps.actions, "actions", (count,))),
            "rewards": steps.rewards,
        }
        self._rows.put(at, count, row | steps.extras)
        self._terminated[at], self._truncated[at] = steps.terminated, steps.truncated
        self._values[at] = self.latest_values[ids]
        cut_short = (steps.truncated | (at[0] == length - 1)) & ~steps.terminated
        if len(ends := cut_short.nonzero()[0]):
            after = self._obs_tree.columns(steps.next_observations, "obs", (count,))
            source = {"observations": take(tuple(after), ends)}
            if state.columns is not None:
                source["state"] = state.take(ids[ends])
            self._ends.append(((at[0] * size + ids)[ends], source))

    def rollout(self, value: Value | None, gamma: float, gae_lambda: float) -> EvenRollout:
        rows, advantages = self._rows.columns, None
        if value is not None:
            self._bootstrap(value)
            advantages = self._advantages(rows["rewards"], gamma, gae_lambda)
        return EvenRollout(
            observations=self._obs_tree.nest(rows["observations"]),
            first=rows["first"],
            states=rows.get("states"),
            action_masks=rows.get("action_masks"),
            actions=self._action_tree.nest(rows["actions"]),
            extras=rows["extras"],
            rewards=rows["rewards"],
            terminated=self._terminated,
            truncated=self._truncated,
            advantages=advantages,
            returns=None if advantages is None else advantages + self._values,
        )

    def _bootstrap(self, value: Value) -> None:
        """In one call, whose rows are in an order that does not depend on timing."""
        if not self._ends:
            return
        places = np.sort(np.concatenate([at for at, _ in self._ends]))
        batch = Store("ends", len(places))
        for at, source in self._ends:
            batch.put(places.searchsorted(at), len(at), source)
        columns, state = batch.columns["observations"], batch.columns.get("state")
        found = value(self._obs_tree.nest_batch(columns), state)
        self._bootstraps.flat[places] = _values(found, len(places), "What `value` returned")

    def _advantages(self, rewards: np.ndarray, gamma: float, gae_lambda: float) -> np.ndarray:
        stops, advantages = self._terminated | self._truncated, np.zeros(self._shape)
        ahead = self._bootstraps[-1]
        for t in reversed(range(len(stops))):
            ahead = np.where(stops[t], self._bootstraps[t], ahead)
            advantages[t] = rewards[t] + gamma * ahead - self._values[t]
            ahead = self._values[t] + gae_lambda * advantages[t]
        return advantages


def _values(values: Any, rows: int, what: str) -> np.ndarray:
    array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    if array.size != rows or array.dtype.kind not in "fiu":
        raise ConfigError(f"{what} must be one number for each of {rows} rows, not {values!r}.")
    return array.reshape(rows)


def _put(store: Store, ids: np.ndarray, rows: int, state: Any) -> None:
    try:
        store.put(ids, rows, state)
    except Misfit as error:
        raise ConfigError(f"{error}. Recurrent state has the envs on its first axis.") from None
