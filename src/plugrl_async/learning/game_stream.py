"""`MultiAgentStream`: drive many PettingZoo games, and get each agent's transitions by policy."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from plugrl_async._base.spaces import Batched
from plugrl_async.envs.games.game import make_game
from plugrl_async.errors import ConfigError, InvalidAction, NotReady
from plugrl_async.games.games import Games
from plugrl_async.games.outcomes import Outcomes
from plugrl_async.games.policies import PolicyOf
from plugrl_async.learning.policy_ledger import MultiAgentReady, MultiAgentSteps, PolicyLedger
from plugrl_async.transitions.records import EpisodeRecord
from plugrl_async.vector.checks import Seed
from plugrl_async.vector.engine import AsyncVectorEnvWithSkipping
from plugrl_async.vector.options import OPTION_NAMES, check_counts
from plugrl_async.vector.shared.rows import count, skip_count

_ENGINE_OPTIONS = (*OPTION_NAMES, "context", "max_concurrency", "progress")


class MultiAgentStream:
    """Builds and resets the games, and drives them from then on: call `ready`, then `act`.

    Args:
        env_fns: Functions that each make a PettingZoo env, parallel or turn-based (AEC). They run
            in the workers. All games need the same `possible_agents` and spaces.
        policy_of: A function or a dict from an agent to its policy's name. Without it, agents with
            equal spaces share a policy, which is named for them.
        seed: For the first reset. Game `i` gets `seed + i`.
        options: For the first reset.
        states: With False, the games' `state()` is not called.
        max_episode_steps: Truncate a game after this many steps, or turn-based moves.
        engine_options: Those of `AsyncVectorEnvWithSkipping`, such as `skip` and `on_error`. They
            count games.

    Attributes:
        num_envs: The number of games.
        agents: By policy, its agents.
        observation_spaces: By policy, that of one agent, like `action_spaces`.

    Raises:
        ConfigError: An argument cannot work, or the agents of one policy have different spaces.
        EnvError: A game could not be built or reset.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        policy_of: PolicyOf = None,
        seed: Seed = None,
        options: dict[str, Any] | None = None,
        *,
        states: bool = True,
        max_episode_steps: int | None = None,
        **engine_options: Any,
    ) -> None:
        check_counts(max_episode_steps=max_episode_steps)
        if unknown := sorted(engine_options.keys() - {*_ENGINE_OPTIONS}):
            raise ConfigError(
                f"MultiAgentStream has no option {unknown[0]!r}. Those of the engine are "
                f"{', '.join(_ENGINE_OPTIONS)}."
            )
        factories = [  # the engine refuses what is no function
            partial(make_game, x, states, max_episode_steps) if callable(x) else x for x in env_fns
        ]
        self._engine = engine = AsyncVectorEnvWithSkipping(
            factories, autoreset_mode="SameStep", **engine_options
        )
        try:
            self._games = games = Games(engine.source, policy_of)
            self._ledgers = {name: PolicyLedger(x, games.layout) for name, x in games.rows.items()}
            self._steps: dict[Hashable, MultiAgentSteps] = {}
            # The engine closes once the stream is dropped, so its taps must not hold the stream.
            games.listeners.append(partial(_settle, self._ledgers, self._steps))
            games.episodes.listeners.append(partial(_file, self._ledgers, games.policy_of))
            engine.reset(seed=seed, options=options)
        except BaseException:
            engine.close()
            raise
        self.num_envs = engine.num_envs
        self.agents = {name: x.policy.agents.tolist() for name, x in games.rows.items()}
        self.observation_spaces = {name: x.table.tree.space for name, x in games.rows.items()}
        self.action_spaces = {name: x.actions.space for name, x in games.rows.items()}
        self._has_offered = False
        self._ended_by: str | None = None

    def ready(self) -> dict[Hashable, MultiAgentReady]:
        """Return the agents that must act, for each policy that has any. There is always one.

        Raises:
            NotReady: An error has ended the stream, or it is closed.
        """
        self._check_intact("ready")
        self._has_offered = True
        return {name: ledger.ready() for name, ledger in self._with_turns().items()}

    def act(
        self, actions: Mapping[Hashable, Batched], **extras: Mapping[Hashable, Batched]
    ) -> dict[Hashable, MultiAgentSteps]:
        """Give the agents that `ready` showed their actions, and return what has completed.

        Args:
            actions: For each policy that `ready` returned, a row for each of its agents there.
            extras: Values that come back with the transitions of these actions, such as their
                log-probabilities. Each is a dict by policy. A policy gets the same ones every time.

        Returns:
            The steps of each policy that has a transition, an episode's end or a restart to tell.

        Raises:
            InvalidAction: A policy is missing, or a value does not fit. No game was stepped.
            NotReady: There was no `ready` before this, or the stream has ended.
            EnvError: A game has failed, and restarts are off. That ends the stream.
        """
        self._check_intact("act")
        if not self._has_offered:
            raise NotReady("act() came without ready(), which says which agents must act.")
        ledgers = self._with_turns()
        _check_policies("actions", actions, ledgers, needs_all=True)
        for key, by_policy in extras.items():
            _check_policies(key, by_policy, ledgers, needs_all=False)
        columns = [
            ledger.note_actions(actions[name], {k: x[name] for k, x in extras.items() if name in x})
            for name, ledger in ledgers.items()
        ]
        try:
            self._has_offered = False
            for ledger, own in zip(ledgers.values(), columns):
                ledger.submit(own)
            self._take_results()
        except BaseException as error:
            self._ended_by = type(error).__name__
            raise
        return dict(self._steps)

    def _take_results(self) -> None:
        engine, source = self._engine, self._engine.source
        leave = skip_count(engine.skip, count(source.table.pending))
        source.ready(engine.quorum(None, leave, 1, engine.max_lag))
        source.take(None, engine.counts_lag)

    @property
    def in_flight(self) -> np.ndarray:
        """A mask of the games that are still stepping, and so were skipped."""
        return self._engine.source.check_open("in_flight").table.pending.copy()

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every game, such as "render", or read an attribute.

        Steps in flight are waited for first. It must not step or reset the games.
        """
        return self._engine.call(name, *args, **kwargs)

    def close(self) -> None:
        """Close the games and end their workers."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _with_turns(self) -> dict[Hashable, PolicyLedger]:
        return {name: ledger for name, ledger in self._ledgers.items() if len(ledger.with_turn)}

    def _check_intact(self, what: str) -> None:
        if self._ended_by is not None:
            raise NotReady(f"This stream was ended by {self._ended_by}. Make a new one.")
        self._engine.source.check_open(what)


def _settle(
    ledgers: dict[Hashable, PolicyLedger], steps: dict[Hashable, Any], outcomes: Outcomes
) -> None:
    steps.clear()
    for name, ledger in ledgers.items():
        if (own := ledger.settle(outcomes)) is not None:
            steps[name] = own


def _file(
    ledgers: dict[Hashable, PolicyLedger], policy_of: dict[Any, Hashable], record: EpisodeRecord
) -> None:
    ledgers[policy_of[record.agent]].episodes.append(record)


def _check_policies(what: str, given: Any, ready: Mapping[Hashable, Any], needs_all: bool) -> None:
    if not isinstance(given, Mapping):
        problem = f"is a {type(given).__name__}, not a dict"
    elif unwanted := [name for name in given if name not in ready]:
        problem = f"has {unwanted[0]!r}"
    elif needs_all and (missing := [name for name in ready if name not in given]):
        problem = f"lacks the policy {missing[0]!r}"
    else:
        return
    raise InvalidAction(
        f"`{what}` {problem}. The policies that must act are {list(ready)}. No env was stepped."
    )
