"""Group a game's agents by policy."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from plugrl_async.envs.games.family import without_number
from plugrl_async.envs.games.layout import AgentGroup, GameLayout
from plugrl_async.errors import ConfigError
from plugrl_async.transitions.infos import object_column

PolicyOf = Callable[[Hashable], Hashable] | Mapping[Hashable, Hashable] | None


@dataclass(frozen=True)
class Policy:
    """The agents of a game that one policy plays.

    Attributes:
        agents: Their names, as an array of objects.
        numbers: Their places in the game's `possible_agents`.
        group: All agents that have their spaces.
        places: Their places in that group.
    """

    name: Hashable
    agents: np.ndarray
    numbers: np.ndarray
    group: AgentGroup
    places: np.ndarray


def policies_in(layout: GameLayout, policy_of: PolicyOf) -> list[Policy]:
    """In the order of their first agents."""
    members: dict[Hashable, list[Hashable]] = {}
    rule = _by_spaces(layout) if policy_of is None else policy_of
    for agent in layout.agents:
        members.setdefault(_policy_of(agent, rule), []).append(agent)
    return [_policy(layout, name, agents) for name, agents in members.items()]


def _policy_of(
    agent: Hashable, rule: Callable[..., Hashable] | Mapping[Hashable, Hashable]
) -> Hashable:
    cure = "It must name a policy for each of the game's possible_agents."
    try:
        hash(name := rule[agent] if isinstance(rule, Mapping) else rule(agent))
    except Exception as error:
        raise ConfigError(f"policy_of fails for {agent!r} with {error!r}. {cure}") from error
    if name is None:
        raise ConfigError(f"policy_of gives None for {agent!r}. {cure}")
    return name


def _by_spaces(layout: GameLayout) -> dict[Hashable, Hashable]:
    """A group is named for its agents. If two would get one name, each gets its first agent's."""
    groups = [[layout.agents[number] for number in group.numbers] for group in layout.groups]
    names = ["+".join(dict.fromkeys(map(without_number, agents))) for agents in groups]
    uses = Counter(names)
    return {
        agent: name if uses[name] == 1 else str(agents[0])
        for name, agents in zip(names, groups)
        for agent in agents
    }


def _policy(layout: GameLayout, name: Hashable, agents: list[Hashable]) -> Policy:
    numbers, groups, places = zip(*(layout.places[agent] for agent in agents))
    for agent, group in zip(agents, groups):
        if group is not groups[0]:
            raise ConfigError(
                f"The policy {name!r} would play {_described(agents[0], groups[0])}, and "
                f"{_described(agent, group)}. Give them different policies, or pad their spaces."
            )
    names = object_column(len(agents), range(len(agents)), agents)
    return Policy(name, names, np.array(numbers), groups[0], np.array(places))


def _described(agent: Hashable, group: AgentGroup) -> str:
    return f"{agent!r}, which sees {group.observations.space} and does {group.actions.space}"
