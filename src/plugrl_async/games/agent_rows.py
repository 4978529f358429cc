"""The agents of one policy as the rows of a `Source`, which any consumer of the engine can drive.

Row `game * n + k` is the policy's agent `k` in that game. It is idle while its agent has a turn. It
is pending from its action until its next turn or its end, which is its result. An agent that has
not begun, or has ended, is pending too: its next result is its first turn, which is `reset_only`.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from math import inf
from time import monotonic
from typing import Any, NoReturn, Protocol

import numpy as np
from gymnasium.vector import AutoresetMode

from plugrl_async._base.spaces import Misfit
from plugrl_async.envs.games.layout import END, TURN
from plugrl_async.errors import ConfigError, InvalidAction
from plugrl_async.games.outcomes import Outcomes
from plugrl_async.games.policies import Policy
from plugrl_async.vector.delivery import Delivery
from plugrl_async.vector.shared.rows import Rows, count
from plugrl_async.vector.source import ActionColumns, Source
from plugrl_async.vector.table import Table
from plugrl_async.vector.waiting import Quorum


class AllGames(Protocol):
    """What the rows need of `Games`."""

    source: Source
    deliveries: int

    def take(self, among: np.ndarray | None, counts_skips: bool, counts_lag: bool) -> None: ...

    def start_those_with_all_actions(self) -> None: ...


@dataclass(slots=True)
class RowQuorum(Quorum):
    """Games are skipped whole, so `of_games` says how many may be. `at_least` counts rows."""

    of_games: Quorum = field(default_factory=Quorum)
    counts_lag: bool = False


@dataclass(slots=True)
class _AnyResult(Quorum):
    """Also one that another policy's rows have taken meanwhile."""

    games: Any = None
    deliveries: int = 0

    def missing(self, table: Table) -> int:
        return 0 if self.games.deliveries > self.deliveries else Quorum.missing(self, table)


