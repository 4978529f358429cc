"""`Agent`: what a user writes to act and learn behind the server, and what it is given."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

ACT_LOCKS: dict[int, threading.RLock] = {}
"""By the id of each agent that is being served. Kept apart, so that an agent can be pickled."""


@dataclass(frozen=True, slots=True)
class AgentRequest:
    """Envs of any connection that need an action."""

    observations: Any
    mask: np.ndarray  # false only for rows that pad the batch to one of `batch_sizes`
    env_ids: np.ndarray  # unique over the server, and never used again; -1 for padding
    first: np.ndarray  # the observation begins an episode, or is the first of this env id
    infos: dict[str, Any]  # those of `info_keys` that came with these observations
    connections: np.ndarray

    def __len__(self) -> int:
        return len(self.env_ids)


@dataclass(frozen=True, slots=True)
class AgentSteps:
    """Real transitions of one connection, at most one of each env, in each env's order."""

    env_ids: np.ndarray
    observations: Any
    actions: Any  # [rows, ...], or with an action horizon above 1, [horizon, rows, ...]
    rewards: np.ndarray
    next_observations: Any  # at an episode's end, its last observation
    terminated: np.ndarray
    truncated: np.ndarray
    infos: dict[str, Any]  # those of `info_keys` that these steps returned
    extras: dict[str, Any]  # that `act` attached to these actions
    versions: np.ndarray  # the agent's `version` when it chose each action
    steps: np.ndarray  # how many of a chunk's actions ran; 0 if the client did not say
    connection: int

    def __len__(self) -> int:
        return len(self.env_ids)


class Agent:
    """Only `act` must be written. docs/serving.md describes the rest.

    `start` and `act` run on one thread, and all other methods on a second, one at a time.
    """

    observation_space: Any = None  # of one env. If None, the first client's is put here
    action_space: Any = None
    info_keys: Sequence[str] = ()
    max_batch: int = 1024  # rows in a call of `act`
    batch_sizes: Sequence[int] = ()  # if given, every batch is padded to one of them
    max_wait: float | None = None  # seconds for others to join a batch. None: by `act`'s time
    max_queue: int = 32_768  # rows that may wait for `learn` before actions are held back
    allows_nan: bool = False  # else a NaN in an observation closes its client
    checkpoint_seconds: float = 600.0
    version: int = 0

    def start(self) -> None:
        """Called before the first `act`, once the spaces are known."""

    def act(self, request: AgentRequest) -> Any:
        """Return actions with a row for each of the request's, or `actions, {"name": rows}`."""
        raise NotImplementedError

    def learn(self, transitions: AgentSteps) -> None:
        """Gets every transition once. Actions are served meanwhile."""

    def envs_gone(self, env_ids: np.ndarray) -> None:
        """These ids will not be seen again. Called after their last transitions."""

    def connection_gone(self, connection: int) -> None:
        """Called after `envs_gone` for its envs."""

    def checkpoint(self) -> None:
        """Called every `checkpoint_seconds`, and before `stop` unless the agent has failed."""

    def stop(self) -> None:
        """Called last, if `start` has returned."""

    @contextmanager
    def updating(self, hold: bool = True) -> Iterator[None]:
        """Change the policy inside this. It adds 1 to `version`, and with `hold` no `act` runs."""
        with ACT_LOCKS.get(id(self), nullcontext()) if hold else nullcontext():
            yield
            self.version += 1
