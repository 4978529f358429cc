"""A saved model, and how the observations of one client reach it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from plugrl_async._base.spaces import Misfit, Tree
from plugrl_async.errors import ProtocolError
from plugrl_async.protocol.observation import WireFormat
from plugrl_async.server.policy import PolicyRequest

Act = Callable[[Any], np.ndarray]  # from a batch in the env's own structure, to actions


class Mismatch(ProtocolError):
    """A client's env does not suit the model. It ends that client alone."""


class Model(ABC):
    observation_space: Any  # taken for that of a client that states none
    action_space: Any = None

    def __init__(self, path: Path) -> None:
        self.path = path
        self.normalizer: Any = None  # SB3's VecNormalize

    @abstractmethod
    def _bind(self, observations: Tree, action_space: Any) -> Act:
        """Raises `Misfit` unless the model suits these spaces."""

    def policy_for(self, observation_space: Any, action_space: Any) -> Callable[..., np.ndarray]:
        tree = Tree(self.observation_space if observation_space is None else observation_space)
        try:
            wire, act = WireFormat(tree), self._bind(tree, action_space)
            if self.normalizer is not None:
                trained = Tree(self.normalizer.observation_space)
                if shapes(trained) != shapes(tree):
                    raise Misfit(f"its statistics are for {describe(trained)}")
        except Exception as error:  # one client's spaces must not end the server
            raise self._mismatch(tree, action_space, error) from None

        def policy(request: PolicyRequest) -> np.ndarray:
            try:
                leaves = wire.leaves_of(request.obs)
            except Misfit as error:
                raise self._mismatch(tree, action_space, error) from None
            observations = tree.nest([values[request.mask] for values in leaves])
            if self.normalizer is not None:
                observations = self.normalizer.normalize_obs(observations)
            actions = np.zeros((len(request.mask), *action_space.shape), action_space.dtype)
            actions[request.mask] = act(observations)
            return actions

        return policy

    def _mismatch(self, tree: Tree, action_space: Any, why: Exception) -> Mismatch:
        return Mismatch(
            f"{self.path.name} does not suit this env: {why}. The env has {describe(tree)}, and "
            f"the actions {action_space}. Use the env and wrappers that it was trained on."
        )


def shapes(tree: Tree) -> dict[Any, tuple[int, ...]]:
    return {leaf.path: leaf.shape for leaf in tree.leaves}


def describe(tree: Tree) -> str:
    return ", ".join(f"{x.name('observation')} of shape {x.shape}" for x in tree.leaves)
