"""Build one env of a family."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gymnasium

from plugrl_async.envs.family import Family, Spot, wrappers_of
from plugrl_async.envs.wrappers import AsGymnasium, StepLimit

Wrappers = Sequence[Callable[[Any], Any]]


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
        env.limit_steps(limit)  # a wrapper would keep it from being stepped jointly
    elif limit is not None:
        env = StepLimit(env, limit)
    wrappers = [*wrappers_of(family), *wrappers]
    if wrappers and not isinstance(env, gymnasium.Env):
        env = AsGymnasium(env)
    return wrap(env, wrappers)


def wrap(env: Any, wrappers: Wrappers) -> Any:
    for wrapper in wrappers:
        env = wrapper(env)
    return env
