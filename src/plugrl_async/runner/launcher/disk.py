"""Watch a dataset grow: end the run at its limits, and say when the disk will be full."""

from collections.abc import Sequence
from typing import Any

from loguru import logger

from plugrl_async.runner.base import Runner

_DAY = 86_400
_FILES_OF_SHARDS = 5  # a second: more than a hundred writers of shards make


class DiskWatch:
    def __init__(self, runner: Runner, size: float) -> None:
        """`size` is the dataset's as the attempt begins, in bytes."""
        self._runner, self._before, self._warned = runner, size, False
        self.figures: dict[str, Any] = {"dataset_bytes": int(size), "disk_full_seconds": None}

    def look(self, disks: Sequence[dict[str, Any]], seconds: float) -> str | None:
        """`disks` has each collector's `disk_report`. Returns the limit that is reached, if any."""
        written = sum(disk["written_bytes"] for disk in disks)
        free = min(disk["free_bytes"] for disk in disks)
        self.figures["dataset_bytes"] = int(self._before + written)
        if written and seconds >= 1:
            left = [free * seconds / written]
            files, inodes = sum(disk["written_files"] for disk in disks), disks[0]["free_inodes"]
            if files and inodes is not None:
                left.append(inodes * seconds / files)
                self._warn_of_inodes(files / seconds, left[-1])
            self.figures["disk_full_seconds"] = min(left)
        return self.limit_at(free)

    def limit_at(self, free: float) -> str | None:
        runner, size = self._runner, self.figures["dataset_bytes"]
        if runner.dataset_max_gb is not None and size >= runner.dataset_max_gb * 1e9:
            return "size cap"
        return "disk low" if free < runner.dataset_min_free_gb * 1e9 else None

    def _warn_of_inodes(self, rate: float, seconds: float) -> None:
        if seconds < _DAY and rate > _FILES_OF_SHARDS and not self._warned:
            self._warned = True
            logger.warning(
                f"The dataset takes {rate:,.0f} inodes a second, so the disk will have none "
                f"left in {span(seconds)}. --dataset-format shards takes a few a minute."
            )


def span(seconds: float) -> str:
    for unit, length in (("years", 365 * _DAY), ("days", _DAY), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} s"
