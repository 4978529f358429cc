"""Local workers as a source of results: post jobs to them, and file what they send back."""

import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np
from gymnasium.vector import AutoresetMode

from plugrl_async._base.spaces import Tree
from plugrl_async._base.system import free_descriptors
from plugrl_async.errors import ConfigError, EnvError, InvalidAction
from plugrl_async.vector import channel, startup
from plugrl_async.vector.crew import Crew
from plugrl_async.vector.infos import Schema
from plugrl_async.vector.launch import DESCRIPTORS_PER_WORKER, Handle, Launcher
from plugrl_async.vector.layout import Rows
from plugrl_async.vector.memory import Region
from plugrl_async.vector.settings import Settings
from plugrl_async.vector.source import TICK, Source
from plugrl_async.vector.supervisor import Limits, Supervisor
from plugrl_async.vector.table import Extras, Table


class PerEnv(list[Any]):
    """Reset options that differ from env to env."""


class Pool(Source):
    def __init__(
        self,
        factories: Sequence[Callable[[], Any]],
        num_workers: int,
        settings: Settings,
        limits: Limits,
        context: str | None,
        same_spaces: bool,
        progress: Callable[[int, int], None] | None,
    ) -> None:
        super().__init__()
        needed, free = DESCRIPTORS_PER_WORKER * num_workers + 16, free_descriptors()
        if needed > free:
            raise ConfigError(
                f"{num_workers} workers need about {needed} file descriptors, and {free} are "
                "free. Use fewer workers, or raise the limit (ulimit -n)."
            )
        self.settings, self.mode = settings, settings.mode
        self.tracks_ends = self.mode is AutoresetMode.DISABLED or (
            self.mode is AutoresetMode.NEXT_STEP
            and bool(settings.restart or limits.recycle_episodes or limits.recycle_memory_mb)
        )
        self.seats = [s.tolist() for s in np.array_split(np.arange(len(factories)), num_workers)]
        self.resets: dict[int, bytes] = {}  # the argument of each unit's running reset job
        self.replies: dict[int, tuple[bool, Any]] = {}
        self.asked: set[int] = set()  # units that owe a reply
        self._ticket = 0
        self._answers = 0
        self._standing: list[tuple[Any, ...]] = []  # what a new worker must be told
        self._bound: set[int] = set()  # seats whose envs render
        self._regions: dict[Any, tuple[int, list[np.ndarray]]] = {}
        self._routes: dict[bytes, list[tuple[Handle, bytes]]] = {}
        self._barrier = False
        self._check_at = 0.0
        self._closed = False
        self._launcher = Launcher(factories, settings, context)
        self.crew = Crew(lambda _: None, print, lambda _: None, self._bells_will_change)
        try:
            for seat, units in enumerate(self.seats):
                self.crew.add(self._launcher.start(seat, units))
            found = startup.build_envs(self.crew, self.seats, limits.start, progress)
            startup.check_agreement(found, settings.mode, same_spaces)
            self._lay_out(found, limits)
        except BaseException:
            self.close(0.5)
            raise

    def _lay_out(self, found: Sequence[Any], limits: Limits) -> None:
        first = found[0]
        self.metadata, self.render_mode, self._spaces = (
            first.metadata,
            first.render_mode,
            first.spaces,
        )
        counts = [unit.block[0] if unit.block else 1 for unit in found]
        firsts = np.cumsum([0, *counts[:-1]]).tolist()
        self.counts = dict(zip(firsts, counts, strict=True))  # by the unit's first env id
        self._spans = list(self.counts.items())
        self.observation_spaces = [u.spaces[0] for u, n in zip(found, counts) for _ in range(n)]
        if first.block:
            self.heads = np.repeat(firsts, counts)
        tree, self.actions = Tree(first.spaces[0]), Tree(first.spaces[1])
        arena = self._launcher.arena
        self._region = arena.reserve(Rows.fields(tree, sum(counts), len(self.seats)))
        self.table = Table(tree, Rows(tree, arena.map(self._region)))
        self.current = list(self.crew.handles)  # by seat
        self.owners: dict[int, Handle] = {}  # by the unit's first env id
        self._hosts = np.zeros(sum(counts), np.int64)  # id() of each env's owner, to split batches
        for handle in self.current:
            self._brief(handle)
            for unit in self.seats[handle.seat]:
                self.assign(firsts[unit], handle)
        self.supervisor = Supervisor(self, limits)
        self.crew.on_ids = self.table.finished.frombytes
        self.crew.on_event = self._on_event
        self.crew.on_gone = self.supervisor.worker_died

    def _brief(self, handle: Handle) -> None:
        spans = {unit: self._spans[unit] for unit in self.seats[handle.seat]}
        handle.tell(
            "layout", handle.seat, self._spaces, self._region, spans, self.heads is not None
        )
        for message in self._standing:
            handle.tell(*message)
        if handle.seat in self._bound:
            handle.tell("bound")

    def hire(self, seat: int) -> Handle:
        """Start a worker for a seat. It builds each env when that env's first job comes."""
        handle = self.current[seat] = self._launcher.start(seat, self.seats[seat])
        self.crew.add(handle)
        self._brief(handle)
        return handle

    def assign(self, first: int, handle: Handle) -> None:
        self.owners[first] = handle
        self._hosts[first : first + self.counts[first]] = id(handle)
        self._routes.clear()

    def hosted_by(self, handle: Handle) -> np.ndarray:
        return self._hosts == id(handle)

    def take(self, among: np.ndarray | None = None) -> tuple[np.ndarray, Extras]:
        ids, extras = super().take(among)
        self.supervisor.delivered(ids)
        return ids, extras

    def trace(self) -> None:
        """From now on, results carry the earlier steps of their chunks."""
        self._tell_all("trace")

    def _tell_all(self, *message: Any) -> None:
        self._standing.append(message)
        for handle in self.crew.handles:
            handle.tell(*message)

    def _submit(
        self, ids: np.ndarray, columns: Sequence[np.ndarray], horizon: int, barrier: bool
    ) -> None:
        table = self.table
        if horizon and self.heads is not None:
            raise InvalidAction("A batched env cannot stop a chunk at one row's episode end.")
        objects = [columns[k] if horizon else columns[k][None] for k in self.actions.opaque]
        if objects:
            columns = [column for column in columns if not column.dtype.hasobject]
        number, shared = self._action_region(columns, horizon)
        where = slice(None) if barrier else ids
        for target, column in zip(shared, columns, strict=True):
            target[slice(horizon) if horizon else 0, where] = column
        header = channel.STEP.pack(
            number, barrier, horizon, -1 if self.tolerance is None else self.tolerance
        )
        if barrier and not objects:
            # Without skipping, the same two sets of messages take turns for ever.
            key = header + table.shown.tobytes()
            if key not in self._routes:
                if len(self._routes) > 3:
                    self._routes.clear()
                self._routes[key] = self._route(ids, header, objects)
            messages = self._routes[key]
        else:
            messages = self._route(ids, header, objects)
        table.pending[where] = True
        if barrier != self._barrier:
            self._bells_will_change()
            self._barrier = barrier
        for handle, message in messages:
            handle.post(message)

    def _route(
        self, ids: np.ndarray, header: bytes, objects: Sequence[np.ndarray]
    ) -> list[tuple[Handle, bytes]]:
        if self.heads is not None:
            ids = ids[self.heads[ids] == ids]
        rows, owners = (self.table.shown[ids] ^ 1).astype(np.int32), self._hosts[ids]
        messages = []
        for handle in self.crew.handles:
            mine = owners == id(handle)
            if data := rows[mine].tobytes():
                if objects:
                    parts = [column[:, mine] for column in objects]
                    message = channel.pickled("step", header + data, parts, by_value=True)
                else:
                    message = channel.raw(header + data)
                messages.append((handle, message))
        return messages

    def _action_region(
        self, columns: Sequence[np.ndarray], horizon: int
    ) -> tuple[int, list[np.ndarray]]:
        """Shared action rows for this chunk length and these dtypes, made when first needed.

        The dtypes are the caller's because Gymnasium, too, hands float64 actions on unrounded.
        """
        capacity = 1 << (horizon - 1).bit_length() if horizon else 1
        key = (capacity, *[column.dtype for column in columns])
        if key not in self._regions:
            shapes = [leaf.shape for leaf in self.actions.leaves if not leaf.opaque]
            region: Region = self._launcher.arena.reserve(
                [
                    ((capacity, self.table.size, *shape), column.dtype.newbyteorder("=").str)
                    for shape, column in zip(shapes, columns, strict=True)
                ]
            )
            self._regions[key] = (len(self._regions), self._launcher.arena.map(region))
            self._tell_all("actions", region)
        return self._regions[key]

    def post_jobs(self, method: str, jobs: dict[int, bytes]) -> None:
        """Run a slot's method for each unit, with a pickled argument."""
        by_owner: dict[Handle, list[tuple[int, bytes]]] = {}
        for first, argument in jobs.items():
            row = int(self.table.shown[first]) ^ 1
            by_owner.setdefault(self.owners[first], []).append((row, argument))
        for handle, mine in by_owner.items():
            handle.post(channel.pickled("jobs", method, mine))

    def reset(self, ids: np.ndarray, seeds: Sequence[int | None], options: Any) -> None:
        firsts = [i for i in ids.tolist() if i in self.counts]
        each = options if isinstance(options, PerEnv) else [options] * self.table.size
        jobs = {i: _dumps((seeds[i : i + self.counts[i]], each[i]), "options") for i in firsts}
        self.supervisor.seeded({i: seeds[i] for i in firsts})
        self.resets.update(jobs)
        self.table.pending[ids] = True
        self.post_jobs("reset", jobs)

    def call(self, verb: str, name: str, args: Any, kwargs: Any, ids: Sequence[int]) -> list[Any]:
        collect = self._post_call(verb, name, args, kwargs, ids)
        self.wait(lambda: len(self.asked))
        return collect()

    async def call_async(self, *request: Any) -> list[Any]:
        collect = self._post_call(*request)
        await self.wait_async(lambda: len(self.asked))
        return collect()

    def _post_call(
        self, verb: str, name: str, args: Any, kwargs: Any, ids: Sequence[int]
    ) -> Callable[[], list[Any]]:
        self._ticket += 1
        heads = {i: i if self.heads is None else int(self.heads[i]) for i in ids}
        values = dict(zip(ids, args, strict=True)) if verb == "set" else {}
        jobs = {}
        for first in dict.fromkeys(heads.values()):
            if verb == "set":
                args = [values[i] for i in range(first, first + self.counts[first])]
            jobs[first] = _dumps((self._ticket, verb, name, args, kwargs), "arguments")
        self.replies.clear()
        self.asked = set(jobs)
        self.post_jobs("call", jobs)
        return lambda: self._answers_to(name, heads)

    def _answers_to(self, name: str, heads: dict[int, int]) -> list[Any]:
        for first, (worked, value) in sorted(self.replies.items()):
            if not worked:
                kind = _MissingAttribute if "\nAttributeError" in value else EnvError
                raise kind(f"Env {first} failed on {name!r}:\n{value}", (first,))
        return [self.replies[first][1][i - first] for i, first in heads.items()]

    def _on_event(self, handle: Handle, *event: Any) -> None:
        table = self.table
        self._answers += event[0] == "reply"
        match event:
            case "extra", env_id, key, value:
                table.extras.setdefault(env_id, {})[key] = value
            case "object", leaf, row, value:
                table.rows.obs[leaf][row] = value
            case "trace", env_id, *step:
                table.extras.setdefault(env_id, {}).setdefault("trace", []).append(step)
            case "schema", number, kinds:
                table.schemas[number] = Schema(table.rows, kinds)
            case "marker", env_id:
                same_step = self.mode is AutoresetMode.SAME_STEP
                table.repeat_last(env_id, as_final=same_step)
                if same_step:
                    table.extras.setdefault(env_id, {})["final_info"] = {}
            case "reply", first, ticket, worked, value:
                if ticket == self._ticket:
                    self.replies[first] = (worked, value)
                    self.asked.discard(first)
            case ("ready",):
                handle.ready = True
            case ("renders",):
                self._bound.add(handle.seat)
            case "fault", first, phase, text:
                self.supervisor.env_raised(first, phase, text)
            case "left", first:
                self.supervisor.env_left(handle, first)

    def _absorb(self, sleep: float) -> None:
        try:
            self.crew.absorb(sleep, self._barrier)
            if time.monotonic() >= self._check_at:
                self._check_at = time.monotonic() + TICK * 0.9
                self.supervisor.check()
        except (EnvError, pickle.UnpicklingError) as error:
            self.failure = error
            raise

    def _expect(self, count: int) -> bool:
        if self._barrier:
            return True
        # Workers count a result after they send it, so all that are counted now get read below.
        rows, finished = self.table.rows, self.table.finished
        before, answers, counted = len(finished), self._answers, sum(rows.published)
        self.absorb()
        count -= len(finished) - before
        rows.wanted[0] = counted + count
        quiet = answers == self._answers  # a reply may have ended the wait
        return quiet and count > 0 and sum(rows.published) < counted + count

    def _bells(self) -> list[int]:
        return [*self.crew.bells, *(self.crew.lines if self._barrier else ())]

    def close(self, timeout: float = 3.0) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            self.crew.dismiss(timeout)
        finally:
            self._launcher.close()
            # Each mapping holds a descriptor until its last array goes.
            self._regions.clear()
            self.taps.clear()
            for name in ("table", "supervisor", "crew"):
                self.__dict__.pop(name, None)


class _MissingAttribute(EnvError, AttributeError):
    pass


def _dumps(value: Any, what: str) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise ConfigError(f"The {what} cannot be sent to a worker: {error}.") from None
