"""Append episodes to a dataset of Parquet shards, which any number of processes may do at once.

Invariant: a file under `data/` is whole, and on the disk before anything names it. A writer fills a
shard in its scratch folder. Then, under the dataset's lock, it moves it to `steps/`, adds its
episodes to the index, and counts them in the metadata.
"""

import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from plugrl_async.errors import StorageError
from plugrl_async.recording.files import publish, sync_folder
from plugrl_async.recording.storage.episodes import Episode, Piece, RowLayout
from plugrl_async.recording.storage.folder import Metadata, Origin, make_folder, writable
from plugrl_async.recording.storage.shard_columns import INDEX, column_name, to_arrow
from plugrl_async.recording.storage.writer import Writer

SHARD_BYTES = 256 << 20
GROUP_BYTES, GROUP_ROWS = 16 << 20, 1 << 15  # a reader decodes a whole group for one episode
INDEX_ROWS = 20_000  # the newest index file is rewritten until it has this many
_EPISODES_PER_WRITER = 10**10
_PARQUET = {"compression": "zstd", "write_page_checksum": True}
_STEPS = _PARQUET | {
    "compression_level": 3,
    "use_dictionary": False,
    "write_statistics": ["episode"],
    "column_encoding": dict.fromkeys(("episode", "step"), "DELTA_BINARY_PACKED"),
}


def shard_path(data: Path, number: int) -> Path:
    return data / "steps" / f"{number:07d}.parquet"


def index_path(data: Path, first_id: int) -> Path:
    return data / "episodes" / f"{first_id:012d}.parquet"


def read_index(path: Path) -> Any:
    with path.open("rb") as file:
        return pq.ParquetFile(file, page_checksum_verification=True).read(use_threads=False)


