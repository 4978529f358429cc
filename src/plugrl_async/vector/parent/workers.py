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
    """A unit is what one factory makes: an env, or a block. Its first env id stands for it."""

    def __init__(self, launcher: Launcher) -> None:
        self.seats = launcher.seats
        self.handles: list[Handle] = []
        self.current: dict[int, Handle] = {}  # by seat; a recycled worker's successor
        self.backlog: set[Handle] = set()
        self.owners: dict[int, Handle] = {}  # by unit
        self.env_ids: dict[int, range] = {}  # by unit
        self.rendering: set[int] = set()  # seats
        self._launcher = launcher
        self._rows: tuple[Any, ...] = ()
        self._standing: list[bytes] = []  # what a new worker must be told

    def start(self, seat: int) -> Handle:
        handle = self.current[seat] = self._launcher.start(seat)
        handle.backlog = self.backlog
        self.backlog.add(handle)
        self.handles = [*self.handles, handle]
        if self._rows:  # it builds each env when that env's first job comes
            self._brief(handle)
        return handle

    def start_alone(self, unit: int) -> Handle:
        """During the first build: a further worker, for one unit that has left its seat."""
        self.seats.append([unit])
        return self.start(len(self.seats) - 1)

    def import_for_all(self, modules: list[str]) -> None:
        """Have the workers that start from now on share these, where they are forks."""
        if modules and self._launcher.template is not None:
            self._launcher.template.import_modules(modules)

    def renumber(self) -> None:
        """After the first build: number the workers in the order of their envs."""
        self.handles = sorted(self.handles, key=lambda handle: self.seats[handle.seat])
        self.seats[:] = [self.seats[handle.seat] for handle in self.handles]
        self.current = dict(enumerate(self.handles))
        for seat, handle in self.current.items():
            handle.seat = seat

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
            self.owners |= {ranges[k].start: handle for k in self.seats[handle.seat]}

    def _brief(self, handle: Handle) -> None:
        seat, ranges = self.seats[handle.seat], list(self.env_ids.values())
        handle.assign(slice(ranges[seat[0]].start, ranges[seat[-1]].stop))
        units = {k: ranges[k] for k in seat}
        place = handle.seat, len(self.seats)
        handle.tell("rows", *self._rows, units, handle.seat in self.rendering, place)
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
        """Run a method of each unit's slot."""
        by_owner: dict[Handle, dict[int, Any]] = {}
        for unit, argument in arguments.items():
            by_owner.setdefault(self.owners[unit], {})[unit] = argument
        for handle, mine in by_owner.items():
            handle.post(command("jobs", method, mine, ticket=ticket))

    def units_of(self, handle: Handle) -> list[int]:
        return [unit for unit, owner in self.owners.items() if owner is handle]

    def ids_of(self, units: Sequence[int]) -> tuple[int, ...]:
        return tuple(i for unit in units for i in self.env_ids[unit])


def name_envs(ids: Sequence[int]) -> str:
    if len(ids) == 1:
        return f"Env {ids[0]}"
    if (np.diff(ids) == 1).all():
        return f"Envs {ids[0]} to {ids[-1]}"
    return f"Envs {list(ids)}"
