"""Read our datasets of the minari format: one, or those of a run's processes as one.

Unlike Minari's reader, it returns an episode of any length whole.
"""

import json
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from plugrl_async._base.spaces import Leaf
from plugrl_async.recording.storage.folder import COUNTS, RUNS_KEY, read_metadata
from plugrl_async.recording.storage.infos import stack_infos
from plugrl_async.recording.storage.minari_writer import CONTINUED_KEY
from plugrl_async.recording.storage.reader import Reader


def merged_metadata(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    merged = parts[0] | {key: sum(x[key] for x in parts) for key in ("total_steps", "dataset_size")}
    merged["total_episodes"] = sum(
        x["total_episodes"] - len(x.get(CONTINUED_KEY, ())) for x in parts
    )
    merged.pop(CONTINUED_KEY, None)
    runs = merged[RUNS_KEY] = {}
    for name, run in [item for part in parts for item in part.get(RUNS_KEY, {}).items()]:
        total = runs.setdefault(name, dict.fromkeys(COUNTS, 0) | {"setups": []})
        total |= {key: total[key] + run[key] for key in COUNTS}
        total["setups"] += [setup for setup in run["setups"] if setup not in total["setups"]]
    return merged


class MinariReader(Reader):
    def __init__(self, folders: Sequence[Path]) -> None:
        parts = [*map(read_metadata, folders)]
        super().__init__(folders[0] / "data", merged_metadata(parts))
        self._folders = folders
        # For each folder, the id with which each of its episodes starts, and then its total.
        self._starts = [
            np.delete(np.arange(part["total_episodes"] + 1), part.get(CONTINUED_KEY, []))
            for part in parts
        ]
        self._firsts = [0, *accumulate(len(starts) - 1 for starts in self._starts)]

    def _parts(self, number: int) -> list[Path]:
        k = bisect_right(self._firsts, number) - 1
        ids = range(*self._starts[k][number - self._firsts[k] :][:2])
        return [self._folders[k] / "data" / str(id) for id in ids]

    def _about(self, number: int) -> dict[str, Any]:
        parts = [json.loads((path / "metadata.json").read_bytes()) for path in self._parts(number)]
        if len(parts) == 1:
            return parts[0]
        sums = {key: sum(part[key] for part in parts) for key in ("total_steps", "rewards_sum")}
        return parts[0] | parts[-1] | sums

    def _episode(self, number: int) -> dict[str, Any]:
        files = [(path / "part-0.arrow").read_bytes() for path in self._parts(number)]
        *earlier, last = [pa.ipc.open_file(data).read_all() for data in files]
        # A part's last row is the next one's first.
        table = pa.concat_tables([*(x[:-1] for x in earlier), last], promote_options="permissive")
        observations = [_values(table["observations"], x) for x in self._observations.leaves]
        episode = {
            "observations": self._observations.nest(observations),
            "actions": self._actions.nest(
                [_values(table["actions"], leaf)[:-1] for leaf in self._actions.leaves]
            ),
            **{k: np.array(table[k])[:-1] for k in ("rewards", "terminations", "truncations")},
            "infos": {},
        }
        if earlier:
            episode["truncations"][:-1] = False
        if "info_json" in table.column_names:
            episode["infos"] = stack_infos([*map(json.loads, table["info_json"].to_pylist())])
        return episode


def _values(column: Any, leaf: Leaf) -> Any:
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    for key in leaf.path:
        array = array.field(str(key))
    if leaf.opaque:
        return array.to_pylist()
    flat = array.flatten() if pa.types.is_fixed_size_list(array.type) else array
    return flat.to_numpy(zero_copy_only=False, writable=True).reshape(-1, *leaf.shape)
