"""`RolloutBuffer`: keep transitions as they come, and make a `Rollout` of them.

An agent and both collectors fill it. They differ in where a transition goes, and when they stop.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from gymnasium import Space

from plugrl_async._base.spaces import Batched, Misfit, Tree, to_numpy
from plugrl_async.errors import ConfigError, NotReady
from plugrl_async.learning.advantages import Chains
from plugrl_async.transitions.columns import Columns, map_columns, take
from plugrl_async.transitions.infos import Infos
from plugrl_async.transitions.records import EpisodeRecord
from plugrl_async.transitions.steps import NO_ENVS, Steps
from plugrl_async.transitions.wanted_infos import WantedInfos, are_info_keys

_KEPT = (  # as they are, of the steps that have them
    *("env_ids", "rewards", "terminated", "truncated", "steps"),
    *("tasks", "versions", "agents", "states"),
)


@dataclass(frozen=True)
class Rollout:
    """Real transitions as flat arrays, in order of arrival, which keeps each env's own order.

    Floats are float32, except in `extras` and `infos`.

    Attributes:
        log_probs: What was given with each action, like `values`. None if it was not.
        versions: That of the agent, or the number of the `collect` call, that chose the action.
        truncated: A time limit has cut the episode here, or a restart has followed this step.
        advantages: By GAE along each env. `returns` are these plus `values`.
        extras: Whatever else was given with each action.
        infos: Those of `info_keys` that each step returned. `_key` says which rows have one.
        episodes: A record of each episode that has ended, with its true return.
        tasks: Each row's game or task, if that is known.
        agents: In a game with several agents, each row's.
        states: The game's state when each action was chosen, from a `MultiAgentStream`.
    """

    env_ids: np.ndarray
    observations: Batched
    actions: Batched
    log_probs: Any
    values: Any
    versions: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    advantages: Any
    returns: Any
    extras: dict[str, Batched]
    infos: Infos
    episodes: list[EpisodeRecord]
    tasks: np.ndarray | None
    agents: np.ndarray | None = None
    states: Batched = None

    def __len__(self) -> int:
        return len(self.env_ids)

    def equal_share_weights(self, max_weight: float = np.inf) -> np.ndarray:
        """Weights that give every env the same total, however many rows it has.

        Args:
            max_weight: A cap. 1 is that of Variable Experience Rollout (Wijmans et al., 2022).
        """
        _, env_of_row, counts = np.unique(self.env_ids, return_inverse=True, return_counts=True)
        return np.minimum(max_weight, len(self) / len(counts) / counts[env_of_row]).astype("f4")


class RolloutBuffer:
    """Call `add` with each `Steps` of a stream or an agent, and `rollout` once `len()` is enough.

    Args:
        gamma: The discount for one env step.
        gae_lambda: GAE's lambda.
        info_keys: The infos to keep. An agent must list them in its own `info_keys` too.
        observation_space: Needed only if it has a part that is no array, such as a Text.
        action_space: The same for actions.
    """

    def __init__(
        self,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        *,
        info_keys: Sequence[str] = (),
        observation_space: Space[Any] | None = None,
        action_space: Space[Any] | None = None,
    ) -> None:
        for name, value in (("gamma", gamma), ("gae_lambda", gae_lambda)):
            if not (isinstance(value, Real) and 0 <= float(value) <= 1):
                raise ConfigError(f"{name} must be a number from 0 to 1, not {value!r}.")
        if not are_info_keys(info_keys):
            raise ConfigError('info_keys must be a list of names, such as ["lives"].')
        self._gamma, self._lambda, self._wanted = gamma, gae_lambda, WantedInfos(info_keys)
        self._observations, self._actions = _Nesting(observation_space), _Nesting(action_space)
        self._infos = Columns("infos")
        self.clear()

    def __len__(self) -> int:
        return self._count

    def clear(self, room: int = 0) -> None:
        """Drop the transitions, and make room for this many."""
        known_infos = take(self._infos.columns, slice(0))
        self._rows, self._infos, self._chains = Columns("steps"), Columns("infos"), Chains()
        self._rows.reserve(room)
        self._infos.put(NO_ENVS, 0, known_infos or {})  # so that a rare key is in every rollout
        self._episodes: list[EpisodeRecord] = []
        self._count = 0

    def add(self, steps: Steps) -> None:
        """Add transitions. For advantages, their extras must have `values`.

        Args:
            steps: From `Stream.act`, those of one policy from `MultiAgentStream.act`, or those that
                `Agent.learn` got. The action of a chunk is kept as [rows, horizon, ...], and is
                discounted by the steps that it took.

        Raises:
            ConfigError: They have other shapes than the earlier ones.
        """
        places = np.arange(self._count, self._count + len(steps))
        self.add_at(steps, places, map_columns(as_float32, getattr(steps, "next_states", None)))

    def add_at(self, steps: Steps, places: np.ndarray, states: Batched = None) -> None:
        """Not public. `places` are their rows, and `states` what else a value may depend on."""
        reached = {} if states is None else {"states": states}
        try:
            if count := len(steps):
                reached["rows"] = places
                reached["observations"] = self._observations.kept(steps.next_observations, count)
                self._rows.put(places, count, self._row_of(steps))
                self._put_infos(steps.infos, places)
            self._chains.add(steps.by_agent(), places, reached)
        except Misfit as error:
            raise ConfigError(
                f"A rollout cannot hold these steps: {error}. Each part must keep its shape. If a "
                "space has a part that is no array, pass that space to RolloutBuffer."
            ) from None
        self._episodes += steps.episodes
        self._count += count

    def _row_of(self, steps: Steps) -> dict[str, Any]:
        actions = steps.actions
        if getattr(steps, "horizon", 1) > 1:
            actions = map_columns(lambda chunks: chunks.swapaxes(0, 1), actions)
        row = {name: x for name in _KEPT if (x := getattr(steps, name, None)) is not None}
        row["observations"] = self._observations.kept(steps.observations, len(steps))
        return row | {"actions": self._actions.kept(actions, len(steps)), "extras": steps.extras}

    def _put_infos(self, infos: Infos, places: np.ndarray) -> None:
        self._wanted.note(infos)
        names = [name for key in self._wanted.keys for name in (key, f"_{key}") if name in infos]
        if names:
            self._infos.put(places, len(places), {name: infos[name] for name in names})

    def rollout(
        self,
        value: Callable[[Batched], Any] | None = None,
        *,
        central_value: Callable[[Batched, Batched], Any] | None = None,
    ) -> Rollout:
        """Return all that was added, and empty the buffer.

        Args:
            value: From observations to their values. It is called once, for the rows at which a
                time limit, a fault or this rollout's end cuts an episode. Without it, the rollout
                has no advantages.
            central_value: In place of `value`, for a critic that sees a game's state. It gets the
                observations and the states.

        Raises:
            ConfigError: The extra `values`, or what `value` returned, is not a number for each row.
            NotReady: The buffer is empty.
        """
        if central_value and (value or (self._count and "states" not in self._rows.columns)):
            raise ConfigError("central_value takes the place of value, for a game with a state().")
        if value is None:
            return self.rollout_with_states(central_value)
        return self.rollout_with_states(lambda observations, _: value(observations))

    def rollout_with_states(self, value: Callable[[Batched, Batched], Any] | None) -> Rollout:
        """Not public. `value` also gets the states that came with the steps."""
        if not (count := self._count):
            raise NotReady("The buffer is empty. Call add() first.")
        rows = take(self._rows.columns, slice(count))
        extras, values, advantages, returns = rows["extras"], None, None, None
        if value is not None or "values" in extras:
            values = one_number_each(extras.pop("values", None), count, "The extra 'values'")
        if value is not None and values is not None:
            advantages = self._advantages(rows, values, value).astype(np.float32)
            returns = advantages + values
        log_probs, versions = extras.pop("log_probs", None), extras.pop("versions", None)
        rows["truncated"][self._chains.before_restarts] = True
        rollout = Rollout(
            env_ids=rows["env_ids"],
            observations=self._observations.shown(rows["observations"]),
            actions=self._actions.shown(rows["actions"]),
            log_probs=None if log_probs is None else as_float32(to_numpy(log_probs)),
            values=values,
            versions=rows.get("versions", np.zeros(count, int) if versions is None else versions),
            rewards=rows["rewards"].astype(np.float32),
            terminated=rows["terminated"],
            truncated=rows["truncated"],
            advantages=advantages,
            returns=returns,
            extras=extras,
            infos=self._infos.take(np.arange(count)),
            episodes=self._episodes,
            tasks=rows.get("tasks"),
            agents=rows.get("agents"),
            states=map_columns(as_float32, rows.get("states")),
        )
        self._wanted.report(count)
        self.clear(count + count // 8)
        return rollout

    def _advantages(
        self, rows: dict[str, Any], values: np.ndarray, value: Callable[[Batched, Batched], Any]
    ) -> np.ndarray:
        def value_of(reached: dict[str, Any]) -> np.ndarray:
            found = value(self._observations.shown(reached["observations"]), reached.get("states"))
            return one_number_each(found, len(reached["rows"]), "What `value` returned")

        discounts = self._gamma ** np.maximum(rows["steps"], 1)
        return self._chains.advantages(rows["rewards"], values, discounts, self._lambda, value_of)


class _Nesting:
    """Gymnasium batches texts and the like as tuples, which only their space tells from a Tuple."""

    def __init__(self, space: Space[Any] | None) -> None:
        tree = None if space is None else Tree(space)
        self._tree = tree if tree is not None and tree.opaque else None

    def kept(self, batch: Batched, rows: int) -> Batched:
        if self._tree is not None:
            batch = tuple(self._tree.columns(batch, "A batch", (rows,)))
        return map_columns(as_float32, batch)

    def shown(self, kept: Batched) -> Batched:
        return kept if self._tree is None else self._tree.nest_batch(kept)


def as_float32(array: Any) -> Any:
    """Changes only an array of float64."""
    is_double = isinstance(array, np.ndarray) and array.dtype == np.float64
    return array.astype(np.float32) if is_double else array


def one_number_each(values: Any, rows: int, what: str) -> np.ndarray:
    array = to_numpy(values)
    if array.size != rows or array.dtype.kind not in "fiu":
        raise ConfigError(
            f"{what} must be one number for each of {rows} rows, not {values!r:.200}."
        )
    return array.reshape(rows).astype(np.float32)
