"""Run one env inside a worker, and write its results into its rows.

Each job method returns the ids to publish, or None if there is no result to deliver.
"""

import random
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from plugrl_async._base.spaces import Tree
from plugrl_async.vector import channel, layout
from plugrl_async.vector.infos import InfoPacker
from plugrl_async.vector.layout import cells
from plugrl_async.vector.outbox import Outbox
from plugrl_async.vector.settings import Settings

_ndarray = np.ndarray


@dataclass
class Bench:
    """What all slots of a worker share."""

    settings: Settings
    outbox: Outbox
    tree: Tree
    rows: layout.Rows
    packer: InfoPacker
    inspect: Callable[[Any], None]  # looks at an env that was just reset
    tracing: bool = False  # report every step of a chunk
    draining: bool = False  # give envs up at their next reset


class Slot:
    """What a single env and a block of envs have in common."""

    def __init__(self, bench: Bench, first: int, count: int, factory: Callable[[], Any]) -> None:
        self.bench = bench
        self.first = first
        self.count = count
        self.token = np.arange(first, first + count, dtype=np.int32).tobytes()
        self.env: Any = None
        self._factory = factory
        self._same_step = bench.settings.mode is AutoresetMode.SAME_STEP
        self._since, self._phase = cells(bench.rows.since), cells(bench.rows.phase)
        self._seed: int | None = None  # for the first reset of a rebuilt env
        self._detour = False  # the next step is a reset or a marker

    def install(self, env: Any) -> None:
        self.env = env

    def adopt(self, seed: int, ended: Any) -> None:
        """Take on an env whose last instance is gone. It is built when first needed."""
        self._seed, self._detour = seed, True

    def discard(self) -> None:
        env, self.env = self.env, None
        with suppress(Exception):  # a broken env may fail to close, too
            env.close()

    def step(self, row: int, action: Any) -> bytes | None:
        raise NotImplementedError

    def chunk(self, row: int, actions: Sequence[Any]) -> bytes | None:
        raise NotImplementedError

    def reset(self, row: int, request: tuple[Any, Any]) -> bytes | None:
        raise NotImplementedError

    def reopen(self, row: int, _: None) -> bytes | None:
        raise NotImplementedError

    def call(self, _: int, request: tuple[int, str, str, Any, Any]) -> None:
        outbox, ticket = self.bench.outbox, request[0]
        self._build()
        self._enter(layout.CALLING)
        try:
            reply = channel.pickled("reply", self.first, ticket, True, self._do(*request[1:]))
        except Exception:
            reply = channel.pickled("reply", self.first, ticket, False, traceback.format_exc())
        self._since[self.first], self._phase[self.first] = 0.0, layout.STEPPING
        outbox.urgent_frame(reply)

    def _do(self, verb: str, name: str, args: Any, kwargs: Any) -> list[Any]:
        """Return one value per row."""
        raise NotImplementedError

    def _enter(self, phase: int) -> None:
        self._since[self.first] = time.monotonic()  # first, or the old start meets the new limit
        self._phase[self.first] = phase

    def _build(self) -> None:
        if self.env is None:
            self._enter(layout.BUILDING)
            self.install(self._factory())

    def _leaves_now(self) -> bool:
        if not self.bench.draining:
            return False
        self.discard()
        self._since[self.first] = 0.0
        self.bench.outbox.urgent("left", self.first)
        return True

    def _begin_reset(self, seed: Any) -> Any:
        self._build()
        self._enter(layout.RESETTING)
        seed, self._seed = self._seed if seed is None else seed, None
        if isinstance(seed, int) and self.bench.settings.own_process:
            # For envs that draw from the global generators. Scrambled, so that these streams
            # differ from any that the env derives from the same seed.
            state = np.random.SeedSequence([seed, 1]).generate_state(2)
            np.random.seed(state[0])
            random.seed(int(state[1]))
        return seed


