"""PettingZoo's own loops, and the same record of what a stream, an agent or a dataset was given."""

import zlib
from collections import defaultdict
from copy import deepcopy
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Discrete

from plugrl_async.transitions.columns import take


class Transition(NamedTuple):
    observation: Any
    action: Any
    reward: float
    next_observation: Any
    terminated: bool
    truncated: bool


def module_of(game):
    """Such as "mpe2.simple_tag", in whichever version is installed."""
    package, _, name = game.rpartition(".")
    found = iter_modules(import_module(package).__path__)
    return max(f"{package}.{x.name}" for x in found if x.name.startswith(f"{name}_v"))


def choose(space, observation, mask):
    """A legal action that follows from the observation alone."""
    seen = observation["observation"] if isinstance(observation, dict) else observation
    rng = np.random.default_rng(zlib.crc32(np.asarray(seen).tobytes()))
    if not isinstance(space, Discrete):
        return rng.uniform(space.low, space.high).astype(space.dtype)
    return rng.choice(np.arange(space.n) if mask is None else np.flatnonzero(mask))


def choose_all(space, ready):
    masks, rows = ready.action_masks, range(len(ready))
    return np.array(
        [choose(space, take(ready.observations, k), take(masks, k)) for k in rows], space.dtype
    )


def rows_of(steps):
    columns = steps.observations, steps.actions, steps.rewards, steps.next_observations
    columns += steps.terminated, steps.truncated
    return [Transition(*take(columns, k)) for k in range(len(steps))]


class PlainLoop:
    """Attributes: by agent, its `transitions`, and the `returns` and `states` that it saw."""

    def __init__(self, env, seed, steps, has_state=False):
        self.env, self.has_state = env, has_state
        self.transitions, self.returns, self.states = (defaultdict(list) for _ in range(3))
        self.games = []  # for each that has ended, the returns by agent
        self._open, self._totals, self.steps = {}, defaultdict(float), 0
        self._limit = steps
        while self.steps < steps:
            self.games.append(defaultdict(float))
            (self._play_turns if hasattr(env, "agent_iter") else self._play_together)(seed)
            seed = None

    def _play_turns(self, seed):
        self.env.reset(seed=seed)
        for agent in self.env.agent_iter():
            action = self._see(agent, *self.env.last())
            self.steps += action is not None
            if self.steps > self._limit:
                return
            self.env.step(action)

    def _play_together(self, seed):
        observations, infos = self.env.reset(seed=seed)
        actions = {x: self._see(x, observations[x], 0, False, False, infos[x]) for x in infos}
        while self.env.agents and self.steps < self._limit:
            results = self.env.step({agent: actions[agent] for agent in self.env.agents})
            actions = {x: self._see(x, *(part[x] for part in results)) for x in results[2]}
            self.steps += 1

    def _see(self, agent, observation, reward, terminated, truncated, info):
        observation = deepcopy(observation)
        self._totals[agent] += reward
        if agent in self._open:
            outcome = reward, observation, terminated, truncated
            self.transitions[agent].append(Transition(*self._open.pop(agent), *outcome))
        if terminated or truncated:
            self.returns[agent].append(total := self._totals.pop(agent))
            self.games[-1][agent] += total
            return None
        mask = (observation if isinstance(observation, dict) else info).get("action_mask")
        self._open[agent] = observation, choose(self.env.action_space(agent), observation, mask)
        if self.has_state:
            self.states[agent].append(np.array(self.env.state()))
        return self._open[agent][1]


def assert_begins_with(expected, found):
    np.testing.assert_equal([*map(tuple, found)], [*map(tuple, expected[: len(found)])])
