"""What a policy is asked, and the default random one."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces


@dataclass(frozen=True)
class PolicyRequest:
    """Answer with [rows, ...] or [horizon, rows, ...] actions. Masked rows' are ignored."""

    obs: dict[str, Any]  # images, states and text
    mask: np.ndarray  # true for real rows
    env_ids: np.ndarray  # private to the connection
    connection: int
    horizon: int
    action_space: Any  # None if neither the client nor an option gave it


class RandomPolicy:
    def __init__(self, space: Any, rng: np.random.Generator) -> None:
        self.space, self._rng = space, rng
        self._bounds = None
        if isinstance(space, spaces.Box) and np.dtype(space.dtype).kind == "f":
            # An open side gets a width of 2.
            low = np.where(space.bounded_below, space.low, np.minimum(space.high - 2, -1))
            self._bounds = low, np.where(space.bounded_above, space.high, np.maximum(low + 2, 1))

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
