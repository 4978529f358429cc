"""Simulate all envs of a task on one model and one MjData, which so stay in the processor's cache.

An env is only a record: one row of floats that holds MuJoCo's state, what the task derives from
it, and the steps that are left. A record is replaced and never changed.
"""

import ctypes
import inspect
import threading
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mujoco
import numpy as np
from mujoco import mj_getState, mj_rnePostConstraint, mj_setState, mj_step

from plugrl_async.envs.mujoco.tasks import Info, TunedTask

Result = tuple[np.ndarray, Any, Any, Any, Info]  # as `step` gives it, for one env or by column
_PARTS = {"time": "TIME", "qpos": "QPOS", "qvel": "QVEL", "warm": "WARMSTART", "ctrl": "CTRL"}


class _Scratch(threading.local):
    def __init__(self, model: Any, derived: Sequence[str]) -> None:
        self.data = data = mujoco.MjData(model)
        self.derived = [getattr(data, name).reshape(-1) for name in derived]
        _stop_timing()


class Simulator:
    def __init__(self, kind: type[TunedTask], plain: Any) -> None:
        """`plain` is Gymnasium's env, unwrapped. Nobody may change it from now on."""
        self.model = model = plain.model
        given = inspect.signature(type(plain)).parameters
        settings = SimpleNamespace(**{name: given[name].default for name in given})
        settings.init_qpos, settings.init_qvel = plain.init_qpos, plain.init_qvel
        self._scratch = _Scratch(model, kind.derived)
        bits = {k: int(getattr(mujoco.mjtState, f"mjSTATE_{name}")) for k, name in _PARTS.items()}
        sizes = {name: mujoco.mj_stateSize(model, bit) for name, bit in bits.items()}
        self._parts, size = sum(bits.values()), sum(sizes.values())
        sizes |= dict(zip(kind.derived, map(len, self._scratch.derived)))
        sizes |= {"before": size, "left": 1}
        ends = [0, *accumulate(sizes.values())]
        self._at = at = {name: slice(*span) for name, span in zip(sizes, pairwise(ends))}
        self._width, self._state = ends[-1], slice(size)
        self._derived = slice(size, at["before"].start)
        self.task = kind(model, settings, at)

    def begin(self, draw: np.random.Generator, steps: int) -> np.ndarray:
        """The record of an episode's start."""
        model, scratch, settings = self.model, self._scratch, self.task.settings
        data, scale = scratch.data, settings.reset_noise_scale
        mujoco.mj_resetData(model, data)
        data.qpos = settings.init_qpos + draw.uniform(-scale, scale, model.nq)
        if self.task.normal_velocities:
            data.qvel = settings.init_qvel + scale * draw.standard_normal(model.nv)
        else:
            data.qvel = settings.init_qvel + draw.uniform(-scale, scale, model.nv)
        mujoco.mj_forward(model, data)
        record = np.empty(self._width)
        mj_getState(model, data, record[self._state], self._parts)
        if scratch.derived:
            np.concatenate(scratch.derived, out=record[self._derived])
        record[self._at["before"]], record[-1] = np.nan, steps
        return record

    def advance(self, before: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, Result]:
        """Step one record, or a batch. Also returns the records that follow."""
        model, data, derived = self.model, self._scratch.data, self._scratch.derived
        task, frames, parts, at = self.task, self.task.settings.frame_skip, self._parts, self._at
        now = np.empty(before.shape)
        start = now[..., at["before"]]
        start[...] = before[..., self._state]
        start[..., at["ctrl"]] = actions
        rows = now.reshape(-1, self._width)
        for k, (given, taken) in enumerate(zip(rows[:, at["before"]], rows[:, self._state])):
            mj_setState(model, data, given, parts)
            mj_step(model, data, frames)
            mj_getState(model, data, taken, parts)
            if derived:
                mj_rnePostConstraint(model, data)
                np.concatenate(derived, out=rows[k, self._derived])
        now.T[-1] = left = before.T[-1] - 1
        reward, terminated, info = task.judge(before, now, actions)
        return now, (task.observe(now), reward, terminated, left <= 0, task.place(now) | info)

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
        return int(record[-1])


def _stop_timing() -> None:
    """MuJoCo's Python package times each stage of each step, which takes up to a sixth of it.

    Its own setter cannot turn that off, but the C library's callback can be null.
    """
    if mujoco.get_mjcb_time() is None:  # else the user has asked for it
        for library in Path(mujoco.__file__).parent.glob("libmujoco.*"):
            with suppress(OSError, ValueError):
                ctypes.c_void_p.in_dll(ctypes.CDLL(str(library)), "mjcb_time").value = None
