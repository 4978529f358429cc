"""Play a PettingZoo env as one env of the engine's.

Invariant: after `reset`, and after each `step` that does not end the game, some agent has a turn.
The next `step` reads the actions of just those agents.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from plugrl_async.envs.games.layout import LAYOUT_KEY, GameLayout
from plugrl_async.envs.games.mpe import DirectMPE, is_plain_mpe
from plugrl_async.envs.games.report import Report, Seen
from plugrl_async.envs.layers import layers_of
from plugrl_async.transitions.masks import ACTION_MASK


def make_game(factory: Callable[[], Any], with_state: bool, limit: int | None = None) -> "Game":
    env = factory()
    if not callable(getattr(env, "observation_space", None)) or not hasattr(env, "step"):
        raise TypeError(
            f"The factory returned a {type(env).__name__}, which is no PettingZoo env. It needs "
            "possible_agents, observation_space(agent), action_space(agent), reset and step."
        )
    game = (TurnBasedGame if hasattr(env, "agent_iter") else ParallelGame)(env, with_state)
    game.limit_steps(limit)
    return game


class Game(ABC):
    """Its observations are reports, and its action has one for every agent.

    Attributes:
        mends_actions: Replace an illegal action with a legal one, for callers that ignore masks.
    """

    def __init__(self, env: Any, with_state: bool) -> None:
        self.env, self.mends_actions = env, False
        self._direct = DirectMPE(env) if is_plain_mpe(env) else env  # the quickest way to the env
        self._layout = layout = GameLayout.of(env, with_state)
        self.observation_space, self.action_space = layout.report_space(), layout.action_space()
        self.metadata, self.render_mode = {LAYOUT_KEY: layout}, getattr(env, "render_mode", None)
        self._report = Report(layout, self.observation_space)
        self._turns: list[Seen] = []
        self._last_seen: dict[Hashable, Any] = {}  # by each living agent that has had a turn
        self._steps, self._has_reported_state = 0, False
        self._limit: int | None = None

    @abstractmethod
    def _start(self, seed: int | None, options: Any) -> list[Seen]:
        """Reset the env. Like `_play`, it returns the next turns, and calls `_end` for each end."""

    @abstractmethod
    def _play(self, actions: dict[Hashable, Any]) -> list[Seen]: ...

    def _end_those_without_a_turn(self) -> None:  # noqa: B027
        """The step limit has been reached. In a parallel game, all living agents have a turn."""

    def limit_steps(self, limit: int | None) -> None:
        self._limit = limit

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self._report.clear()
        self._report.add_seed(seed)
        self._steps, self._last_seen = 0, {}
        if not (turns := self._start(seed, options)):
            raise ValueError("No agent can act after reset(). Mend the game's `agents`.")
        self._finish_report(turns)
        return self._report.observation, self._report.info

    def step(self, action: tuple[Any, ...]) -> tuple[Any, float, bool, bool, Any]:
        report = self._report
        report.clear()
        self._has_reported_state = False
        turns = self._play({turn.agent: self._action_for(turn, action) for turn in self._turns})
        self._steps += 1
        if turns and self._steps == self._limit:
            for turn in turns:
                if not report.has_end_of(turn.agent):  # else it has only just come back to life
                    self._end(turn, False, True)
            self._end_those_without_a_turn()
            turns = []
        self._finish_report(turns)
        truncated = not turns and report.has_a_truncation()
        return report.observation, report.reward, not (turns or truncated), truncated, report.info

    def _action_for(self, turn: Seen, action: tuple[Any, ...]) -> Any:
        _, group, place = self._layout.places[turn.agent]
        own = group.actions.nest([action[k][place] for k in group.acted])
        return _made_legal(own, group.actions.space, turn) if self.mends_actions else own

    def _end(self, seen: Seen, terminated: Any, truncated: Any) -> None:
        """Many games show a dead agent nothing. It then keeps what it saw last."""
        last_seen = self._last_seen.pop(seen.agent, None)
        if seen.observation is None:
            seen = seen._replace(observation=last_seen)
        self._report.add_end(seen, terminated, truncated)

    def _finish_report(self, turns: list[Seen]) -> None:
        self._turns = turns
        for turn in turns:
            self._report.add_turn(turn)
            self._last_seen[turn.agent] = turn.observation
        if turns or not self._has_reported_state:
            self._report_state()

    def _report_state(self) -> None:
        if self._layout.state is not None:
            try:
                self._report.add_state(self._direct.state())
            except Exception as error:
                error.add_note("To do without the game's state(), pass states=False.")
                raise
        self._has_reported_state = True

    def get_wrapper_attr(self, name: str) -> Any:
        """Not all of PettingZoo's wrappers pass attributes on."""
        layers = layers_of(self.env)
        return getattr(next((x for x in layers if hasattr(x, name)), self.env), name)

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        getattr(self.env, "close", bool)()


