"""Build one env of a family."""

from pathlib import Path
from typing import Any

from filelock import FileLock

from plugrl_async.envs.family import Family, Spot
from plugrl_async.envs.wrappers import StepLimit


def build_env(family: Family, spot: Spot, limit: int | None, lock: Path | None) -> Any:
    if lock is None:
        env = family.make(spot)
    else:
        with FileLock(lock):
            env = family.make(spot)
    return env if limit is None else StepLimit(env, limit)
