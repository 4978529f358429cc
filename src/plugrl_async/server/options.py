"""The policy server's settings."""

from dataclasses import dataclass
from pathlib import Path

from plugrl_async.errors import ConfigError


@dataclass(kw_only=True)
class PolicyOptions:
    policy: str | None = None
    """module:callable that maps a PolicyRequest to actions. Default: random actions."""
    hook: str | None = None
    """module:callable that receives completed Transitions."""
    action_horizon: int = 1
    """Steps in each action chunk."""
    inference_ms: float = 0.0
    """Simulated inference time per batch."""
    inference_ms_per_row: float = 0.0
    """Simulated inference time per row."""

    def check_policy(self) -> None:
        if self.action_horizon < 1:
            raise ConfigError(f"--action-horizon must be 1 or more, not {self.action_horizon}.")
        if not (self.inference_ms >= 0 and self.inference_ms_per_row >= 0):
            raise ConfigError("The simulated inference time must be 0 or more.")


@dataclass(kw_only=True)
class ServerOptions(PolicyOptions):
    """Serve a policy over the PlugRL protocol."""

    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = 8000
    """0 picks a free one."""
    action_dim: int | None = None
    """For clients that do not state their action space: random floats of this size."""
    discrete_actions: int | None = None
    """For clients that do not state their action space: random ints below this."""
    seed: int | None = None
    """Seed of the random policy."""
    feedback_timeout: float = 60.0
    """Seconds from an action to its feedback before the client is closed."""
    ping_timeout: float = 300.0
    """Seconds without an answer to a ping before a client counts as frozen."""
    max_message_mb: float = 256.0
    """A larger message closes its client with code 1009 (MiB)."""
    tls_cert: Path | None = None
    """PEM certificate chain, to serve wss://."""
    tls_key: Path | None = None
    """Its private key, unless the certificate file holds it."""
