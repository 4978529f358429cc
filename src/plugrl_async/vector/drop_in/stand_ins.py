"""Stand-ins for the process and the pipe that Gymnasium and SB3 keep for each env."""

import os
import signal
from collections import deque
from collections.abc import Callable
from typing import Any

from plugrl_async._base.processes import Helper
from plugrl_async.errors import ConfigError, NotReady


class EnvProcess:
    """The process that hosts an env, which its neighbours share."""

    daemon = True

    def __init__(self, name: str, helper: Helper | None) -> None:
        self.name, self._helper = name, helper
        self.pid = self.ident = os.getpid() if helper is None else helper.pid

    @property
    def exitcode(self) -> int | None:
        return self._own().exit_code()

    def is_alive(self) -> bool:
        return self._helper is not None and self.exitcode is None

    def join(self, timeout: float | None = None) -> None:
        while self._own().exit_code(1.0 if timeout is None else timeout) is None:
            if timeout is not None:
                return

    def kill(self) -> None:
        self._own().signal(getattr(signal, "SIGKILL", signal.SIGTERM))

    terminate = kill  # a worker leaves SIGTERM to its parent

    def _own(self) -> Helper:
        if self._helper is None:
            raise ConfigError("These envs run in your own process. Use backend='process'.")
        return self._helper


class EnvPipe:
    """Carries the commands that use one env's attributes. Each runs as it is sent."""

    def __init__(self, commands: dict[str, Callable[[Any], Any]]) -> None:
        self._commands, self._replies = commands, deque[Any]()

    def send(self, message: tuple[str, Any]) -> None:
        name, data = message
        if name not in self._commands:
            raise ConfigError(
                f"An env's pipe takes {', '.join(self._commands)}, not {name!r}. To step single "
                "envs use send() and recv(), and to reset them options={'reset_mask': mask}."
            )
        self._replies.append(self._commands[name](data))

    def poll(self, timeout: float | None = 0.0) -> bool:
        return bool(self._replies)

    def recv(self) -> Any:
        if not self._replies:
            raise NotReady("recv() came without send().")
        return self._replies.popleft()

    def close(self) -> None:
        self._replies.clear()
