"""What the protocol tells a server about each env's episode: step ids, and totals at its end."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from plugrl_async.transitions.episodes import (
    WHOLE,
    EpisodeCounter,
    EpisodeTotal,
    TrueTotals,
    succeeded,
)
from plugrl_async.transitions.steps import Restored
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
        self._env_metadata, self._true_totals = env_metadata, TrueTotals(False)
        self.step_ids, self.last_step_ids = np.zeros((2, size), np.int64)
        self.last_totals = np.zeros(size, TOTALS)

    def go_on_from(self, restored: Restored) -> None:
        """These envs were restored in mid-episode, and not reset."""
        self._counter.go_on_from(restored)
        self._true_totals.go_on_from(restored)
        self.step_ids[[*restored]] = [progress.length for progress in restored.values()]

    def tell(self, is_our_server: bool) -> None:
        """Ours is always told of whole Atari games. PlugRL's may expect a total for each life."""
        key = "scores_games" if is_our_server else "logs_games"
        self._true_totals.by_game = bool(self._env_metadata.get(key))

    def note(self, delivery: Delivery) -> None:
        self.step_ids += delivery.mask
        if 1 in (fresh := delivery.reset_only).tobytes():
            self.step_ids[fresh] = 0
        for total in self._counter.count(delivery.results()):
            i = total.env_id
            self.last_step_ids[i], self.step_ids[i] = self.step_ids[i], 0
            self.last_totals[i] = self._totals_of(total, delivery)

    def _totals_of(self, total: EpisodeTotal, delivery: Delivery) -> tuple[float, int, bool, bool]:
        info = delivery.last_info(total.env_id) if total.ending in WHOLE else {}
        true = self._true_totals.of(total, info)
        told = true or total
        return told.episode_return, told.length, bool(succeeded(info)), true is not None
