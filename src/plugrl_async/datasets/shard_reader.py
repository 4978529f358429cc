"""Read a dataset of Parquet shards. It holds no file open, so it can be pickled or forked."""

import json
from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from plugrl_async.datasets.episodes import About, counts_of
from plugrl_async.datasets.folder import RESUMED_KEY, UNCHECKED_KEY, add_counts, read_metadata
from plugrl_async.datasets.info_text import stack_infos
from plugrl_async.datasets.joining import concatenated
from plugrl_async.datasets.journal import Record, journals_in, read_journal
from plugrl_async.datasets.reader import Reader, reading
from plugrl_async.datasets.sealed_parquet import SealedFile
from plugrl_async.datasets.shard_columns import Decoded, column_name
from plugrl_async.datasets.shard_files import index_path, shard_path, unpublished

_INDEX_BLOCK = 256  # rows that are turned into Python values at once


class ShardReader(Reader):
    FORMAT = "shards"

    def __init__(self, data: Path, *_: Any, **__: Any) -> None:
        """Minari also passes the spaces."""
        # A writer may publish a journal while we open the dataset. If we read the journals first,
        # its episodes are then found in the metadata, and are not missed.
        journals = [read_journal(path) for path in journals_in(data).values()]
        metadata = read_metadata(data.parent)
        self._indexed = metadata["total_episodes"]
        self._unchecked = metadata.get(UNCHECKED_KEY, self._indexed)
        self._unindexed: list[tuple[int, About, list[Record]]] = []  # the episodes after those
        for records in journals:
            for record in unpublished(records, metadata):
                finished = record.note.finished
                self._unindexed += [(number, about, records) for number, about in finished]
                add_counts(metadata, record.note.run_id, counts_of([x for _, x in finished]))
        metadata["total_episodes"] += len(self._unindexed)
        self._index_starts = _index_starts(data)
        super().__init__(data, metadata, self._links(data) if RESUMED_KEY in metadata else ())
        self._latest: dict[str, tuple[Any, Any]] = {}  # of each kind of thing that was read
        named = {"observation": self._observations, "action": self._actions}
        self._leaves = {column_name(k, x): x for k, tree in named.items() for x in tree.leaves}

    def _links(self, data: Path) -> list[list[int]]:
        """An entry names the one that it resumes by that one's `episode`, not by its number."""
        names, resumes = np.full((2, self._indexed + len(self._unindexed)), -1)
        for start in [x for x in self._index_starts if x < self._indexed]:
            with reading(str(path := index_path(data, start))):
                index = SealedFile(path, start >= self._unchecked).read()[: self._indexed - start]
            names[start : start + len(index)] = index["episode"]
            if "resumes" in index.column_names:
                resumes[start : start + len(index)] = index["resumes"].fill_null(-1)
        for number, (name, about, _) in enumerate(self._unindexed, self._indexed):
            names[number], resumes[number] = name, -1 if about.resumes is None else about.resumes
        later, order = np.flatnonzero(resumes >= 0), names.argsort()
        earlier = order.take(names.searchsorted(resumes[later], sorter=order), mode="clip")
        return np.stack([earlier, later], 1)[names[earlier] == resumes[later]].tolist()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": {}}

    def _cached(self, read: Any, *key: Any) -> Any:
        found = self._latest.get(read.__name__)
        if found is None or found[0] != key:
            found = self._latest[read.__name__] = key, read(*key)
        return found[1]

    def _has_checksum(self, number: int) -> bool:
        return True  # version 2 has those of Parquet's pages

    def _lasting_name(self, number: int, about: dict[str, Any]) -> object:
        return about["episode"]

    def _read_index(self, start: int, needs_checksums: bool) -> Any:
        return SealedFile(index_path(self.data_path, start), needs_checksums).read()

    def _read_index_block(self, start: int, checked: bool, block: int) -> list[dict[str, Any]]:
        index = self._cached(self._read_index, start, checked)
        return index.slice(block * _INDEX_BLOCK, _INDEX_BLOCK).to_pylist()

    def _about(self, number: int) -> dict[str, Any]:
        if number >= self._indexed:
            episode, said, _ = self._unindexed[number - self._indexed]
            about = {"episode": episode, **said._asdict()}
        else:
            start = self._index_starts[bisect_right(self._index_starts, number) - 1]
            block, row = divmod(number - start, _INDEX_BLOCK)
            rows = self._cached(self._read_index_block, start, number >= self._unchecked, block)
            if not 0 <= row < len(rows) or (about := rows[row])["id"] != number:
                raise ValueError(f"a file in {self.data_path / 'episodes'} is missing")
        return {key: value for key, value in about.items() if value is not None}

    def _open_shard(self, shard: int, needs_checksums: bool) -> SealedFile:
        return SealedFile(shard_path(self.data_path, shard), needs_checksums)

    def _read_group(self, shard: SealedFile, group: int) -> dict[str, Decoded]:
        return self._decoded(shard.read_group(group))

    def _read_record(self, record: Record) -> dict[str, Decoded]:
        return self._decoded(record.table())

    def _decoded(self, table: Any) -> dict[str, Decoded]:
        plain = ["episode", "reward", "terminated", "truncated"]
        plain += ["info"] * (table["info"].null_count < len(table))
        columns = {name: Decoded(table[name]) for name in plain}
        return columns | {k: Decoded(table[k], x.shape, x.dtype) for k, x in self._leaves.items()}

    def _parts_in_shard(self, about: dict[str, Any], checked: bool) -> Iterator[dict[str, Any]]:
        shard = self._cached(self._open_shard, about["shard"], checked)
        start, stop, firsts = (
            about["row"],
            about["row"] + about["total_steps"] + 1,
            shard.first_rows,
        )
        while start < stop:
            group = bisect_right(firsts, start) - 1
            first, end = firsts[group], min(stop, firsts[group + 1])
            columns = self._cached(self._read_group, shard, group)
            yield {name: x.rows(start - first, end - first) for name, x in columns.items()}
            start = end

    def _parts_in_journal(self, episode: int, records: list[Record]) -> Iterator[dict[str, Any]]:
        for record in [x for x in records if x.note.first <= episode <= x.note.last]:
            columns = self._cached(self._read_record, record)
            start, stop = columns["episode"].values.searchsorted([episode, episode + 1])
            yield {name: x.rows(start, stop) for name, x in columns.items()}

    def _indexed_since(self, episode: int) -> dict[str, Any]:
        """An episode whose journal has been published since the dataset was opened."""
        starts = _index_starts(self.data_path)
        for start in starts[max(0, bisect_right(starts, self._indexed) - 1) :]:
            index = self._read_index(start, False)
            if found := index.filter(index["episode"].to_numpy() == episode).to_pylist():
                return found[0]
        raise ValueError("its journal has been deleted")

    def _steps(self, number: int) -> dict[str, Any]:
        about = self._about(number)
        if number < self._indexed:
            parts = list(self._parts_in_shard(about, number >= self._unchecked))
        else:
            episode, _, records = self._unindexed[number - self._indexed]
            try:
                parts = list(self._parts_in_journal(episode, records))
            except FileNotFoundError:
                parts = list(self._parts_in_shard(self._indexed_since(episode), True))
        whole = {name: concatenated([part[name] for part in parts]) for name in parts[0]}
        if not whole["episode"][0] == whole["episode"][-1] == about["episode"]:
            raise ValueError(f"shard {about.get('shard')} does not match the index")
        leaves, count = [whole[name] for name in self._leaves], len(self._observations.leaves)
        return {
            "observations": self._observations.nest(leaves[:count]),
            "actions": self._actions.nest([values[:-1] for values in leaves[count:]]),
            "rewards": whole["reward"][:-1],
            "terminations": whole["terminated"][:-1],
            "truncations": whole["truncated"][:-1],
            "infos": stack_infos([*map(json.loads, whole.get("info", ()))]),
        }


def _index_starts(data: Path) -> list[int]:
    names = [path.stem for path in (data / "episodes").glob("*.parquet")]
    return sorted(int(name) for name in names if name.isdigit())
