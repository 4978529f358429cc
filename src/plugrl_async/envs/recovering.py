"""Rebuild a dataset's env. Stored datasets name `make` in their `env_spec`, so it cannot move."""

from typing import Any

from plugrl_async.envs import Spot, configure_family
from plugrl_async.envs.building import build_env
from plugrl_async.envs.wrappers import AsGymnasium


class _Recovered(AsGymnasium):
    @property
    def unwrapped(self) -> Any:
        return self  # `gymnasium.make` puts the spec there


def make(family: str, options: dict[str, Any], render_mode: str | None = None) -> Any:
    configured, spot = configure_family(family, options), Spot(render=render_mode is not None)
    return _Recovered(build_env(configured, spot, configured.max_episode_steps, None))
