"""The socket-v1 family."""

from dataclasses import dataclass
from typing import Any

from plugrl_async.envs.family import Family, Spot
from plugrl_async.errors import ConfigError


@dataclass(kw_only=True)
class Outside(Family):
    """Simulators in other programs that connect to us and speak RL-X's JSON over TCP."""

    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = 11111
    """Env i listens on this port plus i."""
    max_message_kb: int = 4096
    """A larger message from a simulator is a fault of its env (KiB)."""
    name: str = "socket"
    """The text sent with every row."""

    def check(self) -> None:
        if not 0 < self.port < 65536 or self.max_message_kb < 1:
            raise ConfigError("--env.port is from 1 to 65535, and --env.max-message-kb above 0.")

    def make(self, spot: Spot) -> Any:
        from plugrl_async.envs.outside.env import OutsideEnv

        return OutsideEnv(self.host, self.port + spot.index, self.max_message_kb * 1024)

    def engine_options(self, num_envs: int) -> dict[str, Any]:
        return {"num_workers": num_envs}  # all ports must listen at once, and workers only wait
