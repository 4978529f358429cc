"""Lay out what all the agents of a game see and do, as one observation and one action.

To the engine a game is one env. Its observation is a *report* of what the last step has meant for
each agent. An agent can have a turn, an end, both or neither. It has both if it comes back to life
in the step in which it died. So rewards and observations have a first axis of `TURN` and `END`.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space

from plugrl_async._base.spaces import Batched, Leaf, Tree
from plugrl_async.envs.layers import layers_of

LAYOUT_KEY = "game_layout"  # in the metadata of a game
TURN, END = 0, 1
INFO_KEYS = ("turns", "ends")  # of a report's info. Each has the agents' infos, by their numbers
HAS_TURN, TERMINATED, TRUNCATED = 0, 1, 2  # the first axis of a report's flags
FLAGS, REWARDS, SEED = 0, 1, 2  # a report's first columns. The observations and the state follow
NO_SEED = -1
_ONLY_PASS_STATES_ON = ("pettingzoo.utils", "supersuit")


class Objects(Space[Any]):
    """Values that make no array of numbers, such as texts. The engine pickles them."""

    def __init__(self, each: Space[Any] | None = None, count: int = 0) -> None:
        super().__init__()
        self.each, self.count = each, count

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Objects) and (self.each, self.count) == (other.each, other.count)


@dataclass(frozen=True)
class AgentGroup:
    """The agents of a game that have equal spaces. Each leaf is one array for them all.

    Attributes:
        numbers: Their places in the game's `possible_agents`.
        observed: The report's columns for the leaves of their observations.
        acted: The same in the game's action.
    """

    numbers: tuple[int, ...]
    observations: Tree
    actions: Tree
    observed: range
    acted: range


@dataclass(frozen=True)
class GameLayout:
    """A game's agents and spaces. `state` is None if it has none, or none is wanted."""

    agents: tuple[Hashable, ...]
    groups: tuple[AgentGroup, ...]
    state: Tree | None

    @classmethod
    def of(cls, env: Any, with_state: bool) -> "GameLayout":
        agents = tuple(getattr(env, "possible_agents", None) or ())
        if not agents or len({*agents}) < len(agents):
            raise TypeError(
                "The game needs `possible_agents`: a list that names once each agent that can ever "
                "play. Each gets its rows before the first step."
            )
        by_spaces: list[tuple[Any, list[int]]] = []
        for number, agent in enumerate(agents):
            own = env.observation_space(agent), env.action_space(agent)
            if (numbers := next((x for known, x in by_spaces if known == own), None)) is None:
                by_spaces.append((own, numbers := []))
            numbers.append(number)
        groups, observed, acted = [], range(SEED + 1), range(0)
        for own, numbers in by_spaces:
            observations, actions = map(Tree, own)
            observed = range(observed.stop, observed.stop + len(observations.leaves))
            acted = range(acted.stop, acted.stop + len(actions.leaves))
            groups.append(AgentGroup((*numbers,), observations, actions, observed, acted))
        return cls(agents, (*groups,), _state_of(env) if with_state else None)

    @property
    def state_columns(self) -> range:
        start = self.groups[-1].observed.stop
        return range(start, start + (len(self.state.leaves) if self.state else 0))

    @cached_property
    def places(self) -> dict[Hashable, tuple[int, AgentGroup, int]]:
        """By agent: its number, its group, and its place in that."""
        return {
            self.agents[number]: (number, group, place)
            for group in self.groups
            for place, number in enumerate(group.numbers)
        }

    def report_space(self) -> spaces.Dict:
        """Its keys name the agents, so the engine refuses a game that has others than the first."""
        count = len(self.agents)
        parts: list[tuple[str, Space[Any]]] = [
            (f"flags of {list(self.agents)}", spaces.Box(0, 1, (3, count), np.bool_)),  # type: ignore[arg-type]
            ("rewards", spaces.Box(-np.inf, np.inf, (2, count), np.float64)),
            ("seed", spaces.Box(NO_SEED, 2**63 - 1, (), np.int64)),
        ]
        for group in self.groups:
            name = f"observations of {[self.agents[number] for number in group.numbers]}"
            lead = 2, len(group.numbers)
            parts += [(x.name(name), _holder_of(x, lead)) for x in group.observations.leaves]
        for leaf in self.state.leaves if self.state else ():
            parts.append((leaf.name("state"), _holder_of(leaf, ())))
        return spaces.Dict(parts)

    def action_space(self) -> spaces.Tuple:
        return spaces.Tuple(
            Objects(x.space, len(group.numbers))
            if x.opaque
            else batch_space(x.space, len(group.numbers))
            for group in self.groups
            for x in group.actions.leaves
        )

    def nest_states(self, columns: Sequence[np.ndarray]) -> Batched:
        """Without a `state_space`, states are stacked if they are arrays of one shape."""
        if self.state is None:
            return None
        if not isinstance(self.state.space, Objects):
            return self.state.nest_batch(columns)
        (states,) = columns
        shapes = {x.shape if isinstance(x, np.ndarray) else None for x in states}
        return np.stack(states.tolist()) if len(shapes) == 1 and None not in shapes else states


def _state_of(env: Any) -> Tree | None:
    methods = [getattr(type(layer), "state", None) for layer in layers_of(env)]
    if not any(callable(x) and not x.__module__.startswith(_ONLY_PASS_STATES_ON) for x in methods):
        return None
    space = getattr(env, "state_space", None)
    return Tree(space if isinstance(space, Space) else Objects())


def _holder_of(leaf: Leaf, lead: tuple[int, ...]) -> Space[Any]:
    """A space for such values, of which only the shape and the dtype matter."""
    return Objects() if leaf.opaque else spaces.Box(0, 1, (*lead, *leaf.shape), leaf.dtype.type)
