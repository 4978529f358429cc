"""What the writers of both formats do alike: count what is saved, and commit in time."""

import os
import shutil
import time
from abc import ABC, abstractmethod
from collections import Counter
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock

from plugrl_async.datasets.episodes import About, Episode, RowLayout, counts_of
from plugrl_async.datasets.folder import Metadata
from plugrl_async.errors import StorageError
from plugrl_async.recording.files import sync_folder

COMMIT_SECONDS = 0.9  # at least, between commits


class Writer(ABC):
    """After an `OSError` it goes on with what fits. `saved` counts only what is on the disk."""

    scratch: Path  # for this writer's unfinished files
    _metadata: Metadata
    _own_lock: BaseFileLock

    def __init__(self, folder: Path, layout: RowLayout) -> None:
        self.folder, self.layout, self._data = folder, layout, folder / "data"
        self.saved: Counter[str] = Counter()  # episodes, whole_episodes and steps
        self.written_bytes = self.written_files = 0  # whether saved or not
        self._unsaved: list[About] = []  # the episodes that are written, but not yet safely
        self._due = time.monotonic() + COMMIT_SECONDS

    @abstractmethod
    def add(self, episode: Episode) -> int:
        """Returns a number for its entry, which holds however the dataset grows."""

    def commit_if_due(self) -> None:
        if self._has_unsaved() and time.monotonic() >= self._due:
            self.commit(last=False)

    def commit(self, last: bool = True) -> None:
        """Save the episodes so far. With `last`, also put them into their final form."""
        self._due = time.monotonic() + COMMIT_SECONDS
        try:
            self._commit(last)
        except FileNotFoundError:
            self._forget_if_gone()
            raise

    def _has_unsaved(self) -> bool:
        return bool(self._unsaved)

    def _count_as_saved(self) -> None:
        self.saved, self._unsaved = self.saved + counts_of(self._unsaved), []

    def _sync_own_folders(self) -> None:
        above = self.folder.absolute().parents
        for folder in (self._data, self.folder, *above[:2]):
            with suppress(PermissionError):
                sync_folder(folder)

    def _forget_if_gone(self) -> None:
        try:
            self._metadata.reload()
        except FileNotFoundError:
            self.saved = Counter()

    def disk_report(self) -> dict[str, int | None] | None:
        """Any thread may call this."""
        try:
            inodes = os.statvfs(self.folder) if hasattr(os, "statvfs") else None
            return {
                "written_bytes": self.written_bytes,
                "written_files": self.written_files,
                "free_bytes": shutil.disk_usage(self.folder).free,
                "free_inodes": inodes.f_favail if inodes and inodes.f_files else None,
            }
        except OSError:  # the next commit will say what is wrong
            return None

    def close(self) -> None:
        """Drops what is not committed."""
        with suppress(StorageError):
            self._forget_if_gone()
        self._own_lock.release()
        shutil.rmtree(self.scratch, ignore_errors=True)

    @abstractmethod
    def _commit(self, last: bool) -> None: ...