class AgentRows(Source):
    """Its table is private memory, which `receive` fills.

    Args:
        games: They step once the rows of all policies are pending.
        action_columns: Where the games keep their next actions: [games, agents of the group, ...].
    """

    mode = AutoresetMode.SAME_STEP

    def __init__(self, games: AllGames, policy: Policy, action_columns: ActionColumns) -> None:
        super().__init__(games.source.wake_up)
        self.policy, self.per_game = policy, len(policy.agents)
        self._games, self._of_games, self._action_columns = games, games.source, action_columns
        self.actions, self.metadata, tree = policy.group.actions, {}, policy.group.observations
        size = games.source.table.size * self.per_game
        rows = Rows(tree, [np.zeros(*column) for column in Rows.fields(tree, size)])
        self.table = table = Table(tree, rows, self.mode, None)
        self.game_of, own_numbers = np.divmod(table.everyone, self.per_game)
        self.agent_of, self._places = policy.agents[own_numbers], policy.places[own_numbers]
        if (tasks := games.source.table.tasks) is not None:
            table.set_tasks(tasks[self.game_of].tolist())
        table.pending[:] = True
        self._is_out = table.without_next_episode = np.ones(size, bool)

    def receive(self, outcomes: Outcomes, adds_states: bool) -> None:
        """Make what these agents have got their rows' results."""
        numbers, table, rows = self.policy.numbers, self.table, self.table.rows
        has_result = outcomes.has_turn | outcomes.stepped | outcomes.restarted
        at, own = has_result[:, numbers].nonzero()
        if not len(at):
            return
        games, cells = outcomes.games.take(at), (at, numbers.take(own))
        ids = games * self.per_game + own
        has_turn, stepped = outcomes.has_turn[cells], outcomes.stepped[cells]
        restarted = outcomes.restarted[cells]
        rows.reward[ids], rows.steps[ids] = np.where(stepped, outcomes.rewards[cells], 0), stepped
        rows.terminated[ids] = terminated = outcomes.terminated[cells] & stepped
        rows.truncated[ids] = truncated = outcomes.truncated[cells] & stepped | restarted
        rows.restarted[ids], rows.reset_only[ids] = restarted, ~(stepped | restarted)
        for row in ids[restarted].tolist():
            table.repeat_last(row, as_final=True)
        for kind, chosen in ((TURN, has_turn), (END, (terminated | truncated) & stepped)):
            if 1 in chosen.tobytes():
                self._write(outcomes, kind, at[chosen], ids[chosen], adds_states)
        self._is_out[ids], rows.done[ids], table.finished[ids] = ~has_turn, True, True

    def _write(
        self, outcomes: Outcomes, kind: int, at: np.ndarray, ids: np.ndarray, adds_states: bool
    ) -> None:
        """The observations and infos of these rows, whose games are `at` in the outcomes."""
        rows, places = self.table.rows, self._places.take(ids)
        targets = rows.shown.take(ids) ^ 1 if kind == TURN else rows.final_row(ids)
        for column, source in zip(rows.obs, self.policy.group.observed):
            column[targets] = outcomes.observed(kind, source, at, places)
        if not (adds_states or outcomes.has_infos):
            return
        numbers = self.policy.numbers.take(ids % self.per_game).tolist()
        for i, row, number in zip(ids.tolist(), at.tolist(), numbers):
            info = outcomes.infos(kind, row).get(str(number), {})
            if info := info | {"state": outcomes.state(kind, row)} if adds_states else info:
                self.table.extras.setdefault(i, {})["info" if kind == TURN else "final_info"] = info

    def games_held_up(self) -> np.ndarray:
        """A mask of the games with a row that needs an action, or has a result to be taken."""
        return np.asarray(~self.table.running().reshape(-1, self.per_game).all(1))

    def games_of(self, rows: np.ndarray | None) -> np.ndarray | None:
        """From a mask of rows to a mask of games."""
        return None if rows is None else np.asarray(rows.reshape(-1, self.per_game).any(1))

    def submit(self, *arguments: Any, **keywords: Any) -> None:
        super().submit(*arguments, **keywords)
        self._games.start_those_with_all_actions()

    def in_own_dtypes(self, columns: ActionColumns) -> list[np.ndarray]:
        """The agents of a game share arrays, so their actions get the dtypes of their space."""
        try:
            return [
                x if leaf.opaque else leaf.convert(x, "actions", x.shape[:1]).astype(leaf.dtype)
                for leaf, x in zip(self.actions.leaves, columns)
            ]
        except Misfit as error:
            raise InvalidAction(f"{error}. No env was stepped.") from None

    def _check_actions(self, columns: ActionColumns, horizon: int) -> None:
        if horizon:
            raise InvalidAction("An agent of a game makes one move at a time, and no chunk.")

    def _post_steps(
        self,
        mask: np.ndarray,
        ids: np.ndarray,
        columns: ActionColumns,
        horizon: int,
        leave: int | None,
    ) -> None:
        games, places = self.game_of.take(ids), self._places.take(ids)
        for target, column in zip(self._action_columns, columns):
            target[games, places] = column

    def take(self, among: np.ndarray | None = None, counts_lag: bool = False) -> Delivery:
        delivery = super().take(among)
        if delivery.any_ended:
            self.table.pending |= delivery.mask & self._is_out
            self._games.start_those_with_all_actions()
        return delivery

    def ready(self, quorum: Quorum, timeout: float | None = None) -> bool:
        """Also False at once, if the results must wait for the actions of another policy."""
        quorum = self._for_games(quorum)
        deadline = monotonic() + (inf if timeout is None else timeout)
        awaited = quorum.of_games
        while self._of_games.ready(awaited, max(0.0, deadline - monotonic())):
            if self._has_enough(quorum, is_first=awaited is quorum.of_games):
                return True
            if not self._is_running(awaited.among):
                break
            awaited = Quorum(awaited.among, None, 1)
        return False

    async def ready_async(self, quorum: Quorum, timeout: float | None = None) -> bool:
        quorum = self._for_games(quorum)
        deadline = monotonic() + (inf if timeout is None else timeout)
        awaited, games = quorum.of_games, self._games
        while await self._of_games.ready_async(awaited, max(0.0, deadline - monotonic())):
            if self._has_enough(quorum, is_first=awaited is quorum.of_games):
                return True
            awaited = _AnyResult(awaited.among, None, 1, games=games, deliveries=games.deliveries)
        return False

    def _for_games(self, quorum: Quorum) -> RowQuorum:
        if isinstance(quorum, RowQuorum):
            return quorum
        of_games = Quorum(self.games_of(quorum.among), quorum.leave)
        return RowQuorum(quorum.among, quorum.leave, quorum.at_least, of_games=of_games)

    def _is_running(self, games: np.ndarray | None) -> bool:
        pending = self._of_games.table.pending
        return 1 in (pending if games is None else pending & games).tobytes()

    def _has_enough(self, quorum: RowQuorum, is_first: bool) -> bool:
        """Take what the games have finished, and count our rows among that."""
        games = quorum.of_games.among
        self._games.take(games, is_first, is_first and quorum.counts_lag)
        finished = (
            self.table.finished if quorum.among is None else self.table.finished & quorum.among
        )
        if count(finished > self._is_out) >= quorum.at_least:
            return True
        # The rest are ends, which need no action. But their games wait until they have been taken.
        return bool(finished.any()) and (quorum.at_least == 1 or not self._is_running(games))

    def _absorb(self) -> None:
        self._of_games.absorb()
        self._games.take(None, False, False)

    def watched(self) -> AbstractContextManager[Any]:  # type: ignore[override]
        return self._of_games.watched()

    def refuse_wild_rewards(self, if_restarting: bool = False) -> None:
        self._of_games.refuse_wild_rewards(if_restarting)
        self.refuses_wild_rewards = self._of_games.refuses_wild_rewards

    def _only_for_whole_games(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError("This cannot be done to some of a game's agents.")

    _expect = _post_resets = call = _only_for_whole_games

    def _close(self, timeout: float | None) -> None:
        """The games outlast the rows of one policy."""
