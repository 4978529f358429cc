"""`Agent`: what a user writes to act and learn behind the server, and what it is given."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from gymnasium import Space

from plugrl_async._base.spaces import Batched
from plugrl_async.errors import NotReady, ProtocolError
from plugrl_async.transitions.infos import Infos
from plugrl_async.transitions.steps import Steps

T = TypeVar("T")


@dataclass
class Serving:
    """What a server gives its agent."""

    evaluating: bool
    run_dir: Callable[[], Path]
    log: Callable[[Mapping[str, Any], int], None]  # the values, and the agent's version
    act_lock: threading.RLock = field(default_factory=threading.RLock)

    def attach_to(self, agent: "Agent") -> None:
        _SERVINGS[id(agent)] = self
        weakref.finalize(agent, _SERVINGS.pop, id(agent), None)


_SERVINGS: dict[int, Serving] = {}  # by the agent's id, so that the agent can be pickled


class _UnlessAssigned(Generic[T]):
    """Like `property`, but an agent that has an attribute of this name keeps its own."""

    def __init__(self, read: Callable[[Any], T]) -> None:
        self._read, self.__doc__ = read, read.__doc__

    def __get__(self, agent: Any, kind: type | None = None) -> T:
        return self if agent is None else self._read(agent)  # type: ignore[return-value]


class StopServing(Exception):
    """An agent, policy or hook raises this to end the run: clients are told to stop, and exit 0."""


class Mismatch(ProtocolError):
    """A client's env does not suit the server, so reconnecting cannot help. It ends that client."""


@dataclass(frozen=True, slots=True)
class AgentRequest:
    """Envs of any connection that need an action.

    Attributes:
        observations: In the env's own structure, shapes and dtypes.
        mask: False only for rows that pad the batch to one of `Agent.batch_sizes`.
        env_ids: Unique over the server, and never used again. Padding has -1.
        first: The observation begins an episode, or is the first of this env id.
        infos: Those of `Agent.info_keys` that came with these observations.
        connections: The number of each row's connection.
        tasks: Each row's game or task, as text. It is empty for a client that does not say.
        policy: In a game with several agents, the policy of all these rows. Else None.
        agents: Each row's agent in its game, as text.
        action_masks: Those that a game has in its observations or its infos, or None.
    """

    observations: Batched
    mask: np.ndarray
    env_ids: np.ndarray
    first: np.ndarray
    infos: Infos
    connections: np.ndarray
    tasks: np.ndarray | None = None
    policy: str | None = None
    agents: np.ndarray | None = None
    action_masks: Batched = None

    def __len__(self) -> int:
        return len(self.env_ids)


@dataclass(slots=True)
class AgentSteps(Steps):
    """The `Steps` of one connection. Each env's transitions come in their order.

    With an action horizon above 1, `actions` are [horizon, rows, ...], and `steps` says how many of
    them ran, or is 0 if the client did not say. `infos` has the keys of `Agent.info_keys`.

    Attributes:
        versions: The agent's `version` when it chose each action.
        connection: The connection's number.
        horizon: The steps in each action chunk.
        policy: In a game with several agents, the policy of all these rows. Else None.
        agents: Each row's agent in its game, as text.
    """

    versions: np.ndarray
    connection: int
    horizon: int = 1
    policy: str | None = None
    agents: np.ndarray | None = None


class Agent:
    """Acts for all collectors at once, and learns meanwhile. Only `act` must be written.

    `start` and `act` run on one thread, and all other methods on a second, one at a time. Any of
    them may raise `StopServing` to end the run. Another exception ends the server with an error.

    Attributes:
        observation_space: Of one env. If it is None, the first client's is put here.
        action_space: The same for actions.
        observation_spaces: If the first client plays a game, the space of each of its policies,
            like `action_spaces`. Where those differ, the two attributes above stay None.
        info_keys: The envs' infos that `act` and `learn` should get.
        max_batch: The most rows in a call of `act`.
        batch_sizes: If given, every batch is padded to one of these.
        max_wait: Seconds that a batch waits for more collectors. Default: half of `act`'s time.
        max_queue: Transitions that may wait for `learn` before actions are held back.
        allows_nan: Unless it is true, a NaN in an observation closes its client.
        checkpoint_seconds: How often `checkpoint` is called.
        version: Counts the updates. See `updating`.
    """

    observation_space: Space[Any] | None = None
    action_space: Space[Any] | None = None
    observation_spaces: Mapping[str, Space[Any]] = {}
    action_spaces: Mapping[str, Space[Any]] = {}
    info_keys: Sequence[str] = ()
    max_batch: int = 1024
    batch_sizes: Sequence[int] = ()
    max_wait: float | None = None
    max_queue: int = 32_768
    allows_nan: bool = False
    checkpoint_seconds: float = 600.0
    version: int = 0

    @_UnlessAssigned
    def evaluating(self) -> bool:
        """Whether it is being scored. Nothing is then learned, and it may want its best action."""
        return id(self) in _SERVINGS and _SERVINGS[id(self)].evaluating

    @_UnlessAssigned
    def run_dir(self) -> Path:
        """The run folder, for checkpoints. With `--resume` it is that of the earlier attempts."""
        if id(self) not in _SERVINGS:
            raise NotReady("An agent has a run_dir only once it is served. Use it from start() on.")
        return _SERVINGS[id(self)].run_dir()

    def log(self, values: Mapping[str, Any]) -> None:
        """Add a point to curves in the report, in Prometheus and in TensorBoard.

        Either thread may call this. It does nothing while the agent is not being served.

        Args:
            values: A number for each name, such as {"loss": 0.3}. It may be a tensor of one value.

        Raises:
            ConfigError: A value is not one number, or there have been too many names.
        """
        if id(self) in _SERVINGS:
            _SERVINGS[id(self)].log(values, self.version)

    def start(self) -> None:
        """Called before the first `act`, once the spaces are known."""

    def act(self, request: AgentRequest) -> Batched | tuple[Batched, dict[str, Batched]]:
        """Choose an action for each row of the request.

        Returns:
            The actions, nested like the action space. Or the actions and a dict of extras, such as
            their log-probabilities, which come back with their transitions in `learn`.
        """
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
        """Change the policy inside this. It then adds 1 to `version`.

        Args:
            hold: No `act` runs meanwhile.
        """
        serving = _SERVINGS.get(id(self))
        with serving.act_lock if serving and hold else nullcontext():
            yield
            self.version += 1
