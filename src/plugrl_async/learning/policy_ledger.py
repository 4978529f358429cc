"""One policy's part of a `MultiAgentStream`: the ledger of its agents, and what it shows."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from plugrl_async._base.spaces import Batched, Leaf, Misfit
from plugrl_async.envs.games.layout import END, TURN, GameLayout
from plugrl_async.errors import InvalidAction
from plugrl_async.games.agent_rows import AgentRows
from plugrl_async.games.outcomes import Outcomes
from plugrl_async.learning.stream import Ready
from plugrl_async.transitions import infos as batching
from plugrl_async.transitions.ledger import Ledger
from plugrl_async.transitions.masks import action_masks_in
from plugrl_async.transitions.records import EpisodeRecord
from plugrl_async.transitions.steps import NO_ENVS, Steps
from plugrl_async.vector.checks import action_columns
from plugrl_async.vector.source import ActionColumns


@dataclass(slots=True, kw_only=True)
class MultiAgentReady(Ready):
    """The agents of one policy that must act. `env_ids` name their games, and so may repeat.

    Attributes:
        agents: Each row's agent, under the name that its game gives it.
        action_masks: From the observations, or else from the infos. None if neither has them.
        states: The `state()` of each row's game. None if it has none.
    """

    agents: np.ndarray
    action_masks: Batched
    states: Batched


@dataclass(slots=True, kw_only=True)
class MultiAgentSteps(Steps):
    """Transitions of one policy's agents, each from an action to the agent's next turn or its end.

    `env_ids` and `restarted_env_ids` name games. A reward is all that the agent got in between.

    Attributes:
        agents: Each row's agent.
        states: The game's state when each action was chosen, like `next_states` after it.
    """

    agents: np.ndarray
    states: Batched
    next_states: Batched
    _rows: np.ndarray = field(repr=False)
    _restarted_rows: np.ndarray = field(repr=False)

    def by_agent(self) -> Steps:
        return replace(self, env_ids=self._rows, restarted_env_ids=self._restarted_rows)


class PolicyLedger:
    """The ledger keeps the leaves of the game's state after those of the observation.

    Attributes:
        with_turn: The rows that must act.
        episodes: Records that go out with the next steps.
    """

    def __init__(self, rows: AgentRows, layout: GameLayout) -> None:
        self._rows, self._layout, self._tree = rows, layout, rows.table.tree
        self._ledger = Ledger(rows.table.size)
        # So that steps without rows have arrays too, before the policy's first turn.
        seen = [*self._tree.leaves, *(layout.state.leaves if layout.state else ())]
        self._ledger.show(NO_ENVS, _without_rows(seen))
        self._ledger.act(NO_ENVS, _without_rows(rows.actions.leaves))
        self.with_turn, self._infos = NO_ENVS, dict[str, Any]()
        self._is_first = np.zeros(0, bool)
        self.episodes: list[EpisodeRecord] = []

    def ready(self) -> MultiAgentReady:
        ids = self.with_turn
        observations, states = self._nest(self._ledger.shown(ids))
        return MultiAgentReady(
            self._rows.game_of.take(ids),
            observations,
            dict(self._infos),
            self._is_first.copy(),
            agents=self._rows.agent_of.take(ids),
            action_masks=action_masks_in(observations, self._infos),
            states=states,
        )

    def note_actions(self, actions: Batched, extras: dict[str, Batched]) -> ActionColumns:
        """Check them and write them down. Nothing starts before `submit`."""
        rows, ids = self._rows, self.with_turn
        try:
            columns = rows.in_own_dtypes(action_columns(rows.actions, actions, (len(ids),)))
            self._ledger.act(ids, (*columns,), extras)
        except InvalidAction as error:
            raise type(error)(f"For the policy {rows.policy.name!r}, {error}") from None
        except Misfit as error:
            name = rows.policy.name
            raise InvalidAction(f"For the policy {name!r}, {error}. No env was stepped.") from None
        return columns

    def submit(self, columns: ActionColumns) -> None:
        self._rows.submit(self.with_turn, columns)

    def settle(self, outcomes: Outcomes) -> MultiAgentSteps | None:
        """Take the rows' results, which are from these outcomes. None if they complete nothing."""
        rows, table = self._rows, self._rows.table
        delivery = rows.take()
        ids = delivery.mask.nonzero()[0]
        at = outcomes.games.searchsorted(rows.game_of.take(ids))
        results, infos = delivery.results_of(ids), delivery.infos(ids) if delivery.extras else {}
        shown = (*table.gather(table.rows.shown.take(ids)), *outcomes.states(TURN, at))
        results.observations, results.infos = shown, batching.own(infos)
        if delivery.any_ended:
            last = table.gather(delivery.last_rows().take(ids))
            results.observations = *last, *outcomes.states(END, at)
            ended = delivery.ended.take(ids)
            results.infos = batching.of_steps(results.infos, infos.get("final_info", {}), ended)
        steps = self._ledger.settle(results)
        self._ledger.show(ids, shown)
        has_turn = (~table.pending.take(ids)).nonzero()[0]
        self.with_turn = ids.take(has_turn)
        self._is_first = delivery.begun().take(self.with_turn)
        self._infos = batching.select(batching.own(infos), has_turn)
        if len(steps) or len(steps.restarted_env_ids) or self.episodes:
            return self._for_users(steps)
        return None

    def _for_users(self, steps: Steps) -> MultiAgentSteps:
        rows, episodes, self.episodes = self._rows, self.episodes, []
        observations, states = self._nest(steps.observations)
        next_observations, next_states = self._nest(steps.next_observations)
        return MultiAgentSteps(
            rows.game_of.take(steps.env_ids),
            observations,
            rows.actions.nest_batch(steps.actions),
            steps.rewards,
            next_observations,
            steps.terminated,
            steps.truncated,
            steps.infos,
            steps.extras,
            steps.steps,
            np.unique(rows.game_of.take(steps.restarted_env_ids)),
            episodes=episodes,
            agents=rows.agent_of.take(steps.env_ids),
            states=states,
            next_states=next_states,
            _rows=steps.env_ids,
            _restarted_rows=steps.restarted_env_ids,
        )

    def _nest(self, columns: tuple[np.ndarray, ...]) -> tuple[Batched, Batched]:
        """The observations and the states."""
        count = len(self._tree.leaves)
        return self._tree.nest_batch(columns[:count]), self._layout.nest_states(columns[count:])


def _without_rows(leaves: list[Leaf]) -> tuple[np.ndarray, ...]:
    return tuple(np.zeros((0, *leaf.shape), leaf.dtype) for leaf in leaves)
