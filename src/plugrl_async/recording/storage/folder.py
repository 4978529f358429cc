"""A dataset's folder and its `data/metadata.json`, which both formats have.

Invariant: the metadata counts only whole episodes. It is replaced atomically after they are
written, and whatever lies beyond its counts is removed at the next start.
"""

import json
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from plugrl_async.errors import StorageError
from plugrl_async.recording.files import replace_text

VERSION_KEY = "plugrl_async_format"
VERSIONS = {"minari": 1, "shards": 2}
RUNS_KEY = "plugrl_async_runs"  # by run id: what each has stored, and its `setups`
COUNTS = ("episodes", "whole_episodes", "steps")
ID_KEY = "plugrl_async_id"
_MINARI_VERSION = "0.5.4"  # the release whose metadata this module writes
_MINARI_ID = re.compile(r"(?:[-\w][-\w/]*[-\w]+/)?[-\w]+-v\d+")


@dataclass
class Origin:
    """Where a writer's episodes come from."""

    run_id: str | None = None  # under which they are counted
    setup: dict[str, Any] = field(default_factory=dict)  # the env's options, the policy, versions
    metadata: dict[str, Any] = field(default_factory=dict)  # for a new dataset, such as env_spec
    name: str | None = None  # Minari's id, if the folder will be moved


def folder_to_write(folder: Path, kind: str, rank: int, world: int) -> Path:
    """In the minari format, each process of a run has a dataset of its own inside `folder`.

    So has any new dataset whose own name Minari could not list.
    """
    apart = kind == "minari" and world > 1
    unlisted = breaks_listing(folder) and not (folder / "data").is_dir()
    if apart or unlisted or (folder / "proc_000-v0").exists():
        return folder / f"proc_{rank * apart:03d}-v0"
    return folder


def breaks_listing(folder: Path) -> bool:
    """Whether `minari list local` would fail on a dataset there, as its name has no version."""
    return _is_below_root(folder) and not re.search(r".-v\d+$", folder.resolve().name)


def datasets_in(folder: Path) -> list[Path]:
    found = [folder] if (folder / "data").is_dir() else sorted(folder.glob("proc_*-v0"))
    return [path for path in found if (path / "data" / "metadata.json").exists()]


def read_metadata(folder: Path) -> dict[str, Any]:
    path = folder / "data" / "metadata.json"
    try:
        metadata = json.loads(path.read_bytes())
        version = metadata.get(VERSION_KEY)
    except (ValueError, AttributeError):
        raise StorageError(f"{path} was not made by plugrl-async, or is damaged.") from None
    if version is not None and version not in VERSIONS.values():
        raise StorageError(f"The dataset in {folder} needs a newer plugrl-async.")
    return metadata


def format_of(metadata: Mapping[str, Any]) -> str | None:
    """None for a dataset that is not ours."""
    return next(
        (k for k, version in VERSIONS.items() if version == metadata.get(VERSION_KEY)), None
    )


def check_format(folder: Path, metadata: Mapping[str, Any], wanted: str) -> None:
    if (found := format_of(metadata)) is None:
        raise StorageError(
            f"The dataset in {folder} was not made by plugrl-async. Name another folder."
        )
    if found != wanted:
        raise StorageError(
            f"The dataset in {folder} has the format {found}. Pass --dataset-format {found}, name "
            "another folder, or use `plugrl-async convert`."
        )


@contextmanager
def writable(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"The dataset folder {folder} cannot be written: {error}.") from None


def make_folder(folder: Path) -> None:
    """Check that it is ours to write."""
    folder.mkdir(parents=True, exist_ok=True)
    ours = re.compile(r"data|\.lock|\.open|\.+seeds\..*|proc_\d+-v0")
    strangers = [path.name for path in folder.iterdir() if not ours.fullmatch(path.name)]
    if strangers and not datasets_in(folder):
        raise StorageError(
            f"{folder} holds other files, such as {strangers[0]!r}. Name a new or empty folder."
        )


