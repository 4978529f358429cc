"""The statistics of a run of games: steps and episodes count games, and scores are by policy."""

from collections.abc import Hashable
from functools import partial
from typing import Any

from plugrl_async.games.games import Games
from plugrl_async.games.policy_envs import AgentsOfPolicy
from plugrl_async.recording.stats import Scores, Stats
from plugrl_async.transitions.records import EpisodeRecord

_ADDED = (
    *("sent_bytes", "possibly_lost", "round_trip_sum"),
    *("saved_episodes", "saved_steps", "saved_whole_episodes", "unsaved_steps"),
)
_SIDE_BY_SIDE = ("env_wait", "network", "server_wait", "disk_wait", "reconnects")


class GameStats(Stats):
    """Each policy has a connection and a dataset, which count into a `Stats` of their own."""

    def __init__(self, window: int) -> None:
        super().__init__(window)
        self._followed: Games | None = None
        self._policies: dict[Hashable, tuple[Stats, Scores]] = {}

    def follow(self, games: Games) -> None:
        self._followed = games
        games.episodes.listeners.append(self._score_agent)

    def add_policy(self, envs: AgentsOfPolicy) -> Stats:
        window = self.scores.recent.maxlen or 0
        (own := Stats(window)).attach(envs)
        own.on_event = partial(self._pass_on, envs)
        # A new dict, because another thread may be reading the old one.
        self._policies = self._policies | {envs.source.policy.name: (own, Scores(window))}
        return own

    def _score_agent(self, record: EpisodeRecord) -> None:
        assert self._followed is not None
        self._policies[self._followed.policy_of[record.agent]][1].add(record.episode_return)

    def _pass_on(self, envs: AgentsOfPolicy, event: dict[str, Any]) -> None:
        rows = envs.source
        if "spans" in event:
            event["spans"] = [
                [rows.game_of.item(i), start, stop, str(rows.agent_of[i])]
                for i, start, stop in event["spans"]
            ]
        self.on_event(event | {"policy": rows.policy.name})

    def snapshot(self) -> dict[str, Any]:
        whole, policies = super().snapshot(), self._policies
        if self._followed is None or not policies:
            return whole
        parts = [stats.snapshot() for stats, _ in policies.values()]
        whole |= {key: sum(part[key] for part in parts) for key in _ADDED}
        whole |= {key: max(part[key] for part in parts) for key in _SIDE_BY_SIDE}
        whole["round_trips"] = [*map(sum, zip(*(part["round_trips"] for part in parts)))]
        whole["rows"], whole["skipped"] = self._followed.taken, self._followed.skipped
        whole["policies"] = {
            name: scores.snapshot() | {"transitions": stats.env_steps}
            for name, (stats, scores) in policies.items()
        }
        return whole
