"""What goes into the ledger, `Results`, and what comes out of it, `Steps`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from plugrl_async._base.spaces import Batched
from plugrl_async.transitions import infos as batching
from plugrl_async.transitions.columns import concatenate
from plugrl_async.transitions.infos import Infos
from plugrl_async.transitions.records import EpisodeRecord

NO_ENVS = np.zeros(0, np.intp)


def are_steps(reset_only: np.ndarray, restarted: np.ndarray) -> np.ndarray:
    """Which results are real steps, given their flags."""
    return ~(reset_only | restarted)


class Progress(NamedTuple):
    """How far an episode had come when its env was saved."""

    episode_return: float
    length: int
    earlier_length: int  # where an episode is one life of a game: the steps of its earlier lives


Restored = Mapping[int, Progress]
"""By id, the envs whose `reset_only` row is no reset, but shows a state that was put into them."""


@dataclass(slots=True)
class Results:
    """What came back from some envs, with a row for each. Not every row is a step.

    Attributes:
        steps: The env steps behind each row: 0 for a reset or a restart, and more for a chunk.
        reset_only: The row is a reset, and the env has ignored any action that it had.
        restarted: A fault has ended the env's episode, and its action is lost. The row is also
            `truncated`.
        observations: What each step led to. At an episode's end, that is its last observation.
    """

    env_ids: np.ndarray
    rewards: np.ndarray
    steps: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    reset_only: np.ndarray
    restarted: np.ndarray
    observations: Batched = None
    infos: Infos = field(default_factory=dict)
    restored: Restored | None = None

    @classmethod
    def none(cls, observations: Batched) -> "Results":
        """With no rows. `observations` has the right nesting, and no rows either."""
        flags = np.zeros(0, bool)
        return cls(NO_ENVS, np.zeros(0), NO_ENVS, flags, flags, flags, flags, observations)


@dataclass(slots=True)
class Steps:
    """Real transitions, at most one of each env. Row `k` belongs to env `env_ids[k]`.

    Attributes:
        env_ids: The envs that have completed a step. They are not always those that acted last.
        observations: What each action was chosen on.
        actions: The actions that led to these results.
        rewards: What each step returned, like `terminated`, `truncated` and `infos`.
        next_observations: What each step led to. At an episode's end, its last observation.
        extras: What was given together with these actions.
        steps: The env steps behind each row. It is 1, unless the action was a chunk.
        restarted_env_ids: A fault has ended these envs' episodes after their last transition.
        reset_env_ids: `Stream.reset` or `set_state` has cut these envs' episodes, before any of
            these transitions.
        tasks: Each row's game or task. None unless the envs are a family's.
        episodes: A record of each episode that these steps end, with its true return.
    """

    env_ids: np.ndarray
    observations: Batched
    actions: Batched
    rewards: np.ndarray
    next_observations: Batched
    terminated: np.ndarray
    truncated: np.ndarray
    infos: Infos
    extras: dict[str, Batched]
    steps: np.ndarray
    restarted_env_ids: np.ndarray
    reset_env_ids: np.ndarray = field(default_factory=lambda: NO_ENVS, kw_only=True)
    tasks: np.ndarray | None = field(default=None, kw_only=True)
    episodes: Sequence[EpisodeRecord] = field(default=(), kw_only=True)

    def __len__(self) -> int:
        return len(self.env_ids)

    def by_agent(self) -> "Steps":
        """Not public. The same, with ids that tell the agents of one env apart."""
        return self


def join_steps(parts: Sequence[Steps]) -> Steps:
    """Several records of different envs as one."""
    if len(parts) == 1:
        return parts[0]
    ends = np.cumsum([len(part) for part in parts])
    places = [(np.arange(end - len(part), end), part.infos) for part, end in zip(parts, ends)]
    not_by_row = "infos", "restarted_env_ids", "reset_env_ids", "episodes"
    by_row = [name for name in Steps.__slots__ if name not in not_by_row]
    return Steps(
        **{name: concatenate([getattr(part, name) for part in parts]) for name in by_row},
        infos=batching.join(int(ends[-1]), places),
        restarted_env_ids=np.unique(np.concatenate([x.restarted_env_ids for x in parts])),
        reset_env_ids=np.concatenate([part.reset_env_ids for part in parts]),
        episodes=[record for part in parts for record in part.episodes],
    )
