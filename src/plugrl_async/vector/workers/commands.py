"""A worker: it builds its envs, turns the parent's commands into jobs, and closes its envs."""

import os
import pickle
import sys
import threading
import traceback
from bdb import BdbQuit
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import compress
from time import monotonic, sleep
from typing import Any

import numpy as np

from plugrl_async._base.forks import end_fork
from plugrl_async._base.memory import Arena, Region
from plugrl_async._base.spaces import Tree
from plugrl_async._base.system import byte_locked, tuned
from plugrl_async.vector.shared.env_state import EnvState
from plugrl_async.vector.shared.info_layouts import Layout
from plugrl_async.vector.shared.raised import ErrorSender
from plugrl_async.vector.shared.rows import CLOSED, CLOSING, DOING, Rows
from plugrl_async.vector.shared.settings import Settings
from plugrl_async.vector.workers.block_slot import BlockSlot
from plugrl_async.vector.workers.building import Builder
from plugrl_async.vector.workers.env_slot import EnvSlot
from plugrl_async.vector.workers.gl import GLContexts
from plugrl_async.vector.workers.handover import JobRunner
from plugrl_async.vector.workers.inbox import Inbox
from plugrl_async.vector.workers.job_loop import Job, JobLoop
from plugrl_async.vector.workers.joint import JointSteps
from plugrl_async.vector.workers.outbox import Answers, InfoWriter, Outbox
from plugrl_async.vector.workers.slot import Context, close_env

_LIFELINE_SECONDS = 5.0


