"""What the earlier attempts of a run have done, from its folder."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plugrl_async.errors import ConfigError
from plugrl_async.recording.files import FORMAT_VERSION
from plugrl_async.recording.run_folder import SERVER_CONFIG
from plugrl_async.runner.base import Runner
from plugrl_async.runner.same_env import env_changes


@dataclass
class PreviousAttempts:
    config: dict[str, Any]  # of the last attempt
    summary: dict[str, Any]  # of all together, as last written; empty if it never was

    @classmethod
    def read(cls, folder: Path) -> "PreviousAttempts | None":
        try:
            config = json.loads((folder / "client_config.json").read_bytes())
            newer = config["format_version"] > FORMAT_VERSION
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            raise ConfigError(
                f"{folder / 'client_config.json'} is damaged, so the run cannot be resumed. Name "
                "another with --exp-name."
            ) from None
        if newer:
            raise ConfigError(f"{folder} was written by a newer plugrl-async. Upgrade to resume.")
        summary: dict[str, Any] = {}
        with suppress(FileNotFoundError, ValueError):
            summary = json.loads((folder / "summary.json").read_bytes())
        # It may be left from another run of the same name.
        return cls(config, summary if config.get("run_id") in (None, summary.get("run_id")) else {})

    def check_resumable(self, runner: Runner, family: str, folder: Path) -> None:
        options = self.config["options"]
        if "server_host" not in options or "gif_fps" in options:  # which only eval has
            raise ConfigError(
                f"{folder} is the record of an evaluation or a custom runner, which cannot be "
                "resumed. Name another run with --exp-name."
            )
        limit = options["runner"]["max_episode_steps"] or options["env"].get("max_episode_steps")
        env = options["env"] | {"max_episode_steps": limit}
        if changes := env_changes(runner, family, self.config["family"], env):
            raise ConfigError(
                f"The run in {folder} has another env: {'; '.join(changes)}. Resume it with its "
                "own, or name another run with --exp-name."
            )

    @property
    def attempt(self) -> int:
        return self.config.get("attempt", 0)

    @property
    def was_killed(self) -> bool:
        return "reason" not in self.summary or self.summary.get("attempt", 0) != self.attempt

    @property
    def attempt_with_open_episodes(self) -> int:
        """An attempt that has made no step leaves them as it found them."""
        earlier = self.config.get("goes_on_from")
        has_stepped = self.summary.get("env_steps", 0) != self.config.get("steps_before")
        return self.attempt if has_stepped or earlier is None else earlier

    @property
    def next_seed(self) -> int:
        """The first that no attempt has had."""
        options = self.config["options"]
        used = max(
            options["num_procs"] * options["num_envs"], len(self.summary.get("steps_by_env", ()))
        )
        return self.config.get("next_seed") or (options["runner"]["seed"] or 0) + used


def holds_a_run(folder: Path) -> bool:
    """One that failed before its first step has left nothing to keep but its log."""
    try:
        previous = PreviousAttempts.read(folder)
    except ConfigError:
        return True
    if previous is None:
        names = "summary.json", "evaluation.json", SERVER_CONFIG
        return any((folder / name).exists() for name in names)
    summary = previous.summary
    return previous.was_killed or bool(summary.get("env_steps")) or not summary.get("error")


def differences(
    old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "--"
) -> Iterator[str]:
    """Options that only one side has come from another release or family, and are left out."""
    for key in [key for key in new if key in old and key != "resume"]:
        flag = prefix + key.replace("_", "-")
        if isinstance(old[key], dict) and isinstance(new[key], dict):
            yield from differences(old[key], new[key], f"{flag}.")
        elif old[key] != new[key]:
            yield f"{flag} was {old[key]} and is {new[key]}"
