"""Add results up into episodes: their return, their length, and how they ended."""

from collections.abc import Mapping
from contextlib import suppress
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from plugrl_async._base.spaces import to_numpy
from plugrl_async.transitions.columns import Index
from plugrl_async.transitions.steps import Restored, Results


class Ending(StrEnum):
    """Why an episode is over. Datasets store these values."""

    TERMINATED = "terminated"
    TIME_LIMIT = "time_limit"  # the env has truncated it
    FAULT = "fault"  # its env was restarted
    RESET = "reset"  # the user has reset or restored its env
    STOPPED = "stopped"  # the run has ended
    CONTINUED = "continued"  # it is too long for one record, and goes on in the next


WHOLE = (Ending.TERMINATED, Ending.TIME_LIMIT)
"""The endings of an episode that ran its course."""

UNSCALED_RETURN = "unscaled_return"
"""In an episode's last info: its return beneath the env's own wrappers that scale rewards."""


class EpisodeTotal(NamedTuple):
    env_id: int
    ending: Ending
    episode_return: float
    length: int


class EpisodeCounter:
    """The totals of each env's open episode."""

    def __init__(self, size: int) -> None:
        self.returns, self.lengths = np.zeros(size), np.zeros(size, np.int64)
        self._everyone = np.arange(size).tobytes()
        self._restored_lengths: dict[int, int] = {}  # with which an env's episode was restored

    def grow(self, size: int) -> None:
        """Make room for at least this many envs."""
        if (more := size - len(self.returns)) > 0:
            self.returns = np.pad(self.returns, (0, more))
            self.lengths = np.pad(self.lengths, (0, more))
            self._everyone = np.arange(size).tobytes()

    def count(self, results: Results) -> list[EpisodeTotal]:
        """Add these results, and return the episodes that they end.

        A row with no reward, steps or flags changes nothing, so dummies may be among them.
        """
        env_ids = results.env_ids
        are_all = len(env_ids) == len(self.returns) and env_ids.tobytes() == self._everyone
        index = ... if are_all else env_ids  # `...` is much cheaper
        self.add(index, results.rewards, results.steps)
        boundaries = results.terminated | results.truncated | results.reset_only
        if 1 not in boundaries.tobytes():
            return []
        totals = []
        for row in boundaries.nonzero()[0].tolist():
            at_start = self._restored_lengths.get(env_id := env_ids.item(row), 0)
            total = self.end(env_id, _ending_of(results, row))
            # A reset that follows an episode's end, a reset or a restore cuts nothing short.
            if total.ending is not Ending.RESET or total.length > at_start:
                totals.append(total)
        if results.restored:
            self.go_on_from(results.restored)
        return totals

    def go_on_from(self, restored: Restored) -> None:
        for env_id, progress in restored.items():
            self.returns[env_id] = progress.episode_return
            self.lengths[env_id] = self._restored_lengths[env_id] = progress.length

    def add(self, index: Index, rewards: np.ndarray | float, steps: np.ndarray | int) -> None:
        """Add steps that end no episode, to the envs that `index` selects."""
        self.returns[index] += rewards
        self.lengths[index] += steps

    def end(self, env_id: int, ending: Ending) -> EpisodeTotal:
        """Close an env's episode, and begin its next at zero."""
        total = EpisodeTotal(env_id, ending, self.returns.item(env_id), self.lengths.item(env_id))
        self.returns[env_id] = self.lengths[env_id] = 0
        self._restored_lengths.pop(env_id, None)
        return total


class TrueTotals:
    """What a learner should be told of an episode, whatever was done to its rewards.

    Args:
        by_game: An episode may be one life of an Atari game. Only whole games are then told of.
    """

    def __init__(self, by_game: bool) -> None:
        self.by_game = by_game
        self._game_steps: dict[int, int] = {}  # by env, those of its game's earlier lives

    def go_on_from(self, restored: Restored) -> None:
        self._game_steps |= {env_id: x.earlier_length for env_id, x in restored.items()}

    def of(self, total: EpisodeTotal, last_info: Mapping[str, Any]) -> EpisodeTotal | None:
        """None for an episode that was cut short, or after which its game goes on."""
        length = self._game_steps.pop(total.env_id, 0) + total.length
        if total.ending not in WHOLE:
            return None
        if "game_score" in last_info and self.by_game:
            return total._replace(episode_return=last_info["game_score"], length=length)
        if self.by_game:
            self._game_steps[total.env_id] = length
            return None
        if UNSCALED_RETURN in last_info:
            return total._replace(episode_return=last_info[UNSCALED_RETURN])
        return total


def _ending_of(results: Results, row: int) -> Ending:
    if results.restarted[row]:
        return Ending.FAULT
    if results.reset_only[row]:
        return Ending.RESET
    return Ending.TERMINATED if results.terminated[row] else Ending.TIME_LIMIT


def succeeded(last_info: Mapping[str, Any]) -> bool | None:
    """Whether an episode was a success, under either usual name.

    None if it does not say, or says something else than one truth value, such as a flag for each
    goal or the text "False".
    """
    for key in filter(last_info.__contains__, ("is_success", "success")):
        with suppress(TypeError, ValueError, RuntimeError):
            said = to_numpy(last_info[key])
            if said.size == 1 and said.dtype.kind in "biuf" and said.item() in (0, 1):
                return bool(said.item())
    return None
