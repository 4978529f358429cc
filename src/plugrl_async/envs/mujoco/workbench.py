"""One thread's model and MjData, into which records are loaded in turn to be stepped.

`_step_kernel.c` has the same loop, where it could be compiled.
"""

import ctypes
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import mujoco
import numpy as np

from plugrl_async._base.system import kernel_named
from plugrl_async.envs.mujoco.library import c_library
from plugrl_async.envs.mujoco.variants import Variants, VariedModel


class RecordLayout(NamedTuple):
    width: int
    parts: int  # of MuJoCo's state, with which a record begins
    state: slice
    before: slice  # the state from which the step starts
    derived: dict[str, slice]  # arrays of MjData
    variants: Variants | None


class Workbench(threading.local):
    def __init__(self, model: Any, layout: RecordLayout, frames: int) -> None:
        self.varied = None if layout.variants is None else VariedModel(model, layout.variants)
        self.model = model = model if self.varied is None else self.varied.model
        self.data = data = mujoco.MjData(model)
        self._layout = layout
        self._derived = [(getattr(data, x).reshape(-1), at) for x, at in layout.derived.items()]
        self._stages = [partial(mujoco.mj_step, model, data, frames)]
        if "cfrc_ext" in layout.derived:
            self._stages.append(partial(mujoco.mj_rnePostConstraint, model, data))
        self._kernel = kernel_named("envs.mujoco._step_kernel") if c_library() else None
        self._for_kernel = self._kernel_arguments() if self._kernel else ()
        _stop_timing()

    def simulate(self, records: np.ndarray) -> None:
        """Step each record from its state `before`. `records` has no gaps."""
        if self._kernel:
            self._kernel.simulate(records, *self._for_kernel)
            return
        layout = self._layout
        for record in records.reshape(-1, layout.width):
            if self.varied is not None:
                self.varied.load(record)
            mujoco.mj_setState(self.model, self.data, record[layout.before], layout.parts)
            for stage in self._stages:
                stage()
            self.save(record)

    def save(self, record: np.ndarray) -> None:
        mujoco.mj_getState(self.model, self.data, record[self._layout.state], self._layout.parts)
        for array, place in self._derived:
            record[place] = array

    def _kernel_arguments(self) -> tuple[Any, ...]:
        layout, varied, library = self._layout, self.varied, c_library()
        copiers = library.mj_setState, library.mj_getState
        return (
            layout.width,
            layout.before.start,
            layout.parts,
            *(ctypes.cast(function, ctypes.c_void_p).value for function in copiers),
            self.model._address,  # noqa: SLF001
            self.data._address,  # noqa: SLF001
            self._stages,
            _table_of(varied.arrays if varied else []),
            varied.numbers if varied else [],
            _table_of(self._derived),
        )


def _table_of(arrays: Sequence[tuple[np.ndarray, slice]]) -> bytes:
    """Each array's address, and its place in a record."""
    if any(array.dtype != float for array, _ in arrays):
        raise TypeError("An array of MuJoCo's does not hold doubles.")
    rows = [(array.ctypes.data, place.start, array.size) for array, place in arrays]
    return np.array(rows, np.int64).tobytes()


def _stop_timing() -> None:
    """MuJoCo's Python package times each stage of each step, which takes up to a sixth of it.

    Its own setter cannot turn that off, but the C library's callback can be null.
    """
    if c_library() and mujoco.get_mjcb_time() is None:  # else the user has asked for it
        with suppress(ValueError):
            ctypes.c_void_p.in_dll(c_library(), "mjcb_time").value = None
