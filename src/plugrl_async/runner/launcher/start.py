"""Decide how an attempt starts: with which seeds, and how much of the run's limits is left."""

import copy
import math
import secrets
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from loguru import logger

from plugrl_async import __version__
from plugrl_async.errors import ConfigError
from plugrl_async.recording.files import FORMAT_VERSION, plain
from plugrl_async.recording.storage import folder as datasets
from plugrl_async.recording.storage.seeds import claim_seeds
from plugrl_async.runner.base import Runner
from plugrl_async.runner.launcher.earlier import Earlier, differences
from plugrl_async.runner.messages import Attempt, env_options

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
        attempt = [self.config[key] for key in ("family", "run_id", "attempt")]
        return {"limits": self.limits, "seed": self.seed, "attempt": attempt}


def with_orders(runner: Runner, orders: dict[str, Any]) -> Runner:
    job = copy.copy(runner)
    vars(job).update(orders["limits"], _attempt=Attempt(*orders["attempt"]))
    job.runner = replace(runner.runner, seed=orders["seed"])
    return job


def plan_start(runner: Runner, family: str, folder: Path, world: int) -> Start:
    config = {"format_version": FORMAT_VERSION, "version": __version__, "family": family}
    config |= {"exp_name": folder.name, "options": plain(asdict(runner))}
    start = Start(config | {"run_id": secrets.token_hex(8), "attempt": 0}, seed=runner.runner.seed)
    stored = _read_dataset(runner, world)
    start.dataset_bytes = 1e6 * sum(part["dataset_size"] for part in stored)
    if runner._resumes() and (earlier := Earlier.read(folder)):
        _resume(start, runner, world, earlier, stored)
    if start.is_done:
        return start
    _warn_of_mixing(runner, family, stored)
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


def _read_dataset(runner: Runner, world: int) -> list[dict[str, Any]]:
    """The metadata of what is there already, after checking that this run may add to it."""
    if (folder := runner.dataset) is None:
        return []
    with datasets.writable(folder):
        datasets.make_folder(folder)
        parts = {path: datasets.read_metadata(path) for path in datasets.datasets_in(folder)}
        for path, metadata in parts.items():
            datasets.check_format(path, metadata, runner.dataset_format)
            if runner.dataset_format == "minari":
                datasets.lock_alone(path).release()  # now, rather than once the envs are built
    if runner.dataset_format == "minari" and world > 1 and folder in parts:
        raise ConfigError(
            f"{folder} is one process's dataset. Name another folder. In --dataset-format shards, "
            "any number of processes can add to one."
        )
    if datasets.breaks_listing(folder) and folder in parts:
        logger.warning(f"`minari list local` fails on {folder}. Rename it to {folder}-v0.")
    elif datasets.breaks_listing(folder):
        first = datasets.folder_to_write(folder, runner.dataset_format, 0, world)
        logger.info(f"Minari needs a version in a name, so it lists {datasets.dataset_id(first)}.")
    return list(parts.values())


def _warn_of_mixing(runner: Runner, family: str, stored: list[dict[str, Any]]) -> None:
    runs = [run for part in stored for run in part.get(datasets.RUNS_KEY, {}).values()]
    setups = [setup for run in runs if run["steps"] for setup in run["setups"]]
    ours = env_options(runner)
    changes = [
        [*differences(setup["env"], ours, "--env.")]
        if setup["family"] == family
        else [f"the family was {setup['family']} and is {family}"]
        for setup in setups
    ]
    if changes and all(changes):
        logger.warning(
            f"{runner.dataset} holds episodes of another env: {'; '.join(changes[-1])}. Each "
            "episode names its own, but recover_environment() gives the first."
        )
    elif not setups and any(part["total_steps"] for part in stored):
        logger.warning(f"{runner.dataset} does not say which env it holds. Is it this one?")


def _resume(
    start: Start, runner: Runner, world: int, earlier: Earlier, stored: list[dict[str, Any]]
) -> None:
    config, before = start.config, dict(earlier.summary)
    config["run_id"] = earlier.config.get("run_id") or config["run_id"]
    config["attempt"] = earlier.attempt + 1
    changes = [*differences(earlier.config["options"], config["options"])]
    if earlier.config["family"] != config["family"]:
        changes.insert(0, f"the family was {earlier.config['family']} and is {config['family']}")
    if changes:
        logger.warning(f"Options have changed since the last attempt: {'; '.join(changes)}.")
    done = {key: before.get(key, 0) for key in ("env_steps", "episodes", "seconds")}
    message, unsaved = f"Attempt {config['attempt']} resumes the run.", 0
    # The dataset knows better than the summary, which counts episodes that were still open too.
    config["stored_elsewhere"] = base = _stored_elsewhere(earlier, config)
    if runner.dataset is not None:
        runs = [part.get(datasets.RUNS_KEY, {}).get(config["run_id"], {}) for part in stored]
        saved = {key: base[key] + sum(run.get(key, 0) for run in runs) for key in datasets.COUNTS}
        done |= {"env_steps": saved["steps"], "episodes": saved["whole_episodes"]}
        before |= {"saved_episodes": saved["episodes"], "saved_steps": saved["steps"]}
        if earlier.was_killed or before.get("error") or not runner.exact_episodes:
            unsaved = max(0, before.get("env_steps", 0) - done["env_steps"])
            before |= done
    if earlier.was_killed:
        message += " The one before was killed, so its last steps may not have reached the server."
    if unsaved:
        message += f" At least {unsaved:,} steps were not stored, and no longer count."
    start.event = {"kind": "resume", "message": message, "after_kill": earlier.was_killed}
    start.event["unsaved_steps"], start.before = unsaved, before
    if start.seed is not None:
        start.seed = max(start.seed, earlier.next_seed)
    config["next_seed"] = earlier.next_seed
    _lower_limits(start, runner, world, done)


def _stored_elsewhere(earlier: Earlier, config: dict[str, Any]) -> dict[str, int]:
    """What the run has done that this dataset does not count for it."""
    same = earlier.config["options"]["dataset"] == config["options"]["dataset"]
    if same and "run_id" in earlier.config:
        return earlier.config.get("stored_elsewhere") or dict.fromkeys(datasets.COUNTS, 0)
    count = earlier.summary.get
    steps = count("saved_steps" if same else "env_steps", 0)
    return {
        "episodes": count("saved_episodes", 0),
        "whole_episodes": count("episodes", 0),
        "steps": steps,
    }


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
