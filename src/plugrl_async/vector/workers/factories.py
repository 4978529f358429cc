"""Give each env of a worker process a factory of its own: the inherited one, or a copy."""

import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from plugrl_async._base.memory import Arena, Region
from plugrl_async._base.pickling import CommonObjects
from plugrl_async._base.system import allow_descriptors
from plugrl_async.vector.shared.factories import Loader, Pickled
from plugrl_async.vector.shared.log_records import LogSetup
from plugrl_async.vector.workers.outbox import Outbox


@dataclass
class Inheritance:
    """What a worker that is a fork finds in its memory."""

    factories: Sequence[Callable[[], Any]]
    common: CommonObjects


class Factories:
    def __init__(
        self,
        arena: Arena,
        outbox: Outbox,
        logs: LogSetup,
        data: Region | None,
        inherited: Inheritance | None,
    ) -> None:
        self._outbox, self._logs, self._loader = outbox, logs, Loader(arena, data)
        self._has_large_data, self.inherited = data is not None, inherited
        self._has_made_one = False
        logs.apply(outbox.log)

    def of(self, copies: dict[int, Pickled | str]) -> dict[int, "Factory"]:
        """`copies` has each env's pickled factory, or why there is none."""
        if self._has_large_data:
            allow_descriptors(len(copies))  # each env's mapping holds one
        return {env_key: Factory(self, env_key, copy) for env_key, copy in copies.items()}

    def load(self, env_key: int, copy: Pickled | str) -> Callable[[], Any]:
        """The first env of a process gets the program's own factory, as it does in Gymnasium.

        It may keep and change what that holds. So later envs get copies, which were made before.
        """
        is_first, self._has_made_one = not self._has_made_one, True
        if self.inherited is not None and (is_first or isinstance(copy, str)):
            return self.inherited.factories[env_key]
        assert isinstance(copy, Pickled)
        modules = len(sys.modules)
        try:
            factory = self._loader.load(copy)
        except Exception:
            raise RuntimeError(
                "The factory could not be loaded in the worker. Define it in a module that can be "
                f"imported there.\n{traceback.format_exc(limit=0)}"
            ) from None
        if len(sys.modules) != modules:
            self._logs.apply(self._outbox.log)
        return factory

    def after_build(self) -> None:
        self._logs.follow_loguru(self._outbox.log)


class Factory:
    """Makes one env, each time from a new copy of the user's factory."""

    def __init__(self, factories: Factories, env_key: int, copy: Pickled | str) -> None:
        self._factories, self._env_key, self._copy = factories, env_key, copy
        self.why_not_copied = copy if isinstance(copy, str) else None
        # The user's factory: the one that was called last, or before that the inherited one.
        self.latest: Any = factories.inherited and factories.inherited.factories[env_key]

    def __call__(self) -> Any:
        self.latest = self._factories.load(self._env_key, self._copy)
        env = self.latest()
        self._factories.after_build()
        return env
