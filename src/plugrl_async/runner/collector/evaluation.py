"""Evaluate on a fixed set of episodes.

Episode `k` has the seed `seed + k` and belongs to env `k` modulo the number of envs. So each env
has a quota, and neither short episodes nor fast envs count for more.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from plugrl_async.envs.building import with_task
from plugrl_async.learning.stream import Stream
from plugrl_async.runner import factories
from plugrl_async.runner.base import Runner
from plugrl_async.runner.messages import Place
from plugrl_async.runner.workers.quota import with_quota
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

    def delivered(self, delivery: Delivery) -> None:
        for i in np.flatnonzero(delivery.ended).tolist():
            if result := delivery.last_info(i).get("evaluated"):
                normalized = self._family.normalized_task_score(self._tasks[i], result["return"])
                self.episodes.append({**result, "task": self._tasks[i], "normalized": normalized})
                self._left[i] -= 1
                self.wanted[i] = self._left[i] > 0

    def play(self, envs: AsyncVectorEnvWithSkipping, policy: Callable[[Any], Any]) -> None:
        """Fill the quotas with a policy that runs in this process."""
        stream = Stream(envs)
        while self.wanted.any():
            if ready := stream.ready(self.wanted):
                stream.act(policy(ready.observations))
            else:
                stream.wait()
