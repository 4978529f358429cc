"""Evaluate on a fixed set of episodes.

Episode `k` has the seed `seed + k` and belongs to env `k` modulo the number of envs. So each env
has a quota, and neither short episodes nor fast envs count for more.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from plugrl_async.envs.wrappers import Proxy
from plugrl_async.errors import ConfigError
from plugrl_async.runner import factories
from plugrl_async.runner.scores import score_table
from plugrl_async.runner.shard import Shard
from plugrl_async.runner.viewer import Viewer
from plugrl_async.vector.source import Tap
from plugrl_async.vector.table import Extras


class Quota(Proxy):
    """Seeds each of an env's episodes, and puts its result in the last info as "evaluated"."""

    def __init__(self, env: Any, seeds: Sequence[int], viewer: Viewer | None) -> None:
        super().__init__(env)
        self._seeds, self._viewer = list(seeds), viewer
        self._by_game = bool((getattr(env, "metadata", None) or {}).get("scores_games"))
        self._seed: int | None = None  # of the episode under way
        self._return, self._steps = 0.0, 0

    def reset(self, **_: Any) -> Any:
        if self._seed is not None or not self._seeds:  # the next life, or beyond the quota
            return self.env.reset()
        self._seed, self._return, self._steps = self._seeds.pop(0), 0.0, 0
        obs, info = self.env.reset(seed=self._seed)
        if self._viewer is not None:
            self._viewer.show(self.env, obs)
        return obs, info

    def step(self, action: Any) -> tuple[Any, ...]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if self._seed is None:
            return obs, reward, terminated, truncated, info
        self._return += float(reward)
        self._steps += 1
        if self._viewer is not None:
            self._viewer.show(self.env, obs)
        if truncated or (terminated and (not self._by_game or "game_score" in info)):
            result = {
                "seed": self._seed,
                "return": float(info.get("game_score", self._return)),
                "steps": self._steps,
                "success": bool(info.get("is_success", info.get("success", False))),
            }
            info = {**info, "evaluated": result}
            if self._viewer is not None:
                self._viewer.end_episode(self._seed)
            self._seed = None
        return obs, reward, terminated, truncated, info


def _with_quota(make: Callable[[], Any], seeds: Sequence[int], viewing: Any) -> Quota:
    return Quota(make(), seeds, Viewer(*viewing) if viewing else None)


class Evaluation(Tap):
    def __init__(
        self,
        shard: Shard,
        count: int,
        render: str = "none",
        fps: float = 30.0,
        streaming: bool = True,
    ) -> None:
        runner, place = shard.runner, shard.place
        base = runner.runner.seed or 0
        self.episodes = shard.evaluated = list[dict[str, Any]]()
        self._family = runner.env
        self._tasks, self._left, env_fns = [], [], []
        for spot in factories.spots(runner, place.rank, place.world):
            seeds = range(base + spot.index, base + count, spot.total)
            if not seeds:
                break
            watched = render != "none" and spot.index == 0
            viewing: tuple[str, float, Path] | None = None
            if watched:
                viewing = (render, fps, place.folder.resolve() / "gifs")
            make = shard.factory(replace(spot, render=watched))
            env_fns.append(partial(_with_quota, make, seeds, viewing))
            self._tasks.append(runner.env.task(spot))
            self._left.append(len(seeds))
        self.wanted = np.ones(len(env_fns), bool)
        self.envs = None
        if env_fns:
            fixed = {"on_error": "raise", "recycle_episodes": None, "recycle_memory_mb": None}
            self.envs = shard.make_envs(env_fns, streaming, autoreset_mode="SameStep", **fixed)
            self.envs._source.taps.append(self)

    def delivered(self, ids: np.ndarray, extras: Extras) -> None:
        for i, extra in extras.items():
            if result := extra.get("final_info", {}).get("evaluated"):
                normalized = self._family.normalized_score(result["return"])
                self.episodes.append({**result, "task": self._tasks[i], "normalized": normalized})
                self._left[i] -= 1
                self.wanted[i] = self._left[i] > 0


def evaluate_locally(
    shard: Shard, policy: Callable[[Any], Any], count: int | None
) -> dict[str, Any]:
    if count is None:
        raise ConfigError("Evaluation needs --num-episodes N.")
    limits, shard.finished = shard.finished, lambda: False  # the quotas decide
    try:
        evaluation = Evaluation(shard, count, streaming=False)
        if (envs := evaluation.envs) is not None:
            with envs:
                envs.send(policy(envs.reset()[0]))
                tree = envs._source.actions
                while evaluation.wanted.any():
                    batch = envs.recv()
                    going = evaluation.wanted[batch.env_ids]
                    if going.any():
                        columns = tree.columns(policy(batch.observations), "actions", (len(batch),))
                        envs.send(tree.nest([c[going] for c in columns]), batch.env_ids[going])
    finally:
        shard.finished = limits
    return score_table(evaluation.episodes)
