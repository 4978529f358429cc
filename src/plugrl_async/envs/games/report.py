"""Fill in the report of one step of a game."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from plugrl_async._base.spaces import Leaf, Tree
from plugrl_async.envs.games.layout import (
    END,
    FLAGS,
    HAS_TURN,
    INFO_KEYS,
    NO_SEED,
    REWARDS,
    SEED,
    TERMINATED,
    TRUNCATED,
    TURN,
    GameLayout,
)
from plugrl_async.transitions.masks import ACTION_MASK


class Seen(NamedTuple):
    """What an agent gets at its turn or its end. The reward is all since its last turn."""

    agent: Hashable
    observation: Any
    reward: Any
    info: Mapping[str, Any] | None


class Report:
    """The entries of an agent without a flag are left over from earlier steps.

    Attributes:
        observation: The report, as the engine takes it. Its arrays are written again at each step.
        reward: The sum of all that it tells of.
    """

    def __init__(self, layout: GameLayout, space: Any) -> None:
        self._layout = layout
        self._columns = [np.zeros(x.shape, x.dtype) for x in Tree(space).leaves]
        for group in layout.groups:
            for k in group.observations.opaque:
                self._columns[group.observed[k]] = np.empty((2, len(group.numbers)), object)
        self.observation = dict(zip(space.keys(), self._columns))
        self._flags, self._rewards = self._columns[FLAGS], self._columns[REWARDS]
        self._state_keys = [*self.observation][layout.state_columns.start :]
        self.clear()

    def clear(self) -> None:
        self._flags.fill(False)
        self.reward = 0.0
        self.info: dict[str, dict[str, Any]] = {}

    def add_seed(self, seed: int | None) -> None:
        self._columns[SEED][...] = NO_SEED if seed is None or seed >= 2**63 else seed

    def add_turn(self, seen: Seen) -> None:
        if seen.observation is None:
            raise TypeError(f"{seen.agent!r} must act, but has no observation.")
        self._flags[HAS_TURN, self._add(TURN, seen)] = True

    def add_end(self, seen: Seen, terminated: Any, truncated: Any) -> None:
        number = self._add(END, seen)
        self._flags[TERMINATED, number], self._flags[TRUNCATED, number] = terminated, truncated

    def has_end_of(self, agent: Hashable) -> bool:
        number = self._place_of(agent)[0]
        return bool(self._flags[TERMINATED, number] or self._flags[TRUNCATED, number])

    def has_a_truncation(self) -> bool:
        return bool(self._flags[TRUNCATED].any())

    def add_state(self, state: Any) -> None:
        assert self._layout.state is not None
        for key, leaf in zip(self._state_keys, self._layout.state.leaves):
            value = leaf.pick(state, "state()")
            if leaf.opaque:
                self.observation[key] = value
            else:
                self.observation[key][...] = _checked(value, leaf, "state()")

    def _place_of(self, agent: Hashable) -> Any:
        if (found := self._layout.places.get(agent)) is None:
            raise TypeError(f"{agent!r} plays, but is not one of the game's `possible_agents`.")
        return found

    def _add(self, kind: int, seen: Seen) -> int:
        """Returns the agent's number."""
        agent, observation, reward, info = seen
        number, group, place = self._place_of(agent)
        try:
            is_plain = isinstance(reward, (float, int))
            self._rewards[kind, number] = reward if is_plain else np.asarray(reward).item()
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"The reward of {agent!r} must be a number, not {reward!r}.") from None
        self.reward += self._rewards.item(kind, number)
        columns = () if observation is None else group.observed
        for k, leaf in zip(columns, group.observations.leaves):
            value = leaf.pick(observation, "observation") if leaf.path else observation
            self._columns[k][kind, place] = value if leaf.opaque else _checked(value, leaf, agent)
        if info:
            self.info.setdefault(INFO_KEYS[kind], {})[str(number)] = own = dict(info)
            if type(own.get(ACTION_MASK)) is list:
                own[ACTION_MASK] = np.array(own[ACTION_MASK], np.int8)
        return number


def _checked(value: Any, leaf: Leaf, whose: Hashable) -> np.ndarray:
    if type(value) is np.ndarray and value.dtype is leaf.dtype and value.shape == leaf.shape:
        return value
    return leaf.observed(value, f"What {whose} shows")
