"""Read from the games' reports what each agent has got. The only place that knows their flags."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from plugrl_async._base.spaces import Batched
from plugrl_async.envs.games import layout as report
from plugrl_async.envs.games.layout import END, TURN, GameLayout
from plugrl_async.vector.delivery import Delivery


class Outcomes:
    """Of one delivery of games. It holds until they step again.

    Arrays have a row for each of `games`, and a column for each agent.

    Attributes:
        has_turn: The agent must act now.
        begins: That turn is the first of its episode.
        ended: Its episode is over. It may never have had a turn.
        restarted: It has ended because its game was restarted, and its action is lost.
        stepped: Its last action has become a transition.
        rewards: Those of that transition, or of its episode if that had no turn.
        early_rewards: What it has got before the turn with which it `begins`.
        is_playing: It has had a turn, this one included, and no end since.
        has_infos: Whether any agent may have an info. It is one value, and no array.
    """

    def __init__(self, layout: GameLayout, delivery: Delivery, was_playing: np.ndarray) -> None:
        """`was_playing` is `is_playing` of all games until now."""
        self._layout, self.delivery, self._columns = layout, delivery, delivery.rows.obs
        self.games = games = delivery.mask.nonzero()[0]
        # Where a game has ended, its ends are in its last report, and its turns in the next game's.
        self._rows = delivery.rows.shown.take(games), delivery.last_rows().take(games)
        flags, rewards = self._columns[report.FLAGS], self._columns[report.REWARDS]
        acted, made_a_step = was_playing[games], delivery.steps().take(games)[:, None] > 0
        self.has_turn = flags[self._rows[TURN], report.HAS_TURN]
        self.restarted = acted & delivery.restarted.take(games)[:, None]
        self.terminated = flags[self._rows[END], report.TERMINATED] & made_a_step
        self.truncated = flags[self._rows[END], report.TRUNCATED] & made_a_step | self.restarted
        self.ended = self.terminated | self.truncated
        goes_on = self.has_turn & acted & ~self.ended
        self.begins = self.has_turn ^ goes_on
        self.stepped = goes_on | (acted & self.ended & made_a_step)
        at_turn, at_end = rewards[self._rows[TURN], TURN], rewards[self._rows[END], END]
        self.rewards = np.where(self.ended & made_a_step, at_end, np.where(goes_on, at_turn, 0.0))
        self.early_rewards = np.where(self.begins, at_turn, 0.0)
        self.is_playing = self.has_turn | (acted & ~self.ended)
        self.has_infos = bool(delivery.table.schemas or delivery.extras)
        self._infos: dict[tuple[int, int], dict[str, Any]] = {}

    def observed(self, kind: int, column: int, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
        """One leaf of some agents' observations at their `TURN` or `END`.

        Each agent is given by its game's row in these arrays, and its place in its group.
        """
        values, report_rows = self._columns[column], self._rows[kind].take(rows)
        if not values.dtype.hasobject:
            return values[report_rows, kind, places]
        picked = np.empty(len(rows), object)
        for k, (row, place) in enumerate(zip(report_rows, places)):
            picked[k] = values[row][kind, place]
        return picked

    def infos(self, kind: int, row: int) -> dict[str, Any]:
        """Those of one game's agents at their `TURN` or `END`, by their numbers as text."""
        if not self.has_infos:
            return {}
        if (kind, row) not in self._infos:
            read = self.delivery.info if kind == TURN else self.delivery.last_info
            self._infos[kind, row] = read(self.games.item(row)).get(report.INFO_KEYS[kind], {})
        return self._infos[kind, row]

    def states(self, kind: int, rows: np.ndarray) -> Sequence[np.ndarray]:
        """The leaves of these games' states, as agents with a `TURN` or an `END` have them."""
        report_rows = self._rows[kind].take(rows)
        return [self._columns[k].take(report_rows, 0) for k in self._layout.state_columns]

    def state(self, kind: int, row: int) -> Batched:
        assert self._layout.state is not None
        return self._layout.state.nest([leaf[0] for leaf in self.states(kind, np.array([row]))])

    def seed(self, row: int) -> int | None:
        """That of the reset with which this game's present episode began."""
        seed = self._columns[report.SEED].item(self._rows[TURN].item(row))
        return None if seed == report.NO_SEED else seed
