"""Make one env play its share of an evaluation's episodes."""

from collections.abc import Callable, Sequence
from typing import Any

from plugrl_async.envs.wrappers import Proxy
from plugrl_async.runner.workers.viewer import Viewer
from plugrl_async.transitions.episodes import Ending, EpisodeCounter, succeeded


class Quota(Proxy):
    """Seeds each of an env's episodes, and puts its result in the last info as "evaluated"."""

    def __init__(self, env: Any, seeds: Sequence[int], viewer: Viewer | None) -> None:
        super().__init__(env)
        self._seeds, self._viewer = list(seeds), viewer
        self._by_game = bool((getattr(env, "metadata", None) or {}).get("scores_games"))
        self._seed: int | None = None  # of the episode under way
        self._counter = EpisodeCounter(1)  # of a whole game, which may have several lives

    def reset(self, **_: Any) -> Any:
        if self._seed is not None or not self._seeds:  # the next life, or beyond the quota
            return self.env.reset()
        self._seed = self._seeds.pop(0)
        obs, info = self.env.reset(seed=self._seed)
        if self._viewer is not None:
            self._viewer.show(self.env, obs)
        return obs, info

    def step(self, action: Any) -> tuple[Any, ...]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if self._seed is None:
            return obs, reward, terminated, truncated, info
        self._counter.add(0, float(reward), 1)
        if self._viewer is not None:
            self._viewer.show(self.env, obs)
        if truncated or (terminated and (not self._by_game or "game_score" in info)):
            total = self._counter.end(0, Ending.TERMINATED if terminated else Ending.TIME_LIMIT)
            score = total.episode_return
            if self._by_game:
                score = getattr(self.env, "game_score", score)
            result = {
                "seed": self._seed,
                "return": float(info.get("game_score", score)),
                "steps": total.length,
                "success": succeeded(info),
            }
            info = {**info, "evaluated": result}
            if self._viewer is not None:
                self._viewer.end_episode(self._seed)
            self._seed = None
        return obs, reward, terminated, truncated, info


def with_quota(make: Callable[[], Any], seeds: Sequence[int], viewing: Any) -> Quota:
    return Quota(make(), seeds, Viewer(*viewing) if viewing else None)
