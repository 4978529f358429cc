"""A saved model, as an agent that only acts."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from plugrl_async._base.spaces import Misfit, Tree
from plugrl_async.policies.agent import Agent, AgentRequest, Mismatch
from plugrl_async.transitions.columns import Flat

Act = Callable[[Any, AgentRequest], np.ndarray]  # from normalised observations, to actions


class ModelAgent(Agent, ABC):
    """It takes the spaces of the first client that suits it."""

    observation_space: Any
    action_space: Any
    own_observation_space: Any  # these two are taken for those of a client that states none
    own_action_space: Any = None
    was_normalized: bool | None = None  # whether it was trained under VecNormalize, if it says
    is_small = False  # and on the CPU, so that a call is too brief to hold a server up

    def __init__(self, path: Path) -> None:
        self.path = path
        self.normalizer: Any = None  # SB3's VecNormalize

    @abstractmethod
    def _bind(self, observations: Tree, action_space: Any) -> Act:
        """Raises `Misfit` unless the model suits these spaces."""

    def start(self) -> None:
        tree = Tree(self.observation_space)
        try:
            if self.action_space is None:
                raise Misfit("the server needs --action-dim or --discrete-actions")
            self._act = self._bind(tree, self.action_space)
            if self.normalizer is not None:
                trained = Tree(self.normalizer.observation_space)
                if shapes(trained) != shapes(tree):
                    raise Misfit(f"its statistics are for {describe(trained)}")
        except Exception as error:  # one client's spaces must not end the server
            raise Mismatch(
                f"{self.path.name} does not suit this env: {error}. The env has {describe(tree)}, "
                f"and the actions {self.action_space}. Use the env and wrappers that it was "
                "trained on."
            ) from None

    def check_infos(self, infos: Flat) -> None:
        """Raises `Mismatch` unless these rows have the infos that the model needs."""

    def act(self, request: AgentRequest) -> np.ndarray:
        observations = request.observations
        if self.normalizer is not None:
            observations = self.normalizer.normalize_obs(observations)
        return self._act(observations, request).astype(self.action_space.dtype)


def shapes(tree: Tree) -> dict[Any, tuple[int, ...]]:
    return {leaf.path: leaf.shape for leaf in tree.leaves}


def describe(tree: Tree) -> str:
    return ", ".join(f"{x.name('observation')} of shape {x.shape}" for x in tree.leaves)
