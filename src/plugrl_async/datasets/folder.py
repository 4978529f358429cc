"""A dataset's folder and its `data/metadata.json`, which both formats have.

Invariant: the metadata counts only whole episodes. It is replaced atomically after they are on the
disk. Whatever lies beyond its counts, but for a journal, is removed at the next start.
"""

import json
import os
import re
import secrets
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from filelock import BaseFileLock, FileLock, Timeout

from plugrl_async.datasets.episodes import RowLayout
from plugrl_async.errors import StorageError
from plugrl_async.recording.files import replace_text

VERSION_KEY = "plugrl_async_format"
VERSIONS = {"minari": 3, "shards": 4}
_FORMATS = {1: "minari", 2: "shards", 3: "minari", 4: "shards"}  # 1 and 2 have no checksums
RUNS_KEY = "plugrl_async_runs"  # by run id: what each has stored, and its `setups`
COUNTS = ("episodes", "whole_episodes", "steps")
SAMPLES_FOLDER = ".samples"  # a cache, which can be deleted
ID_KEY = "plugrl_async_id"
UNCHECKED_KEY = "plugrl_async_unchecked"  # so many first episodes are from version 1 or 2
PUBLISHED_KEY = "plugrl_async_published"  # by writer of shards: its first episode that is in none
RESUMED_KEY = "plugrl_async_resumed"  # how many entries go on from an earlier one
SEAL_KEY = "plugrl_async_seal"  # the totals as we last wrote them, and a checksum
_TOTALS = ("total_episodes", "total_steps")
_NEEDED = {"observation_space": str, "action_space": str} | dict.fromkeys(_TOTALS, int)
_NEEDED |= dict.fromkeys(("dataset_id", "minari_version", "data_format"), str)
_OF_SHARDS = ("shards", "writers", "last_index")
_SEALED = ("observation_space", "action_space", "env_spec", "data_format", *_OF_SHARDS)
_MINARI_VERSION = "0.5.4"  # the release whose metadata this module writes
_MINARI_ID = re.compile(r"(?:[-\w][-\w/]*[-\w]+/)?[-\w]+-v\d+")


@dataclass
class Origin:
    """Where a writer's episodes come from."""

    run_id: str | None = None  # under which they are counted
    setup: dict[str, Any] = field(default_factory=dict)  # the env's options, the policy, versions
    metadata: dict[str, Any] = field(default_factory=dict)  # for a new dataset, such as env_spec
    name: str | None = None  # Minari's id, if the folder will be moved
    dataset_id: str | None = None  # ours, for a dataset that has none
    check_runs: Callable[[list[dict[str, Any]]], None] = lambda runs: None  # that it has had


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


def policy_folder(folder: Path, policy: str | None) -> Path:
    """The policies of a game may have different spaces, so each of several has a dataset."""
    return folder if policy is None else folder / f"policy_{quote(policy, '+')}-v0"


def policy_folders(folder: Path) -> dict[str, Path]:
    """By policy, those that hold a dataset."""
    found = (path for path in sorted(folder.glob("policy_*-v0")) if datasets_in(path))
    return {unquote(path.name[len("policy_") : -len("-v0")]): path for path in found}


def datasets_of_all_policies(folder: Path) -> list[Path]:
    return [x for part in (folder, *policy_folders(folder).values()) for x in datasets_in(part)]


def read_metadata(folder: Path) -> dict[str, Any]:
    path = folder / "data" / "metadata.json"
    damaged = StorageError(f"{path} is damaged, or is not a dataset's. Restore it from a copy.")
    try:
        metadata = json.loads(path.read_bytes())
        version = metadata.get(VERSION_KEY)
        if isinstance(version, int) and version > max(_FORMATS):
            raise StorageError(f"{path} needs a newer plugrl-async, or is damaged.")
        if version is not None or SEAL_KEY in metadata:
            _check_metadata(metadata)
    except (ValueError, AttributeError, KeyError, TypeError):
        raise damaged from None
    return metadata


def _check_metadata(metadata: dict[str, Any]) -> None:
    kind, needed = _FORMATS[metadata[VERSION_KEY]], _NEEDED | {"dataset_size": (int, float)}
    if kind == "shards":
        needed |= dict.fromkeys(_OF_SHARDS, int)
    if not all(isinstance(metadata[key], wanted) for key, wanted in needed.items()):
        raise TypeError
    if SEAL_KEY in metadata or metadata[VERSION_KEY] in VERSIONS.values():
        *totals, checksum = metadata[SEAL_KEY]
        grown = [metadata[key] - total for key, total in zip(_TOTALS, totals, strict=True)]
        by_minari = kind == "minari" and min(grown) > 0  # whose own writer can add episodes
        if checksum != _checksum(metadata, totals) or (any(grown) and not by_minari):
            raise ValueError


def _checksum(metadata: Mapping[str, Any], totals: list[int]) -> int:
    """Of what decides how the dataset reads. People and Minari may change the rest."""
    ours = [key for key in metadata if key.startswith("plugrl_async_") and key != SEAL_KEY]
    sealed = {key: metadata.get(key) for key in (*_SEALED, *ours)}
    return zlib.crc32(json.dumps([sealed, totals], sort_keys=True).encode())


def format_of(metadata: Mapping[str, Any]) -> str | None:
    """None for a dataset that is not ours."""
    return _FORMATS.get(metadata.get(VERSION_KEY, 0))


