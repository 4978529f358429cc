"""Local workers as a source of results: post jobs to them, and file what they send back."""

import math
import pickle
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, cycle
from time import monotonic
from typing import Any

import numpy as np
from loguru import logger

from plugrl_async._base.processes import Helper
from plugrl_async._base.signals import uninterrupted
from plugrl_async._base.spaces import Tree
from plugrl_async._base.system import tuned
from plugrl_async.errors import ConfigError, EnvError
from plugrl_async.vector.drop_in.exceptions import also_its_cause
from plugrl_async.vector.parent import startup
from plugrl_async.vector.parent.calls import Call
from plugrl_async.vector.parent.handle import Handle
from plugrl_async.vector.parent.launch import Launcher
from plugrl_async.vector.parent.shutdown import close_workers
from plugrl_async.vector.parent.supervisor import Supervisor
from plugrl_async.vector.parent.workers import Workers
from plugrl_async.vector.shared.env_state import EnvState
from plugrl_async.vector.shared.info_layouts import Layout
from plugrl_async.vector.shared.libraries import unusable_in_a_fork
from plugrl_async.vector.shared.messages import COMMAND
from plugrl_async.vector.shared.rows import Rows, count
from plugrl_async.vector.shared.settings import Description, Settings
from plugrl_async.vector.source import ActionColumns, PerEnv, ResetOptions, Source, Tap, Unreadable
from plugrl_async.vector.table import Table
from plugrl_async.vector.waiting import TICK, Quorum


