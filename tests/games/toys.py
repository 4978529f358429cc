"""Small games whose agents die, are born and move in any order. Workers import this module."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from tests.toys import Gate

FATAL = 99


class Toy:
    """Wolves and sheep have different spaces. An observation is (game, step, last action, dice)."""

    possible_agents = ("wolf_0", "wolf_1", "sheep_0", "sheep_1")
    metadata = {"shares_process": True}

    def __init__(self, length=9, gate=None, equal=False, fails_at=None):
        self.length, self.gate, self.equal, self.fails_at = length, gate, equal, fails_at
        self.steps, self.rng = 0, np.random.default_rng()

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (self.width(agent),), np.float64)

    def action_space(self, agent):
        return spaces.Discrete(96 + self.width(agent))

    def width(self, agent):
        return 4 if self.equal or agent.startswith("wolf") else 5

    def state(self):
        return np.array([self.game, self.t])

    def observe(self, agent):
        seen = [self.game, self.t, self.last_action[agent], self.dice, 0]
        return np.array(seen[: self.width(agent)], float)

    def info(self, agent):
        return {"action_mask": [int(x % 3 == self.t % 3) for x in range(96 + self.width(agent))]}

    def begin(self, seed):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.game, self.t, self.dice = self.rng.integers(1 << 30), 0, self.rng.random()
        self.agents, self.last_action = ["wolf_0", "sheep_0"], defaultdict(lambda: -1)

    def advance(self, actions):
        if self.gate is not None:
            Gate(self.gate).wait()
        self.t, self.steps, self.dice = self.t + 1, self.steps + 1, self.rng.random()
        if self.steps == self.fails_at or (FATAL in actions.values() and Path("armed").exists()):
            raise ZeroDivisionError("the game broke")
        self.last_action |= actions

    def chance(self, share):
        return self.rng.random() < share


class Meadow(Toy, ParallelEnv):
    def reset(self, seed=None, options=None):
        self.begin(seed)
        return {x: self.observe(x) for x in self.agents}, {x: self.info(x) for x in self.agents}

    def step(self, actions):
        assert [*actions] == self.agents
        self.advance(actions)
        is_over = self.t >= self.length
        born = [x for x in self.possible_agents if x not in actions and self.chance(0.3)]
        everyone = self.agents + ([] if is_over else born)
        died = {x: x in actions and self.chance(0.15) for x in everyone}
        cut = {x: is_over and not died[x] for x in everyone}
        self.agents = [x for x in everyone if not (died[x] or cut[x])]
        rewards = {x: float(self.rng.integers(1, 9)) for x in everyone}
        infos = {x: self.info(x) for x in everyone}
        return {x: self.observe(x) for x in everyone}, rewards, died, cut, infos


class Duel(Toy, AECEnv):
    """Anyone may move next, and an agent may come back to life as it is removed."""

    def reset(self, seed=None, options=None):
        self.begin(seed)
        self.agents, first = [], self.agents
        self.rewards, self._cumulative_rewards, self.infos = {}, {}, {}
        self.terminations, self.truncations = {}, {}
        for agent in first:
            self.add(agent)
        self.choose()

    def add(self, agent):
        self.agents.append(agent)
        self.rewards[agent] = self._cumulative_rewards[agent] = 0.0
        self.terminations[agent] = self.truncations[agent] = False

    def choose(self):
        self.infos = {x: self.info(x) for x in self.agents}
        if self.agents:
            self.agent_selection = self.agents[self.rng.integers(len(self.agents))]

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
            if self.t < self.length and self.chance(0.5):
                self.add(agent)
            return self.choose()
        self.advance({agent: action})
        self._cumulative_rewards[agent] = 0.0
        for other in self.possible_agents:
            if other not in self.agents and self.chance(0.1):
                self.add(other)
        for other in self.agents:
            self.rewards[other] = float(self.rng.integers(1, 9))
            self.terminations[other] |= self.chance(0.1)
            self.truncations[other] = self.t >= self.length and not self.terminations[other]
        self._accumulate_rewards()
        return self.choose()
