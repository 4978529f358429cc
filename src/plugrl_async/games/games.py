"""Join the rows of all policies to the engine that runs their games.

Invariant: a game steps only while all its agents' rows are pending, and none has a result. So every
agent with a turn has given its action, and no row is ever asked to hold two results.
"""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from plugrl_async.envs.games.layout import LAYOUT_KEY, GameLayout
from plugrl_async.games.agent_rows import AgentRows
from plugrl_async.games.episodes import AgentEpisodes
from plugrl_async.games.outcomes import Outcomes
from plugrl_async.games.policies import PolicyOf, policies_in
from plugrl_async.transitions.infos import object_column
from plugrl_async.vector.delivery import Delivery
from plugrl_async.vector.shared.rows import count
from plugrl_async.vector.source import Source, Tap


class Games(Tap):
    """Whatever is taken from the engine goes on into the agents' rows.

    Args:
        source: Of an engine in same-step mode, whose envs are `Game`s and have not been reset.
        policy_of: As for `MultiAgentStream`.
        states_in_infos: Each agent's info gets its game's state.

    Attributes:
        rows: By policy.
        listeners: Each gets the `Outcomes` of every delivery, after the rows have.
        may_start: While this says no, games that have all their actions wait.
        taken: How many results of games have been taken, and `skipped` how many not waited for.
    """

    def __init__(self, source: Source, policy_of: PolicyOf, states_in_infos: bool = False) -> None:
        self.source, size = source, source.table.size
        self.layout: GameLayout = source.metadata[LAYOUT_KEY]
        self._adds_states = states_in_infos and self.layout.state is not None
        self._actions = [
            np.zeros((size, len(group.numbers), *leaf.shape), leaf.dtype)
            for group in self.layout.groups
            for leaf in group.actions.leaves
        ]
        self.rows: dict[Hashable, AgentRows] = {
            policy.name: AgentRows(self, policy, [self._actions[k] for k in policy.group.acted])
            for policy in policies_in(self.layout, policy_of)
        }
        self.policy_of = {x: name for name, rows in self.rows.items() for x in rows.policy.agents}
        self.episodes = AgentEpisodes(size, self.layout.agents)
        self.may_start: Callable[[], bool] = lambda: True
        self.deliveries = self.taken = self.skipped = 0
        self._is_playing = np.zeros((size, len(self.layout.agents)), bool)
        self.listeners: list[Callable[[Outcomes], None]] = []
        source.taps.append(self)

    def delivered(self, delivery: Delivery) -> None:
        if 1 not in delivery.mask.tobytes():
            return
        outcomes = Outcomes(self.layout, delivery, self._is_playing)
        self._is_playing[outcomes.games] = outcomes.is_playing
        self.deliveries += 1
        self.episodes.count(outcomes)
        for rows in self.rows.values():
            rows.receive(outcomes, self._adds_states)
        for listener in self.listeners:
            listener(outcomes)

    def take(self, among: np.ndarray | None, counts_skips: bool, counts_lag: bool) -> None:
        table = self.source.table
        if 1 in (table.finished if among is None else table.finished & among).tobytes():
            self.taken += count(self.source.take(among, counts_lag).mask)
            if counts_skips:
                self.skipped += count(table.pending if among is None else table.pending & among)

    def start_those_with_all_actions(self) -> None:
        held_up = self.source.table.pending.copy()
        for rows in self.rows.values():
            held_up |= rows.games_held_up()
        if 0 in held_up.tobytes() and self.may_start():
            games = (~held_up).nonzero()[0]
            self.source.submit(games, [_rows_of(column, games) for column in self._actions])


def _rows_of(column: np.ndarray, games: np.ndarray) -> Any:
    """To the engine, the objects of one game are one object."""
    rows = column.take(games, 0)
    return object_column(len(rows), range(len(rows)), rows) if rows.dtype.hasobject else rows
