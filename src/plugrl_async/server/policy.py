"""What a policy is asked, one that is given as code, the default random one, and noise."""

import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from plugrl_async._base.loading import load_callable
from plugrl_async.errors import ConfigError


@dataclass(frozen=True)
class PolicyRequest:
    """Answer with [rows, ...] or [horizon, rows, ...] actions. Masked rows' are ignored."""

    obs: dict[str, Any]  # images, states and text
    mask: np.ndarray  # true for real rows
    env_ids: np.ndarray  # private to the connection
    connection: int
    horizon: int
    action_space: Any  # None if neither the client nor an option gave it


def load_code(name: str, keywords: dict[str, Any]) -> Any:
    """With `keywords`, a function gets them after the request, and a class or factory makes it."""
    found = load_callable(name)
    if not keywords:
        return found
    signature = inspect.signature(found)
    for arguments, use in (
        ((), lambda: found(**keywords)),
        ((None,), lambda: partial(found, **keywords)),
    ):
        try:
            signature.bind(*arguments, **keywords)
        except TypeError:
            continue
        return use()
    raise ConfigError(f"{name}{signature} cannot take the --policy-kwargs {keywords}.")


class RandomPolicy:
    def __init__(self, space: Any, rng: np.random.Generator) -> None:
        self.space, self._rng = space, rng
        self._bounds = None
        if isinstance(space, spaces.Box) and np.dtype(space.dtype).kind == "f":
            # An open side gets a width of 2.
            low = np.where(space.bounded_below, space.low, np.minimum(space.high - 2, -1))
            self._bounds = low, np.where(space.bounded_above, space.high, np.maximum(low + 2, 1))

    def add_noise(self, actions: np.ndarray, epsilon: float, deviation: float) -> np.ndarray:
        """To actions of [horizon, rows, ...]."""
        space, lead = self.space, actions.shape[:2]
        if deviation:
            noisy = actions + self._rng.normal(0, deviation, actions.shape)
            actions = noisy.clip(space.low, space.high).astype(space.dtype)
        if epsilon:
            replaced = (self._rng.random(lead) < epsilon).reshape(*lead, *[1] * len(space.shape))
            actions = np.where(replaced, self.draw(lead).reshape(actions.shape), actions)
        return actions

    def draw(self, lead: tuple[int, int]) -> np.ndarray:
        space, rng = self.space, self._rng
        size = (*lead, *space.shape)
        if self._bounds is not None:
            (low, high), share = self._bounds, rng.random(size)
            return (low * (1 - share) + high * share).astype(space.dtype)
        if isinstance(space, spaces.MultiBinary):
            return rng.integers(0, 2, size, space.dtype)
        if isinstance(space, spaces.Box):
            return rng.integers(space.low, space.high, size, space.dtype, endpoint=True)
        count = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return (space.start + rng.integers(0, count, size)).astype(space.dtype)
