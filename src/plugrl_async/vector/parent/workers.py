"""The live workers: which one hosts each env, and how to reach them all."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from plugrl_async._base import pickling
from plugrl_async.errors import ConfigError
from plugrl_async.vector.parent.handle import Handle
from plugrl_async.vector.parent.launch import Launcher
from plugrl_async.vector.shared.messages import command


class Workers:
    """What one factory makes owns one row, or several if it is a batched env.

    It is known by its `env_key`, the number of its first row. Until the rows are laid out, that is
    the number of its factory. A worker keeps its `worker_index` when it is restarted or recycled.
    """

    def __init__(self, launcher: Launcher) -> None:
        self.assignments = launcher.assignments
        self.handles: list[Handle] = []
        self.current: dict[int, Handle] = {}  # by index. For a recycled worker, its successor
        self.backlog: set[Handle] = set()
        self.owners: dict[int, Handle] = {}  # by env key
        self.env_ids: dict[int, range] = {}  # by env key
        self.rendering: set[int] = set()  # worker indices
        self._launcher = launcher
        self._rows: tuple[Any, ...] = ()
        self._standing: list[bytes] = []  # what a new worker must be told

    def start(self, worker_index: int) -> Handle:
        handle = self.current[worker_index] = self._launcher.start(worker_index)
        handle.backlog = self.backlog
        self.backlog.add(handle)
        self.handles = [*self.handles, handle]
        if self._rows:  # it builds each env when that env's first job comes
            self._brief(handle)
        return handle

    def start_alone(self, env_key: int) -> Handle:
        """During the first build: a further worker, for one env that must be alone."""
        self.assignments.append([env_key])
        return self.start(len(self.assignments) - 1)

    def import_for_all(self, modules: list[str]) -> None:
        """Have the workers that start from now on share these, where they are forks."""
        if modules and self._launcher.template is not None:
            self._launcher.template.import_modules(modules)

    def renumber(self) -> None:
        """After the first build: number the workers in the order of their envs."""
        self.handles = sorted(
            self.handles, key=lambda handle: self.assignments[handle.worker_index]
        )
        self.assignments[:] = [self.assignments[handle.worker_index] for handle in self.handles]
        self.current = dict(enumerate(self.handles))
        for worker_index, handle in self.current.items():
            handle.worker_index = worker_index

    def pickled(self, value: Any, what: str) -> bytes:
        """For one env alone, so that it has its own copy, and a failure to load is its own."""
        try:
            return pickling.dumps(value, self._launcher.common)
        except Exception as error:
            raise ConfigError(f"The {what} cannot be sent to a worker: {error}.") from None

    def share_rows(self, ranges: Sequence[range], spaces: Any, *rows: Any) -> None:
        self._rows = self.pickled(spaces, "spaces"), *rows
        self.env_ids = {ids.start: ids for ids in ranges}
        for handle in self.handles:
            self._brief(handle)
            self.owners |= {ranges[k].start: handle for k in self.assignments[handle.worker_index]}

    def _brief(self, handle: Handle) -> None:
        worker_index, ranges = self.assignments[handle.worker_index], list(self.env_ids.values())
        handle.assign(slice(ranges[worker_index[0]].start, ranges[worker_index[-1]].stop))
        env_keys = {k: ranges[k] for k in worker_index}
        place = handle.worker_index, len(self.assignments)
        handle.tell("rows", *self._rows, env_keys, handle.worker_index in self.rendering, place)
        for message in self._standing:
            handle.post(message)

    def remove(self, handle: Handle) -> None:
        self.handles = [other for other in self.handles if other is not handle]
        handle.end(0.0)

    def tell_all(self, *message: Any) -> None:
        """Also those that start later."""
        self._standing.append(data := command(*message))
        for handle in self.handles:
            handle.post(data)

    def post_jobs(self, method: str, arguments: dict[int, Any], ticket: int = 0) -> None:
        """Run a method of each env's slot. Whatever is the user's must have been `pickled`."""
        for handle, mine in self.by_owner(arguments).items():
            handle.post(command("jobs", method, mine, ticket=ticket, is_plain=True))

    def by_owner(self, values: dict[int, Any]) -> dict[Handle, dict[int, Any]]:
        """Split what is given by env key among the workers."""
        split: dict[Handle, dict[int, Any]] = {}
        for env_key, value in values.items():
            split.setdefault(self.owners[env_key], {})[env_key] = value
        return split

    def env_keys_of(self, handle: Handle) -> list[int]:
        return [env_key for env_key, owner in self.owners.items() if owner is handle]

    def ids_of(self, env_keys: Sequence[int]) -> tuple[int, ...]:
        return tuple(i for env_key in env_keys for i in self.env_ids[env_key])


def name_envs(ids: Sequence[int]) -> str:
    if len(ids) == 1:
        return f"Env {ids[0]}"
    if (np.diff(ids) == 1).all():
        return f"Envs {ids[0]} to {ids[-1]}"
    return f"Envs {list(ids)}"
