"""Append episodes to a dataset in Minari's Arrow format, so that a crash cannot spoil it.

Minari's own writer rewrites its metadata in place, and walks the whole folder at every episode.
"""

import json
import os
import shutil
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from gymnasium import spaces

from plugrl_async._base.spaces import Leaf, Tree
from plugrl_async.datasets.episodes import OPTIONAL_FIELDS, About, Episode, RowLayout, counts_of
from plugrl_async.datasets.folder import (
    Metadata,
    Origin,
    lock_alone,
    make_folder,
    writable,
)
from plugrl_async.datasets.writer import Writer
from plugrl_async.recording.files import sync_new_folders
from plugrl_async.transitions.episodes import Ending

MOST_STEPS = 131_071  # Minari takes each Arrow batch of one row more for an episode
CONTINUED_KEY = "plugrl_async_continued"  # the ids that go on with the episode before them
LINKS_KEY = "plugrl_async_links"  # the ids of a stopped entry and of the one that resumes it
CHECKSUMS_KEY = "plugrl_async_crc32"  # in an episode's metadata: of its steps, and of that
_IPC = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)


def checksum_of(about: Mapping[str, Any], file_checksum: int) -> int:
    """Of what we say of an episode. Minari lets people add to that."""
    said = [about.get(k) for k in ("id", *About._fields) if k in about or k not in OPTIONAL_FIELDS]
    return zlib.crc32(json.dumps([*said, file_checksum]).encode())


class MinariWriter(Writer):
    def __init__(self, folder: Path, layout: RowLayout, origin: Origin) -> None:
        super().__init__(folder, layout)
        layout.check_storable(lambda leaf, values: read_column(_column(leaf, values), leaf))
        self.scratch, self._run_id = folder / ".open", origin.run_id
        with writable(folder):
            make_folder(folder)
            self._own_lock = lock_alone(folder)
            try:
                self._open(origin)
            except BaseException:
                self._own_lock.release()
                raise
        self._continued: list[int] = []
        self._links: list[list[int]] = []
        self._counted_bytes = 0

    def _open(self, origin: Origin) -> None:
        self._metadata = Metadata.for_writer(self.folder, "minari", self.layout, origin)
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()
        self._next = self._metadata.values["total_episodes"]
        self._remove_unlisted()
        self._metadata.save()
        self._sync_own_folders()
        # On a disk that is full, this makes room for the metadata that lists what did fit.
        size = (self._data / "metadata.json").stat().st_size
        (self.scratch / "reserve").write_bytes(os.urandom(2 * size + 8192))

    def _remove_unlisted(self) -> None:
        end = self._next
        while (self._data / str(end)).exists():
            end += 1
        for unlisted in reversed(range(self._next, end)):
            shutil.rmtree(self._data / str(unlisted))

    def add(self, episode: Episode) -> int:
        steps, first = episode.about.total_steps, self._next
        try:
            self._write_parts(episode)
        except OSError:
            self._remove_unlisted()
            raise
        self._next += -(-steps // MOST_STEPS)
        self._continued += range(first + 1, self._next)
        if episode.about.resumes is not None:
            self._links.append([episode.about.resumes, first])
        self._unsaved.append(episode.about)
        return first

    def _write_parts(self, episode: Episode) -> None:
        steps, columns = episode.about.total_steps, self._gather(episode)
        about = {key: value for key, value in episode.about._asdict().items() if value is not None}
        for start in range(0, steps, MOST_STEPS):
            stop = min(start + MOST_STEPS, steps)
            part = {name: column[start : stop + 1] for name, column in columns.items()}
            own = {"total_steps": stop - start, "rewards_sum": part["reward"][:-1].sum()}
            if stop < steps:
                part["truncated"] = np.arange(MOST_STEPS + 1) == MOST_STEPS - 1
                own["ending"] = Ending.CONTINUED.value
            self._write_part(part, {"id": self._next + start // MOST_STEPS} | about | own)
            about.pop("seed", None)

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
            if numbers := _numbers([*map(json.loads, texts)]):
                columns["infos"] = numbers
        batch = pa.RecordBatch.from_pydict(columns)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, batch.schema, options=_IPC) as writer:
            writer.write_batch(batch)
        folder = self._data / str(about["id"])
        try:
            folder.mkdir()
        except FileExistsError:  # a power cut may have kept it, and lost the one before it
            shutil.rmtree(folder)
            folder.mkdir()
        data = sink.getvalue()
        about = {**about, CHECKSUMS_KEY: [(crc := zlib.crc32(data)), checksum_of(about, crc)]}
        self.written_bytes += (folder / "part-0.arrow").write_bytes(data)
        self.written_bytes += (folder / "metadata.json").write_text(json.dumps(about))
        self.written_files += 3

    def _commit(self, last: bool) -> None:
        if last:
            (self.scratch / "reserve").unlink(missing_ok=True)
        values = self._metadata.reload()
        if not self._unsaved:
            return
        new = range(values["total_episodes"], self._next)
        sync_new_folders(self._data, [self._data / str(id) for id in new])
        values["total_episodes"] = self._next
        for key, added in ((CONTINUED_KEY, self._continued), (LINKS_KEY, self._links)):
            if added:
                values[key] = values.get(key, []) + added
        size = self.written_bytes - self._counted_bytes
        self._metadata.count(self._run_id, counts_of(self._unsaved), size)
        self._metadata.save()
        self._count_as_saved()
        self._continued, self._links, self._counted_bytes = [], [], self.written_bytes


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
    if not values[0].size:
        raise ValueError("Arrow has no lists of size 0.")
    return pa.FixedSizeListArray.from_arrays(values.reshape(-1), values[0].size)


def read_column(array: Any, leaf: Leaf) -> Any:
    """The inverse of `_column`."""
    if leaf.opaque:
        return array.to_pylist()
    flat = array.flatten() if pa.types.is_fixed_size_list(array.type) else array
    return flat.to_numpy(zero_copy_only=False, writable=True).reshape(-1, *leaf.shape)


def _numbers(infos: Sequence[Mapping[str, Any]]) -> Any:
    """For Minari's own reader, which needs a key to have one type in all episodes."""
    single = {}
    for key in dict.fromkeys(key for info in infos for key in info):
        values = [info.get(key) for info in infos]
        kinds = {*map(type, values)} - {type(None)}
        if kinds and kinds <= {bool, int, float}:
            with suppress(OverflowError):
                single[key] = pa.array(np.array(values, float))  # None becomes NaN
    return pa.StructArray.from_arrays([*single.values()], [*single]) if single else None
