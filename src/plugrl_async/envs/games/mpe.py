"""Step MPE's games without the work that their parallel form wastes.

That form wraps a turn-based env three times. In each step it computes every observation twice, and
a third time for `state()`. About a third of its time goes to that and to passing attributes on.
"""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from plugrl_async.envs.layers import layers_of

_WRAPPERS = (
    {"aec_to_parallel_wrapper"},
    {"OrderEnforcingWrapper"},
    {"AssertOutOfBoundsWrapper", "ClipOutOfBoundsWrapper"},
)
_METHODS = ("step", "observe", "state")


def is_plain_mpe(env: Any) -> bool:
    """Whether it is one of MPE's own games in its parallel form, and nothing has been added."""
    *wrappers, core = layers = layers_of(env)
    return (
        len(wrappers) == len(_WRAPPERS)
        and all(type(x).__name__ in names for x, names in zip(wrappers, _WRAPPERS))
        and all(_package_of(x) == "pettingzoo" for x in wrappers)
        and _package_of(core) == _package_of(getattr(core, "scenario", None)) == "mpe2"
        and all(getattr(core, name).__qualname__ == f"SimpleEnv.{name}" for name in _METHODS)
        and not any(name in vars(layer) for layer in layers for name in _METHODS)
    )


class DirectMPE:
    """It gives what the parallel form would, and keeps that up to date, so either can be used."""

    def __init__(self, env: Any) -> None:
        self._wrapped, self._core = env, layers_of(env)[-1]
        self._observations: Mapping[Hashable, Any] = {}  # of the present moment, if we know them
        self._allowed = {x: _quick_to_search(env.action_space(x)) for x in env.possible_agents}
        self._state_is_observations: bool | None = None

    def reset(self, **arguments: Any) -> Any:
        self._observations = {}
        return self._wrapped.reset(**arguments)

    def step(self, actions: dict[Hashable, Any]) -> Any:
        core, self._observations = self._core, {}
        if not all(action in self._allowed[agent] for agent, action in actions.items()):
            return self._wrapped.step(actions)  # which clips them, or raises
        rewards = dict.fromkeys(core.agents, 0)
        for agent in core.agents:
            core.step(actions[agent])
            for other in rewards:
                rewards[other] += core.rewards[other]
        self._observations = {agent: core.observe(agent) for agent in core.agents}
        flags, infos = (dict(core.terminations), dict(core.truncations)), dict(core.infos)
        while core.agents and any(ended[core.agent_selection] for ended in flags):
            core.step(None)
        self._wrapped.agents = core.agents
        return self._observations, rewards, *flags, infos

    def state(self) -> Any:
        """MPE's is all observations in a row. The first call checks that it still is."""
        if not self._observations or self._state_is_observations is False:
            return self._core.state()
        joined = np.concatenate([*self._observations.values()], axis=None)
        if self._state_is_observations is None:
            self._state_is_observations = np.array_equal(joined, state := self._core.state())
            return state
        return joined


def _quick_to_search(space: Any) -> Any:
    return {*range(space.start, space.start + space.n)} if isinstance(space, Discrete) else space


def _package_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]
