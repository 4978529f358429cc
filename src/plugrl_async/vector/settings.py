"""What the parent tells every worker about the run."""

from dataclasses import dataclass

from gymnasium.vector import AutoresetMode


@dataclass(frozen=True)
class Settings:
    mode: AutoresetMode
    skipping: bool
    handover: bool | None
    restart: bool
    own_process: bool
