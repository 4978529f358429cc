"""Turn options into env factories and engine arguments."""

from collections.abc import Callable
from copy import copy
from pathlib import Path
from typing import Any

from plugrl_async.envs.building import family_factory
from plugrl_async.envs.family import Spot, suited_engine_options
from plugrl_async.runner.messages import Place
from plugrl_async.runner.options import EnvOptions
from plugrl_async.vector.options import OPTION_NAMES, TIMEOUTS


def spots(options: EnvOptions, rank: int = 0, world: int = 1) -> list[Spot]:
    count, told = options.num_envs, options.runner.pass_proc_id
    options.env.check_env_count(world * count)
    process = (rank, world) if told else (None, None)
    return [Spot(rank * count + i, world * count, i, *process) for i in range(count)]


def spots_at(options: EnvOptions, place: Place) -> list[Spot]:
    """Those of one collector, whose `options` count only its own envs."""
    if place.part is None:
        return spots(options, place.rank, place.world)
    whole = copy(options)
    whole.num_envs = place.part.total_envs
    return spots(whole)[place.first_env : place.first_env + options.num_envs]


def factory(options: EnvOptions, spot: Spot, lock: Path | None = None) -> Callable[[], Any]:
    limit = options.runner.max_episode_steps or options.env.max_episode_steps
    locking = options.runner.use_env_lock
    return family_factory(options.env, spot, limit, lock if locking else None)


def check_arguments(options: EnvOptions) -> dict[str, Any]:
    """The engine's arguments for the trials of `check`."""
    timeouts = {name: getattr(options, name) for name in TIMEOUTS}
    return timeouts | {"context": options.runner.start_method, "autoreset_mode": "SameStep"}


def engine_arguments(options: EnvOptions, cores: int | None = None) -> dict[str, Any]:
    """What the user has left open, the family may choose."""
    given = {name: getattr(options, name) for name in OPTION_NAMES}
    given["on_error"] = "raise" if options.on_error == "raise" else "restart"
    given["handover"] = {"auto": None, "on": True, "off": False}[options.handover]
    suited = suited_engine_options(options.env, options.num_envs)
    overruled = {
        name: given[name] for name in ("num_workers", "handover") if given[name] is not None
    }
    return given | {"context": options.runner.start_method, "_cores": cores} | suited | overruled
