"""Say which env a run has, and refuse to mix another's episodes or counts with it."""

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, asdict, fields
from pathlib import Path, PurePath
from typing import Any

from plugrl_async._base.flags import read_keywords
from plugrl_async.envs.gym import Classic
from plugrl_async.envs.mujoco.family import MuJoCo
from plugrl_async.envs.mujoco.ranges import read_ranges
from plugrl_async.errors import ConfigError
from plugrl_async.recording.files import plain
from plugrl_async.runner.options import EnvOptions

_WHERE_IT_LISTENS = ("host", "port", "max_message_kb")  # of socket-v1, whose env stays the same


def env_options(options: EnvOptions) -> dict[str, Any]:
    """All that says which env a run has, as JSON data."""
    limit = options.runner.max_episode_steps or options.env.max_episode_steps
    return plain(asdict(options.env) | {"max_episode_steps": limit})


def env_changes(
    options: EnvOptions, family: str, old_family: str, old: Mapping[str, Any]
) -> list[str]:
    """How this run's env differs from one that had these `env_options`."""
    if family.lower() != old_family.lower():
        return [f"the family was {old_family} and is {family}"]
    new, changes = env_options(options), []
    for option in fields(options.env):
        name = option.name
        # An option that the family has gained since is taken to have had its default.
        was = old.get(name, new[name] if option.default is MISSING else plain(option.default))
        if family.lower() == "socket-v1" and name in _WHERE_IT_LISTENS:
            continue
        if _meaning(options, name, was) != _meaning(options, name, new[name]):
            changes.append(f"--env.{name.replace('_', '-')} was {was} and is {new[name]}")
    return changes


def _meaning(options: EnvOptions, name: str, value: Any) -> Any:
    """The same for the ways in which one value can be spelled."""
    if isinstance(options.env, MuJoCo) and name == "randomize":
        return read_ranges(value)
    if isinstance(options.env, Classic) and name == "kwargs":
        return plain(read_keywords(value, "--env.kwargs"))
    if isinstance(options.env, Classic) and name == "factory" and value:
        where, _, function = value.rpartition(":")
        return PurePath(where).stem if where.endswith(".py") else where, function
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def check_dataset_runs(
    options: EnvOptions, family: str, folder: Path, runs: Sequence[Mapping[str, Any]]
) -> None:
    """Raise unless one of the runs that have written to a dataset had this env."""
    runs = [run for run in runs if run["steps"]] or runs
    setups = [setup for run in runs for setup in run["setups"]]
    changes = [env_changes(options, family, setup["family"], setup["env"]) for setup in setups]
    if changes and all(changes):
        raise ConfigError(
            f"{folder} holds episodes of another env: {'; '.join(changes[-1])}. Name another "
            "folder with --dataset."
        )
