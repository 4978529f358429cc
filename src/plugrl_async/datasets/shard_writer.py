"""Append episodes to a dataset of Parquet shards, which any number of processes may do at once.

Rows go to a journal, where they count as saved, and to a shard, which takes the journal's place
when it is published. If the shard cannot be written, the journal stays.
"""

import time
from contextlib import suppress
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from filelock import FileLock

from plugrl_async.datasets import shard_files
from plugrl_async.datasets.episodes import About, Episode, Piece, RowLayout
from plugrl_async.datasets.folder import Metadata, Origin, make_folder, writable
from plugrl_async.datasets.journal import JournalWriter, Note
from plugrl_async.datasets.shard_columns import column_name, to_arrow
from plugrl_async.datasets.shard_files import EPISODES_PER_WRITER, Shard, recover
from plugrl_async.datasets.writer import Writer
from plugrl_async.errors import StorageError

SHARD_BYTES, SHARD_SECONDS = 256 << 20, 20.0
FIRST_SHARD_SECONDS = 1.0  # so that a new run soon has one to show
_PART_BYTES = 16 << 20  # of rows that are encoded together


class _Part(NamedTuple):
    episode: int
    about: About
    first_step: int
    piece: Piece
    rows: int

    @property
    def is_last(self) -> bool:
        return self.first_step + self.rows > self.about.total_steps


