"""Save a MuJoCo model or its data, and put it back in place, so that views of it stay valid.

MuJoCo's own state is not enough. Tasks read what the last step has derived, such as positions and
contact forces, and wrappers change the model.
"""

import ctypes
import pickle
from typing import Any

import mujoco
import numpy as np

from plugrl_async.envs.mujoco.library import c_library
from plugrl_async.errors import ConfigError

_ASSETS = ("tex_", "mesh_", "skin_")  # large, and never changed


class Arrays:
    """Of one MjModel or MjData.

    Args:
        is_whole: Also save what Gymnasium's own envs never depend on: a model's whole numbers, and
            the data's contacts and constraints. That is slower, and no longer plain data.

    Attributes:
        arrays: Views of all that it saves, apart from single numbers.
    """

    def __init__(self, owner: Any, is_whole: bool) -> None:
        self._owner, self._is_data = owner, isinstance(owner, mujoco.MjData)
        self._is_whole = is_whole or not has_plain_state(owner.model if self._is_data else owner)
        if self._is_whole and not (hasattr(mujoco, "mj_copyData") or c_library()):
            raise ConfigError("only a newer MuJoCo can copy all of its data")
        parts = [owner] if self._is_data else [owner, owner.opt, owner.stat]
        # A new MjData has none of the arrays whose size depends on the contacts.
        samples = [mujoco.MjData(owner.model)] if self._is_data else parts
        kinds = "fbiu" if self._is_whole else "fb"
        self.arrays = [
            getattr(part, name)
            for part, sample in zip(parts, samples)
            for name, value in _fields_of(sample)
            if isinstance(value, np.ndarray) and value.size and value.dtype.kind in kinds
        ]
        self._memory = [array.data.cast("B") for array in self.arrays]
        self.size = sum(map(len, self._memory))
        self._numbers = [(owner, "time")] if self._is_data else []
        for part in parts[1:]:
            self._numbers += [(part, k) for k, x in _fields_of(part) if type(x) in (int, float)]

    def save(self) -> Any:
        if self._is_data and self._is_whole:
            return bytearray(pickle.dumps(self._owner))  # no bytearray ever comes from a socket
        return b"".join(self._memory), [getattr(*field) for field in self._numbers]

    def restore(self, saved: Any) -> None:
        if self._is_whole and type(saved) is bytearray:
            _copy_data(self._owner, pickle.loads(saved))
            return
        data, numbers = saved
        if len(data) != self.size:
            raise ValueError("The state is of another MuJoCo model.")
        for field, number in zip(self._numbers, numbers, strict=True):
            if getattr(*field) != number:
                setattr(*field, number)
        if data == b"".join(self._memory):
            return
        rest = memoryview(data)
        for memory in self._memory:
            memory[:], rest = rest[: len(memory)], rest[len(memory) :]


def has_plain_state(model: Any) -> bool:
    """Plugins, sleeping bodies and IPC contacts keep more in MjData than its arrays of floats."""
    bits = mujoco.mjtEnableBit
    stateful = sum(int(getattr(bits, name, 0)) for name in ("mjENBL_SLEEP", "mjENBL_IPC"))
    return not (model.nplugin or model.opt.enableflags & stateful)


def _copy_data(target: Any, source: Any) -> None:
    if hasattr(mujoco, "mj_copyData"):
        mujoco.mj_copyData(target, target.model, source)
    else:  # MuJoCo 3.2 has it only in C
        parts = target, target.model, source
        c_library().mj_copyData(*(ctypes.c_void_p(x._address) for x in parts))  # noqa: SLF001


def _fields_of(part: Any) -> list[tuple[str, Any]]:
    return [
        (name, getattr(part, name)) for name in dir(part) if not name.startswith(("_", *_ASSETS))
    ]
