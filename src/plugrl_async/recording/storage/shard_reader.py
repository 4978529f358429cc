"""Read a dataset of Parquet shards. It holds no file open, so it can be pickled or forked."""

import json
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from plugrl_async.recording.storage.folder import read_metadata
from plugrl_async.recording.storage.infos import stack_infos
from plugrl_async.recording.storage.reader import Reader
from plugrl_async.recording.storage.shard_columns import Decoded, column_name
from plugrl_async.recording.storage.shard_writer import index_path, read_index, shard_path

_INDEX_BLOCK = 256  # rows that are turned into Python values at once


class ShardReader(Reader):
    FORMAT = "shards"

    def __init__(self, data: Path, *_: Any, **__: Any) -> None:
        """Minari also passes the spaces."""
        super().__init__(data, read_metadata(data.parent))
        names = [path.stem for path in (data / "episodes").glob("*.parquet")]
        self._index_starts = sorted(int(name) for name in names if name.isdigit())
        self._latest: dict[str, tuple[Any, Any]] = {}  # of each kind of thing that was read
        named = {"observation": self._observations, "action": self._actions}
        self._leaves = {column_name(k, x): x for k, tree in named.items() for x in tree.leaves}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": {}}

    def _cached(self, read: Any, *key: Any) -> Any:
        found = self._latest.get(read.__name__)
        if found is None or found[0] != key:
            found = self._latest[read.__name__] = key, read(*key)
        return found[1]

    def _read_index(self, start: int) -> Any:
        return read_index(index_path(self.data_path, start))

    def _read_index_block(self, start: int, block: int) -> list[dict[str, Any]]:
        index = self._cached(self._read_index, start)
        return index.slice(block * _INDEX_BLOCK, _INDEX_BLOCK).to_pylist()

    def _about(self, number: int) -> dict[str, Any]:
        start = self._index_starts[bisect_right(self._index_starts, number) - 1]
        block, row = divmod(number - start, _INDEX_BLOCK)
        about = self._cached(self._read_index_block, start, block)[row]
        if about["id"] != number:
            raise ValueError("a file of the index is missing")
        return {key: value for key, value in about.items() if value is not None}

    def _read_footer(self, shard: int) -> tuple[Any, list[int]]:
        """Also the first row of each row group."""
        with shard_path(self.data_path, shard).open("rb") as file:
            footer = pq.read_metadata(file)
        sizes = [footer.row_group(k).num_rows for k in range(footer.num_row_groups)]
        return footer, [0, *accumulate(sizes)]

    def _read_group(self, shard: int, group: int) -> dict[str, Decoded]:
        footer = self._cached(self._read_footer, shard)[0]
        with shard_path(self.data_path, shard).open("rb") as file:
            parquet = pq.ParquetFile(file, metadata=footer, page_checksum_verification=True)
            table = parquet.read_row_group(group, use_threads=False)
        plain = ["episode", "reward", "terminated", "truncated"]
        plain += ["info"] * (table["info"].null_count < len(table))
        columns = {name: Decoded(table[name]) for name in plain}
        return columns | {k: Decoded(table[k], x.shape, x.dtype) for k, x in self._leaves.items()}

    def _episode(self, number: int) -> dict[str, Any]:
        about, parts = self._about(number), []
        shard, start, stop = about["shard"], about["row"], about["row"] + about["total_steps"] + 1
        firsts = self._cached(self._read_footer, shard)[1]
        while start < stop:
            group = bisect_right(firsts, start) - 1
            first, end = firsts[group], min(stop, firsts[group + 1])
            columns = self._cached(self._read_group, shard, group)
            parts.append({k: x.rows(start - first, end - first) for k, x in columns.items()})
            start = end
        whole = {name: _joined([part[name] for part in parts]) for name in parts[0]}
        if not whole["episode"][0] == whole["episode"][-1] == about["episode"]:
            raise ValueError(f"shard {shard} does not match the index")
        leaves, count = [whole[name] for name in self._leaves], len(self._observations.leaves)
        return {
            "observations": self._observations.nest(leaves[:count]),
            "actions": self._actions.nest([values[:-1] for values in leaves[count:]]),
            "rewards": whole["reward"][:-1],
            "terminations": whole["terminated"][:-1],
            "truncations": whole["truncated"][:-1],
            "infos": stack_infos([*map(json.loads, whole.get("info", ()))]),
        }


def _joined(parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    return [x for part in parts for x in part] if type(parts[0]) is list else np.concatenate(parts)
