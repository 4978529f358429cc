"""What the earlier attempts of a run have done, from its folder."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plugrl_async.errors import ConfigError
from plugrl_async.recording.files import FORMAT_VERSION


@dataclass
class Earlier:
    config: dict[str, Any]  # of the last attempt
    summary: dict[str, Any]  # of all together, as last written; empty if it never was

    @classmethod
    def read(cls, folder: Path) -> "Earlier | None":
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

    @property
    def attempt(self) -> int:
        return self.config.get("attempt", 0)

    @property
    def was_killed(self) -> bool:
        return "reason" not in self.summary or self.summary.get("attempt", 0) != self.attempt

    @property
    def next_seed(self) -> int:
        """The first that no attempt has had."""
        options = self.config["options"]
        used = max(
            options["num_procs"] * options["num_envs"], len(self.summary.get("steps_by_env", ()))
        )
        return self.config.get("next_seed") or (options["runner"]["seed"] or 0) + used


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
