"""Make the records of one connection's episodes, from the totals that its client has told."""

import time
from collections.abc import Iterator

import numpy as np

from plugrl_async.policies.agent import AgentSteps
from plugrl_async.transitions.infos import split
from plugrl_async.transitions.records import EpisodeRecord


class AgentEpisodes:
    def __init__(self, ids: Iterator[int]) -> None:
        """`ids` numbers the episodes of the whole server, as they end."""
        self._ids = ids
        self._starts: dict[int, float] = {}  # by slot

    def begin(self, slots: np.ndarray) -> None:
        self._starts |= dict.fromkeys(slots.tolist(), time.time())

    def of(
        self, steps: AgentSteps, slots: np.ndarray, scores: dict[int, tuple[float, int]]
    ) -> list[EpisodeRecord]:
        """`slots` are those of the steps. `scores` has a return and a length, by slot."""
        records, now = [], time.time()
        for row in (steps.terminated | steps.truncated).nonzero()[0].tolist():
            if (slot := slots.item(row)) in scores:
                record = EpisodeRecord(
                    id=next(self._ids),
                    seed=None,
                    env_index=steps.env_ids.item(row),
                    steps=scores[slot][1],
                    episode_return=scores[slot][0],
                    terminated=steps.terminated.item(row),
                    truncated=steps.truncated.item(row),
                    start=self._starts[slot],
                    end=now,
                    final_info=split(steps.infos, row),
                    task=None if steps.tasks is None else steps.tasks[row] or None,
                    agent=None if steps.agents is None else steps.agents[row],
                )
                records.append(record)
                self._starts[slot] = now
        return records