def lock_alone(folder: Path) -> BaseFileLock:
    """For the minari format, which has one writer. The lock goes when the process does."""
    lock = FileLock(folder / ".lock", thread_local=False)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise StorageError(f"Another run is writing to {folder}. Name another folder.") from None
    return lock


def minari_root() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets")


def _is_below_root(folder: Path) -> bool:
    return minari_root().resolve() in folder.resolve().parents


def dataset_id(folder: Path) -> str:
    """Minari lists a dataset only if its id is its path below Minari's root."""
    folder, root = folder.resolve(), minari_root().resolve()
    if not _is_below_root(folder):  # then take the root to be where the user's folder lies
        root = folder.parents[bool(re.fullmatch(r"proc_\d+-v0", folder.name))]
        while (root / "namespace_metadata.json").exists() and root != root.parent:
            root = root.parent
    *spaces, name = (re.sub(r"[^-\w]", "_", part) for part in folder.relative_to(root).parts)
    name = name if _MINARI_ID.fullmatch(name) else f"{name}-v0"
    return whole if _MINARI_ID.fullmatch(whole := "/".join([*spaces, name])) else name


class Metadata:
    """A writer's view. Its methods are called with the folder's lock held."""

    def __init__(self, folder: Path, kind: str, spaces: tuple[Any, Any], origin: Origin) -> None:
        from minari.serialization import serialize_space

        self._folder, self._run_id = folder, origin.run_id
        self._path = folder / "data" / "metadata.json"
        try:
            described = dict(
                zip(("observation_space", "action_space"), map(serialize_space, spaces))
            )
        except NotImplementedError as error:
            raise StorageError(f"Minari cannot store this env's spaces: {error}.") from None
        if self._path.exists():
            self.values = read_metadata(folder)
            check_format(folder, self.values, kind)
        else:
            self.values = origin.metadata | self._new(kind) | described
        for key, ours in described.items():
            if json.loads(self.values[key]) != json.loads(ours):
                raise StorageError(
                    f"The dataset in {folder} has another {key.replace('_', ' ')} than this env. "
                    "Name another folder."
                )
        if origin.name or _is_below_root(folder):
            self.values["dataset_id"] = origin.name or dataset_id(folder)
        self.values.setdefault(ID_KEY, secrets.token_hex(8))
        if self._run_id is not None:
            blank: Any = dict.fromkeys(COUNTS, 0) | {"setups": []}
            run = self.values.setdefault(RUNS_KEY, {}).setdefault(self._run_id, blank)
            run["setups"] += [origin.setup] * (origin.setup not in run["setups"])

    def _new(self, kind: str) -> dict[str, Any]:
        data = self._path.parent
        data.mkdir(exist_ok=True)
        if any(path.name[0] != "." for path in data.iterdir()):
            raise StorageError(f"{data} holds files but no metadata. Name another folder.")
        return {
            VERSION_KEY: VERSIONS[kind],
            "dataset_id": dataset_id(self._folder),
            "minari_version": _MINARI_VERSION,
            "data_format": "arrow" if kind == "minari" else kind,
            "jpeg_encoding": False,
            **{"total_episodes": 0, "total_steps": 0, "dataset_size": 0.0},
        }

    def reload(self) -> dict[str, Any]:
        """Raises `FileNotFoundError` if the dataset is gone, or another has taken its place."""
        values = read_metadata(self._folder) if self._path.exists() else {}
        if values.get(ID_KEY) != self.values[ID_KEY]:
            raise FileNotFoundError("its folder was removed or replaced")
        self.values = values
        return values

    def count(self, counts: Mapping[str, int], size: int) -> None:
        self.values["total_steps"] += counts["steps"]
        self.values["dataset_size"] = round(self.values["dataset_size"] + size / 1e6, 6)
        for key in COUNTS if self._run_id is not None else ():
            self.values[RUNS_KEY][self._run_id][key] += counts[key]

    def save(self) -> None:
        replace_text(self._path, json.dumps(self.values), durable=True)
