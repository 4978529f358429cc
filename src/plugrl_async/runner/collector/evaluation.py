"""Evaluate on a fixed set of episodes.

Episode `k` has the seed `seed + k` and belongs to env `k` modulo the number of envs. So each env
has a quota, and neither short episodes nor fast envs count for more.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from plugrl_async.envs.building import with_task
from plugrl_async.games.games import Games
from plugrl_async.learning.stream import Stream
from plugrl_async.runner import factories
from plugrl_async.runner.base import Runner
from plugrl_async.runner.messages import Place
from plugrl_async.runner.workers.quota import with_quota
from plugrl_async.transitions.records import EpisodeRecord
from plugrl_async.vector.delivery import Delivery
from plugrl_async.vector.engine import AsyncVectorEnvWithSkipping
from plugrl_async.vector.source import Tap


class Evaluation(Tap):
    def __init__(self, runner: Runner, place: Place, count: int, render: str, fps: float) -> None:
        runner.env.check_env_count(count)
        base = runner.runner.seed or 0
        self.episodes: list[dict[str, Any]] = []
        self._family = runner.env
        self._tasks, self._left, self.env_fns = [], [], []
        for spot in factories.spots(runner, place.rank, place.world):
            seeds = range(base + spot.index, base + count, spot.total)
            if not seeds:
                break
            watched = render != "none" and spot.index == 0
            viewing: tuple[str, float, Path] | None = None
            if watched:
                viewing = (render, fps, place.folder.resolve() / "gifs")
            make = factories.factory(runner, replace(spot, render=watched), place.env_lock)
            self._tasks.append(task := runner.env.task(spot))
            self.env_fns.append(with_task(partial(with_quota, make, seeds, viewing), task))
            self._left.append(len(seeds))
        self.wanted = np.ones(len(self.env_fns), bool)
        self._wanted_rows: list[np.ndarray] = []  # each is [games, agents]
        self._policy_of: dict[Hashable, Hashable] = {}
        self._agents_ended: dict[int, list[EpisodeRecord]] = {}  # by game, in its open episode

    def follow(self, games: Games) -> None:
        """The envs are these games, whose episodes are also scored by agent and by policy."""
        self._policy_of = games.policy_of
        games.episodes.listeners.append(
            lambda record: self._agents_ended.setdefault(record.env_index, []).append(record)
        )

    def wanted_rows(self, per_env: int) -> np.ndarray:
        """`wanted`, with several rows for each env. It too is kept up to date."""
        self._wanted_rows.append(np.repeat(self.wanted[:, None], per_env, 1))
        return self._wanted_rows[-1].reshape(-1)

    def delivered(self, delivery: Delivery) -> None:
        for i in np.flatnonzero(delivery.ended).tolist():
            agents = self._agents_ended.pop(i, [])
            if result := delivery.last_info(i).get("evaluated"):
                result = result | self._by_agent_and_policy(agents) if agents else result
                normalized = self._family.normalized_task_score(self._tasks[i], result["return"])
                self.episodes.append({**result, "task": self._tasks[i], "normalized": normalized})
                self._left[i] -= 1
                self.wanted[i] = self._left[i] > 0
                for rows in self._wanted_rows:
                    rows[i] = self.wanted[i]

    def _by_agent_and_policy(self, records: list[EpisodeRecord]) -> dict[str, Any]:
        """An agent's return is that of all its lives, and a policy's the mean of its agents'."""
        agents: dict[Hashable, float] = defaultdict(float)
        for record in records:
            agents[record.agent] += record.episode_return
        policies: dict[str, list[float]] = defaultdict(list)
        for agent, total in agents.items():
            policies[str(self._policy_of[agent])].append(total)
        return {
            "agents": {str(agent): total for agent, total in agents.items()},
            "policies": {name: fmean(totals) for name, totals in policies.items()},
        }

    def play(self, envs: AsyncVectorEnvWithSkipping, policy: Callable[[Any], Any]) -> None:
        """Fill the quotas with a policy that runs in this process."""
        stream = Stream(envs)
        while self.wanted.any():
            if ready := stream.ready(self.wanted):
                stream.act(policy(ready.observations))
            else:
                stream.wait()
