"""Run a job as ranks that something else has started: MPI or Slurm. Rank 0 is also the launcher."""

import os
import threading
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from plugrl_async.errors import ConfigError
from plugrl_async.runner.base import Runner
from plugrl_async.runner.collector.collector import Collector
from plugrl_async.runner.launcher.progress import Progress
from plugrl_async.runner.messages import Place, Report

_FLUSH_SECONDS = 15  # that the other ranks get after a failure


def bound_cores() -> list[int]:
    """Those that this rank may use. Ranks of one machine that have the same ones divide them."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


class Ranks(ABC):
    """Messages are JSON data. Only rank 0 talks with the others."""

    rank: int
    size: int
    _cores: int  # this rank's share
    _poll = 0.05  # seconds

    @abstractmethod
    def agree(self, value: Any) -> Any:
        """Rank 0's value, which is small."""

    @abstractmethod
    def _send(self, rank: int, message: Any) -> None: ...

    @abstractmethod
    def _receive(self) -> tuple[int, Any] | None:
        """The next message that has come, with its sender. It does not wait."""

    def close(self) -> None:  # noqa: B027
        """This rank has ended."""

    def check_processes(self, runner: Runner) -> None:
        if runner.num_procs not in (1, self.size):
            raise ConfigError(f"The {self.size} ranks are the processes. Drop --num-procs.")

    def _place(self, folder: Path) -> Place:
        return Place(folder, self.rank, self.size, self._cores, alone=True)

    def follow(self, runner: Runner, folder: Path, stop: threading.Event) -> None:
        told = False

        def publish(report: Report) -> None:
            nonlocal told
            self._send(0, report)
            if not told and self._receive() is not None:
                told = True
                stop.set()

        collector = Collector(runner, self._place(folder), publish, stop)
        collector.forward_logs()
        collector.run()
        while not told and self._receive() is None:  # rank 0 tells everyone once
            time.sleep(self._poll)

    def lead(self, runner: Runner, folder: Path, progress: Progress, stop: threading.Event) -> None:
        listener = threading.Thread(target=self._listen, args=(progress, stop), daemon=True)
        listener.start()
        Collector(
            runner, self._place(folder), lambda report: progress.update(0, report), stop
        ).run()
        while listener.is_alive():
            listener.join(0.2)

    def _listen(self, progress: Progress, stop: threading.Event) -> None:
        untold, deadline = list(range(1, self.size)), None
        while untold or not all(map(progress.done, range(self.size))):
            try:
                while stop.is_set() and untold:
                    self._send(untold.pop(), "stop")
                if received := self._receive():
                    progress.update(*received)
                else:
                    self._notice_lost_ranks(progress)
                    time.sleep(self._poll)
            except OSError as error:
                progress.fail(0, f"It cannot reach the other ranks: {error}.")
                return
            if progress.error and not untold:
                deadline = deadline or time.monotonic() + _FLUSH_SECONDS
                if time.monotonic() >= deadline:
                    return

    def _notice_lost_ranks(self, progress: Progress) -> None:  # noqa: B027
        """Called before each pause. MPI ends the whole job by itself if a rank dies."""