class Pool(Source):
    def __init__(
        self,
        factories: Sequence[Callable[[], Any]],
        num_workers: int,
        settings: Settings,
        context: str | None,
        progress: Callable[[int, int], None] | None,
    ) -> None:
        self._inline, self._settings = settings.inline, settings
        self.mode, self._restarts = settings.mode, settings.restarts is not None
        self._regions: dict[Any, tuple[int, list[np.ndarray]]] = {}
        self._kernel_region: tuple[int, memoryview] | None = None  # where it writes actions
        self._check_at, self._switches = 0.0, set[str]()
        self._helpers: list[Helper | None] = []
        by_default = settings.own_process and context is None and tuned()
        forked = by_default or (settings.own_process and context == "fork")
        broken = unusable_in_a_fork() if by_default else {}
        start = partial(self._start, factories, num_workers, context, progress)
        try:
            start(replace(settings, forked=forked, broken_by_fork=broken))
        except startup.BrokenByFork as library:
            logger.info(
                f"These envs may use {library}, which this process has started, and which does not "
                "work in a fork. So the workers are fresh interpreters. They lack the patches and "
                "globals that you have set, unless the factory or the script's top level sets them."
            )
            start(settings)

    def _start(
        self,
        factories: Sequence[Callable[[], Any]],
        num_workers: int,
        context: str | None,
        progress: Callable[[int, int], None] | None,
        settings: Settings,
    ) -> None:
        self._launcher = Launcher(factories, num_workers, settings, context)
        super().__init__(self._launcher.wake_up)
        self._workers = Workers(self._launcher)
        try:
            found = startup.FirstBuild(self._workers, settings, context).run(self.wake_up, progress)
            startup.check_agreement(found, settings)
            self._lay_out(found, settings)
        except BaseException:
            self.close(0.5)
            raise
        self.num_workers = len(self._workers.assignments)
        self._directions = cycle((1, -1) if self.num_workers > settings.cores else (1,))

    def _lay_out(self, found: Sequence[Description], settings: Settings) -> None:
        first, arena = found[0], self._launcher.arena
        self.metadata, self.render_mode = first.metadata, first.render_mode
        counts = [env.block[0] if env.block else 1 for env in found]
        ranges = [range(end - n, end) for end, n in zip(accumulate(counts), counts)]
        self.observation_spaces = [x.spaces[0] for x, n in zip(found, counts) for _ in range(n)]
        block_starts = np.repeat([ids.start for ids in ranges], counts) if first.block else None
        tree, self.actions = Tree(first.spaces[0]), Tree(first.spaces[1])
        region = arena.reserve(Rows.fields(tree, sum(counts)))
        self.table = Table(tree, Rows(tree, arena.map(region)), self.mode, block_starts)
        self._workers.share_rows(ranges, first.spaces, region, block_starts is not None)
        self._call = Call(self._workers, self.table.env_key_of)
        hooks = lambda fault: self.on_fault(fault), self._call.cut, self._on_reply
        self._supervisor = Supervisor(self._workers, self.table, settings, *hooks)
        if (
            settings.restarts is not None
            or settings.options.recycle_episodes
            or settings.options.recycle_memory_mb
        ):
            self._prepare_to_revive()

    def _prepare_to_revive(self) -> None:
        if self._supervisor not in self.taps:
            self.table.tracks_ends |= not self.table.same_step
            self.taps.append(self._supervisor)

    def forgive_resets(self) -> None:
        """From now on, an env that fails on a reset's seed or options is reset without them."""
        self._supervisor.forgives_resets = True
        self._prepare_to_revive()

    def _check_one_world(self, simulator: str, handle: Handle) -> Iterator[None]:
        """As a task of the supervisor's, whose error ends the engine."""
        startup.check_one_world(simulator, self._workers, handle, self._settings)
        yield from ()

    def trace(self, infos: bool = False) -> None:
        self._switch_on("tracing")
        if infos:
            self._switch_on("tracing_infos")

    def count_moving_calls(self) -> None:
        self._switch_on("reports_moves")

    def tell_unscaled_returns(self) -> None:
        self._switch_on("tells_unscaled_returns")

    def _switch_on(self, name: str) -> None:
        if name not in self._switches:
            self._switches.add(name)
            self._workers.tell_all("switch_on", name)

    def refuse_wild_rewards(self, if_restarting: bool = False) -> None:
        self.refuses_wild_rewards |= self._restarts or not if_restarting

    def _submit_by_kernel(self, ids: Any, actions: Any) -> bool:
        if self._kernel_region is None or self._waiters:
            return False
        for tap in self.taps:
            if type(tap).accepted is not Tap.accepted:
                return False
        # Ctrl-C cannot land inside this call, so its commands are never sent twice.
        return self.table.kernel.submit(ids, actions, self._kernel_region, self._waking_order())

    def _waking_order(self) -> list[Handle]:
        """Workers that share cores are woken forwards and backwards in turn.

        Those that ran last then run first, while they are still in the processor's cache.
        """
        return self._workers.handles[:: next(self._directions)]

    def ready(self, quorum: Quorum, timeout: float | None = None) -> bool:
        if (
            timeout is quorum.max_lag is quorum.also is self.failure is None
            and (kernel := self.table.kernel)
            and not (self._workers.backlog or self._supervisor.tasks or self.refuses_wild_rewards)
        ):
            if kernel.ready(quorum, self.wake_up.listener.fileno(), self._check_at):
                return True
            self._absorb_for_caller()  # the kernel may have been woken for a reply or a fault
        return super().ready(quorum, timeout)

    def _post_steps(
        self,
        mask: np.ndarray,
        ids: np.ndarray,
        columns: ActionColumns,
        horizon: int,
        leave: int | None,
    ) -> None:
        if self.actions.opaque:
            self._post_pickled(ids, columns, horizon)
            return
        handles, everyone = self._waking_order(), ids is self.table.everyone
        # The dtypes are the caller's because Gymnasium, too, hands float64 actions on unrounded.
        key = (1 << (horizon - 1).bit_length() if horizon else 1, *[c.dtype for c in columns])
        region, targets = self._regions.get(key) or self._add_region(key)
        if not horizon and self._suits_the_kernel(columns):
            self._kernel_region = region, targets[0][0].data
        for target, column in zip(targets, columns):
            if horizon:
                target[:horizon, ids] = column
            else:
                target[0][... if everyone else ids] = column
        if everyone:
            message = COMMAND.pack(0, self.ticket, region, horizon)
            for handle in handles:
                handle.post(message)
            return
        chosen = mask.tobytes()
        for handle in handles:
            if 1 in (mine := chosen[handle.span]):
                handle.post(COMMAND.pack(len(mine), self.ticket, region, horizon) + mine)

    def _suits_the_kernel(self, columns: ActionColumns) -> bool:
        """Whether any such actions for idle envs need no more than a copy and a command."""
        table, actions = self.table, self.actions
        simple = (
            table.kernel and table.autoresets and table.block_starts is None and not self._inline
        )
        return simple and actions.plain and actions.leaves[0].keeps(columns[0].dtype)

    def _post_pickled(self, ids: np.ndarray, columns: ActionColumns, horizon: int) -> None:
        """For an action space with leaves that are not arrays."""
        chunks = [np.array(column if horizon else column[None]) for column in columns]
        jobs = {
            i: self._workers.pickled(
                [*map(self.actions.nest, zip(*(c[:, k] for c in chunks)))], "actions"
            )
            for k, i in enumerate(ids.tolist())
        }
        self._workers.post_jobs("pickled_chunk", jobs, self.ticket)

    def _add_region(self, key: tuple[Any, ...]) -> tuple[int, list[np.ndarray]]:
        """Shared action rows for chunks up to one length, and for one dtype of each leaf."""
        (capacity, *dtypes), arena = key, self._launcher.arena
        shapes = [(capacity, self.table.size, *x.shape) for x in self.actions.leaves]
        region = arena.reserve([(s, d.newbyteorder("=").str) for s, d in zip(shapes, dtypes)])
        self._workers.tell_all("actions", number := len(self._regions) + 1, region)
        self._regions[key] = number, arena.map(region)
        return self._regions[key]

    def check_options(self, options: ResetOptions) -> None:
        self._workers.pickled(options, "options")

    def _post_resets(self, mask: np.ndarray, seeds: Sequence[int | None], options: Any) -> None:
        each = PerEnv.of(options, self.table.size)
        jobs: dict[int, bytes | EnvState] = {}
        for key, ids in self._workers.env_ids.items():
            if type(each[key]) is EnvState:
                jobs[key] = each[key]
            elif mask[key]:
                jobs[key] = self._workers.pickled((seeds[key : ids.stop], each[key]), "options")
        self._supervisor.resetting(jobs, seeds, each)
        self._workers.post_jobs("reset", jobs, self.ticket)

    def call(
        self, verb: str, name: str, args: Sequence[Any], kwargs: dict[str, Any], ids: Sequence[int]
    ) -> list[Any]:
        self.ready(self.post_call(verb, name, args, kwargs, ids))
        return self.answers()

    def post_call(
        self, verb: str, name: str, args: Sequence[Any], kwargs: dict[str, Any], ids: Sequence[int]
    ) -> Quorum:
        """The first half of `call`. Once the quorum is ready, `answers` is the second."""
        self.check_open(name)
        self.settle(self.table.mask_of(list(ids)))
        return self._call.post(verb, name, args, kwargs, ids)

    def answers(self) -> list[Any]:
        try:
            return self._call.answers()
        except EnvError as error:
            raise also_its_cause(error) from error.__cause__

    def helpers(self) -> list[Helper | None]:
        """The process that hosts each env, unless that is ours. They outlast `close`."""
        if not self.closed:
            workers = self._workers
            env_keys = workers.env_ids.items()
            self._helpers = [
                workers.owners[env_key].helper for env_key, ids in env_keys for _ in ids
            ]
        return self._helpers

    async def call_async(self, verb: str, name: str, ids: Sequence[int]) -> list[Any]:
        await self.ready_async(Quorum(self.table.mask_of(list(ids))))
        await self.ready_async(self._call.post(verb, name, (), {}, ids))
        return self._call.answers()

    def _expect(self, among: np.ndarray | None, short: int) -> bool:
        table, rows = self.table, self.table.rows
        awaited = finished = count(table.finished)
        rows.some_awaited[0] = among is not None
        if among is not None:
            rows.awaited[...], awaited = among, count(table.finished & among)
        rows.needed[0], rows.slack[0] = awaited + short, count(table.pending) - finished - short
        if enough := rows.enough_done():
            rows.slack[0] = -1  # or the next result would wake us for nothing
        return not enough

    def _tick(self) -> float:
        return 0.002 if self._workers.backlog or self._supervisor.tasks else TICK

    def _absorb(self) -> None:
        supervisor = self._supervisor
        for handle in list(self._workers.backlog):
            handle.push()
        self.table.tracker.look()
        if self.table.rows.replies[0]:
            uninterrupted(self._read_replies)
        if self.refuses_wild_rewards:
            supervisor.check_rewards()
        if (now := monotonic()) >= self._check_at:
            self._check_at = now + TICK * 0.9
            supervisor.check(now)
        if supervisor.tasks:
            with self._fatal():
                supervisor.advance()

    def _read_replies(self) -> None:
        self.table.rows.replies[0] = 0
        for handle in self._workers.handles:
            handle.read(self._on_reply)

    def _on_reply(self, handle: Handle, *message: Any) -> None:
        """Each case must be safe to repeat."""
        supervisor = self._supervisor
        match message:
            case "part", env_id, key, value:
                self._file_part(env_id, key, value)
            case "marker", env_id:
                self.table.repeat_last(env_id, as_final=self.table.same_step)
            case "layout", layout:
                self._add_schema(layout)
            case "answers", ticket, answers:
                for env_key, answer in answers.items():
                    self._call.reply(env_key, ticket, answer)
            case "moved", name:
                self.moves, self.moving_call = self.moves + 1, name
            case ("renders",):
                self._workers.rendering.add(handle.worker_index)
            case "one_world", _, simulator:
                supervisor.tasks["one world"] = self._check_one_world(simulator, handle)
            case "fault", env_key, what, raised:
                supervisor.tasks[env_key] = supervisor.blame(env_key, what, raised)
            case "left", env_key:
                supervisor.tasks[env_key] = supervisor.move(env_key)

    def _file_part(self, env_id: int, key: Any, data: bytes) -> None:
        try:
            value = pickle.loads(data)
        except Exception:
            env_key = self.table.env_key_of(env_id)
            what = "returned a value that the parent cannot unpickle. Return plain data"
            rejection = self._supervisor.reject(env_key, what, traceback.format_exc(0), Unreadable)
            self._supervisor.tasks[env_key] = rejection
            return
        if key[0] == "object":
            self.table.rows.obs[key[1]][key[2]] = value
        else:
            self.table.extras.setdefault(env_id, {})[key] = value

    def _add_schema(self, layout: Layout) -> None:
        arena, schemas = self._launcher.arena, self.table.schemas
        # If there is no memory for more shared columns, these infos simply go on being pickled.
        with suppress(ConfigError, OSError):
            if (fields := self.table.fields_for(layout)) is not None:
                columns = arena.map(region := arena.reserve(fields))
                self._workers.tell_all("schema", len(schemas) + 1, layout, region)
                schemas[layout] = len(schemas) + 1, columns

    def close(self, timeout: float | None = None) -> None:
        self.helpers()
        # An env may be writing a video or a log. After a fault, it is more likely to be stuck.
        limit = self._settings.options.reset_timeout or math.inf
        self._close_seconds = limit if self.failure is None else 0.0
        super().close(timeout)

    def _close(self, timeout: float | None) -> None:
        table = self.__dict__.get("table")
        try:
            close_workers(self._workers, table and table.rows, timeout, self._close_seconds)
        finally:
            self._launcher.close()
            # Each mapping holds a descriptor until its last array goes.
            self._regions.clear()
            self._kernel_region = None
            self.taps.clear()
            for name in ("table", "_supervisor", "_workers", "_call"):
                self.__dict__.pop(name, None)
