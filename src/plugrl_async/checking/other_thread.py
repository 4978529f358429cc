"""A wrapper that moves an env between threads, as hand-over may. It runs in a worker."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

from plugrl_async.envs.wrappers import Proxy


class ChangingThreads(Proxy):
    """It is built, first reset and closed on the main thread, and then changes every third call."""

    def __init__(self, factory: Callable[[], Any]) -> None:
        super().__init__(factory())
        self._spare, self._calls = ThreadPoolExecutor(1), 0

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        if name == "get_wrapper_attr":
            return lambda name: getattr(self, name)
        if name not in ("reset", "step", "render"):
            return found
        return lambda *args, **kwargs: self._call(lambda: found(*args, **kwargs))

    def __len__(self) -> int:  # of an EnvPool
        return len(self.env)

    def _call(self, work: Callable[[], Any]) -> Any:
        self._calls += 1
        if self._calls // 3 % 2:
            return self._spare.submit(copy_context().run, work).result()
        return work()
