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


def random_actions(space: Any, lead: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    size = (*lead, *space.shape)
    if isinstance(space, spaces.MultiBinary):
        return rng.integers(0, 2, size, space.dtype)
    if not isinstance(space, spaces.Box):
        count = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return (space.start + rng.integers(0, count, size)).astype(space.dtype)
    if space.dtype is None or space.dtype.kind != "f":
        return rng.integers(space.low, space.high, size, space.dtype, endpoint=True)
    # An open side gets a width of 2.
    low = np.where(space.bounded_below, space.low, np.minimum(space.high - 2, -1))
    high = np.where(space.bounded_above, space.high, np.maximum(low + 2, 1))
    share = rng.random(size)
    return (low * (1 - share) + high * share).astype(space.dtype)