class EnvSlot(Slot):
    def __init__(self, bench: Bench, first: int, count: int, factory: Callable[[], Any]) -> None:
        super().__init__(bench, first, count, factory)
        rows, tree = bench.rows, bench.tree
        self._final = 2 * rows.num_envs + first
        self._views = {
            row: [column[row, ...] for column in rows.obs]
            for row in (2 * first, 2 * first + 1, self._final)
        }
        self._nested = {row: tree.nest(views) for row, views in self._views.items()}
        plain = tree.bare and not tree.opaque
        self._dtype = tree.leaves[0].dtype if plain else None
        self._shape = tree.leaves[0].shape if plain else None
        self._reward, self._steps, self._schema = (
            cells(rows.reward),
            cells(rows.steps),
            cells(rows.schema),
        )
        self._terminated, self._truncated = cells(rows.terminated), cells(rows.truncated)
        self._pack = bench.packer.pack
        self._ended = False
        self._plain_record = False  # the record says: one step, no flags
        self._aim: Callable[[Any], None] | None = None

    def install(self, env: Any) -> None:
        self.env = env
        # Looked up on the class: a wrapper that forwards attributes must not opt in by accident.
        opted_in = hasattr(type(env), "set_observation_buffer") and not self.bench.tree.opaque
        self._aim = env.set_observation_buffer if opted_in else None

    def adopt(self, seed: int, ended: Any) -> None:
        super().adopt(seed, ended)
        self._ended = bool(ended[0])
        self._plain_record = False

    def step(self, row: int, action: Any) -> bytes | None:
        if self._detour:
            return self._instead_of_step(row)
        if self._aim is not None:
            self._aim(self._nested[row])
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated or not self._plain_record:
            return self._finish(row, obs, reward, terminated, truncated, info, 1)
        # The common case repeats a little of `_finish`, to save three calls per step.
        if type(obs) is _ndarray and obs.dtype is self._dtype and obs.shape == self._shape:
            self._nested[row][...] = obs
        else:
            self._write(row, obs)
        i = self.first
        try:
            self._reward[i] = reward
        except TypeError:
            self._reward[i] = _number(reward)
        if info:
            self._write_info(info)
        else:
            self._schema[i] = 0
        return self.token

    def chunk(self, row: int, actions: Sequence[Any]) -> bytes | None:
        if self._detour:
            return self._instead_of_step(row)
        total, bench = 0.0, self.bench
        for steps, action in enumerate(actions, 1):
            if self._aim is not None:
                self._aim(self._nested[row])
            obs, reward, terminated, truncated, info = self.env.step(action)
            total += _number(reward)
            if terminated or truncated or steps == len(actions):
                break
            if bench.tracing:
                self._write(row, obs)
                leaves = [view[()] for view in self._views[row]]
                bench.outbox.event("trace", self.first, leaves, _number(reward))
                bench.outbox.flush()
            self._since[self.first] = time.monotonic()  # the time limit is per env step
        if bench.tracing and steps > 1:
            bench.outbox.event("extra", self.first, "last_reward", _number(reward))
        return self._finish(row, obs, total, terminated, truncated, info, steps)

    def reset(self, row: int, request: tuple[Any, Any]) -> bytes | None:
        if self._leaves_now():
            return None
        self._reset(row, request[0][0], request[1])
        self._record(0.0, False, False, 0, reset_only=True)
        return self.token

    def reopen(self, row: int, _: None) -> bytes:
        """Start the episode after one whose last step another instance has recorded."""
        self._reset(row)
        return self.token

    def _finish(
        self, row: int, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any, n: int
    ) -> bytes | None:
        self._record(_number(reward), terminated, truncated, n)
        done = terminated or truncated
        if not (done and self._same_step):
            self._write(row, obs)
            self._write_info(info)
            self._ended = self._detour = bool(done)
            return self.token
        self._write(self._final, obs)
        self.bench.outbox.event("extra", self.first, "final_info", dict(info or {}))
        if self._leaves_now():
            return None
        if self.bench.settings.restart:
            self.bench.outbox.flush()  # so that this step survives a crash in the reset
        return self.reopen(row, None)

    def _instead_of_step(self, row: int) -> bytes | None:
        if self._ended:
            return self.reset(row, ([None], None))
        if self._same_step:
            self._reset(row)
        else:
            self._build()
            self._phase[self.first] = layout.STEPPING
            self._schema[self.first] = 0
            self._ended = True
        self._record(0.0, False, True, 0, restarted=True)
        self.bench.outbox.event("marker", self.first)
        return self.token

    def _reset(self, row: int, seed: int | None = None, options: Any = None) -> None:
        seed = self._begin_reset(seed)
        if self._aim is not None:
            self._aim(self._nested[row])
        # Only what was given, for native envs whose reset lacks one keyword or the other.
        given = {k: v for k, v in (("seed", seed), ("options", options)) if v is not None}
        result = self.env.reset(**given)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(f"reset() must return (observation, info), not {type(result)}.")
        self._write(row, result[0])
        self._write_info(result[1])
        self._ended = self._detour = False
        self._enter(layout.STEPPING)
        if given:
            self.bench.inspect(self.env)

    def _record(
        self,
        reward: float,
        terminated: Any,
        truncated: Any,
        steps: int,
        reset_only: bool = False,
        restarted: bool = False,
    ) -> None:
        i, rows = self.first, self.bench.rows
        self._reward[i], self._steps[i] = reward, steps
        self._terminated[i], self._truncated[i] = terminated, truncated
        rows.reset_only[i], rows.restarted[i] = reset_only, restarted
        self._plain_record = steps == 1 and not (terminated or truncated)

    def _write(self, row: int, obs: Any) -> None:
        if obs is self._nested[row]:
            return  # the env wrote straight into its row
        for k, (leaf, view) in enumerate(zip(self.bench.tree.leaves, self._views[row])):
            value = leaf.pick(obs, "observation")
            if type(value) is _ndarray and value.dtype is leaf.dtype and value.shape == leaf.shape:
                view[...] = value
            elif leaf.opaque:
                view[()] = value
                self.bench.outbox.event("object", k, row, value)
            else:
                view[...] = leaf.convert(value, "observation")

    def _write_info(self, info: Any) -> None:
        schema = self._schema[self.first] = self._pack(self.first, info) if info else 0
        if info and not schema:
            self.bench.outbox.event("extra", self.first, "info", dict(info))

    def _do(self, verb: str, name: str, args: Any, kwargs: Any) -> list[Any]:
        env = self.env
        if verb == "wrapped":
            while not isinstance(env, args[0]) and hasattr(env, "env"):
                env = env.env
            return [isinstance(env, args[0])]
        if verb == "set":
            getattr(env, "set_wrapper_attr", env.__setattr__)(name, args[0])
            return [None]
        value = (
            env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name)
        )
        if verb == "has":
            return [True]
        result = value(*args, **kwargs) if verb == "call" and callable(value) else value
        self.bench.inspect(env)
        return [result]


def _number(reward: Any) -> float:
    if type(reward) is float:
        return reward
    if np.size(reward) != 1 or np.asarray(reward).dtype.kind not in "biuf":
        raise TypeError(f"The reward must be one number, not {reward!r}.")
    return float(np.asarray(reward).reshape(()))
