"""What the writers of both formats do alike: count what is saved, and commit in time."""

import os
import shutil
import time
from abc import ABC, abstractmethod
from collections import Counter
from pathlib import Path

from filelock import BaseFileLock

from plugrl_async.recording.storage.episodes import WHOLE, Episode, RowLayout
from plugrl_async.recording.storage.folder import Metadata


class Writer(ABC):
    """After a method has raised, only `close` works."""

    scratch: Path  # for this writer's unfinished files
    _metadata: Metadata
    _own_lock: BaseFileLock
    _longest_wait: float  # from an episode's end to its commit, in seconds

    def __init__(self, folder: Path, layout: RowLayout) -> None:
        self.folder, self.layout, self._data = folder, layout, folder / "data"
        self.saved: Counter[str] = Counter()  # episodes, whole_episodes and steps
        self.written_bytes = self.written_files = 0  # whether saved or not
        self._unsaved: Counter[str] = Counter()
        self._wait, self._due = 1.0, 0.0

    def add(self, episode: Episode) -> None:
        unsaved, about = self._unsaved, episode.about
        self._write(episode)
        if not unsaved:
            self._due = time.monotonic() + self._wait
        unsaved["episodes"] += 1
        unsaved["whole_episodes"] += about.ending in WHOLE
        unsaved["steps"] += about.total_steps
        self.commit_if_due()

    def commit_if_due(self) -> None:
        if self._unsaved and time.monotonic() >= self._due:
            self.commit()
            self._wait = min(2 * self._wait, self._longest_wait)  # a new run soon has some saved

    def commit(self) -> None:
        try:
            if self._unsaved:
                self._commit()
            else:
                self._metadata.reload()
        except FileNotFoundError:
            self._forget_if_gone()
            raise
        self.saved, self._unsaved = self.saved + self._unsaved, Counter()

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
        self._forget_if_gone()
        self._own_lock.release()
        shutil.rmtree(self.scratch, ignore_errors=True)

    @abstractmethod
    def _write(self, episode: Episode) -> None: ...

    @abstractmethod
    def _commit(self) -> None: ...
