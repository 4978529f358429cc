"""A policy and a hook that are plain functions: what they get, and how they become an `Agent`."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
from gymnasium import Space

from plugrl_async._base.loading import load_callable
from plugrl_async._base.spaces import Batched
from plugrl_async.errors import ConfigError
from plugrl_async.policies.agent import Agent, AgentRequest, AgentSteps
from plugrl_async.transitions.columns import Columns, map_columns


@dataclass(frozen=True)
class PolicyRequest:
    """One message of one connection. Answer with [rows, ...] or [horizon, rows, ...] actions.

    Attributes:
        obs: `images`, `states` and `text`, as they are on the wire.
        mask: True for real rows. The actions of the others are ignored.
        env_ids: Private to the connection.
        connection: The connection's number.
        horizon: The steps in each action chunk.
        action_space: None if neither the client nor an option has given it.
        policy: In a game with several agents, the policy of all these rows. Else None.
        agents: Each row's agent in its game, as text.
        action_masks: Those that a game has in its observations or its infos, or None.
    """

    obs: dict[str, Any]
    mask: np.ndarray
    env_ids: np.ndarray
    connection: int
    horizon: int
    action_space: Space[Any] | None
    policy: str | None = None
    agents: np.ndarray | None = None
    action_masks: np.ndarray | None = None


@dataclass(frozen=True)
class Transitions:
    """What a hook gets: real transitions of one connection, at most one of each env.

    One that does not end its episode arrives one feedback late. If its env or its connection is
    lost next, it can so be the one that is `truncated`.

    Attributes:
        obs: In the form of `PolicyRequest.obs`, like `next_obs`.
        actions: [horizon, rows, ...].
        steps: How many of each chunk's actions ran, or 0 if the client did not say.
        policy: As in `PolicyRequest`, like `agents`.
    """

    connection: int
    env_ids: np.ndarray
    obs: dict[str, Any]
    actions: Batched
    steps: np.ndarray
    rewards: np.ndarray
    next_obs: dict[str, Any]
    terminated: np.ndarray
    truncated: np.ndarray
    policy: str | None = None
    agents: np.ndarray | None = None


class PolicyAgent(Agent):
    """A policy and a hook, as the agent of one connection. Its actions are always chunks."""

    def __init__(
        self,
        policy: Callable[[PolicyRequest], Batched] | None,
        hook: Callable[[Transitions], None],
        connection: int,
        horizon: int,
        action_space: Space[Any] | None,
        game_policy: str | None,
    ) -> None:
        self._game_policy = game_policy
        self._policy, self._hook, self._connection = policy, hook, connection
        self._horizon, self.action_space = horizon, action_space
        self._held = Columns("transitions")  # each env's last, until it is known to go on
        self._row_of: dict[int, int] = {}  # in `_held`, by env id
        self._holding: set[int] = set()

    def act(self, request: AgentRequest) -> Batched:
        assert self._policy is not None
        rows = request.observations, request.mask, request.env_ids
        of_game = request.policy, request.agents, request.action_masks
        return self._policy(
            PolicyRequest(*rows, self._connection, self._horizon, self.action_space, *of_game)
        )

    def learn(self, transitions: AgentSteps) -> None:
        ids = transitions.env_ids.tolist()
        self._pass_on(ids, cut=False)
        rows = np.array([self._row_of.setdefault(i, len(self._row_of)) for i in ids])
        fields = {
            "env_ids": transitions.env_ids,
            "obs": transitions.observations,
            "actions": _swap_horizon_and_rows(transitions.actions),
            "steps": transitions.steps,
            "rewards": transitions.rewards,
            "next_obs": transitions.next_observations,
            "terminated": transitions.terminated,
            "truncated": transitions.truncated,
        }
        if transitions.agents is not None:
            fields["agents"] = transitions.agents
        self._held.put(rows, len(rows), fields)
        self._holding.update(ids)
        ended = transitions.terminated | transitions.truncated
        self._pass_on(transitions.env_ids[ended].tolist(), cut=False)

    def envs_gone(self, env_ids: np.ndarray) -> None:
        self._pass_on(env_ids.tolist(), cut=True)

    def connection_gone(self, connection: int) -> None:
        self._pass_on(sorted(self._holding), cut=True)

    def _pass_on(self, env_ids: list[int], cut: bool) -> None:
        if not (held := [i for i in env_ids if i in self._holding]):
            return
        self._holding.difference_update(held)
        fields = self._held.take(np.array([self._row_of[i] for i in held]))
        fields["actions"] = _swap_horizon_and_rows(fields["actions"])
        fields["truncated"] |= cut
        self._hook(Transitions(self._connection, **fields, policy=self._game_policy))


def _swap_horizon_and_rows(actions: Batched) -> Batched:
    return map_columns(lambda leaf: leaf.swapaxes(0, 1), actions)


def load_code(name: str, keywords: dict[str, Any]) -> Callable[[PolicyRequest], Batched]:
    """With `keywords`, a function gets them after the request, and a class or factory makes it."""
    found = load_callable(name)
    if isinstance(found, type) and issubclass(found, Agent):
        raise ConfigError(f"{name} is an Agent. Pass it as --agent, not --policy.")
    if not keywords:
        return found
    signature = inspect.signature(found)
    if _takes(signature, **keywords):
        return cast("Callable[[PolicyRequest], Batched]", found(**keywords))
    if _takes(signature, None, **keywords):  # None stands for the request
        return partial(found, **keywords)
    raise ConfigError(f"{name}{signature} cannot take the --policy-kwargs {keywords}.")


def _takes(signature: inspect.Signature, /, *args: object, **kwargs: object) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def load_agent(name: str, keywords: dict[str, Any]) -> Agent:
    make = load_callable(name)
    try:
        inspect.signature(make).bind(**keywords)
    except TypeError as error:
        raise ConfigError(f"{name} cannot be made: {error}. See --agent-kwargs.") from None
    return make(**keywords)
