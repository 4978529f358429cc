"""Lay out the results of all envs in memory that the parent and its workers share.

Invariant: an env's rows have one owner. They are the worker's from the moment a job is posted
until it sets the env's `done` flag, else the parent's, which clears the flags when it takes them.

Env `i` has three observation rows. Rows `2i` and `2i + 1` take turns: the worker writes one while
the other still shows the last delivered observation. That one is the dummy of a skipped env, and
it survives the worker's death untorn. Row `2n + i` holds the final observation of an episode.
"""

import math
import platform
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plugrl_async._base.memory import Field
from plugrl_async._base.spaces import OBJECT, Tree
from plugrl_async._base.system import tuned

STEPPING, RESETTING, BUILDING, CALLING, CLOSING, CLOSED = range(6)
DOING = (  # in each of these phases, with the argument that limits its time
    ("step()", "step_timeout"),
    ("reset()", "reset_timeout"),
    ("its factory", "start_timeout"),
    ("a call", "reset_timeout"),
    *[("close()", "close(timeout=...)")] * 2,
)


def count(mask: np.ndarray) -> int:
    """`np.count_nonzero`, at a fraction of its cost in a process that has just woken."""
    return mask.tobytes().count(1)


def skip_count(skip: float | str, size: int) -> int:
    """floor(skip * size), without the float error that makes 0.29 * 100 come to 28.

    "auto" may skip any number.
    """
    return size if isinstance(skip, str) else math.floor(skip * size + 1e-9)


def usual_step(seconds: list[float], before: float) -> float:
    """The median, which stragglers do not move. Slow resets that come together would, and would
    then pass for normal, so it at most doubles from one look to the next.
    """
    return min(sorted(seconds)[(len(seconds) - 1) // 2], 2 * before or math.inf)


def _fence() -> None:
    """No read or write moves past a release that is followed by an acquire."""
    lock = threading.Lock()
    lock.acquire()
    lock.release()
    lock.acquire()


class Rows:
    """Named arrays, shared or private. `array.data` is a quicker view for single elements."""

    @staticmethod
    def fields(tree: Tree, size: int) -> list[Field]:
        return [
            *(((size,), dtype) for dtype in ("f8", "i4", "f8", "f8", "f8", "u1", "i8", "?", "i8")),
            *(((size,), dtype) for dtype in ("f8", "i8")),
            ((2 * size,), "u1"),
            ((5, size), "?"),
            *[((1,), "i8")] * 5,
            *(((3 * size, *x.shape), x.dtype.str) for x in tree.leaves if not x.opaque),
        ]

    def __init__(self, tree: Tree, arrays: Sequence[np.ndarray]) -> None:
        take = iter(arrays).__next__
        self.reward = take()
        self.steps = take()  # env steps behind the result
        self.seconds = take()  # time in the env behind the result
        self.finished_at = take()
        self.since = take()  # when the running env call began; 0 if none runs
        self.phase = take()  # which call that is
        self.shown = take()  # the row of the last delivered observation
        self.awaited = take()  # the envs that the parent waits for
        self._seed = take().data  # of the latest reset, plus 1; 0 once it has been taken
        self.episode_return = take()  # of the open episode. Only a saved state needs it
        self.episode_length = take()
        self.schema = take()  # where each info is, then each final info; 0 if empty or pickled
        self.flags = take()
        self.terminated, self.truncated, self.reset_only, self.restarted, self.done = self.flags
        # The parent sleeps until `needed` of the awaited envs are done, which cannot be while a
        # worker has more than `slack` jobs left. Both are hints: a missed wake-up costs a tick.
        self.needed: Any = take().data
        self.slack: Any = take().data
        self.some_awaited: Any = take().data  # if not, all are
        self.replies: Any = take().data  # set once a worker has sent a message
        self.closing: Any = take().data  # tells the workers to drop their queues
        self.size = len(self.reward)
        # Opaque leaves travel pickled, so their column is private to each process.
        self.obs = [np.empty(3 * self.size, OBJECT) if x.opaque else take() for x in tree.leaves]
        # It goes before a write of `done` and after a read. x86 keeps that order by itself.
        ordered = tuned() and platform.machine() == "x86_64"
        self.fence: Callable[[], None] | None = None if ordered else _fence

    def final_row(self, env_id: Any) -> Any:
        return 2 * self.size + env_id

    def note_seed(self, env_id: int, seed: int) -> None:
        self._seed[env_id] = seed + 1 if seed < 2**63 - 1 else 0

    def take_seed(self, env_id: int) -> int | None:
        """What the reset that began this episode was given."""
        seed, self._seed[env_id] = self._seed[env_id], 0
        return seed - 1 if seed else None

    def enough_done(self) -> bool:
        done = self.done & self.awaited if self.some_awaited[0] else self.done
        return done.tobytes().count(1) >= self.needed[0]
