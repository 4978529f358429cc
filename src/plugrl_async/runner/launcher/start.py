"""Decide how an attempt starts: with which seeds, and how much of the run's limits is left."""

import copy
import math
import secrets
import shutil
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from loguru import logger

from plugrl_async import __version__
from plugrl_async.datasets import folder as datasets
from plugrl_async.datasets.seeds import claim_seeds
from plugrl_async.errors import ConfigError
from plugrl_async.recording.files import FORMAT_VERSION, plain
from plugrl_async.runner.base import Runner
from plugrl_async.runner.launcher.previous_attempts import PreviousAttempts, differences
from plugrl_async.runner.messages import Attempt, open_episodes_folder
from plugrl_async.runner.same_env import check_dataset_runs

_RAY_LIVES = 1000  # a process that Ray starts again takes the next seeds


@dataclass
class Start:
    config: dict[str, Any]
    before: dict[str, Any] = field(default_factory=dict)  # the summary of the earlier attempts
    limits: dict[str, Any] = field(default_factory=dict)  # what is left of each, for a process
    seed: int | None = None
    dataset_bytes: float = 0.0
    event: dict[str, Any] | None = None  # that tells of the resumption

    @property
    def is_done(self) -> bool:
        return any(left <= 0 for left in self.limits.values())

    def orders(self) -> dict[str, Any]:
        """As JSON data, for `with_orders` in any process."""
        keys = "family", "run_id", "attempt", "dataset_id", "goes_on_from"
        attempt = [self.config[key] for key in keys]
        return {"limits": self.limits, "seed": self.seed, "attempt": attempt}


def with_orders(runner: Runner, orders: dict[str, Any]) -> Runner:
    job = copy.copy(runner)
    vars(job).update(orders["limits"], _attempt=Attempt(*orders["attempt"]))
    job.runner = replace(runner.runner, seed=orders["seed"])
    return job


def plan_start(runner: Runner, family: str, folder: Path, world: int) -> Start:
    config = {"format_version": FORMAT_VERSION, "version": __version__, "family": family}
    config |= {"exp_name": folder.name, "options": plain(asdict(runner))}
    config |= {"run_id": secrets.token_hex(8), "attempt": 0, "goes_on_from": None}
    start = Start(config, seed=runner.runner.seed)
    previous = PreviousAttempts.read(folder) if runner._resumes() else None
    if previous is not None:
        previous.check_resumable(runner, family, folder)
    stored = _read_dataset(runner, family, world)
    start.dataset_bytes = 1e6 * sum(part["dataset_size"] for part in stored)
    known_id = stored and stored[0].get(datasets.ID_KEY)
    start.config["dataset_id"] = runner.dataset and (known_id or datasets.new_id())
    if previous is not None:
        _resume(start, runner, world, previous, stored)
    if start.is_done:
        return start
    _delete_open_episodes(folder, but=start.config["goes_on_from"])
    if start.seed is not None and not runner._has_fixed_seeds():
        count = world * runner.num_envs * (_RAY_LIVES if runner.launcher == "ray" else 1)
        if runner.dataset is not None:
            with datasets.writable(runner.dataset):
                steps = sum(part["total_steps"] for part in stored)
                start.seed = claim_seeds(runner.dataset, start.seed, count, steps)
        if start.seed != runner.runner.seed:
            logger.info(f"Seeds start at {start.seed}, as earlier ones have been used.")
        start.config["next_seed"] = start.seed + count
    return start


def _delete_open_episodes(folder: Path, but: int | None) -> None:
    kept = open_episodes_folder(folder, but or 0)
    for old in kept.parent.glob("*"):
        if but is None or old != kept:
            shutil.rmtree(old, ignore_errors=True)


def _read_dataset(runner: Runner, family: str, world: int) -> list[dict[str, Any]]:
    """The metadata of what is there already, after checking that this run may add to it."""
    if (folder := runner.dataset) is None:
        return []
    from plugrl_async.datasets.formats import prepare_to_append  # which needs the extra

    with datasets.writable(folder):
        datasets.make_folder(folder)
        kind = datasets.format_for(folder, runner.dataset_format)
        found = datasets.datasets_of_all_policies(folder)
        parts = {path: prepare_to_append(path, kind) for path in found}
    whole = {folder, *datasets.policy_folders(folder).values()}
    if kind == "minari" and world > 1 and whole & parts.keys():
        raise ConfigError(
            f"{folder} is one process's dataset. Name another folder. In the shards format, any "
            "number of processes can add to one."
        )
    runs = [run for part in parts.values() for run in part.get(datasets.RUNS_KEY, {}).values()]
    check_dataset_runs(runner, family, folder, [run for run in runs if run["steps"]])
    if not runs and any(part["total_steps"] for part in parts.values()):
        logger.info(f"{folder} is too old to name its env, so only its spaces can be compared.")
    if datasets.breaks_listing(folder) and folder in parts:
        logger.warning(f"`minari list local` fails on {folder}. Rename it to {folder}-v0.")
    elif datasets.breaks_listing(folder):
        first = datasets.folder_to_write(folder, kind, 0, world)
        logger.info(f"Minari needs a version in a name, so it lists {datasets.dataset_id(first)}.")
    return list(parts.values())


