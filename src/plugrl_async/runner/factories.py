"""Turn options into env factories and engine arguments."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from plugrl_async.envs.building import build_env
from plugrl_async.envs.family import Spot, wrappers_of
from plugrl_async.runner.options import EngineOptions

_PASSED_ON = (
    *("skip", "max_lag", "backend", "max_restarts", "step_timeout", "reset_timeout"),
    *("start_timeout", "recycle_episodes", "recycle_memory_mb"),
)


def spots(options: EngineOptions, rank: int = 0, world: int = 1) -> list[Spot]:
    count, told = options.num_envs, options.runner.pass_proc_id
    options.env.check_env_count(world * count)
    process = (rank, world) if told else (None, None)
    return [Spot(rank * count + i, world * count, i, *process) for i in range(count)]


def factory(options: EngineOptions, spot: Spot, lock: Path | None = None) -> Callable[[], Any]:
    limit = options.runner.max_episode_steps or options.env.max_episode_steps
    locking = options.runner.use_env_lock
    return partial(build_env, options.env, spot, limit, lock if locking else None)


def check_arguments(options: EngineOptions) -> dict[str, Any]:
    """The engine's arguments for the trials of `check`."""
    timeouts = {name: getattr(options, name) for name in _PASSED_ON if name.endswith("_timeout")}
    return timeouts | {"context": options.runner.start_method, "autoreset_mode": "SameStep"}


def engine_arguments(options: EngineOptions, cores: int | None = None) -> dict[str, Any]:
    arguments = {name: getattr(options, name) for name in _PASSED_ON}
    arguments["on_error"] = "raise" if options.on_error == "raise" else "restart"
    arguments |= {"context": options.runner.start_method, "_cores": cores}
    arguments |= options.env.engine_options(options.num_envs)
    if wrappers_of(options.env):
        arguments.pop("handover", None)  # a wrapper may wait where the env never does
    if options.num_workers is not None:
        arguments["num_workers"] = options.num_workers
    if options.handover != "auto":
        arguments["handover"] = options.handover == "on"
    return arguments