class ShardWriter(Writer):
    _longest_wait = 20.0

    def __init__(self, folder: Path, layout: RowLayout, origin: Origin) -> None:
        super().__init__(folder, layout)
        leaves = layout.observations.leaves, layout.actions.leaves
        self._leaves = [*leaves[0], *leaves[1]]
        self._names = [
            column_name(k, x) for k, xs in zip(("observation", "action"), leaves) for x in xs
        ]
        if len({*self._names}) < len(self._names):
            raise StorageError("Two parts of a space get the same column name. Rename one.")
        self.scratch = folder / ".open" / secrets.token_hex(8)
        self._own_lock = FileLock(self.scratch / "lock", thread_local=False)
        self._lock = FileLock(folder / ".lock", thread_local=False)
        with writable(folder):
            make_folder(folder)
            with self._lock:
                self._open(origin)
        self._file: Any = None
        self._parquet: Any = None
        self._index: list[tuple[Any, ...]] = []  # of the shard's episodes
        self._rows = self._shard_bytes = 0  # in the shard
        self._group: list[tuple[int, int, int, Piece]] = []  # episode, first step, episode's steps
        self._group_rows = 0
        self._most_rows = max(1, min(GROUP_ROWS, GROUP_BYTES // layout.dtype.itemsize))

    def _open(self, origin: Origin) -> None:
        both = self.layout.observations.space, self.layout.actions.space
        self._metadata = Metadata(self.folder, "shards", both, origin)
        values = self._metadata.values
        self._episode = values.setdefault("writers", 0) * _EPISODES_PER_WRITER
        values["writers"] += 1
        values.setdefault("shards", 0)
        values.setdefault("last_index", 0)
        for scratch in self.scratch.parent.glob("*"):
            with suppress(Timeout), FileLock(scratch / "lock", timeout=0):  # its writer is dead
                shutil.rmtree(scratch, ignore_errors=True)
        self._metadata.save()
        for folder in (self.scratch, self._data / "steps", self._data / "episodes"):
            folder.mkdir(parents=True, exist_ok=True)
        for folder in (self._data, self.folder, self.folder.absolute().parent):
            with suppress(PermissionError):
                sync_folder(folder)
        self._own_lock.acquire()
        # What a writer had moved here but not yet counted.
        shard_path(self._data, values["shards"]).unlink(missing_ok=True)
        index_path(self._data, values["total_episodes"]).unlink(missing_ok=True)
        if values["total_episodes"]:
            self._write_index(values["last_index"], self._last_index(values))

    def _write(self, episode: Episode) -> None:
        self._index.append((self._episode, self._rows, *episode.about))
        step, size = 0, self.layout.dtype.itemsize
        for piece in episode.pieces:
            self._group.append((self._episode, step, episode.about.total_steps, piece))
            rows = len(piece.data) // size
            step, self._group_rows = step + rows, self._group_rows + rows
            if self._group_rows >= self._most_rows:
                self._write_group()
        self._episode, self._rows = self._episode + 1, self._rows + step

    def commit_if_due(self) -> None:
        if self._shard_bytes >= SHARD_BYTES:
            self.commit()
        super().commit_if_due()

    def _write_group(self) -> None:
        episodes, starts, totals, pieces = zip(*self._group)
        self._group, self._group_rows, layout = [], 0, self.layout
        rows = np.frombuffer(b"".join([piece.data for piece in pieces]), layout.dtype)
        counts = np.array([len(piece.data) for piece in pieces]) // layout.dtype.itemsize
        steps = np.arange(len(rows)) + np.repeat(starts - (counts.cumsum() - counts), counts)
        objects = [row for piece in pieces for row in piece.objects]
        observations, actions = layout.columns(rows, objects)
        columns = {"episode": np.repeat(episodes, counts), "step": steps}
        for name, leaf, values in zip(self._names, self._leaves, [*observations, *actions]):
            columns[name] = to_arrow(leaf, values, steps == 0)
        columns |= {name: rows[name] for name in ("reward", "terminated", "truncated")}
        columns["last"] = steps == np.repeat(totals, counts)
        # Always there, so that all shards have one schema.
        infos = [row[-1] for row in objects] if layout.infos else None
        columns["info"] = (
            pa.array(infos, pa.string()) if infos else pa.nulls(len(rows), pa.string())
        )
        table = pa.table(columns)
        if self._parquet is None:
            self._file = (self.scratch / "shard").open("wb")
            self._parquet = pq.ParquetWriter(self._file, table.schema, **_STEPS)
        self._parquet.write_table(table)
        self._note_size()

    def _note_size(self) -> None:
        self.written_bytes += self._file.tell() - self._shard_bytes
        self._shard_bytes = self._file.tell()

    def _commit(self) -> None:
        if self._group:
            self._write_group()
        self._parquet.close()
        self._note_size()
        with self._file:
            self._file.flush()
            os.fsync(self._file.fileno())  # before the lock, which others may be waiting for
        self._metadata.reload()  # or taking the lock would make the folder anew
        with self._lock:
            values = self._metadata.reload()
            first, shard, count = values["total_episodes"], values["shards"], len(self._index)
            publish(self.scratch / "shard", shard_path(self._data, shard))
            columns = [range(first, first + count), [shard] * count, *zip(*self._index)]
            index = pa.table([pa.array(x, field.type) for x, field in zip(columns, INDEX)], INDEX)
            before = 0
            if 0 < first - values["last_index"] < INDEX_ROWS:
                before = index_path(self._data, values["last_index"]).stat().st_size
                index = pa.concat_tables([self._last_index(values), index])
            else:
                values["last_index"] = first
            grown = self._write_index(values["last_index"], index) - before
            values |= {"total_episodes": first + count, "shards": shard + 1}
            self._metadata.count(self._unsaved, self._shard_bytes + grown)
            self._metadata.save()
        self.written_bytes += grown
        self.written_files += 1
        self._parquet, self._index, self._rows, self._shard_bytes = None, [], 0, 0

    def _last_index(self, values: dict[str, Any]) -> Any:
        counted = values["total_episodes"] - values["last_index"]
        return read_index(index_path(self._data, values["last_index"]))[:counted]

    def _write_index(self, first_id: int, index: Any) -> int:
        with (self.scratch / "index").open("wb") as file:
            pq.write_table(index, file, **_PARQUET)
            size = file.tell()
        publish(self.scratch / "index", index_path(self._data, first_id))
        return size

    def close(self) -> None:
        for unfinished in (self._parquet, self._file):
            with suppress(Exception):  # it has failed before, or there is none
                unfinished.close()
        super().close()
