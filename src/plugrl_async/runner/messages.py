"""What the launcher tells a collector at its start, and what the collector reports back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

Report = dict[str, Any]
"""JSON data: snapshot, events, logs, built, reached, memory; at the end also done, reason, error,
result and evaluated."""


@dataclass(frozen=True)
class Place:
    folder: Path
    rank: int = 0
    world: int = 1
    cores: int | None = None
    life: int = 0  # how often this rank has been started again
    alone: bool = False  # it cannot reach the launcher's services, and starts its own

    @property
    def env_lock(self) -> Path:
        return self.folder.resolve() / ".env-lock"
