"""Append episodes to a Minari dataset, in its Arrow format, so that a crash cannot spoil it.

Minari's own writer rewrites its metadata in place, and walks the whole folder at every episode.

Invariant: `data/metadata.json` counts only whole episodes. It is replaced atomically after they
are written, and whatever lies beyond its count is removed at the next start.
"""

import json
import re
import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import FileLock, Timeout
from gymnasium import spaces
from minari.serialization import serialize_space

from plugrl_async._base.spaces import Leaf, Tree
from plugrl_async.errors import StorageError
from plugrl_async.recording.files import FORMAT_VERSION, replace_text

_MINARI_VERSION = "0.5.4"  # the release whose layout this module writes
_VERSION_KEY = "plugrl_async_format"
_COMMIT_EVERY = 1.0  # seconds
_IPC = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)


def lock_dataset(folder: Path) -> FileLock:
    """Check that the folder is ours to write, and take it. The lock goes when the process does."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        strangers = [p.name for p in folder.iterdir() if p.name not in ("data", ".lock", ".open")]
        if strangers and not (folder / "data" / "metadata.json").exists():
            raise StorageError(
                f"{folder} holds other files, such as {strangers[0]!r}. Name a new or empty folder."
            )
        lock = FileLock(folder / ".lock", thread_local=False)
        lock.acquire(timeout=0)
    except Timeout:
        raise StorageError(f"Another run is writing to {folder}. Name another folder.") from None
    except OSError as error:
        raise StorageError(f"The dataset folder {folder} cannot be written: {error}.") from None
    return lock


class MinariStore:
    def __init__(self, folder: Path, observations: Tree, actions: Tree) -> None:
        """The caller holds the folder's lock."""
        self._data = folder / "data"
        self.scratch = folder / ".open"
        self._observations, self._actions = observations, actions
        self.saved_episodes = self.saved_steps = 0
        self._committed_at = time.monotonic()
        self._metadata = self._open(folder)
        self._episodes = self._first_episode = self._metadata["total_episodes"]
        self._steps = self._first_step = self._metadata["total_steps"]
        self._megabytes = self._metadata["dataset_size"]
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()
        number = self._episodes
        while (self._data / str(number)).exists():
            number += 1
        for unlisted in reversed(range(self._episodes, number)):
            shutil.rmtree(self._data / str(unlisted))

    def _open(self, folder: Path) -> dict[str, Any]:
        path = self._data / "metadata.json"
        try:
            described = {
                "observation_space": serialize_space(self._observations.space),
                "action_space": serialize_space(self._actions.space),
            }
        except NotImplementedError as error:
            raise StorageError(f"Minari cannot store this env's spaces: {error}.") from None
        if not path.exists():
            if self._data.exists() and any(p.name[0] != "." for p in self._data.iterdir()):
                raise StorageError(
                    f"{self._data} holds files but no metadata. Name another folder."
                )
            name = re.sub(r"[^-\w]", "_", folder.resolve().name)
            metadata = {
                _VERSION_KEY: FORMAT_VERSION,
                "dataset_id": name if re.search(r".-v\d+$", name) else f"{name}-v0",
                "minari_version": _MINARI_VERSION,
                "data_format": "arrow",
                "jpeg_encoding": False,
                **{"total_episodes": 0, "total_steps": 0, "dataset_size": 0.0},
                **described,
            }
            replace_text(path, json.dumps(metadata), durable=True)
            return metadata
        try:
            metadata = json.loads(path.read_text(encoding="utf-8"))
            version = metadata.get(_VERSION_KEY)
        except (ValueError, AttributeError):
            version = None
        if version != FORMAT_VERSION:
            origin = "was not made by" if version is None else "needs a newer"
            raise StorageError(
                f"The dataset in {folder} {origin} plugrl-async. Name another folder."
            )
        for key, ours in described.items():
            if json.loads(metadata[key]) != json.loads(ours):
                raise StorageError(
                    f"The dataset in {folder} has another {key.replace('_', ' ')} than this env. "
                    "Name another folder."
                )
        return metadata

    def add(
        self,
        observations: Sequence[Any],
        actions: Sequence[Any],
        rewards: np.ndarray,
        terminated: bool,
        truncated: bool,
        details: Mapping[str, Any],
    ) -> None:
        """Every column has a row per observation: Minari pads the others with one."""
        steps = len(rewards) - 1
        last = np.arange(steps + 1) == steps - 1
        batch = pa.RecordBatch.from_pydict(
            {
                "observations": _nested(self._observations, observations),
                "actions": _nested(self._actions, actions),
                "rewards": rewards,
                "terminations": last & terminated,
                "truncations": last & truncated,
            }
        )
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, batch.schema, options=_IPC) as writer:
            writer.write_batch(batch)  # one batch: Minari reads each as an episode
        folder = self._data / str(self._episodes)
        folder.mkdir()
        self._megabytes += (folder / "part-0.arrow").write_bytes(sink.getvalue()) / 1e6
        about = {
            "id": self._episodes,
            "total_steps": steps,
            "rewards_sum": rewards.sum(),
            **details,
        }
        (folder / "metadata.json").write_text(json.dumps(about))
        self._episodes += 1
        self._steps += steps
        if time.monotonic() - self._committed_at > _COMMIT_EVERY:
            self.commit()

    def commit(self) -> None:
        self._committed_at = time.monotonic()
        if self._episodes == self._metadata["total_episodes"]:
            return
        totals = {"total_episodes": self._episodes, "total_steps": self._steps}
        metadata = {**self._metadata, **totals, "dataset_size": round(self._megabytes, 3)}
        replace_text(self._data / "metadata.json", json.dumps(metadata), durable=True)
        self._metadata = metadata
        self.saved_episodes = self._episodes - self._first_episode
        self.saved_steps = self._steps - self._first_step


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