class ShardWriter(Writer):
    def __init__(self, folder: Path, layout: RowLayout, origin: Origin) -> None:
        super().__init__(folder, layout)
        leaves = layout.observations.leaves, layout.actions.leaves
        self._leaves = [*leaves[0], *leaves[1]]
        self._names = [
            column_name(k, x) for k, xs in zip(("observation", "action"), leaves) for x in xs
        ]
        if len({*self._names}) < len(self._names):
            raise StorageError("Two parts of a space get the same column name. Rename one.")
        layout.check_storable(lambda leaf, values: to_arrow(leaf, [values], np.zeros(2, bool)))
        self._run_id = origin.run_id
        self._lock = FileLock(folder / ".lock", thread_local=False)
        with writable(folder):
            make_folder(folder)
            with self._lock:
                self._open(origin)
        self._parts: list[_Part] = []  # that are in no file yet
        self._waiting_rows = 0
        self._most_rows = max(1, min(shard_files.GROUP_ROWS, _PART_BYTES // layout.dtype.itemsize))
        self._incomplete: set[int] = set()  # episodes of which a part could not be written
        self._journal: JournalWriter | None = None
        self._shard: Shard | None = Shard(self.scratch)  # None once a write has failed
        self._error: OSError | None = None
        self._published_bytes = 0
        self._shard_seconds, self._shard_due = FIRST_SHARD_SECONDS, 0.0

    def _open(self, origin: Origin) -> None:
        others_write = False
        if (self._data / "metadata.json").exists():
            others_write = recover(self.folder, Metadata.existing(self.folder, "shards"))
        self._metadata = Metadata.for_writer(
            self.folder, "shards", self.layout, origin, others_write
        )
        number = self._metadata.values["writers"]
        self._metadata.values["writers"] += 1
        self._metadata.save()
        self._episode = number * EPISODES_PER_WRITER
        self.scratch = shard_files.scratch_of(self.folder, number)
        for folder in (self.scratch, *(self._data / x for x in ("steps", "episodes", "journals"))):
            folder.mkdir(parents=True, exist_ok=True)
        self._sync_own_folders()
        self._own_lock = FileLock(self.scratch / "lock", thread_local=False)
        self._own_lock.acquire()

    def add(self, episode: Episode) -> int:
        number, step = self._episode, 0
        self._episode += 1
        for piece in episode.pieces:
            rows = len(piece.data) // self.layout.dtype.itemsize
            self._parts.append(_Part(number, episode.about, step, piece, rows))
            step, self._waiting_rows = step + rows, self._waiting_rows + rows
            if self._waiting_rows >= self._most_rows:
                self._write_parts()
        self._raise_error()
        return number

    def _has_unsaved(self) -> bool:
        return bool(self._parts) or super()._has_unsaved()

    def _write_parts(self) -> None:
        parts, self._parts, self._waiting_rows = self._parts, [], 0
        if parts and not self._try_parts(parts):
            # The disk was full, and deleting the unfinished shard has freed some room. Try the
            # episodes one by one, since some may fit now.
            for number, of_one in groupby(parts, lambda part: part.episode):
                if not self._try_parts(list(of_one)):
                    self._incomplete.add(number)

    def _try_parts(self, parts: list[_Part]) -> bool:
        """Whether they are in the journal."""
        if not (parts := [part for part in parts if part.episode not in self._incomplete]):
            return True
        finished = [(part.episode, part.about) for part in parts if part.is_last]
        note = Note(self._run_id, parts[0].episode, parts[-1].episode, finished)
        table = self._table(parts)
        try:
            if self._journal is None:
                self._journal = JournalWriter(self._data, note.first)
                self._shard_due = time.monotonic() + self._shard_seconds
            self._journal.append(note, table)
        except OSError as error:
            self._give_up_shard(error)
            return False
        self._unsaved += [about for _, about in finished]
        try:
            if self._shard is not None:
                self._shard.add(note, table)
                self.written_bytes = self._published_bytes + self._shard.size
        except OSError as error:
            self._give_up_shard(error)
        return True

    def _table(self, parts: list[_Part]) -> Any:
        layout, (episodes, abouts, starts, pieces, counts) = self.layout, zip(*parts)
        blocks = [np.frombuffer(piece.data, layout.dtype) for piece in pieces]
        first_rows = np.cumsum(counts) - counts
        steps = np.arange(sum(counts)) + np.repeat(starts - first_rows, counts)
        by_piece = (chain(*layout.columns(x, piece.objects)) for x, piece in zip(blocks, pieces))
        columns = {"episode": np.repeat(episodes, counts), "step": steps}
        for name, leaf, values in zip(self._names, self._leaves, zip(*by_piece)):
            columns[name] = to_arrow(leaf, values, steps == 0)
        for name in ("reward", "terminated", "truncated"):
            columns[name] = np.concatenate([block[name] for block in blocks])
        columns["last"] = steps == np.repeat([about.total_steps for about in abouts], counts)
        # Always there, so that all shards have one schema.
        infos = [row[-1] for piece in pieces for row in piece.objects] if layout.infos else None
        columns["info"] = (
            pa.array(infos, pa.string()) if infos else pa.nulls(len(steps), pa.string())
        )
        return pa.table(columns)

    def _give_up_shard(self, error: OSError) -> None:
        self._error = self._error or error
        shard, self._shard = self._shard, None
        with suppress(OSError):
            if shard is not None:
                shard.close()

    def _raise_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _commit(self, last: bool) -> None:
        self._write_parts()
        self._metadata.check_present()
        if self._journal is not None:
            self._journal.sync()
            self._count_as_saved()
            is_full = self._shard is not None and self._shard.size >= SHARD_BYTES
            if last or is_full or time.monotonic() >= self._shard_due:
                self._publish(self._journal)
        self._raise_error()

    def _publish(self, journal: JournalWriter) -> None:
        if (shard := self._shard) is None:
            return
        try:
            shard.finish()
            with self._lock:
                self._published_bytes += shard.size + shard.publish(self._data, self._metadata)
        except OSError as error:
            self._give_up_shard(error)
            return
        except StorageError:
            self._shard = None
            raise
        journal.close()
        self._journal, self._shard = None, Shard(self.scratch)
        self.written_bytes, self.written_files = self._published_bytes, self.written_files + 1
        self._shard_seconds = min(4 * self._shard_seconds, SHARD_SECONDS)
        journal.path.unlink()

    def close(self) -> None:
        for unfinished in (self._journal, self._shard):
            with suppress(OSError):
                if unfinished is not None:
                    unfinished.close()
        super().close()
