"""Number the episodes of games, and make a record of each agent's."""

import itertools
import time
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from plugrl_async.envs.games.layout import END
from plugrl_async.games.outcomes import Outcomes
from plugrl_async.transitions.episodes import EpisodeCounter
from plugrl_async.transitions.records import EpisodeRecord
from plugrl_async.transitions.steps import Results


class GameEpisode(NamedTuple):
    """One game from its reset to its end."""

    number: int  # among those of all games
    seed: int | None  # of its reset
    last_seed: int | None  # the last that this game's resets were given
    since_last_seed: int  # episodes
    start: float


class AgentEpisodes:
    """A return has all that the agent got, also before its first turn, or without any turn.

    Attributes:
        of_games: Each game's present episode.
        listeners: Each gets the record of every agent's episode that runs its course.
    """

    def __init__(self, games: int, agents: Sequence[Hashable]) -> None:
        self.of_games = [GameEpisode(-1, None, None, -1, 0.0)] * games
        self.listeners: list[Callable[[EpisodeRecord], None]] = []
        self._agents, self._counter = agents, EpisodeCounter(games * len(agents))
        self._game_numbers, self._record_ids = itertools.count(), itertools.count()

    def count(self, outcomes: Outcomes) -> None:
        count = len(self._agents)
        ids = (outcomes.games[:, None] * count + np.arange(count)).ravel()
        results = Results(
            ids,
            outcomes.rewards.ravel(),
            outcomes.stepped.ravel(),
            outcomes.terminated.ravel(),
            outcomes.truncated.ravel(),
            reset_only=np.zeros(len(ids), bool),
            restarted=outcomes.restarted.ravel(),
        )
        for total in self._counter.count(results):
            game, number = divmod(total.env_id, count)
            row = int(outcomes.games.searchsorted(game))
            if not outcomes.restarted[row, number]:
                self._tell(outcomes, row, number, total.episode_return, total.length)
        self._counter.add(ids, outcomes.early_rewards.ravel(), 0)
        for row in outcomes.delivery.begun().take(outcomes.games).nonzero()[0].tolist():
            self._begin(outcomes.games.item(row), outcomes.seed(row))

    def _tell(self, outcomes: Outcomes, row: int, number: int, total: float, length: int) -> None:
        episode = self.of_games[game := outcomes.games.item(row)]
        record = EpisodeRecord(
            id=next(self._record_ids),
            seed=episode.seed,
            env_index=game,
            steps=length,
            episode_return=total,
            terminated=outcomes.terminated.item(row, number),
            truncated=outcomes.truncated.item(row, number),
            start=episode.start,
            end=time.time(),
            final_info=outcomes.infos(END, row).get(str(number), {}),
            agent=self._agents[number],
        )
        for listener in self.listeners:
            listener(record)

    def _begin(self, game: int, seed: int | None) -> None:
        last = self.of_games[game]
        seeded = (last.last_seed, last.since_last_seed + 1) if seed is None else (seed, 0)
        self.of_games[game] = GameEpisode(next(self._game_numbers), seed, *seeded, time.time())
