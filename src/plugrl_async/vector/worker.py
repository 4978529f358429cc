"""A worker: it builds its envs, then turns the parent's commands into jobs."""

import os
import pickle
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, repeat
from typing import Any

import numpy as np

from plugrl_async._base.polling import poller
from plugrl_async._base.spaces import Tree
from plugrl_async.vector import channel
from plugrl_async.vector.block import BlockSlot
from plugrl_async.vector.describe import describe, renders
from plugrl_async.vector.infos import InfoPacker
from plugrl_async.vector.layout import STEPPING, Rows
from plugrl_async.vector.memory import Arena, Region
from plugrl_async.vector.outbox import Outbox
from plugrl_async.vector.relay import Relay
from plugrl_async.vector.settings import Settings
from plugrl_async.vector.slot import Bench, EnvSlot, Slot


class Worker:
    def __init__(
        self,
        commands: socket.socket,
        results: socket.socket,
        arena: Arena,
        settings: Settings,
        factories: Mapping[int, Callable[[], Any]],
    ) -> None:
        """`factories` maps the number of each unit (an env or a block) to its factory."""
        self._commands = commands
        commands.setblocking(True)
        self._frames = channel.Frames()
        self._outbox = Outbox(commands, results)
        self._arena = arena
        self._settings = settings
        self._factories = factories
        self._built: dict[int, Any] = {}
        self._slots: dict[int, Slot] = {}  # by first env id
        self._steppers: dict[int, Any] = {}  # by row
        self._actions: list[list[np.ndarray]] = []
        self._relay: Relay | None = None
        self._poll = poller([commands.fileno()])
        self.finished = threading.Event()

    def run(self) -> None:
        try:
            with suppress(OSError):  # the parent is gone
                while self._relay is None and not self.finished.is_set():
                    self._read()
            if self._relay is not None and not self.finished.is_set():
                self._relay.serve()
        except Exception:
            traceback.print_exc()
        finally:
            self._on_close()

    def _refill(self) -> None:
        if self._outbox.unheard and not self._poll(0):
            self._outbox.ring()  # about to go idle, so the parent had better look
        self._read()

    def _read(self) -> None:
        data = self._commands.recv(1 << 16)
        if not data:
            self._on_close()
        for is_pickle, payload in self._frames.feed(data):
            if self.finished.is_set():
                break
            if is_pickle:
                name, *arguments = pickle.loads(payload)
                getattr(self, f"_on_{name}")(*arguments)
            else:
                self._on_step(payload)

    def _on_build(self) -> None:
        previous = None
        for unit, factory in self._factories.items():
            try:
                env = self._built[unit] = factory()
                found = describe(env)
                if previous is not None and found.spaces == previous:
                    found.spaces = (None, None)  # large Boxes are costly to send
                else:
                    previous = found.spaces
                self._outbox.urgent("built", unit, found)
            except BaseException:
                self._outbox.urgent("unbuilt", unit, traceback.format_exc())
                return

    def _on_layout(
        self,
        seat: int,
        spaces: Any,
        region: Region,
        spans: dict[int, tuple[int, int]],
        blocks: bool,
    ) -> None:
        tree, self._action_tree = Tree(spaces[0]), Tree(spaces[1])
        rows = Rows(tree, self._arena.map(region))
        self._outbox.follow_hints((rows.published, rows.wanted, seat))
        packer = InfoPacker(rows, self._outbox.event)
        self._bench = Bench(self._settings, self._outbox, tree, rows, packer, self._inspect)
        self._blocks = blocks
        relay = self._relay = Relay(self._outbox, rows, self._refill, self._fail)
        wanted = self._settings.handover
        relay.handover = len(spans) > 1 and (self._settings.skipping if wanted is None else wanted)
        for unit, (first, count) in spans.items():
            kind = BlockSlot if blocks else EnvSlot
            slot = self._slots[first] = kind(self._bench, first, count, self._factories[unit])
            self._steppers[2 * first] = self._steppers[2 * first + 1] = slot.step
            if unit in self._built:
                slot.install(self._built.pop(unit))
                self._inspect(slot.env)
        self._outbox.urgent("ready")

    def _inspect(self, env: Any) -> None:
        relay = self._relay
        if relay and relay.handover and self._settings.handover is None and renders(env):
            relay.handover = False
            self._outbox.event("renders")

    def _on_bound(self) -> None:
        """An earlier instance of these envs rendered, so the new ones must stay on this thread."""
        assert self._relay is not None
        self._relay.handover = False

    def _on_actions(self, region: Region) -> None:
        self._actions.append(self._arena.map(region))

    def _on_step(self, payload: bytes, objects: Sequence[np.ndarray] = ()) -> None:
        region, barrier, horizon, tolerance = channel.STEP.unpack_from(payload)
        rows = np.frombuffer(payload, np.int32, offset=channel.STEP.size)
        row_list, tree, relay = rows.tolist(), self._action_tree, self._relay
        assert relay is not None
        relay.barrier = barrier
        shared = self._actions[region]
        # Every env gets a private copy of its action, which it may keep or change.
        actions: Any
        if self._blocks:
            spans = [(row >> 1, (row >> 1) + self._slots[row >> 1].count) for row in row_list]
            actions = [tree.nest([c[0, a:b].copy() for c in shared]) for a, b in spans]
        elif tree.bare and not objects and not horizon:
            actions = shared[0][0].take(rows >> 1, axis=0)
        else:
            arrays = (c[: horizon or 1].take(rows >> 1, axis=1) for c in shared)
            opaque = iter(objects)
            columns = [next(opaque) if leaf.opaque else next(arrays) for leaf in tree.leaves]
            if tree.bare:
                chunks: Any = columns[0].swapaxes(0, 1)
            else:
                chunks = [
                    [tree.nest([c[t, k] for c in columns]) for t in range(horizon or 1)]
                    for k in range(len(row_list))
                ]
            actions = chunks if horizon else [chunk[0] for chunk in chunks]
        if horizon:
            methods: Any = [self._slots[row >> 1].chunk for row in row_list]
        else:
            methods = map(self._steppers.__getitem__, row_list)
        # The parent cannot use any of these results while more than `tolerance` jobs are left.
        held = len(row_list) - tolerance - 1 if tolerance >= 0 and not self._blocks else 0
        due = chain(repeat(False, held), repeat(True))
        relay.queue.extend(zip(methods, row_list, actions, due))

    def _on_jobs(self, method: str, jobs: Sequence[tuple[int, bytes]]) -> None:
        """Arguments come pickled apart, so that each env has its own copy of reset options."""
        assert self._relay is not None
        self._relay.barrier = False
        for row, argument in jobs:
            run = getattr(self._slots[row >> 1], method)
            self._relay.queue.append((self._control, row, (run, argument), True))

    def _control(self, row: int, job: tuple[Any, bytes]) -> bytes | None:
        return job[0](row, pickle.loads(job[1]))

    def _on_adopt(self, first: int, seed: int, ended: np.ndarray) -> None:
        self._slots[first].adopt(seed, ended)

    def _on_trace(self) -> None:
        self._bench.tracing = True

    def _on_drain(self) -> None:
        self._bench.draining = True
        self._outbox.follow_hints(None)  # the successor counts for this seat now

    def _fail(self, first: int) -> None:
        rows, text = self._bench.rows, traceback.format_exc()
        phase = int(rows.phase[first])
        if self._settings.restart:
            self._slots[first].discard()
        rows.since[first], rows.phase[first] = 0.0, STEPPING
        self._outbox.urgent("fault", first, phase, text)

    def _on_close(self) -> None:
        if self.finished.is_set():
            return
        self.finished.set()
        if self._relay is not None:
            self._relay.close()
        idle = [s.env for s in self._slots.values() if not self._bench.rows.since[s.first]]
        for env in (*self._built.values(), *idle):
            try:
                getattr(env, "close", bool)()
            except Exception:
                traceback.print_exc()
        if self._settings.own_process:
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
            os._exit(0)  # without waiting for a thread that a straggler still holds
        self._commands.shutdown(socket.SHUT_WR)