class Worker:
    def __init__(
        self,
        inbox: Inbox,
        outbox: Outbox,
        arena: Arena,
        settings: Settings,
        factories: Mapping[int, Callable[[], Any]],
    ) -> None:
        """`factories` has one for each env or batched env, by its key."""
        self._inbox, self._outbox = inbox, outbox
        self._arena, self._settings, self._factories = arena, settings, factories
        self._slots: dict[int, Any] = {}  # an EnvSlot or BlockSlot, by its first env id
        self._actions: dict[int, list[np.ndarray]] = {}  # this worker's rows of each region
        self._gl, self._errors = GLContexts(), ErrorSender(settings.own_process)
        self._builder = Builder(settings, outbox, self._errors, self._gl)
        self._built = self._builder.envs
        self._turn: int | None = None  # with max_concurrency: which of that many this worker takes
        self._env_keys: dict[int, int] = {}  # by first env id
        self._unstepped: set[int] = set()  # an env may make its GL context in its first step
        self._told_of_simulator = False
        self._is_alone = False  # whether `_step_alone` applies
        self._ticket = 0
        self._close_by = 0.0  # once closing: until when running jobs may take
        self._closing = threading.Lock()

    def run(self) -> None:
        while not (self._slots or self._close_by):
            self.read_command()
        if self._slots:
            self._jobs.serve()
        self._close_envs()

    def catch_up(self) -> None:
        """Instead of `run`, for the inline backend: do what the commands so far have asked."""
        if self._close_by:
            self._close_envs()
        elif self._slots:
            self._jobs.run_queued()

    def read_command(self) -> None:
        try:
            if self._is_alone:
                self._step_alone()
            ticket, region, horizon, payload = self._inbox.read()
            if ticket and ticket == self._ticket:
                return
            self._ticket = ticket or self._ticket
            if region:
                self._on_step(self._actions[region], horizon, payload)
            else:
                name, *arguments = pickle.loads(payload)
                getattr(self, f"_on_{name}")(*arguments)
        except BdbQuit:
            raise
        except Exception as error:
            if not isinstance(error, ConnectionError):
                traceback.print_exc()
            elif self._settings.own_process:
                # The parent has gone, so the lifeline is about to kill this process group. We wait
                # for that, because a plain exit would leave the processes that the envs have
                # started.
                sleep(_LIFELINE_SECONDS)
            self._on_close(0.0)

    def _step_alone(self) -> None:
        (slot,), context = self._slots.values(), self._context
        commands = self._inbox.free_descriptor()
        if commands is None or not slot.hosted or context.joint_stepper:
            return
        regions = {number: columns[0][0] for number, columns in self._actions.items()}
        self._ticket, unused = context.loop.step_alone(
            commands, self._ticket, slot.first, slot.step, regions
        )
        self._inbox.put_back(unused)

    def _on_build(self) -> None:
        try:
            self._builder.build(self._factories)
        except BaseException as error:  # the parent has been told
            self._pass_on_interrupt(error)

    def _on_rows(
        self,
        pickled_spaces: bytes,
        region: Region,
        blocks: bool,
        env_keys: dict[int, range],
        renders: bool,
        place: tuple[int, int],
    ) -> None:
        """`renders` says that an earlier instance of these envs did.

        `place` is this worker's number, and the number of workers.
        """
        spaces, (worker_index, assignments) = pickle.loads(pickled_spaces), place
        settings, outbox, tree = self._settings, self._outbox, Tree(spaces[0])
        self._inbox.has_core = settings.own_process and tuned() and assignments <= settings.cores
        if settings.max_concurrency and assignments > settings.max_concurrency:
            self._turn = worker_index % settings.max_concurrency
        self._action_tree, self._blocks = Tree(spaces[1]), blocks
        self._rows = rows = Rows(tree, self._arena.map(region))
        self._span = slice(env_keys[min(env_keys)].start, env_keys[max(env_keys)].stop)
        outbox.flag = rows.replies
        wanted = settings.skips if settings.options.handover is None else settings.options.handover
        handover = wanted and len(env_keys) > 1 and not renders
        loop = JobLoop(rows, tree, outbox.wake, self._report_fault)
        self._jobs = JobRunner(self, loop, rows, self._span, handover)
        infos = InfoWriter(rows, outbox)
        self._context = Context(
            settings,
            spaces,
            tree,
            rows,
            outbox,
            self._errors,
            infos,
            loop,
            self.inspect,
            self._gl,
            self._builder.generators,
            has_own_process=settings.own_process and len(env_keys) == 1,
        )
        for env_key, ids in env_keys.items():
            kind = BlockSlot if blocks else EnvSlot
            slot = kind(self._context, ids.start, len(ids), self._factories[env_key])
            self._slots[ids.start], self._env_keys[ids.start] = slot, env_key
            self._unstepped.add(ids.start)
            self._context.untried.add(ids.start)
            if env_key in self._built:
                slot.install(self._built.pop(env_key))
        self._steps = [slot.step for slot in self._slots.values()]
        self._joint = JointSteps(self._context, self._jobs.queue, self._slots)
        plain = self._action_tree.plain and not blocks and self._turn is None
        self._is_alone = bool(plain and loop.kernel) and len(env_keys) == 1 and settings.own_process
        outbox.urgent("ready")

    def inspect(self, *envs: Any) -> None:
        """Note what these envs need, or without any, all of ours."""
        envs, gl = envs or tuple(slot.env for slot in self._slots.values()), self._gl
        gl.has_render_mode |= any(getattr(env, "render_mode", None) is not None for env in envs)
        by_choice = self._jobs.handover and self._settings.options.handover is None
        if by_choice and (gl.has_render_mode or gl.seen or gl.current()):
            self._jobs.handover = False
            self._outbox.send("renders")
        if self._settings.own_process and len(self._slots) < 2 and not self._built:
            return
        for env in () if self._told_of_simulator else envs[:1]:
            if env is not None and (simulator := self._builder.one_world(env)):
                self._told_of_simulator = True
                self._outbox.urgent("one_world", min(self._env_keys.values()), simulator)

    def _on_step(self, columns: list[np.ndarray], horizon: int, chosen: bytearray) -> None:
        start, slots, context, joint = self._span.start, self._slots, self._context, None
        ids: Any = compress(range(start, self._span.stop), chosen) if chosen else slots
        if chosen or self._settings.share:
            ids = self._in_turn(ids)
        traced = context.tracing and horizon > 1
        if self._blocks or context.untried or context.draining:
            ids = [i for i in ids if i in slots and slots[i].hosted]
        elif context.joint_stepper and not (self._jobs.handover or traced):
            joint, ids = self._joint.split(ids, columns[0][: horizon or 1])
        if ids:
            self._enqueue(self._step_jobs(ids, columns, horizon), self._may_draw(chosen))
        if joint:
            self._unstepped.clear()  # such envs do not draw
            self._enqueue(joint, False)

    def _may_draw(self, chosen: bytearray) -> bool:
        if not self._unstepped:
            return self._gl.in_use()
        start = self._span.start
        self._unstepped = {i for i in self._unstepped if chosen and not chosen[i - start]}
        return True

    def _step_jobs(self, ids: Any, columns: list[np.ndarray], horizon: int) -> Iterable[Job]:
        """Every env gets a private copy of its action, which it may keep or change."""
        tree, start, slots = self._action_tree, self._span.start, self._slots
        if tree.plain and not (horizon or self._blocks):
            actions, steps = columns[0][0].copy(), self._steps
            if ids is slots:
                return zip(ids, steps, actions)
            return [(i, steps[i - start], actions[i - start]) for i in ids]
        jobs: list[Job] = []
        for i in ids:
            rows = slice(i - start, i - start + slots[i].count) if self._blocks else i - start
            own = [column[: horizon or 1, rows].copy() for column in columns]
            chunk = own[0] if tree.bare else [tree.nest(leaves) for leaves in zip(*own)]
            jobs.append((i, slots[i].chunk, chunk) if horizon else (i, slots[i].step, chunk[0]))
        return jobs

    def _on_jobs(self, method: str, arguments: dict[int, Any]) -> None:
        ids = self._in_turn(arguments) if method == "pickled_chunk" else arguments
        are_restores = all(type(argument) is EnvState for argument in arguments.values())
        jobs = [(i, getattr(self._slots[i], method), arguments[i]) for i in ids]
        self._enqueue(jobs, not (are_restores and self._run_no_users_code(arguments)))

    def _on_call(self, ticket: int, verb: str, requests: dict[int, bytes]) -> None:
        answers = Answers(self._outbox, ticket, len(requests))
        jobs = [(i, self._slots[i].call, (answers, verb, x)) for i, x in requests.items()]
        self._enqueue(jobs, not (verb == "save" and self._run_no_users_code(requests)))

    def _run_no_users_code(self, ids: Iterable[int]) -> bool:
        """When they are saved or restored. So they do not draw, which is costly to look out for."""
        return all(self._slots[i].is_known_to_save() for i in ids)

    def _in_turn(self, ids: Iterable[int]) -> list[int]:
        """In the order they finished, or the same envs would always be last and be skipped."""
        return sorted(ids, key=self._rows.finished_at.data.__getitem__)

    def _enqueue(self, jobs: Iterable[Job], may_draw: bool) -> None:
        runner, untried = self._jobs, self._context.untried
        if may_draw and len(self._slots) > 1:
            jobs = [(i, partial(self._gl.run, self._env_keys[i], job), x) for i, job, x in jobs]
        if self._turn is not None:
            jobs = [(i, partial(self._in_its_turn, job), x) for i, job, x in jobs]
        if untried and runner.handover:
            for job in jobs:
                (runner.main_only if job[0] in untried else runner.queue).append(job)
        else:
            runner.queue.extend(jobs)

    def _in_its_turn(self, job: Callable[[Any], bool], argument: Any) -> bool:
        with byte_locked(self._arena.fd, self._turn or 0):
            return job(argument)

    def _on_actions(self, number: int, region: Region) -> None:
        self._actions[number] = [column[:, self._span] for column in self._arena.map(region)]

    def _on_schema(self, number: int, layout: Layout, region: Region) -> None:
        self._context.infos.add_schema(number, layout, self._arena.map(region))

    def _on_adopt(self, first: int, seed: int, ended: np.ndarray) -> None:
        self._slots[first].adopt(seed, ended)
        self._unstepped.add(first)

    def _on_switch_on(self, name: str) -> None:
        setattr(self._context, name, True)
        for slot in self._slots.values():
            slot.follow_switches()

    def _report_fault(self, env_id: int, error: BaseException) -> None:
        doing = DOING[self._rows.phase[env_id]][0]
        self._slots[env_id].give_up("fault", f"raised in {doing}", self._errors.pack(error))
        self._pass_on_interrupt(error)

    def _pass_on_interrupt(self, error: BaseException) -> None:
        """Ctrl-C, or leaving the debugger, must stop the program even where envs are restarted."""
        if self._settings.inline and isinstance(error, (KeyboardInterrupt, BdbQuit)):
            raise error

    def _on_close(self, grace: float) -> None:
        self._close_by = monotonic() + grace
        if self._slots and self._jobs.close(self._close_by)[1]:
            self._close_envs()  # the main thread is stuck, and any thread is better than none

    def _close_envs(self) -> None:
        busy = self._jobs.close(self._close_by)[0] if self._slots else ()
        with self._closing:
            while self._built:
                env_key, env = self._built.popitem()
                self._gl.run(env_key, close_env, env)
            for slot in self._slots.values():
                if slot.hosted and slot.first not in busy:
                    slot.enter(CLOSING)
                    self._gl.run(self._env_keys[slot.first], slot.close)
                    slot.enter(CLOSED)
        if self._settings.forked:
            end_fork()
        if self._settings.own_process:
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
            # A straggler may still hold a thread, for which a normal exit would wait.
            os._exit(0)
        self._inbox.hang_up()
