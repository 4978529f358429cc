"""The client's settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from plugrl_async.errors import ConfigError


@dataclass(kw_only=True)
class ClientOptions:
    pipeline: int = 2
    """Groups of envs that take turns: one is with the server while the others simulate."""
    batching: Literal["auto", "padded", "compact"] = "auto"
    """How skipped envs travel: as masked dummies, or not at all. auto pads if the server can."""
    min_batch: int = 1
    """The fewest rows in an infer. All processes' together must reach --mini-infer-batch-size."""
    forward_infos: bool = True
    """Send a plain PlugRL server the envs' own info keys, where they make arrays."""
    connect_timeout: float = 60.0
    """Seconds allowed for the first connection. Reconnects have no limit."""
    ping_timeout: float = 300.0
    """Seconds without an answer to a ping before the server counts as frozen."""
    stuck_timeout: float = 45.0
    """Seconds to wait for a group before sending what feedback is ready."""
    reconnect_on_server_stop: bool = False
    """When the server's run ends, wait for another instead of exiting."""
    tls_ca: Path | None = None
    """PEM file of the authority to trust for wss://, instead of the system's."""

    def check_client(self, num_envs: int) -> None:
        for name in ("pipeline", "min_batch", "connect_timeout", "ping_timeout", "stuck_timeout"):
            if not getattr(self, name) > 0:
                flag = name.replace("_", "-")
                raise ConfigError(f"--{flag} must be above 0, not {getattr(self, name)}.")
        if self.batching not in ("auto", "padded", "compact"):
            raise ConfigError(f"--batching is auto, padded or compact, not {self.batching!r}.")
        if self.min_batch > num_envs:
            raise ConfigError(
                f"--min-batch {self.min_batch} needs at least that many envs, not {num_envs}. "
                "A server counts the rows of all its connections, so divide its "
                "--mini-infer-batch-size by the number of processes."
            )
