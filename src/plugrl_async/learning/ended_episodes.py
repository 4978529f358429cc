"""Tell a `Stream` which episodes have ended. It listens to the engine, beneath all wrappers."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from plugrl_async.transitions.episodes import TrueTotals
from plugrl_async.transitions.records import EpisodeRecord
from plugrl_async.vector.checks import Seed
from plugrl_async.vector.delivery import Delivery
from plugrl_async.vector.env import SkippingVectorEnv
from plugrl_async.vector.episodes import KEPT_RECORDS
from plugrl_async.vector.source import Tap


class EndedEpisodes(Tap):
    """For an engine that has just been reset with `seed`. It replaces that of an earlier stream."""

    def __init__(self, engine: SkippingVectorEnv, seed: Seed) -> None:
        self.open = engine.episodes_after_reset(seed)
        self._true_totals = TrueTotals(bool(engine.metadata.get("scores_games")))
        self._records: deque[EpisodeRecord] = deque(maxlen=KEPT_RECORDS)
        taps = engine.source.taps
        taps[:] = [*(tap for tap in taps if not isinstance(tap, EndedEpisodes)), self]
        engine.source.tell_unscaled_returns()

    def delivered(self, delivery: Delivery) -> None:
        for total, record in self.open.count(delivery):
            if (true := self._true_totals.of(total, record.final_info)) is total:
                self._records.append(record)
            elif true is not None:
                score = float(true.episode_return)
                self._records.append(replace(record, steps=true.length, episode_return=score))
        if delivery.restored:
            self._true_totals.go_on_from(delivery.restored)

    def drain(self) -> Sequence[EpisodeRecord]:
        if not self._records:
            return ()
        records = tuple(self._records)
        self._records.clear()
        return records
