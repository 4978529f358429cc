"""What a single env and a block of envs have in common inside a worker.

A job method writes a result into the rows and returns True, or returns False if it has none.
"""

import gc
import pickle
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from plugrl_async._base.rendering import render_headless_if_needed
from plugrl_async._base.spaces import Tree
from plugrl_async.vector.shared import messages
from plugrl_async.vector.shared.env_state import Refusal
from plugrl_async.vector.shared.generators import GlobalGenerators
from plugrl_async.vector.shared.raised import ErrorSender, Raised
from plugrl_async.vector.shared.rows import BUILDING, CALLING, RESETTING, STEPPING, Rows
from plugrl_async.vector.shared.settings import Settings
from plugrl_async.vector.workers.gl import GLContexts
from plugrl_async.vector.workers.inspection import describe
from plugrl_async.vector.workers.job_loop import JobLoop
from plugrl_async.vector.workers.moves import episode_state, is_named_as_a_move
from plugrl_async.vector.workers.outbox import Answers, InfoWriter, Outbox


@dataclass
class Context:
    """What all slots of a worker share."""

    settings: Settings
    spaces: tuple[Any, Any]
    tree: Tree
    rows: Rows
    outbox: Outbox
    errors: ErrorSender
    infos: InfoWriter
    loop: JobLoop
    inspect: Callable[[Any], None]  # notes what the env has turned out to need
    gl: GLContexts
    generators: GlobalGenerators | None  # None where they are the program's own
    has_own_process: bool  # its only env has
    main_thread: int = field(default_factory=threading.get_ident)
    untried: set[int] = field(default_factory=set)  # envs not yet known to be safe to hand over
    joint_stepper: Any = None  # of the envs that can be stepped together
    tracing: bool = False  # report every step of a chunk
    tracing_infos: bool = False  # with its info
    reports_moves: bool = False  # calls that change an env's state
    tells_unscaled_returns: bool = False  # in the last info of an episode
    draining: bool = False  # give envs up at their next reset


def close_env(env: Any) -> None:
    try:
        getattr(env, "close", bool)()
    except BaseException:  # the others must still be closed
        traceback.print_exc()


class Slot:
    _do: Callable[..., list[Any]]  # uses an attribute of the env, and gives a value for each row

    def __init__(self, context: Context, first: int, count: int, build: Callable[[], Any]) -> None:
        self.context, self.first, self.count = context, first, count
        self.env: Any = None
        self.hosted = False  # while a worker is recycled, it and its successor each have a slot
        self._factory, self._span = build, slice(first, first + count)
        self._same_step = context.settings.mode is AutoresetMode.SAME_STEP
        cells: Any = [a.data for a in (context.rows.since, context.rows.phase, context.rows.shown)]
        self._since, self._phase, self._shown = cells
        self._stale = False  # the env must be built anew
        self._seed: int | None = None  # for the first reset of a rebuilt env
        self._detour = False  # the next step is a reset or a marker
        self._ended: Any = False

    def install(self, env: Any) -> None:
        self.env, self.hosted, self._stale = env, True, False
        if self.context.settings.options.handover:
            self.context.untried.discard(self.first)
        self.context.inspect(env)
        if "mujoco" in sys.modules:
            render_headless_if_needed(getattr(env, "render_mode", None))

    def follow_switches(self) -> None:
        """One of the context's switches has been turned on."""

    def adopt(self, seed: int, ended: np.ndarray) -> None:
        """Take on an env whose last instance is gone or broken. It is built when first needed."""
        self._seed, self._ended = seed, ended
        self.hosted = self._stale = self._detour = True
        self.context.untried.add(self.first)

    def close(self) -> None:
        env, self.env = self.env, None
        close_env(env)
        if env is not None and self.context.gl.seen and self._stale:
            del env
            # The old env's renderer frees its textures when it is collected. That must happen now,
            # or it would happen while a neighbour's OpenGL context is current.
            gc.collect()

    def call(self, request: tuple[Answers, str, bytes]) -> bool:
        (answers, verb, arguments), answer = request, None
        try:
            self._build()
            self.enter(CALLING)
            answer = self._answer(verb, arguments)
            self._stop_clock()
        finally:
            answers.add(self.first, answer)
        return False

    def _answer(self, verb: str, arguments: bytes) -> bytes | list[Any] | Raised:
        try:
            if verb in ("save", "kind"):
                return self._for_snapshot(verb)  # which always load, and so need no pickle each
            answer: bytes | Raised = messages.dumps(self._watch(verb, *pickle.loads(arguments)))
        except Exception as error:
            answer = self.context.errors.pack(error)
        self.context.inspect(self.env)
        return answer

    def is_known_to_save(self) -> bool:
        """Whether it has been found that only libraries' code saves and restores the env."""
        return False

    def _for_snapshot(self, verb: str) -> list[Any]:
        """For each row, its `EnvState`, its `Kind` or a `Refusal`."""
        return [Refusal("it is a row of a batched env. Give each env a factory.")] * self.count

    def _watch(self, verb: str, name: str, args: Any, kwargs: Any) -> list[Any]:
        """`_do`, which under a `Stream` also tells the parent if the env has been moved."""
        if not self.context.reports_moves or verb not in ("call", "set") or name == "render":
            return self._do(verb, name, args, kwargs)
        before = episode_state(self.env)
        try:
            return self._do(verb, name, args, kwargs)
        finally:
            if is_named_as_a_move(name) or episode_state(self.env) != before:
                self.context.outbox.send("moved", name)

    def enter(self, phase: int) -> None:
        self._since[self.first] = monotonic()  # first, or the old start meets the new limit
        self._phase[self.first] = phase

    def give_up(self, kind: str, *details: Any) -> None:
        """End a job with a message instead of a result."""
        self._stop_clock()
        self.context.outbox.urgent(kind, self.first, *details)

    def _stop_clock(self) -> None:
        self._since[self.first], self._phase[self.first] = 0.0, STEPPING

    def _build(self) -> None:
        if not self._stale:
            return
        self.enter(BUILDING)
        self.close()
        self.env = self._factory()
        found = describe(self.env)
        if misfit := found.misfit(self.context.spaces, self.context.settings.same_spaces):
            raise TypeError(f"The rebuilt env {misfit}")
        if (found.block or (1,))[0] != self.count:
            raise TypeError(f"The rebuilt env must have {self.count} rows, as it had at first.")
        self.install(self.env)

    def _begin_reset(self, seed: Any) -> Any:
        self._build()
        self.enter(RESETTING)
        restarts = seed is None and self._seed is not None
        seed, self._seed = self._seed if restarts else seed, None
        if seed is not None:
            self.context.rows.note_seed(self.first, seed)
            if self.context.generators is not None:
                # A new worker's global generators start in the same state as the first worker's
                # did. Without a new seed, the env would repeat its earlier random numbers.
                self.context.generators.seed(seed, anyway=restarts)
        return seed

    def _end_reset(self, had_arguments: bool) -> None:
        context = self.context
        if had_arguments or self.first in context.untried:
            context.inspect(self.env)
            context.untried.discard(self.first)
        self._detour = False
        self.enter(STEPPING)
