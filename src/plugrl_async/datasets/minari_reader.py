"""Read our datasets of the minari format: one, or those of a run's processes as one.

Unlike Minari's reader, it returns an episode of any length whole.
"""

import json
import math
import zlib
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from plugrl_async._base.spaces import Leaf
from plugrl_async.datasets.folder import COUNTS, RUNS_KEY, UNCHECKED_KEY, read_metadata
from plugrl_async.datasets.info_text import stack_infos
from plugrl_async.datasets.minari_writer import (
    CHECKSUMS_KEY,
    CONTINUED_KEY,
    LINKS_KEY,
    checksum_of,
    read_column,
)
from plugrl_async.datasets.reader import Reader


def merged_metadata(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    merged = parts[0] | {key: sum(x[key] for x in parts) for key in ("total_steps", "dataset_size")}
    merged["total_episodes"] = sum(
        x["total_episodes"] - len(x.get(CONTINUED_KEY, ())) for x in parts
    )
    merged = {key: x for key, x in merged.items() if key not in (CONTINUED_KEY, LINKS_KEY)}
    runs = merged[RUNS_KEY] = {}
    for name, run in [item for part in parts for item in part.get(RUNS_KEY, {}).items()]:
        total = runs.setdefault(name, dict.fromkeys(COUNTS, 0) | {"setups": []})
        total |= {key: total[key] + run[key] for key in COUNTS}
        total["setups"] += [setup for setup in run["setups"] if setup not in total["setups"]]
    return merged


class MinariReader(Reader):
    def __init__(self, folders: Sequence[Path]) -> None:
        parts = [*map(read_metadata, folders)]
        self._folders = folders
        self._unchecked = {k: x.get(UNCHECKED_KEY, math.inf) for k, x in zip(folders, parts)}
        # For each folder, the id with which each of its episodes starts, and then its total.
        self._starts = [
            np.delete(np.arange(part["total_episodes"] + 1), part.get(CONTINUED_KEY, []))
            for part in parts
        ]
        self._firsts = [0, *accumulate(len(starts) - 1 for starts in self._starts)]
        links = [
            (first + starts.searchsorted(ids)).tolist()
            for first, starts, part in zip(self._firsts, self._starts, parts)
            for ids in part.get(LINKS_KEY, ())
        ]
        super().__init__(folders[0] / "data", merged_metadata(parts), links)

    def _parts(self, number: int) -> list[Path]:
        k = bisect_right(self._firsts, number) - 1
        ids = range(*self._starts[k][number - self._firsts[k] :][:2])
        return [self._folders[k] / "data" / str(id) for id in ids]

    def _said_in(self, part: Path) -> tuple[dict[str, Any], int | None]:
        """What is said of a part, and the checksum of its steps if it has one."""
        try:
            about = json.loads((part / "metadata.json").read_bytes())
            of_steps, of_about = about.pop(CHECKSUMS_KEY, (None, None))
            # Minari's own writer may have added it, and that says no ending.
            needs_one = "ending" in about and int(part.name) >= self._unchecked[part.parent.parent]
            if (needs_one or of_steps is not None) and of_about != checksum_of(about, of_steps):
                raise ValueError("it does not match its checksum")
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"{part / 'metadata.json'} is damaged: {error}") from None
        return about, of_steps

    def _steps_in(self, part: Path) -> bytes:
        data, checksum = (part / "part-0.arrow").read_bytes(), self._said_in(part)[1]
        if checksum not in (None, zlib.crc32(data)):
            raise ValueError(f"{part / 'part-0.arrow'} is damaged: it does not match its checksum")
        return data

    def _has_checksum(self, number: int) -> bool:
        return all(self._said_in(part)[1] is not None for part in self._parts(number))

    def _lasting_name(self, number: int, about: dict[str, Any]) -> object:
        return bisect_right(self._firsts, number), self._parts(number)[0].name

    def _about(self, number: int) -> dict[str, Any]:
        parts = [self._said_in(path)[0] for path in self._parts(number)]
        if len(parts) == 1:
            return parts[0]
        sums = {key: sum(part[key] for part in parts) for key in ("total_steps", "rewards_sum")}
        return parts[0] | parts[-1] | sums

    def _steps(self, number: int) -> dict[str, Any]:
        files = [self._steps_in(path) for path in self._parts(number)]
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
    return read_column(array, leaf)
