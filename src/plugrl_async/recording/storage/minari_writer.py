"""Append episodes to a dataset in Minari's Arrow format, so that a crash cannot spoil it.

Minari's own writer rewrites its metadata in place, and walks the whole folder at every episode.
"""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from gymnasium import spaces

from plugrl_async._base.spaces import Leaf, Tree
from plugrl_async.recording.storage.episodes import Episode, RowLayout
from plugrl_async.recording.storage.folder import (
    Metadata,
    Origin,
    lock_alone,
    make_folder,
    writable,
)
from plugrl_async.recording.storage.infos import stack_infos
from plugrl_async.recording.storage.writer import Writer

MOST_STEPS = 131_071  # Minari takes each Arrow batch of one row more for an episode
CONTINUED_KEY = "plugrl_async_continued"  # the ids that go on with the episode before them
_IPC = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)


class MinariWriter(Writer):
    _longest_wait = 1.0

    def __init__(self, folder: Path, layout: RowLayout, origin: Origin) -> None:
        super().__init__(folder, layout)
        self.scratch = folder / ".open"
        with writable(folder):
            make_folder(folder)
            self._own_lock = lock_alone(folder)
            try:
                self._open(origin)
            except BaseException:
                self._own_lock.release()
                raise
        self._continued: list[int] = []
        self._counted_bytes = 0

    def _open(self, origin: Origin) -> None:
        both = self.layout.observations.space, self.layout.actions.space
        self._metadata = Metadata(self.folder, "minari", both, origin)
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()
        self._next = end = self._metadata.values["total_episodes"]
        while (self._data / str(end)).exists():
            end += 1
        for unlisted in reversed(range(self._next, end)):
            shutil.rmtree(self._data / str(unlisted))
        self._metadata.save()

    def _write(self, episode: Episode) -> None:
        steps, first = episode.about.total_steps, self._next
        columns = self._gather(episode)
        about = {key: value for key, value in episode.about._asdict().items() if value is not None}
        for start in range(0, steps, MOST_STEPS):
            stop = min(start + MOST_STEPS, steps)
            part = {name: column[start : stop + 1] for name, column in columns.items()}
            own = {"total_steps": stop - start, "rewards_sum": part["reward"][:-1].sum()}
            if stop < steps:
                part["truncated"] = np.arange(MOST_STEPS + 1) == MOST_STEPS - 1
                own["ending"] = "continued"
            self._write_part(part, {"id": first + start // MOST_STEPS} | about | own)
            about.pop("seed", None)
        self._next += -(-steps // MOST_STEPS)
        self._continued += range(first + 1, self._next)

    def _gather(self, episode: Episode) -> dict[str, Any]:
        """Each field as one array, and the only copy of a long episode."""
        dtype, count, at = self.layout.dtype, episode.about.total_steps + 1, 0
        columns: dict[str, Any] = {name: np.empty(count, dtype[name]) for name in dtype.names}
        objects: list[Any] = []
        for piece in episode.pieces:
            rows = np.frombuffer(piece.data, dtype)
            for name, column in columns.items():
                column[at : at + len(rows)] = rows[name]
            at += len(rows)
            objects += piece.objects
        return columns | {"objects": objects}

    def _write_part(self, rows: Any, about: Mapping[str, Any]) -> None:
        layout = self.layout
        observations, actions = layout.columns(rows, rows["objects"])
        columns = {
            "observations": _nested(layout.observations, observations),
            "actions": _nested(layout.actions, actions),
            "rewards": rows["reward"],
            "terminations": rows["terminated"],
            "truncations": rows["truncated"],
        }
        if layout.infos:
            columns["info_json"] = texts = [row[-1] for row in rows["objects"]]
            if numbers := _numbers(stack_infos([*map(json.loads, texts)])):
                columns["infos"] = numbers
        batch = pa.RecordBatch.from_pydict(columns)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, batch.schema, options=_IPC) as writer:
            writer.write_batch(batch)
        folder = self._data / str(about["id"])
        folder.mkdir()
        self.written_bytes += (folder / "part-0.arrow").write_bytes(sink.getvalue())
        self.written_bytes += (folder / "metadata.json").write_text(json.dumps(about))
        self.written_files += 3

    def _commit(self) -> None:
        values = self._metadata.reload()
        values["total_episodes"] = self._next
        if self._continued:
            values[CONTINUED_KEY] = values.get(CONTINUED_KEY, []) + self._continued
        self._metadata.count(self._unsaved, self.written_bytes - self._counted_bytes)
        self._metadata.save()
        self._continued, self._counted_bytes = [], self.written_bytes


def _nested(tree: Tree, columns: Sequence[Any]) -> Any:
    def struct(node: Any) -> Any:
        if isinstance(node, tuple):
            node = {str(k): part for k, part in enumerate(node)}
        if isinstance(node, dict):
            return pa.StructArray.from_arrays([struct(v) for v in node.values()], list(node))
        return node

    return struct(tree.nest([_column(x, c) for x, c in zip(tree.leaves, columns, strict=True)]))


def _column(leaf: Leaf, values: Any) -> Any:
    if leaf.opaque or isinstance(leaf.space, spaces.Discrete):
        return pa.array(values)
    return pa.FixedSizeListArray.from_arrays(values.reshape(-1), values[0].size)


def _numbers(infos: Mapping[str, Any]) -> Any:
    """For Minari's own reader, which needs a key to have one type in all episodes."""
    single = {
        key: values.astype(float)
        for key, values in infos.items()
        if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "biuf"
    }
    return (
        pa.StructArray.from_arrays([*map(pa.array, single.values())], list(single))
        if single
        else None
    )
