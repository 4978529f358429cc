"""How a client says, in its request's headers, that its rows are the agents of a game's policy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

from gymnasium import spaces

from plugrl_async.errors import ProtocolError
from plugrl_async.protocol.messages import MAX_NAME
from plugrl_async.protocol.spaces import actions_from_header, from_header, to_header

_POLICY = "PlugRL-Policy"
_OBSERVATIONS, _ACTIONS = "PlugRL-Policy-Observations", "PlugRL-Policy-Actions"


@dataclass(frozen=True)
class GamePolicy:
    """The policy that one connection is for, and the spaces of all the game's policies."""

    name: str
    observation_spaces: Mapping[str, Any]
    action_spaces: Mapping[str, Any]

    @property
    def has_others(self) -> bool:
        return len(self.action_spaces) > 1

    def headers(self) -> list[tuple[str, str]]:
        observations = to_header(spaces.Dict([*self.observation_spaces.items()]), widest=True)
        actions = to_header(spaces.Dict([*self.action_spaces.items()]))
        return [
            (_POLICY, quote(self.name, "")),
            *((_OBSERVATIONS, value) for value in observations),
            *((_ACTIONS, value) for value in actions),
        ]


def read_game_policy(get_all: Callable[[str], list[str]], max_elements: int) -> GamePolicy | None:
    """None for a client whose envs have one agent. `get_all` gives the values of a header."""
    if not (named := get_all(_POLICY)):
        return None
    name = unquote(named[0])
    observations: Any = from_header(get_all(_OBSERVATIONS), max_elements)
    actions: Any = actions_from_header(get_all(_ACTIONS))
    if not (
        isinstance(observations, spaces.Dict)
        and isinstance(actions, spaces.Dict)
        and name in actions.spaces
        and observations.keys() == actions.keys()
        and all(isinstance(key, str) and len(key) <= MAX_NAME for key in actions)
    ):
        raise ProtocolError(
            f"A game's headers must give both spaces of each policy, under names of up to "
            f"{MAX_NAME} characters."
        )
    return GamePolicy(name, dict(observations.spaces), dict(actions.spaces))
