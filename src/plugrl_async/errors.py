"""Every error that the package raises on purpose."""

import multiprocessing

__all__ = [
    "CallTimeout",
    "ConfigError",
    "EnvError",
    "EnvHung",
    "InvalidAction",
    "NotReady",
    "PlugRLAsyncError",
    "ProtocolError",
    "ServerError",
    "StorageError",
    "WorkerDied",
    "WrongCount",
]


class PlugRLAsyncError(Exception):
    """The base class. The message names the cause and the cure."""


class ConfigError(PlugRLAsyncError, ValueError):
    """An argument or option cannot work."""


class InvalidAction(PlugRLAsyncError, ValueError):
    """Actions do not fit the action space. No env was stepped."""


class WrongCount(InvalidAction):
    """The number of actions or seeds differs from the number of envs."""


class NotReady(PlugRLAsyncError, RuntimeError):
    """The call came at the wrong time, such as a step before a reset. Nothing changed."""


class CallTimeout(PlugRLAsyncError, TimeoutError, multiprocessing.TimeoutError):
    """A call ran out of time. The work that it started goes on."""


class EnvError(PlugRLAsyncError, RuntimeError):
    """An env failed. `env_ids` names it, and if it raised, `__cause__` is its exception."""

    def __init__(self, message: str, env_ids: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.env_ids = env_ids


class WorkerDied(EnvError, EOFError):
    """A worker process or remote host went away."""


class EnvHung(EnvError):
    """An env overran its time limit."""


class ProtocolError(PlugRLAsyncError):
    """A message broke the wire protocol."""


class ServerError(PlugRLAsyncError):
    """A server could not be reached, or reported a fatal error."""


class StorageError(PlugRLAsyncError):
    """A dataset or run folder cannot be written, or is damaged."""
