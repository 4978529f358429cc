"""What the protocol tells a server about each env's episode: step ids, and totals at its end."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from plugrl_async.transitions.episodes import (
    WHOLE,
    EpisodeCounter,
    EpisodeTotal,
    succeeded,
)
from plugrl_async.vector.delivery import Delivery

TOTALS = np.dtype([("r", "f4"), ("l", "i4"), ("s", "?"), ("mask", "?")])
"""What a server logs of an episode: its return, length and success, and whether it counts."""


class EpisodeReports:
    """For envs that have just been reset. It must see every delivery from then on.

    Attributes:
        step_ids: By env, the results that its open episode has had.
        last_step_ids: The same for its last finished episode.
        last_totals: The `TOTALS` of that episode.
    """

    def __init__(self, size: int, env_metadata: Mapping[str, Any]) -> None:
        self._counter = EpisodeCounter(size)
        self._by_game = bool(env_metadata.get("logs_games"))  # where an episode is one life
        self.step_ids, self.last_step_ids, self._game_steps = np.zeros((3, size), np.int64)
        self.last_totals = np.zeros(size, TOTALS)

    def note(self, delivery: Delivery) -> None:
        self.step_ids += delivery.mask
        if 1 in (fresh := delivery.reset_only).tobytes():
            self.step_ids[fresh] = self._game_steps[fresh] = 0
        for total in self._counter.count(delivery.results()):
            i = total.env_id
            self.last_step_ids[i], self.step_ids[i] = self.step_ids[i], 0
            self.last_totals[i] = self._totals_of(total, delivery)

    def _totals_of(self, total: EpisodeTotal, delivery: Delivery) -> tuple[float, int, bool, bool]:
        i = total.env_id
        if total.ending not in WHOLE:
            self._game_steps[i] = 0
            return total.episode_return, total.length, False, False
        info = delivery.last_info(i)
        success = bool(succeeded(info))
        if not self._by_game:
            return total.episode_return, total.length, success, True
        score, length = info.get("game_score"), self._game_steps.item(i) + total.length
        self._game_steps[i] = length if score is None else 0
        return score or 0.0, length, success, score is not None