class ParallelGame(Game):
    def _start(self, seed: int | None, options: Any) -> list[Seen]:
        result = self._direct.reset(seed=seed, options=options)
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(f"reset() must return (observations, infos), not {type(result)}.")
        observations, infos = result
        return [Seen(x, observations.get(x), 0.0, infos.get(x)) for x in self.env.agents]

    def _play(self, actions: dict[Hashable, Any]) -> list[Seen]:
        acted = dict.fromkeys(actions)  # the env may change its argument
        observations, rewards, terminations, truncations, infos = self._direct.step(actions)
        turns, living = [], dict.fromkeys(self.env.agents)
        for agent in acted | living:
            seen = Seen(agent, observations.get(agent), rewards.get(agent, 0.0), infos.get(agent))
            terminated, truncated = terminations.get(agent, False), truncations.get(agent, False)
            if agent in living and not (terminated or truncated):
                turns.append(seen)
            elif agent in acted:  # one that has left without a flag counts as terminated
                self._end(seen, terminated or not truncated, truncated)
        return turns


class TurnBasedGame(Game):
    """One step is one move, and the steps with which PettingZoo then removes dead agents."""

    # `last()` tells an agent's reward only at its turn. So we add the rewards up ourselves for one
    # that gets no further turn, because our step limit has ended the game, or it was just removed.
    _unreported: defaultdict[Hashable, Any]

    def _start(self, seed: int | None, options: Any) -> list[Seen]:
        self.env.reset(seed=seed, options=options)
        self._unreported = defaultdict(float)
        return self._next_turn()

    def _play(self, actions: dict[Hashable, Any]) -> list[Seen]:
        self.env.step(*actions.values())
        for agent, reward in self.env.rewards.items():
            self._unreported[agent] += reward
        turns = self._next_turn()
        living = {*self.env.agents}
        for agent in [agent for agent in self._last_seen if agent not in living]:
            self._end(Seen(agent, None, self._unreported.pop(agent, 0.0), None), True, False)
        return turns

    def _next_turn(self) -> list[Seen]:
        env = self.env
        while env.agents:
            agent = env.agent_selection
            observation, reward, terminated, truncated, info = env.last()
            seen = Seen(agent, observation, reward, info)
            self._unreported.pop(agent, None)
            if not (terminated or truncated):
                return [seen]
            if self._report.has_end_of(agent):
                raise ValueError(
                    f"{agent!r} has ended, but step(None) did not remove it. Begin the game's "
                    "step() with PettingZoo's _was_dead_step for such an agent."
                )
            if not self._has_reported_state:  # a game without agents may be unable to tell it
                self._report_state()
            self._end(seen, terminated, truncated)
            env.step(None)
        return []

    def _end_those_without_a_turn(self) -> None:
        env = self.env
        for agent in [agent for agent in env.agents if not self._report.has_end_of(agent)]:
            seen = Seen(agent, env.observe(agent), self._unreported[agent], env.infos.get(agent))
            self._end(seen, env.terminations[agent], not env.terminations[agent])


def _made_legal(action: Any, space: Any, turn: Seen) -> Any:
    holders = [x for x in (turn.observation, turn.info) if isinstance(x, dict) and ACTION_MASK in x]
    if not (holders and isinstance(space, Discrete)):
        return action
    legal = np.flatnonzero(holders[0][ACTION_MASK]) + space.start
    return action if action in legal or not len(legal) else legal[action % len(legal)]
