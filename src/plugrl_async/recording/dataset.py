"""Cut an engine's results into episodes, and have them stored.

The stepping path only appends bytes. Long episodes go to the writer thread in pieces, which it
keeps compressed on disk until the episode ends, so memory does not grow with episode length.
"""

import pickle
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from plugrl_async.errors import ConfigError
from plugrl_async.recording.backlog import Backlog
from plugrl_async.recording.minari_store import MinariStore
from plugrl_async.recording.stats import Stats
from plugrl_async.vector.delivery import Delivery
from plugrl_async.vector.parent.pool import Pool
from plugrl_async.vector.source import Tap

_BUFFERED = 192 << 20  # bytes that all open episodes together may keep in memory
MAX_EPISODE_BYTES = 1 << 30  # Minari loads an episode whole; a longer one is stored in parts


class _Episode:
    """Columns of one open episode: observation leaves, action leaves, rewards."""

    def __init__(self, first_step: int, count: int) -> None:
        self.first_step = first_step  # of its env, in this run
        self.steps = 0
        self.spilled = False
        self.columns: list[list[Any]] = [[] for _ in range(count)]


class DatasetTap(Tap):
    def __init__(self, folder: Path, pool: Pool, stats: Stats, run_name: str) -> None:
        if pool.actions.opaque:
            raise ConfigError("A dataset needs an action space made of arrays.")
        self._stats, self._run_name = stats, run_name
        self._store = MinariStore(folder, pool.table.tree, pool.actions)
        self._leaves = [*pool.table.tree.leaves, *pool.actions.leaves]
        self._count = len(pool.table.tree.leaves)
        self._row_bytes = sum(x.dtype.itemsize * int(np.prod(x.shape)) + 64 for x in self._leaves)
        self._piece = max(1, _BUFFERED // pool.table.size // self._row_bytes)
        self._open: dict[int, _Episode] = {}
        self._actions: dict[int, tuple[list[np.ndarray], int]] = {}
        self._steps = [0] * pool.table.size
        self._backlog = Backlog(f"the dataset {folder}", self._commit)
        pool.trace()
        pool.taps.append(self)

    def congested(self) -> bool:
        return self._backlog.congested()

    def accepted(self, ids: np.ndarray, columns: Sequence[np.ndarray], horizon: int) -> None:
        leaves = self._leaves[self._count :]
        chunks = [np.array(c if horizon else c[None], x.dtype) for c, x in zip(columns, leaves)]
        self._actions.update((i, (chunks, k)) for k, i in enumerate(ids.tolist()))

    def delivered(self, delivery: Delivery) -> None:
        ids, obs = delivery.ids(), delivery.rows.obs
        columns = (delivery.last_rows(), delivery.begun(), *delivery.flags[:4])
        for i, last, begun, terminated, truncated, reset_only, restarted in zip(
            ids.tolist(), *(column[ids].tolist() for column in columns)
        ):
            if not reset_only and i in self._open:
                steps = delivery.earlier_steps(i)
                if not restarted:
                    steps.append(([column[last] for column in obs], delivery.last_reward(i)))
                for t, (leaves, reward) in enumerate(steps):
                    self._step(i, t, leaves, reward)
            if terminated or truncated or reset_only:
                self._end(i, terminated, truncated or reset_only)
            if begun:
                self._begin(i, [column[delivery.rows.shown[i]] for column in obs])

    def _begin(self, i: int, leaves: Sequence[Any]) -> None:
        episode = self._open[i] = _Episode(self._steps[i], len(self._leaves) + 1)
        self._append(episode, leaves)

    def _append(self, episode: _Episode, values: Sequence[Any]) -> None:
        for column, leaf, value in zip(episode.columns, self._leaves, values):
            column.append(value if leaf.opaque else value.tobytes())

    def _step(self, i: int, t: int, leaves: Sequence[Any], reward: float) -> None:
        episode = self._open[i]
        if episode.steps and episode.steps * self._row_bytes >= MAX_EPISODE_BYTES:
            seam = [column[-1] for column in episode.columns[: self._count]]
            self._end(i, False, True)
            episode = self._open[i] = _Episode(self._steps[i], len(episode.columns))
            episode.columns[: self._count] = [[value] for value in seam]
        elif len(episode.columns[0]) > self._piece:
            piece, episode.columns = episode.columns, [[] for _ in episode.columns]
            self._backlog.add(self._size(piece), self._spill, i, piece)
            episode.spilled = True
        chunks, k = self._actions[i]
        self._append(episode, [*leaves, *(chunk[t, k] for chunk in chunks)])
        episode.columns[-1].append(reward)
        episode.steps += 1
        self._steps[i] += 1

    def _end(self, i: int, terminated: bool, truncated: bool) -> None:
        episode = self._open.pop(i, None)
        if episode is not None and episode.steps:
            size = self._size(episode.columns)
            self._backlog.add(size, self._save, i, episode, terminated, truncated)

    def _size(self, columns: list[list[Any]]) -> int:
        return len(columns[0]) * self._row_bytes

    def _spill(self, i: int, piece: list[list[Any]]) -> None:
        data = pickle.dumps(piece, 5)
        with (self._store.scratch / str(i)).open("ab") as file:
            pickle.dump((len(data), pa.compress(data, "lz4", asbytes=True)), file, 5)

    def _unspill(self, i: int) -> list[list[list[Any]]]:
        path, pieces = self._store.scratch / str(i), []
        with path.open("rb") as file, suppress(EOFError):
            while True:
                size, data = pickle.load(file)
                pieces.append(pickle.loads(pa.decompress(data, size, "lz4")))
        path.unlink()
        return pieces

    def _save(self, i: int, episode: _Episode, terminated: bool, truncated: bool) -> None:
        pieces = [*(self._unspill(i) if episode.spilled else ()), episode.columns]
        *joined, rewards = ([value for part in parts for value in part] for parts in zip(*pieces))
        arrays: list[Any] = []
        for k, (leaf, values) in enumerate(zip(self._leaves, joined, strict=True)):
            if not leaf.opaque:
                padding = [bytes(len(values[0]))] if k >= self._count else []
                flat = np.frombuffer(b"".join(values + padding), leaf.dtype)
            arrays.append(values if leaf.opaque else flat.reshape(-1, *leaf.shape))
        details = {"run": self._run_name, "env_index": i, "first_step": episode.first_step}
        observations, actions = arrays[: self._count], arrays[self._count :]
        self._store.add(
            observations, actions, np.array([*rewards, 0.0]), terminated, truncated, details
        )
        self._report()

    def _commit(self) -> None:
        self._store.commit()
        self._report()

    def _report(self) -> None:
        self._stats.saved_episodes = self._store.saved_episodes
        self._stats.saved_steps = self._store.saved_steps

    def close(self) -> None:
        """Store the episodes that are still open, as truncated."""
        for i in list(self._open):
            self._end(i, False, True)
        self._backlog.add(0, self._commit)
        self._backlog.close()
        shutil.rmtree(self._store.scratch, ignore_errors=True)
        with suppress(OSError):  # after a full disk, that may have made room for the count
            self._commit()
        self._backlog.check()
