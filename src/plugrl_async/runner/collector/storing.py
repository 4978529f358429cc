"""Open a collector's dataset, and say in it where its episodes come from."""

import platform
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import metadata
from typing import Any

from gymnasium.envs.registration import EnvSpec

from plugrl_async import __version__
from plugrl_async.datasets.episodes import RowLayout
from plugrl_async.datasets.folder import Origin, folder_to_write, format_for, policy_folder
from plugrl_async.datasets.formats import open_writer
from plugrl_async.datasets.recorder import DatasetTap
from plugrl_async.datasets.writer import Writer
from plugrl_async.envs.gym import Classic
from plugrl_async.recording.files import as_text, plain
from plugrl_async.recording.stats import Stats
from plugrl_async.runner.base import Runner
from plugrl_async.runner.messages import Place, share_of
from plugrl_async.runner.same_env import check_dataset_runs, env_options
from plugrl_async.vector.source import Source

_PACKAGES = ("gymnasium", "numpy", "ale-py", "mujoco", "gymnasium-robotics", "robosuite")
_PACKAGES_OF_GAMES = ("pettingzoo", "mpe2")


def start_dataset(
    runner: Runner,
    place: Place,
    pool: Source,
    stats: Stats,
    evaluating: bool,
    game_policy: str | None = None,
    about_agent: Callable[[int], dict[str, Any]] | None = None,
) -> tuple[DatasetTap, Writer]:
    """The last two are for the agents of games. The policy is named if there are several."""
    layout = RowLayout(pool.table.tree, pool.actions, runner.dataset_infos)
    folder, attempt, name = runner.dataset, runner._attempt, as_text(place.folder.name)
    assert folder is not None
    kind = format_for(folder, runner.dataset_format)
    folder = folder_to_write(policy_folder(folder, game_policy), kind, place.rank, place.world)
    setup = {"run": name, "family": attempt.family, "env": env_options(runner)}
    policy = runner._policy()
    setup |= {"policy": policy, "versions": _versions(about_agent is not None)}
    about = {"env_spec": _env_spec(runner), "algorithm_name": as_text(policy["name"])}
    check = partial(check_dataset_runs, runner, attempt.family, folder)
    origin = Origin(attempt.run_id, plain(setup), about, None, attempt.dataset_id, check)
    writer = open_writer(kind, folder, layout, origin)
    assert pool.table.tasks is not None
    exactly = None
    if runner.exact_episodes and runner.num_episodes is not None:
        exactly = share_of(runner.num_episodes, place.rank, place.world)
    return DatasetTap(
        writer,
        pool,
        stats,
        [as_text(task) or attempt.family for task in pool.table.tasks],
        (name, attempt.number, place.rank),
        exactly,
        (lambda info: info.get("evaluated", {}).get("seed")) if evaluating else None,
        place.first_env,
        about_agent,
    ), writer


def _versions(is_game: bool) -> dict[str, str]:
    versions = {"plugrl-async": __version__, "python": platform.python_version()}
    for package in _PACKAGES + _PACKAGES_OF_GAMES * is_game:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions | {"platform": sys.platform}


def _env_spec(runner: Runner) -> str:
    """Gymnasium's own where it makes the same env, so that a reader need not have this package."""
    options, family = env_options(runner), runner.env
    if isinstance(family, Classic) and (spec := family.plain_spec()):
        limit = options["max_episode_steps"] or spec.max_episode_steps
        with suppress(TypeError, ValueError):  # it holds a function
            return replace(spec, max_episode_steps=limit).to_json()
    name = re.sub(r"[^\w.-]", "_", family.wire_text().rpartition("/")[2], flags=re.ASCII)
    return EnvSpec(
        name or runner._attempt.family,
        "plugrl_async.envs.recovering:make",
        disable_env_checker=True,
        kwargs={"family": runner._attempt.family, "options": options},
    ).to_json()
