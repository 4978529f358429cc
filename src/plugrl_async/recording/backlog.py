"""A writer thread with a queue that is measured in bytes."""

import queue
import threading
from collections.abc import Callable
from typing import Any

from plugrl_async.errors import StorageError

_LIMIT = 128 << 20
_OVERHEAD = 4096  # so that many tiny jobs count too


class Backlog:
    """After a job fails, the rest are dropped and `check` raises."""

    def __init__(self, what: str, when_idle: Callable[[], None] = lambda: None) -> None:
        self._what = what
        self._when_idle = when_idle
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._added = self._done = 0  # each has one writer, so they need no lock
        self.error: Exception | None = None
        self._thread = threading.Thread(target=self._work, daemon=True, name="writer")
        self._thread.start()

    def add(self, size: int, job: Callable[..., None], *args: Any) -> None:
        self._added += size + _OVERHEAD
        self._jobs.put((size + _OVERHEAD, job, args))

    def congested(self) -> bool:
        self.check()
        return self._added - self._done > _LIMIT

    def check(self) -> None:
        if self.error is not None:
            raise self.failure(self.error) from self.error

    def failure(self, error: Exception, loss: str = "") -> StorageError:
        return StorageError(
            f"Writing {self._what} failed: {str(error).rstrip('.')}. {loss}What was reported as "
            "saved is whole. Mend the cause, such as a full disk, and run the same command again."
        )

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join()

    def _work(self) -> None:
        while True:
            try:
                item = self._jobs.get(timeout=0.5)
            except queue.Empty:
                item = (0, self._when_idle, ())
            if item is None:
                return
            size, job, args = item
            if self.error is None:
                try:
                    job(*args)
                except Exception as error:
                    self.error = error
            del item, args
            self._done += size
