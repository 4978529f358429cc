"""The parent's view of the rows: the state of each env, and its results."""

import math
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from plugrl_async._base.memory import Field
from plugrl_async._base.spaces import Batched, Tree
from plugrl_async.vector.shared.info_layouts import Layout, fields_of
from plugrl_async.vector.shared.rows import Rows
from plugrl_async.vector.tracker import Tracker

Extras = dict[int, dict[Any, Any]]
"""By env id, the parts of a result that have no shared row: `info`, `final_info`, `block_info`,
`refused`, and for a traced chunk `last_reward` and, under ("trace", n), step n's leaves and reward.
"""

_MAX_SCHEMAS = 32
_MAX_SCHEMA_BYTES = 1 << 16  # of one record in all schemas together


class Table:
    def __init__(
        self, tree: Tree, rows: Rows, mode: AutoresetMode, block_starts: np.ndarray | None
    ) -> None:
        self.tree, self.rows, self.size = tree, rows, rows.size
        self.same_step = mode is AutoresetMode.SAME_STEP
        self.block_starts = block_starts  # with blocks: the first env id of each env's block
        plain = Tracker(rows, block_starts)
        self.kernel, self.everyone = plain.kernel(), plain.everyone
        self.tracker: Tracker = self.kernel or plain
        self.pending, self.finished = plain.pending, plain.finished  # which change in place
        self.final_rows = rows.final_row(self.everyone)
        self.all, self.none = np.ones(self.size, bool), np.zeros(self.size, bool)
        self.offline: np.ndarray | None = None  # envs whose host is away
        # For agents of games: the rows whose last result was an end, with no start of an episode.
        self.without_next_episode: np.ndarray | None = None
        self.lag: np.ndarray | None = None  # how many deliveries in a row have skipped each env
        self.ended = np.zeros(self.size, bool)  # delivered a done row, and has not reset since
        self.autoresets = mode is not AutoresetMode.DISABLED
        self.tracks_ends = not self.autoresets  # whether anything reads `ended`
        self.tasks: np.ndarray | None = None  # each env's game or task, if it is a family's
        self.has_several_tasks = False
        self.extras: Extras = {}
        self.schemas: dict[Layout, tuple[int, Sequence[np.ndarray]]] = {}  # number, columns
        self.blank_records = np.full(self.size, 2 * self.size)
        rows.shown[:], rows.slack[0] = 2 * self.everyone, -1

    def set_tasks(self, tasks: Sequence[str | None]) -> None:
        """There is one for each env, or for each block."""
        if None in tasks:
            return
        self.tasks, self.has_several_tasks = np.array(tasks, object), len(set(tasks)) > 1
        if len(tasks) < self.size and self.block_starts is not None:
            self.tasks = self.tasks[np.unique(self.block_starts, return_inverse=True)[1]]

    def env_key_of(self, env_id: int) -> int:
        return env_id if self.block_starts is None else int(self.block_starts[env_id])

    def running(self) -> np.ndarray:
        return self.pending ^ self.finished

    def mask_of(self, ids: Sequence[int] | np.ndarray) -> np.ndarray:
        mask = self.none.copy()
        mask[ids] = True
        return mask

    def gather(self, rows: np.ndarray) -> list[np.ndarray]:
        """Private copies of many observations, a column per leaf."""
        columns = [column.take(rows, 0) for column in self.rows.obs]
        for k in self.tree.opaque:
            columns[k] = deepcopy(columns[k])
        return columns

    def leaves_at(self, row: int) -> list[Any]:
        """Private copies of one observation's leaves."""
        return [deepcopy(c[row]) if c.dtype.hasobject else c[row].copy() for c in self.rows.obs]

    def observation_at(self, row: int) -> Batched:
        return self.tree.nest(self.leaves_at(row))

    def drop_taken_extras(self) -> None:
        self.extras = {i: extra for i, extra in self.extras.items() if self.pending[i]}

    def repeat_last(self, env_id: int, as_final: bool) -> None:
        """Give a restart marker the last real observation."""
        shown = self.rows.shown[env_id]
        for column in self.rows.obs:
            column[self.rows.final_row(env_id) if as_final else shown ^ 1] = column[shown]

    def fields_for(self, layout: Layout) -> list[Field] | None:
        """The columns of a new schema, unless the layout has one or there is no room for one."""
        fields = fields_of(layout, self.size)
        if layout in self.schemas or fields is None or len(self.schemas) >= _MAX_SCHEMAS:
            return None
        used = sum(c[0].nbytes for _, columns in self.schemas.values() for c in columns)
        wanted = sum(math.prod(shape[1:]) * np.dtype(dtype).itemsize for shape, dtype in fields)
        return fields if used + wanted <= _MAX_SCHEMA_BYTES else None
