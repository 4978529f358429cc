"""What the launcher tells a collector at its start, and what the collector reports back."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Report = dict[str, Any]
"""JSON data: snapshot, events, logs, built, reached, memory, disks, server, has_random_policy; at
the end also done, reason, error, result and evaluated."""

Check = Callable[[], dict[str, Any] | None]
"""Raises if a service has failed. Returns the embedded server's figures, if there are any."""


@dataclass(frozen=True)
class Attempt:
    """A run has more than one if it is resumed."""

    family: str
    run_id: str
    number: int
    dataset_id: str | None = None
    goes_on_from: int | None = None  # the attempt whose open episodes it continues


@dataclass(frozen=True)
class Part:
    """The envs of one collector, in a run that the launcher has split by itself.

    To its user, such a run is one process. So all its collectors have the rank 0.
    """

    first_env: int
    total_envs: int
    launcher_age: float  # seconds, when it made the split


@dataclass(frozen=True)
class Place:
    folder: Path
    rank: int = 0
    world: int = 1
    cores: int | None = None
    life: int = 0  # how often this rank has been started again
    alone: bool = False  # it starts its own services, and does not use the launcher's
    part: Part | None = None

    @property
    def first_env(self) -> int:
        """The number that its engine's env 0 has among the envs of its rank."""
        return 0 if self.part is None else self.part.first_env

    @property
    def env_lock(self) -> Path:
        return self.folder.resolve() / ".env-lock"


def open_episodes_folder(run_folder: Path, attempt: int) -> Path:
    return run_folder / "open_episodes" / f"attempt_{attempt:03d}"


def share_of(total: int, rank: int, ranks: int) -> int:
    return total // ranks + (rank < total % ranks)