def _resume(
    start: Start,
    runner: Runner,
    world: int,
    previous: PreviousAttempts,
    stored: list[dict[str, Any]],
) -> None:
    config, before = start.config, dict(previous.summary)
    config["run_id"] = previous.config.get("run_id") or config["run_id"]
    config["attempt"] = previous.attempt + 1
    changes = [*differences(previous.config["options"], config["options"])]
    if changes:
        logger.warning(f"Options have changed since the last attempt: {'; '.join(changes)}.")
    done = {key: before.get(key, 0) for key in ("env_steps", "episodes", "seconds")}
    message, unsaved = f"Attempt {config['attempt']} resumes the run.", 0
    # The dataset knows better than the summary, which counts episodes that were still open too.
    runs = [part.get(datasets.RUNS_KEY, {}).get(config["run_id"], {}) for part in stored]
    here = {key: sum(run.get(key, 0) for run in runs) for key in datasets.COUNTS}
    is_same = _is_same_dataset(previous.config, config, stored)
    config["stored_elsewhere"] = base = _stored_elsewhere(previous, is_same, here)
    if runner.dataset is not None:
        saved = {key: base[key] + here[key] for key in datasets.COUNTS}
        if not runner.env._has_several_agents:  # whose dataset counts agents, and its limits games
            done |= {"env_steps": saved["steps"], "episodes": saved["whole_episodes"]}
        before |= {"saved_episodes": saved["episodes"], "saved_steps": saved["steps"]}
        if previous.was_killed or before.get("error") or not runner.exact_episodes:
            unsaved = max(0, before.get("env_steps", 0) - done["env_steps"])
            before |= done
    if previous.was_killed:
        message += " The one before was killed, so its last steps may not have reached the server."
    if unsaved:
        message += f" At least {unsaved:,} steps were not stored, and no longer count."
    if previous.was_killed or unsaved or runner.env._has_several_agents:
        message += " Every env begins a new episode."
    elif runner.dataset is not None and not is_same:
        message += " Every env begins a new episode, as this dataset lacks the start of its last."
    else:
        config["goes_on_from"] = previous.attempt_with_open_episodes
    config["steps_before"] = before.get("env_steps", 0)
    start.event = {"kind": "resume", "message": message, "after_kill": previous.was_killed}
    start.event["unsaved_steps"], start.before = unsaved, before
    if start.seed is not None:
        start.seed = max(start.seed, previous.next_seed)
    config["next_seed"] = previous.next_seed
    _lower_limits(start, runner, world, done)


def _is_same_dataset(old: dict[str, Any], new: dict[str, Any], stored: list[Any]) -> bool:
    """Whether this attempt has the dataset of the last one, wherever that lies now."""
    paths = old["options"]["dataset"], new["options"]["dataset"]
    if not all(paths):
        return False
    if old.get("dataset_id") and stored:
        return old["dataset_id"] == new["dataset_id"]
    # An older run folder names no id, and a dataset that was deleted has none.
    has_the_run = any(new["run_id"] in part.get(datasets.RUNS_KEY, {}) for part in stored)
    return has_the_run or Path(paths[0]).resolve() == Path(paths[1]).resolve()


def _stored_elsewhere(
    previous: PreviousAttempts, is_same: bool, here: dict[str, int]
) -> dict[str, int]:
    """What the run has done that this dataset, which counts `here` for it, does not."""
    if is_same and "run_id" in previous.config:
        return previous.config.get("stored_elsewhere") or dict.fromkeys(datasets.COUNTS, 0)
    count = previous.summary.get
    done = {
        "episodes": count("saved_episodes", 0),
        "whole_episodes": count("episodes", 0),
        "steps": count("saved_steps" if is_same else "env_steps", 0),
    }
    return {key: max(0, done[key] - here[key]) for key in datasets.COUNTS}


def _lower_limits(start: Start, runner: Runner, world: int, done: dict[str, Any]) -> None:
    if runner.num_steps is not None:
        start.limits["num_steps"] = math.ceil(runner.num_steps - done["env_steps"] / world)
    if runner.num_episodes is not None:
        sharing = 1 if runner.exact_episodes else world
        start.limits["num_episodes"] = math.ceil(runner.num_episodes - done["episodes"] / sharing)
    if runner.duration is not None:
        # A run ends a moment after its last step, so its steps span a little less than its time.
        finished = (
            start.before.get("reason") == "finished" and done["seconds"] > runner.duration - 1
        )
        start.limits["duration"] = 0 if finished else runner.duration - done["seconds"]
