"""Keep the episodes that have been sampled from in a file that is quick to read anywhere.

Both dataset formats compress thousands of steps together, and so are slow to read one step of. The
cache is a pair of files that only grow: `.steps` has records and blocks, and `.index` says where
each episode is. Invariant: an episode is on the disk before the index names it.
"""

import hashlib
import mmap
import os
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock
from loguru import logger

from plugrl_async._base.spaces import Tree
from plugrl_async.datasets.folder import ID_KEY, SAMPLES_FOLDER
from plugrl_async.datasets.reader import Reader
from plugrl_async.datasets.sampling.records import Records, are_whole, checked_dtype, pad, seal
from plugrl_async.errors import StorageError

_LAYOUT = 2  # it is in the files' names. Raise it with any change to their content
_ENTRY = checked_dtype([("key", "S16"), ("first", "i8"), ("file_size", "i8")])
_COMMIT_SECONDS, _LOG_SECONDS = 2.0, 10.0


class Cache:
    """It adds those of the episodes that it lacks. It can be pickled or forked.

    Attributes:
        firsts: The number of each episode's first record.
        lengths: Each episode's steps.
    """

    def __init__(self, storage: Any, episodes: Sequence[int], folder: Path | None) -> None:
        self._records = Records(Tree(storage.observation_space), Tree(storage.action_space))
        self._mapped: mmap.mmap | None = None
        keys, self.lengths = _keys_and_lengths(storage, episodes)
        folder = folder or _usual_folder(Path(storage.data_path).parent)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / "lock"):
                self._path = _steps_file_in(folder.absolute())
                missing = np.asarray(episodes)[new := self._firsts_of(keys) < 0]
                if len(missing):
                    self._add(storage, dict(sorted(zip(missing.tolist(), keys[new].tolist()))))
                self.firsts = self._firsts_of(keys)
        except OSError as error:
            raise StorageError(
                f"The cache for sampling cannot be written in {folder}: {error}. Make room there, "
                "or name another folder with cache=."
            ) from None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_mapped": None}

    def _firsts_of(self, keys: np.ndarray) -> np.ndarray:
        """-1 for an episode that the cache lacks."""
        entries = _entries_of(self._path)
        if not len(entries):
            return np.full(len(keys), -1)
        entries = entries[entries["key"].argsort()]
        found = entries.take(entries["key"].searchsorted(keys), mode="clip")
        return np.where(found["key"] == keys, found["first"], -1)

    def _add(self, storage: Any, keys: dict[int, bytes]) -> None:
        """It commits now and then, so that work which is interrupted is not lost."""
        entries, now = [], time.monotonic()
        commit_at, log_at = now + _COMMIT_SECONDS, now + _COMMIT_SECONDS
        with self._path.open("ab") as file:
            for done, (key, episode) in enumerate(zip(keys.values(), storage.get_episodes(keys))):
                entries.append((0, key, self._records.append(file, episode), file.tell()))
                if (now := time.monotonic()) >= commit_at:
                    self._commit(file, entries)
                    entries, commit_at = [], now + _COMMIT_SECONDS
                if now >= log_at:
                    log_at = now + _LOG_SECONDS
                    logger.info(
                        f"Preparing episodes for sampling, once: {done + 1:,} of {len(keys):,}, "
                        f"in {self._path.parent}."
                    )
            self._commit(file, entries)

    def _commit(self, file: BinaryIO, listed: list[Any]) -> None:
        file.flush()
        os.fsync(file.fileno())
        entries = np.zeros(len(listed), _ENTRY)
        entries[:] = listed
        seal(entries)
        with self._path.with_suffix(".index").open("ab") as index:
            pad(index, _ENTRY.itemsize)  # a kill may have left half an entry
            index.write(entries.tobytes())

    def read(self, firsts: np.ndarray, steps: int, lead: tuple[int, ...]) -> dict[str, Any]:
        """As `Records.read`."""
        try:
            if self._mapped is None and len(firsts):
                self._mapped = _map(self._path)
            return self._records.read(self._mapped or b"", firsts, steps, lead)
        except (OSError, ValueError, IndexError) as error:
            raise StorageError(
                f"The cache {self._path} is damaged or gone: {error}. Delete its folder, and call "
                "transitions() or sequences() again. The dataset itself is not affected."
            ) from None


def _keys_and_lengths(storage: Any, episodes: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """A key stays the same while the dataset grows, which an episode's number need not."""
    keys, lengths = np.zeros(len(episodes), _ENTRY["key"]), np.zeros(len(episodes), np.int64)
    dataset, order = storage.metadata.get(ID_KEY) or str(storage.data_path), np.argsort(episodes)
    numbers = np.asarray(episodes)[order].tolist()  # which are quickest to read in their order
    for k, number, about in zip(order, numbers, storage.get_episode_metadata(numbers)):
        where = storage.lasting_name(number, about) if isinstance(storage, Reader) else number
        said = [about.get(key) for key in ("total_steps", "rewards_sum", "ended_at", "seed")]
        keys[k] = hashlib.blake2b(repr((dataset, where, said)).encode(), digest_size=16).digest()
        lengths[k] = about["total_steps"]
    return keys, lengths


def _usual_folder(dataset: Path) -> Path:
    """In the dataset, so that it goes when that does. Shared datasets are often read-only."""
    own = dataset / SAMPLES_FOLDER
    if os.access(own if own.exists() else dataset, os.W_OK):
        return own
    name = hashlib.blake2b(os.fsencode(dataset.resolve()), digest_size=8).hexdigest()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "plugrl-async", name)


def _steps_file_in(folder: Path) -> Path:
    """A new one gets a new name, so that a reader of a deleted one cannot take it for its own."""
    for path in folder.glob(f"v{_LAYOUT}-*.steps"):
        if path.stat().st_size >= _entries_of(path)["file_size"].max(initial=0):
            return path
        path.unlink()  # it was copied only in part
    return folder / f"v{_LAYOUT}-{secrets.token_hex(8)}.steps"


def _entries_of(path: Path) -> np.ndarray:
    index = path.with_suffix(".index")
    entries = np.fromfile(index, _ENTRY) if index.exists() else np.zeros(0, _ENTRY)
    return entries[are_whole(entries)]


def _map(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with suppress(AttributeError):  # not on Windows
        mapped.madvise(mmap.MADV_RANDOM)  # or the system would read far beyond each sample
    return mapped
