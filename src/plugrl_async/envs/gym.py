"""Families made of registered Gymnasium ids, or of a user's factory."""

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from plugrl_async._base.flags import read_keywords
from plugrl_async._base.loading import load_callable, require, search_here
from plugrl_async._base.rendering import render_headless
from plugrl_async.envs.family import Family, Spot, tame_mujoco_warnings, unknown
from plugrl_async.errors import ConfigError

if TYPE_CHECKING:
    from gymnasium.envs.registration import EnvSpec


def find_spec(name: str) -> "EnvSpec":
    """Look an id up as `gym.make` would, without making the env."""
    import gymnasium

    module, _, env_id = name.rpartition(":")
    if module:
        search_here()
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise ConfigError(f"The module of {name!r} cannot be imported: {error}.") from None
    elif env_id not in gymnasium.registry and ("ALE/" in name or "NoFrameskip" in name):
        require("atari", "ale_py")
        importlib.import_module("ale_py")
    versions = [
        s for s in gymnasium.registry.values() if env_id in (s.id, s.id.rpartition("-v")[0])
    ]
    if not versions:
        raise unknown("Gymnasium env", env_id, gymnasium.registry)
    return max(versions, key=lambda spec: spec.version or 0)


def make_gym(
    name: str, render: bool, wrapper: Callable[[Any], Any] | None = None, /, **kwargs: Any
) -> Any:
    import gymnasium

    render_headless()
    spec = find_spec(name)
    if _uses_mujoco(spec):
        tame_mujoco_warnings()
    if render:
        kwargs["render_mode"] = "rgb_array"
    env = gymnasium.make(spec.id, **kwargs)
    if wrapper is not None:
        env = wrapper(env)
    if render:
        from plugrl_async.envs.wrappers import OwnContext

        return OwnContext(env)
    return env


def _uses_mujoco(spec: Any) -> bool:
    return any(word in str(spec.entry_point) for word in ("envs.mujoco", "gymnasium_robotics"))


@dataclass(kw_only=True)
class Classic(Family):
    """Gymnasium's classic control tasks."""

    name: str = "CartPole-v1"
    """The Gymnasium id."""
    render: bool = False
    """Send a rendered frame as the image `env`."""
    kwargs: tuple[str, ...] = ()
    """Arguments for the env: words such as g=9.8, or a JSON object."""

    def _keywords(self) -> dict[str, Any]:
        return read_keywords(self.kwargs, "--env.kwargs")

    def plain_spec(self) -> "EnvSpec | None":
        """With which Gymnasium alone makes this env, if it can. Not for other families."""
        if self.render or self.wrappers or getattr(self, "factory", None):
            return None
        spec, keywords = find_spec(self.name), self._keywords()
        limit = keywords.pop("max_episode_steps", spec.max_episode_steps)
        return replace(spec, kwargs=spec.kwargs | keywords, max_episode_steps=limit)

    def check(self) -> None:
        self._keywords()
        spec = find_spec(self.name)
        if _uses_mujoco(spec):
            require("mujoco", "mujoco")
        elif self.render and "classic_control" in str(spec.entry_point):
            require("classic", "pygame")

    def make(self, spot: Spot) -> Any:
        from plugrl_async.envs.wrappers import WithFrame

        env = self._make(spot)
        return WithFrame(env) if self.render else env

    def _make(self, spot: Spot) -> Any:
        return make_gym(self.name, self.render or spot.render, **self._keywords())


@dataclass(kw_only=True)
class AnyGym(Classic):
    """Any registered Gymnasium id, or your own factory."""

    name: str = ""
    """The Gymnasium id. module:ID imports the module first."""
    factory: str | None = None
    """module:callable or file.py:callable that returns an env. It may take `spot`."""

    def check(self) -> None:
        if self.factory is not None:
            self._keywords()
            load_callable(self.factory)
        elif not self.name:
            raise ConfigError("gym-v1 needs --env.name ID or --env.factory module:callable.")
        else:
            super().check()

    def _code_by_name(self) -> list[Callable[..., Any]]:
        return super()._code_by_name() + ([load_callable(self.factory)] if self.factory else [])

    def wire_text(self) -> str:
        return self.name or self.factory or ""

    def _make(self, spot: Spot) -> Any:
        if self.factory is None:
            return super()._make(spot)
        factory = load_callable(self.factory)
        try:
            takes_spot = "spot" in inspect.signature(factory).parameters
        except ValueError:  # a native class without a signature
            takes_spot = False
        return factory(**self._keywords() | ({"spot": spot} if takes_spot else {}))
