"""`EpisodeRecord`: what users are told of one episode."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class EpisodeRecord:
    """One episode of one env.

    Attributes:
        id: Its number, as in `infos["episode_id"]`.
        seed: What `reset` was given, or None after an autoreset.
        env_index: The env that played it.
        steps: Its length.
        episode_return: The sum of its rewards.
        terminated: The env has ended it.
        truncated: A time limit, a fault or a `reset` has cut it. If neither flag is true, it was
            still open at `close`.
        start: The Unix time at which its first row was delivered.
        end: The Unix time at which its last row was.
        final_info: The info of its last step.
        task: Its game or task, if the envs are a family's.
        agent: In a game with several agents, the one whose episode it is.
    """

    id: int
    seed: int | None
    env_index: int
    steps: int
    episode_return: float
    terminated: bool
    truncated: bool
    start: float
    end: float
    final_info: dict[str, Any]
    task: str | None = None
    agent: Hashable | None = None

    @property
    def duration(self) -> float:
        """In seconds."""
        return self.end - self.start
