"""The actions of one space: drawn at random, or read from an answer and given their noise.

Everywhere here they are a list with an array of [horizon, rows, ...] for each leaf.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from plugrl_async._base.spaces import Misfit, Tree, to_numpy
from plugrl_async.policies.agent import Mismatch
from plugrl_async.policies.options import PolicyOptions
from plugrl_async.protocol.codec import brief


class Actions:
    def __init__(self, space: Any, options: PolicyOptions, rng: np.random.Generator) -> None:
        """`space` is None if nobody has said what it is. An action is then any one array."""
        self.space, self.horizon, self._options = space, options.action_horizon, options
        self._tree, self._rng = Tree(space), rng
        self._random = [RandomPolicy(leaf.space, rng) for leaf in self._tree.leaves]
        self.parts = range(len(self._random))
        self.width = sum(math.prod(leaf.shape) for leaf in self._tree.leaves)
        if space is None and (options.epsilon or options.action_noise):
            raise unknown_space()
        if options.action_noise and not any(part.has_floats for part in self._random):
            raise Mismatch(f"--action-noise needs float actions, not {space}. Use --epsilon.")

    def nest(self, leaves: Sequence[np.ndarray]) -> Any:
        return self._tree.nest(leaves)

    def on_the_wire(self, leaves: list[np.ndarray]) -> Any:
        return leaves[0] if self._tree.bare else leaves

    def draw(self, rows: int, masks: Any = None) -> list[np.ndarray]:
        """Here and below, a random action is one that the action masks allow."""
        return [part.draw((self.horizon, rows), masks) for part in self._random]

    def blank(self, rows: int) -> list[np.ndarray]:
        return [np.zeros((self.horizon, rows, *x.shape), np.float32) for x in self._tree.leaves]

    def read(
        self, answer: Any, rows: int, exact: bool = False, masks: Any = None
    ) -> list[np.ndarray]:
        """An answer for one step is repeated. Unless `exact`, the client checks a row's shape."""
        chunks, lead = [], (self.horizon, rows)
        for leaf in self._tree.leaves:
            given = chunk = to_numpy(leaf.pick(answer, "actions"))
            known = self.space is not None
            if given.ndim == len(leaf.shape) + 1 if known else given.shape[:2] != lead:
                chunk = given[None].repeat(self.horizon, 0)
            shaped = not (exact and known) or chunk.shape[2:] == leaf.shape
            if chunk.shape[:2] != lead or chunk.dtype.kind not in "biuf" or not shaped:
                row = "".join(f", {size}" for size in leaf.shape) if known else ", ..."
                raise Misfit(
                    f"The policy returned {brief(given)} as {leaf.name('actions')} for {rows} "
                    f"rows. It must return numbers of shape [{rows}{row}] or "
                    f"[{self.horizon}, {rows}{row}]."
                )
            chunks.append(chunk)
        return self._with_noise(chunks, masks)

    def _with_noise(self, chunks: list[np.ndarray], masks: Any) -> list[np.ndarray]:
        deviation, epsilon = self._options.action_noise, self._options.epsilon
        if deviation:
            chunks = [part.shaken(chunk, deviation) for part, chunk in zip(self._random, chunks)]
        if epsilon:
            chosen = self._rng.random(chunks[0].shape[:2]) < epsilon
            chunks = [part.replaced(x, chosen, masks) for part, x in zip(self._random, chunks)]
        return chunks


def unknown_space() -> Mismatch:
    return Mismatch(
        "The action space is unknown. Start the server with --action-dim or --discrete-actions."
    )


class RandomPolicy:
    """For a space that is one array."""

    def __init__(self, space: Any, rng: np.random.Generator) -> None:
        self.space, self._rng = space, rng
        self.has_floats = isinstance(space, spaces.Box) and np.dtype(space.dtype).kind == "f"
        if self.has_floats:
            # An open side gets a width of 2.
            low = np.where(space.bounded_below, space.low, np.minimum(space.high - 2, -1))
            self._bounds = low, np.where(space.bounded_above, space.high, np.maximum(low + 2, 1))

    def shaken(self, actions: np.ndarray, deviation: float) -> np.ndarray:
        if not self.has_floats:
            return actions
        noisy = actions + self._rng.normal(0, deviation, actions.shape)
        return noisy.clip(self.space.low, self.space.high).astype(self.space.dtype)

    def replaced(self, actions: np.ndarray, chosen: np.ndarray, masks: Any) -> np.ndarray:
        drawn = self.draw((len(chosen), chosen.shape[1]), masks).reshape(actions.shape)
        return np.where(chosen.reshape(*chosen.shape, *[1] * (actions.ndim - 2)), drawn, actions)

    def draw(self, lead: tuple[int, int], masks: Any = None) -> np.ndarray:
        space, rng = self.space, self._rng
        size = (*lead, *space.shape)
        if self.has_floats:
            (low, high), share = self._bounds, rng.random(size)
            return (low * (1 - share) + high * share).astype(space.dtype)
        if isinstance(space, spaces.MultiBinary):
            return rng.integers(0, 2, size, space.dtype)
        if isinstance(space, spaces.Box):
            return rng.integers(space.low, space.high, size, space.dtype, endpoint=True)
        if isinstance(space, spaces.Discrete) and _are_masks(masks, (lead[1], int(space.n))):
            chances = (1 - rng.random((*lead, space.n))) * (masks != 0)
            return (space.start + chances.argmax(2)).astype(space.dtype)
        count = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return (space.start + rng.integers(0, count, size)).astype(space.dtype)


def _are_masks(masks: Any, shape: tuple[int, int]) -> bool:
    return isinstance(masks, np.ndarray) and masks.shape == shape and masks.dtype.kind in "biuf"
