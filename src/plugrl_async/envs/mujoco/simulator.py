"""Simulate all envs of a task on one model and one MjData, which so stay in the processor's cache.

An env is only a record: one row of floats that holds MuJoCo's state, what the task derives from
it, the steps that are left, and any randomized fields. A record is replaced and never changed.
"""

import inspect
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from types import SimpleNamespace
from typing import Any

import mujoco
import numpy as np
from mujoco import mj_rnePostConstraint, mj_setState, mj_step

from plugrl_async.envs.mujoco.ranges import Ranges
from plugrl_async.envs.mujoco.task import Info, TunedTask
from plugrl_async.envs.mujoco.variants import Variants
from plugrl_async.envs.mujoco.workbench import RecordLayout, Workbench

Result = tuple[np.ndarray, Any, Any, Any, Info]  # as `step` gives it, for one env or by column
_NEVER_SET = ("qfrc_applied", "xfrc_applied")  # by any task


def _state_bits() -> dict[str, int]:
    """The parts of MuJoCo's state, in the order in which `mj_getState` writes them."""
    members = {
        name.removeprefix("mjSTATE_").lower(): int(bit)
        for name, bit in mujoco.mjtState.__members__.items()
        if name.startswith("mjSTATE_") and int(bit).bit_count() == 1
    }
    return {x: members[x] for x in sorted(members, key=members.__getitem__) if x not in _NEVER_SET}


def _settings_of(kind: type[TunedTask], plain: Any, arguments: Mapping[str, Any]) -> Any:
    parameters = inspect.signature(type(plain)).parameters
    given = {name: arguments.get(name, parameter.default) for name, parameter in parameters.items()}
    own = {name: getattr(plain, name) for name in ("frame_skip", "init_qpos", "init_qvel")}
    return SimpleNamespace(**kind.fixed | given | own)


class Simulator:
    """Steps the envs of one task.

    Args:
        plain: Gymnasium's env, unwrapped. Nobody may change it from now on.
        arguments: With which that was made.
        ranges: Of the fields to randomize.
    """

    def __init__(
        self, kind: type[TunedTask], plain: Any, arguments: Mapping[str, Any], ranges: Ranges
    ) -> None:
        self.model = model = plain.model
        self.ranges = dict(ranges)
        bits = _state_bits()
        sizes = {name: mujoco.mj_stateSize(model, bit) for name, bit in bits.items()}
        self._parts = sum(bit for name, bit in bits.items() if sizes[name])
        size = sum(sizes.values())
        sizes |= {name: getattr(plain.data, name).size for name in kind.derived}
        sizes |= {"before": size, "left": 1}
        ends = [0, *accumulate(sizes.values())]
        self._at = at = {name: slice(*span) for name, span in zip(sizes, pairwise(ends))}
        width, self._left = ends[-1], at["left"].start
        self.variants = Variants(model, ranges, width) if ranges else None
        if self.variants is not None:
            at |= self.variants.at
            width = self.variants.span.stop
        self._state, self.width = slice(size), width
        derived = {name: at[name] for name in kind.derived}
        layout = RecordLayout(width, self._parts, self._state, at["before"], derived, self.variants)
        self._bench = Workbench(model, layout, plain.frame_skip)
        self.task = kind(model, _settings_of(kind, plain, arguments), at)

    def begin(
        self, draw: np.random.Generator, scales: np.random.Generator | None, steps: int
    ) -> tuple[np.ndarray, np.ndarray, Info]:
        """An episode's first record, observation and info. `scales` is for randomizing."""
        bench, record, values = self._bench, np.empty(self.width), {}
        model, data = bench.model, bench.data
        if self.variants is not None:
            assert scales is not None and bench.varied is not None
            bench.varied.vary(record, data, scales)
            values = self.variants.values_in(record)
        mujoco.mj_resetData(model, data)
        data.qpos, data.qvel = self.task.start(draw)
        mujoco.mj_forward(model, data)
        bench.save(record)
        record[self._at["before"]], record[self._left] = np.nan, steps
        return record, self.task.observe(record), self.task.reset_info(record) | values

    def advance(self, before: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, Result]:
        """Step one record, or a batch. Also returns the records that follow."""
        task, at, now = self.task, self._at, before.copy()
        start = now[..., at["before"]]
        start[...] = before[..., self._state]
        start[..., at["ctrl"]] = actions
        self._bench.simulate(now)
        now.T[self._left] = left = before.T[self._left] - 1
        reward, terminated, info = task.judge(before, now, actions)
        if self.variants is not None:
            info |= self.variants.values_in(now)
        return now, (task.observe(now), reward, terminated, left <= 0, info)

    def step(self, envs: Sequence[Any], actions: np.ndarray) -> Result:
        """Step envs that have a `record`. This makes it a worker's joint stepper."""
        records, result = self.advance(np.array([env.record for env in envs]), actions)
        for env, record in zip(envs, records):
            env.record = record
        return result

    def restore(self, record: np.ndarray, model: Any, data: Any) -> int:
        """Leave `data` as Gymnasium would have it. Returns the steps that are left."""
        mujoco.mj_resetData(model, data)
        if np.isnan((before := record[self._at["before"]])[0]):
            mj_setState(model, data, record[self._state], self._parts)
            mujoco.mj_forward(model, data)
        else:  # what MuJoCo derives in a step cannot be had from the state after it
            mj_setState(model, data, before, self._parts)
            mj_step(model, data, self.task.settings.frame_skip)
            mj_rnePostConstraint(model, data)
        return int(record[self._left])
