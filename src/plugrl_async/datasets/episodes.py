"""An episode on its way to a writer.

It has a row for each observation. A row also holds the action taken there and what that gave, which
is zero in the last row.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from plugrl_async._base.spaces import Leaf, Tree
from plugrl_async.errors import ConfigError
from plugrl_async.transitions.episodes import WHOLE


class About(NamedTuple):
    """What both formats say of an episode, under these names. None is unknown."""

    total_steps: int
    rewards_sum: float
    ending: str | None
    env: str | None
    seed: int | None
    env_seed: int | None
    env_episode: int | None
    env_index: int | None
    first_step: int | None
    ended_at: float | None
    run: str | None
    attempt: int | None
    process: int | None
    agent: str | None = None
    agent_version: int | None = None  # that chose its first action
    last_agent_version: int | None = None
    restored_at_step: int | None = None  # of its episode, if it began with a saved state
    resumes: int | None = None  # the entry that it goes on from, as `Writer.add` numbered that
    game: str | None = None  # the same for all agents' episodes of one game, from reset to end
    player: str | None = None  # the agent of that game
    policy: str | None = None  # that plays it


OPTIONAL_FIELDS = (*About._field_defaults,)


def counts_of(episodes: Sequence[About]) -> Counter[str]:
    """An entry that resumes another is no further episode."""
    resumed = sum(about.resumes is not None for about in episodes)
    return Counter(
        episodes=len(episodes) - resumed,
        resumed=resumed,
        whole_episodes=sum(about.ending in WHOLE for about in episodes),
        steps=sum(about.total_steps for about in episodes),
    )


class Piece(NamedTuple):
    """Consecutive rows of one episode."""

    data: bytes  # records of `RowLayout.dtype`
    objects: list[tuple[Any, ...]]  # for each row its texts, then its info as JSON; or empty


class Episode(NamedTuple):
    about: About
    pieces: Iterable[Piece]  # a long episode's are loaded one at a time


class RowLayout:
    def __init__(self, observations: Tree, actions: Tree, infos: bool) -> None:
        if actions.opaque:
            raise ConfigError("A dataset needs an action space made of arrays.")
        self.observations, self.actions, self.infos = observations, actions, infos
        self.has_objects = infos or bool(observations.opaque)
        self.observed = {f"o{k}": x for k, x in enumerate(observations.leaves) if not x.opaque}
        self.acted = {f"a{k}": leaf for k, leaf in enumerate(actions.leaves)}
        fields: list[Any] = [(k, x.dtype, x.shape) for k, x in (self.observed | self.acted).items()]
        fields += [("reward", "f8"), ("terminated", "?"), ("truncated", "?")]
        self.dtype: Any = np.dtype(fields, align=True)

    def check_storable(self, encode: Callable[[Leaf, np.ndarray], Any]) -> None:
        """Raise for a part of a space whose values a format's `encode` fails on."""
        for root, leaves in (("observation", self.observed), ("action", self.acted)):
            for leaf in leaves.values():
                try:
                    encode(leaf, np.zeros((2, *leaf.shape), leaf.dtype))
                except (ValueError, TypeError, NotImplementedError, ArithmeticError):
                    raise ConfigError(
                        f"This dataset format cannot store {leaf.name(root)}, which has the dtype "
                        f"{leaf.dtype.str} and the shape {leaf.shape}. Wrap the env to leave it "
                        "out, or to give it values of a usual dtype."
                    ) from None

    def columns(self, rows: np.ndarray, objects: list[Any]) -> tuple[list[Any], list[Any]]:
        """The values of each observation leaf, and of each action leaf."""
        texts = {k: [row[n] for row in objects] for n, k in enumerate(self.observations.opaque)}
        count = len(self.observations.leaves)
        observations = [texts[k] if k in texts else rows[f"o{k}"] for k in range(count)]
        return observations, [rows[name] for name in self.acted]
