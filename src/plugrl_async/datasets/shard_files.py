"""Fill a shard, and make it a part of its dataset.

Invariant: a Parquet file under `data/` is whole, and on the disk before anything names it. A shard
is filled in a scratch folder. Then, under the dataset's lock, it moves to `steps/`, its episodes
join the index, and the metadata counts them.
"""

import shutil
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import FileLock, Timeout

from plugrl_async.datasets.episodes import counts_of
from plugrl_async.datasets.folder import PUBLISHED_KEY, UNCHECKED_KEY, Metadata
from plugrl_async.datasets.journal import Finished, Note, Record, journals_in, read_journal
from plugrl_async.datasets.reader import reading
from plugrl_async.datasets.sealed_parquet import SealedFile, SealedWriter
from plugrl_async.datasets.shard_columns import INDEX
from plugrl_async.recording.files import publish

GROUP_ROWS = 1 << 15  # a reader decodes a whole group for one episode
INDEX_ROWS = 20_000  # the newest index file is rewritten until it has this many
EPISODES_PER_WRITER = 10**10  # a writer numbers its episodes from a multiple of this
_GROUP_BYTES = 4 << 20  # with each stacked frame once
_STEPS = {
    "compression_level": 3,
    "use_dictionary": False,
    "write_statistics": ["episode"],
    "column_encoding": dict.fromkeys(("episode", "step"), "DELTA_BINARY_PACKED"),
}


def shard_path(data: Path, number: int) -> Path:
    return data / "steps" / f"{number:07d}.parquet"


def index_path(data: Path, first_id: int) -> Path:
    return data / "episodes" / f"{first_id:012d}.parquet"


def scratch_of(folder: Path, writer: int) -> Path:
    """Its writer holds the file `lock` in it for as long as it lives."""
    return folder / ".open" / str(writer)


def unpublished(records: list[Record], metadata: dict[str, Any]) -> list[Record]:
    """A writer may have died after it published a journal, and before it deleted that."""
    published = metadata.get(PUBLISHED_KEY, {})
    return [
        record
        for record in records
        if record.note.first >= published.get(str(record.note.first // EPISODES_PER_WRITER), 0)
    ]


class Shard:
    """After an `OSError`, only `close` works."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._file: SealedWriter | None = None
        self._group: list[Any] = []  # tables that have yet to be written
        self._rows = 0
        self._first_rows: dict[int, int] = {}  # by episode
        self._finished: list[Finished] = []
        self._note: Note  # the latest

    @property
    def size(self) -> int:
        return self._file.size if self._file else 0

    def add(self, note: Note, table: Any) -> None:
        firsts = np.flatnonzero(table["step"].to_numpy() == 0)
        episodes = table["episode"].to_numpy()[firsts]
        self._first_rows.update(zip(episodes.tolist(), (firsts + self._rows).tolist()))
        self._rows, self._note = self._rows + len(table), note
        self._finished += note.finished
        self._group.append(table)
        rows, size = sum(map(len, self._group)), sum(x.nbytes for x in self._group)
        if rows >= GROUP_ROWS or size >= _GROUP_BYTES:
            self._write_group()

    def _write_group(self) -> None:
        table, self._group = pa.concat_tables(self._group), []
        self._file = self._file or SealedWriter(self._scratch / "shard", table.schema, **_STEPS)
        self._file.write(table)

    def finish(self) -> None:
        """The slow part of publishing, which needs no lock."""
        if self._group:
            self._write_group()
        assert self._file is not None
        self._file.finish()
        self._file.close()

    def publish(self, data: Path, metadata: Metadata) -> int:
        """With the dataset's lock held. Returns by how many bytes the index has grown."""
        values = metadata.reload()
        first, shard, count = values["total_episodes"], values["shards"], len(self._finished)
        rows = [(k, self._first_rows[k], *about) for k, about in self._finished]
        columns = [range(first, first + count), [shard] * count, *zip(*rows)]
        index = pa.table([pa.array(x, field.type) for x, field in zip(columns, INDEX)], INDEX)
        before = 0
        if 0 < first - values["last_index"] < INDEX_ROWS:
            # An older index has fewer columns.
            index = pa.concat_tables([_last_index(data, values), index], promote_options="default")
            before = index_path(data, values["last_index"]).stat().st_size
        else:
            values["last_index"] = first
        publish(self._scratch / "shard", shard_path(data, shard))
        grown = _write_index(index_path(data, values["last_index"]), index, self._scratch) - before
        values |= {"total_episodes": first + count, "shards": shard + 1}
        writer = str(self._note.last // EPISODES_PER_WRITER)
        values.setdefault(PUBLISHED_KEY, {})[writer] = self._note.last + 1
        counts = counts_of([about for _, about in self._finished])
        metadata.count(self._note.run_id, counts, self.size + grown)
        metadata.save()
        return grown

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        (self._scratch / "shard").unlink(missing_ok=True)


def _last_index(data: Path, values: dict[str, Any]) -> Any:
    """Without what a writer has added to it but not yet counted."""
    path, total = index_path(data, values["last_index"]), values["total_episodes"]
    with reading("The index"):
        index = SealedFile(path, total > values.get(UNCHECKED_KEY, total)).read()
    return index[: total - values["last_index"]]


def _write_index(path: Path, index: Any, scratch: Path) -> int:
    with closing(SealedWriter(scratch / "index", index.schema)) as file:
        file.write(index)
        file.finish()
    publish(scratch / "index", path)
    return file.size


def recover(folder: Path, metadata: Metadata) -> bool:
    """Finish the work of writers that have died, with the dataset's lock held.

    Returns whether any writer is alive.
    """
    data, alive = folder / "data", set[str]()
    for scratch in (folder / ".open").glob("*"):
        try:
            with FileLock(scratch / "lock", timeout=0):
                shutil.rmtree(scratch, ignore_errors=True)
        except Timeout:
            alive.add(scratch.name)
    (scratch := folder / ".open" / "recovering").mkdir(parents=True, exist_ok=True)
    try:
        _remove_uncounted(data, metadata.reload(), scratch)
        for first, path in journals_in(data).items():
            if str(first // EPISODES_PER_WRITER) not in alive:
                _publish_journal(path, data, metadata, scratch)
                path.unlink()
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return bool(alive)


def _remove_uncounted(data: Path, values: dict[str, Any], scratch: Path) -> None:
    shard_path(data, values["shards"]).unlink(missing_ok=True)
    index_path(data, values["total_episodes"]).unlink(missing_ok=True)
    if values["total_episodes"]:
        _write_index(index_path(data, values["last_index"]), _last_index(data, values), scratch)


def _publish_journal(path: Path, data: Path, metadata: Metadata, scratch: Path) -> None:
    records = unpublished(read_journal(path), metadata.values)
    whole = [number for record in records for number, _ in record.note.finished]
    if not whole:
        return
    with closing(Shard(scratch)) as shard:
        for record in records:
            with reading("A journal"):
                table = record.table()
            if len(table := table.filter(np.isin(table["episode"].to_numpy(), whole))):
                shard.add(record.note, table)
        shard.finish()
        shard.publish(data, metadata)
