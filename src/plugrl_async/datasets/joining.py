"""Read an episode that `--resume` went on with as one, although each attempt stored an entry.

A stopped run stores its open episodes, and the files only grow. So the next attempt stores the rest
as further entries, each of which names the one before it.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from plugrl_async._base.spaces import Tree
from plugrl_async.datasets.info_text import info_at, stack_infos

_FROM_THE_LAST = ("ending", "ended_at", "last_agent_version")


class Numbering:
    """Which entries make up each episode. An episode has the place of its first.

    Args:
        entries: How many there are.
        links: The numbers of a stopped entry, and of the one that resumes it.
    """

    def __init__(self, entries: int, links: Iterable[Sequence[int]]) -> None:
        self._next = {earlier: later for earlier, later in links if earlier < later < entries}
        later = np.sort(np.array([*self._next.values()], np.int64))
        self._episodes_before = later - np.arange(len(later))  # each of those later entries
        self.episodes = entries - len(later)

    def entries_of(self, episode: int) -> list[int]:
        if not self._next:
            return [episode]
        entries = [episode + int(self._episodes_before.searchsorted(episode, "right"))]
        while entries[-1] in self._next:
            entries.append(self._next[entries[-1]])
        return entries


def join_abouts(abouts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    if len(abouts) == 1:
        return abouts[0]
    sums = {key: sum(about[key] for about in abouts) for key in ("total_steps", "rewards_sum")}
    return abouts[0] | {key: abouts[-1][key] for key in _FROM_THE_LAST if key in abouts[-1]} | sums


def join_entries(
    parts: Sequence[dict[str, Any]], observations: Tree, actions: Tree
) -> dict[str, Any]:
    """A part's last observation is the next one's first."""
    if len(parts) == 1:
        return parts[0]
    joined = {
        key: np.concatenate([part[key] for part in parts])
        for key in ("rewards", "terminations", "truncations")
    }
    joined["truncations"][:-1] = False
    for key, tree, repeated in (("observations", observations, 1), ("actions", actions, 0)):
        by_leaf = ([leaf.pick(part[key], key) for part in parts] for leaf in tree.leaves)
        joined[key] = tree.nest(
            [concatenated([x[0], *(y[repeated:] for y in x[1:])]) for x in by_leaf]
        )
    infos = [
        info_at(part["infos"], row)
        for k, part in enumerate(parts if any(part["infos"] for part in parts) else ())
        for row in range(k > 0, len(part["rewards"]) + 1)
    ]
    return joined | {"infos": stack_infos([*map(_as_stored, infos)])}


def _as_stored(info: Any) -> Any:
    if isinstance(info, dict):
        return {key: _as_stored(value) for key, value in info.items()}
    return info.tolist() if isinstance(info, (np.ndarray, np.generic)) else info


def concatenated(parts: list[Any]) -> Any:
    """Of arrays, or of lists of texts."""
    if len(parts) == 1:
        return parts[0]
    return [x for part in parts for x in part] if type(parts[0]) is list else np.concatenate(parts)