def format_for(folder: Path, wanted: str | None) -> str:
    """Without a wish, a folder keeps its format, and a new one gets shards."""
    found = (format_of(read_metadata(path)) for path in datasets_of_all_policies(folder))
    return wanted or next(found, None) or "shards"


def check_format(folder: Path, metadata: Mapping[str, Any], wanted: str) -> None:
    if (found := format_of(metadata)) is None:
        raise StorageError(
            f"The dataset in {folder} was not made by plugrl-async. Name another folder."
        )
    if found != wanted:
        raise StorageError(
            f"The dataset in {folder} has the format {found}. Leave --dataset-format out, name "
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
    ours = re.compile(r"data|\.lock|\.open|\.samples|\.+seeds\..*|(proc_\d+|policy_.*)-v0")
    strangers = [path.name for path in folder.iterdir() if not ours.fullmatch(path.name)]
    if strangers and not datasets_of_all_policies(folder):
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

    def __init__(self, folder: Path, values: dict[str, Any]) -> None:
        self._folder, self._path, self.values = folder, folder / "data" / "metadata.json", values

    @classmethod
    def existing(cls, folder: Path, kind: str) -> "Metadata":
        check_format(folder, values := read_metadata(folder), kind)
        return cls(folder, values)

    @classmethod
    def for_writer(
        cls, folder: Path, kind: str, layout: RowLayout, origin: Origin, others_write: bool = False
    ) -> "Metadata":
        """Raises unless episodes of this layout and origin belong in the dataset."""
        described = _described(layout)
        values: dict[str, Any] = origin.metadata | _new_values(folder, kind) | described
        if (folder / "data" / "metadata.json").exists():
            old = cls.existing(folder, kind).values
            if old["total_episodes"] or others_write:
                values = old
            else:  # such as that of a run which failed at its start, perhaps with another env
                values |= {key: old[key] for key in (ID_KEY, *_OF_SHARDS) if key in old}
        else:
            (folder / "data").mkdir(exist_ok=True)
            if any(path.name[0] != "." for path in (folder / "data").iterdir()):
                raise StorageError(f"{folder / 'data'} has files but no metadata. Name another.")
        for key, ours in described.items():
            if json.loads(values[key]) != json.loads(ours):
                raise StorageError(
                    f"The dataset in {folder} has another {key.replace('_', ' ')} than this env. "
                    "Name another folder."
                )
        origin.check_runs(list(values.get(RUNS_KEY, {}).values()))
        if values[VERSION_KEY] != VERSIONS[kind]:
            values |= {VERSION_KEY: VERSIONS[kind], UNCHECKED_KEY: values["total_episodes"]}
        if origin.name or _is_below_root(folder):
            values["dataset_id"] = origin.name or dataset_id(folder)
        values.setdefault(ID_KEY, origin.dataset_id or new_id())
        if origin.run_id is not None:
            blank: Any = dict.fromkeys(COUNTS, 0) | {"setups": []}
            run = values.setdefault(RUNS_KEY, {}).setdefault(origin.run_id, blank)
            if origin.setup not in run["setups"]:
                run["setups"].append(origin.setup)
        return cls(folder, values)

    def check_present(self) -> None:
        """Raises as `reload` does, but needs no lock and parses nothing. Spaces can be large."""
        if not self._path.exists() or self.values[ID_KEY].encode() not in self._path.read_bytes():
            self.reload()

    def reload(self) -> dict[str, Any]:
        """Raises `FileNotFoundError` if the dataset is gone, or another has taken its place."""
        values = read_metadata(self._folder) if self._path.exists() else {}
        if values.get(ID_KEY) != self.values.get(ID_KEY) or not values:
            raise FileNotFoundError("its folder was removed or replaced")
        self.values = values
        return values

    def count(self, run_id: str | None, counts: Mapping[str, int], size: int) -> None:
        add_counts(self.values, run_id, counts)
        self.values["dataset_size"] = round(self.values["dataset_size"] + size / 1e6, 6)

    def save(self) -> None:
        totals = [self.values[key] for key in _TOTALS]
        self.values[SEAL_KEY] = [*totals, _checksum(self.values, totals)]
        replace_text(self._path, json.dumps(self.values), durable=True)


def add_counts(metadata: dict[str, Any], run_id: str | None, counts: Mapping[str, int]) -> None:
    metadata["total_steps"] += counts["steps"]
    if resumed := counts.get("resumed"):
        metadata[RESUMED_KEY] = metadata.get(RESUMED_KEY, 0) + resumed
    for key in COUNTS if run_id is not None else ():
        metadata[RUNS_KEY][run_id][key] += counts[key]


def new_id() -> str:
    return secrets.token_hex(8)


def _new_values(folder: Path, kind: str) -> dict[str, Any]:
    return {
        VERSION_KEY: VERSIONS[kind],
        UNCHECKED_KEY: 0,
        "dataset_id": dataset_id(folder),
        "minari_version": _MINARI_VERSION,
        "data_format": "arrow" if kind == "minari" else kind,
        "jpeg_encoding": False,
        **{"total_episodes": 0, "total_steps": 0, "dataset_size": 0.0},
        **dict.fromkeys(_OF_SHARDS if kind == "shards" else (), 0),
    }


def _described(layout: RowLayout) -> dict[str, str]:
    from minari.serialization import serialize_space

    trees = {"observation_space": layout.observations, "action_space": layout.actions}
    try:
        return {key: serialize_space(tree.space) for key, tree in trees.items()}
    except (NotImplementedError, TypeError) as error:
        raise StorageError(f"Minari cannot store this env's spaces: {error}.") from None
