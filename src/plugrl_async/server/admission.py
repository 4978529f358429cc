"""Start an agent on the spaces of its first client, and check that later clients suit it."""

import asyncio
from collections.abc import Mapping
from typing import Any

import numpy as np

from plugrl_async._base.spaces import Tree
from plugrl_async.policies.agent import Agent, Mismatch
from plugrl_async.policies.model import ModelAgent
from plugrl_async.protocol.games import GamePolicy
from plugrl_async.server.actions import Actions
from plugrl_async.server.info_keys import InfoColumns
from plugrl_async.server.options import ServerOptions
from plugrl_async.server.row_format import RowFormat
from plugrl_async.server.structure import Structure, check_alike
from plugrl_async.server.user_code import Ending, Stopping, UserThread

_SPACES = ("observation_space", "action_space", "observation_spaces", "action_spaces")
_MOST_POLICIES = 4096


class Admission:
    """An agent has one pair of spaces, unless its first client is a game that has several.

    Attributes:
        formats: By policy. That of ordinary envs is under None.
    """

    def __init__(
        self,
        agent: Agent,
        options: ServerOptions,
        rng: np.random.Generator,
        thread: UserThread,
        ending: Ending,
    ) -> None:
        self._agent, self._options, self._rng = agent, options, rng
        self._thread, self._ending = thread, ending
        self.started = False
        self.formats: dict[str | None, RowFormat] = {}
        self._starting = asyncio.Lock()
        self._common: tuple[Structure, Actions] | None = None  # if it has one pair of spaces

    async def admit(
        self, structure: Structure | None, stated: Any, action_space: Any, game: GamePolicy | None
    ) -> RowFormat:
        """Only a first client's `structure` is needed. `stated` is its observation space."""
        policy = None if game is None else game.name
        async with self._starting:
            if not self.started:
                self._check_declared(stated, action_space)
                await self._start(structure, action_space, game)
            if (found := self.formats.get(policy)) is None:
                found = self._new_format(policy)
            if stated is not None:
                found.structure.check(stated)
            _check_actions(action_space, found.actions.space)
            return self.formats.setdefault(policy, found)

    def _check_declared(self, stated: Any, action_space: Any) -> None:
        for what, theirs in (("observation", stated), ("action", action_space)):
            if theirs is not None and (ours := getattr(self._agent, f"{what}_space")) is not None:
                check_alike(what, theirs, ours)

    async def _start(
        self, structure: Structure | None, action_space: Any, game: GamePolicy | None
    ) -> None:
        agent = self._agent
        before = {name: getattr(agent, name) for name in _SPACES}
        if self._ending.event.is_set():
            raise Stopping
        self._common = None
        if game is None or (_all_equal(game.observation_spaces) and _all_equal(game.action_spaces)):
            if structure is None or agent.observation_space is not None:
                structure = Structure(agent.observation_space)
            action_space = action_space if agent.action_space is None else agent.action_space
            self._common = structure, Actions(action_space, self._options, self._rng)
            agent.observation_space, agent.action_space = structure.space, action_space
        elif isinstance(agent, ModelAgent):
            raise Mismatch(
                f"The policies {list(game.action_spaces)} have different spaces, and a saved model "
                "has one pair. Serve an --agent that loads a model for each."
            )
        if game is not None:
            agent.observation_spaces = dict(game.observation_spaces)
            agent.action_spaces = dict(game.action_spaces)
        if error := (await self._thread.call(agent.start))[1]:
            for name, space in before.items():
                setattr(agent, name, space)
            raise error if isinstance(error, Mismatch) else self._ending.because_of(error)
        self.started = True

    def _new_format(self, policy: str | None) -> RowFormat:
        agent = self._agent
        if len(self.formats) >= _MOST_POLICIES:
            raise Mismatch(f"An agent serves at most {_MOST_POLICIES} policies.")
        infos = InfoColumns(agent.info_keys, with_masks=policy is not None)
        if self._common is not None:
            return RowFormat(policy, *self._common, infos)
        if policy is None or policy not in agent.action_spaces:
            raise Mismatch(
                f"The agent plays the policies {list(agent.action_spaces)} of a game, and this "
                "client has another. Start the collector with that game and --env.policy-of."
            )
        structure = Structure.of_client(agent.observation_spaces[policy], {})
        actions = Actions(agent.action_spaces[policy], self._options, self._rng)
        return RowFormat(policy, structure, actions, infos)


def _check_actions(theirs: Any, ours: Any) -> None:
    if theirs is not None and ours is not None:
        check_alike("action", theirs, ours)
    # This happens only if the space of one side is unknown, as a plain client's may be.
    if Tree(ours).bare != Tree(theirs).bare:
        raise Mismatch(
            f"The actions {ours or theirs} are not one array, as those of a plain PlugRL client "
            "are. One agent cannot serve both."
        )


def _all_equal(spaces: Mapping[str, Any]) -> bool:
    first, *others = spaces.values()
    return all(other == first for other in others)
