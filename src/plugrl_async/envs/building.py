"""Build one env of a family."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.wrappers import TimeLimit

from plugrl_async.envs.family import Family, Spot, wrappers_of
from plugrl_async.envs.wrappers import AsGymnasium, Proxy, StepLimit

Wrappers = Sequence[Callable[[Any], Any]]
_TASK = "plugrl_async_task"


def family_factory(
    family: Family, spot: Spot, limit: int | None, lock: Path | None, wrappers: Wrappers = ()
) -> Callable[[], Any]:
    """A function that builds the env, and that says the env's task."""
    return with_task(partial(build_env, family, spot, limit, lock, wrappers), family.task(spot))


def with_task(factory: "partial[Any]", task: object) -> Callable[[], Any]:
    vars(factory)[_TASK] = str(task)
    return factory


def task_of(factory: Callable[[], Any]) -> str | None:
    return vars(factory).get(_TASK) if isinstance(factory, partial) else None


def build_env(
    family: Family, spot: Spot, limit: int | None, lock: Path | None, wrappers: Wrappers = ()
) -> Any:
    if lock is None:
        env = family.make(spot)
    else:
        from filelock import FileLock

        with FileLock(lock):
            env = family.make(spot)
    if limit is not None and hasattr(type(env), "limit_steps"):
        # A wrapper would prevent the worker from stepping this env together with others.
        env.limit_steps(limit)
    elif limit is not None:
        _replace_time_limits(env, limit)
        env = StepLimit(env, limit)
    wrappers = [*wrappers_of(family), *wrappers]
    if wrappers and not isinstance(env, gymnasium.Env):
        env = AsGymnasium(env)
    return wrap(env, wrappers)


def _replace_time_limits(env: Any, limit: int) -> None:
    """The limit of an env's id must not end an episode sooner than the one that was asked for."""
    while env is not None:
        if isinstance(env, TimeLimit):
            env._max_episode_steps = limit  # noqa: SLF001
        elif not isinstance(env, Proxy):
            # This wrapper may repeat actions, so a limit beneath it counts other steps than ours.
            # It is lifted, and only our own limit on the outside holds.
            limit = sys.maxsize
        env = getattr(env, "__dict__", {}).get("env")


def wrap(env: Any, wrappers: Wrappers) -> Any:
    for wrapper in wrappers:
        env = wrapper(env)
    return env
