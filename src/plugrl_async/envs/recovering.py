"""Rebuild a dataset's env. Stored datasets name `make` in their `env_spec`, so it cannot move."""

from typing import Any

from plugrl_async.envs import Spot, configure_family
from plugrl_async.envs.building import build_env
from plugrl_async.envs.family import refuse_games
from plugrl_async.envs.wrappers import AsGymnasium
from plugrl_async.errors import ConfigError

_MOST_TASKS = 128


class _Recovered(AsGymnasium):
    @property
    def unwrapped(self) -> Any:
        return self  # `gymnasium.make` puts the spec there


def make(
    family: str, options: dict[str, Any], render_mode: str | None = None, task: str | None = None
) -> Any:
    configured = configure_family(family, options)
    refuse_games(configured, "recover_environment")
    spots = [Spot(i, _MOST_TASKS, i, render=render_mode is not None) for i in range(_MOST_TASKS)]
    by_task = {str(configured.task(spot)) or family: spot for spot in reversed(spots)}
    if task is None and len(by_task) == 1:
        (task,) = by_task
    if task not in by_task:
        raise ConfigError(
            f"This dataset's env has the tasks {sorted(by_task)}. Name one, as in "
            f"recover_environment(task={min(by_task)!r})."
        )
    spot = by_task[task]
    if not spot.index:
        spot = Spot(render=spot.render)  # an env that stands alone
    return _Recovered(build_env(configured, spot, configured.max_episode_steps, None))
