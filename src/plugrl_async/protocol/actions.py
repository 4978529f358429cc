"""The action message: how a server writes it, and the checks that a client makes of it.

Successive answers for one group of envs differ only in their numbers. So an answer whose other
bytes equal those of one that has passed the checks is not decoded again.
"""

import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from plugrl_async._base.spaces import Tree
from plugrl_async.errors import ProtocolError
from plugrl_async.protocol import codec
from plugrl_async.protocol.codec import brief
from plugrl_async.protocol.messages import expect_type, finite, read_map

_SECONDS = struct.Struct(">d")
_BEFORE_SECONDS = codec.encode({"server_seconds": 0.0})[1 : -_SECONDS.size]
_MAX_FORMS = 16


def write_action(
    env_ids: np.ndarray, action: np.ndarray | list[np.ndarray], seconds: float
) -> bytes:
    """A Dict or Tuple action is a list, with an array for each leaf."""
    data = {"env_ids": env_ids, "action": action, "server_seconds": seconds}
    return codec.encode({"message_type": "action", "data": data})


class _Form(NamedTuple):
    """An answer that `write_action` could have written, without its numbers."""

    head: bytes
    size: int
    stop: int  # of the action's bytes
    shape: tuple[int, ...]
    dtype: np.dtype


class ActionReader:
    def __init__(self, space: Any) -> None:
        self._tree, self._space = Tree(space), space
        self._forms: dict[bytes, _Form] = {}  # by the env indices that were asked for

    def read(self, frame: bytes, env_indices: np.ndarray, real: np.ndarray) -> tuple[Any, Any]:
        """The real rows' actions, [horizon, rows, ...] for each leaf, and the server's time."""
        form = self._forms.get(asked := env_indices.tobytes())
        if (
            form is not None
            and len(frame) == form.size
            and frame.startswith(form.head)
            and frame.startswith(_BEFORE_SECONDS, form.stop)
        ):
            action = np.ndarray(form.shape, form.dtype, frame, len(form.head))
            seconds = _SECONDS.unpack_from(frame, form.size - _SECONDS.size)[0]
        else:
            data = _read_data(codec.decode(frame), env_indices)
            seconds = data.get("server_seconds")
            if not self._tree.bare:
                return self._read_leaves(data.get("action"), real), seconds
            action = _read_array(data.get("action"), len(real), self._space)
            if len(self._forms) < _MAX_FORMS and isinstance(seconds, float):
                self._learn(asked, frame, write_action(env_indices, action, seconds), action)
        return [_real_rows(action, real, self._space)], seconds

    def _read_leaves(self, action: Any, real: np.ndarray) -> list[np.ndarray]:
        leaves = self._tree.leaves
        if type(action) is not list or len(action) != len(leaves):
            raise ProtocolError(f"action must list {len(leaves)} arrays, not {brief(action)}.")
        columns = [
            _real_rows(_read_array(column, len(real), leaf.space), real, leaf.space)
            for column, leaf in zip(action, leaves)
        ]
        if len({*map(len, columns)}) > 1:
            raise ProtocolError("The parts of action have different horizons.")
        return columns

    def _learn(self, asked: bytes, frame: bytes, ours: bytes, action: np.ndarray) -> None:
        if frame == ours:
            stop = len(frame) - _SECONDS.size - len(_BEFORE_SECONDS)
            head = frame[: stop - action.nbytes]
            self._forms[asked] = _Form(head, len(frame), stop, action.shape, action.dtype)


def _read_data(message: Mapping[str, Any], env_indices: np.ndarray) -> dict[Any, Any]:
    expect_type(message, "action")
    data = read_map(message.get("data"), "action.data")
    if "env_ids" in data:
        _check_echo(data["env_ids"], env_indices)
    return data


def _real_rows(action: np.ndarray, real: np.ndarray, space: Any) -> np.ndarray:
    return check_actions(action.compress(real, 1) if 0 in real.tobytes() else action, space)


def _read_array(action: Any, rows: int, space: Any) -> np.ndarray:
    shape = tuple(space.shape)
    if not isinstance(action, np.ndarray) or action.dtype.kind not in "biuf":
        raise ProtocolError(f"action must be an array of numbers, not {brief(action)}.")
    if not shape and action.ndim == 3 and action.shape[2] == 1:
        action = action[:, :, 0]  # a discrete action with action_dim 1
    if action.shape[1:] != (rows, *shape) or not len(action):
        raise ProtocolError(
            f"action has shape {list(action.shape)}, but {rows} rows of {space} need "
            f"{['horizon', rows, *shape]}. Check the policy's action size."
        )
    return action


def _check_echo(ids: Any, env_indices: np.ndarray) -> None:
    if isinstance(ids, np.ndarray) and ids.ndim == 1:
        if ids.dtype is env_indices.dtype and ids.tobytes() == env_indices.tobytes():
            return
        ids = ids.tolist()
    flat = isinstance(ids, list) and all(isinstance(i, (int, np.integer)) for i in ids)
    if not flat or ids != env_indices.tolist():
        raise ProtocolError(
            f"The action's env_ids ({ids[:8] if flat else brief(ids)}) are not the "
            f"{len(env_indices)} env_indices of the infer ({env_indices[:8].tolist()})."
        )


def check_actions(action: np.ndarray, space: Any) -> np.ndarray:
    """Cast to the space's dtype. Values outside a Box pass: PlugRL never clips."""
    cast, usable = action, finite(action)
    if action.dtype != space.dtype:
        with np.errstate(all="ignore"):
            cast = action.astype(space.dtype)
        usable = usable and finite(cast)
    if not usable:
        raise ProtocolError("action holds NaN or infinity. The policy may have diverged.")
    if not isinstance(space, spaces.Box):
        low = getattr(space, "start", 0)
        count = 2 if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", None)
        high = low + (space.n if count is None else count)
        if (outside := (cast != action) | (cast < low) | (cast >= high)).any():
            raise ProtocolError(
                f"The action {action[outside][0]} is outside {space}. Check that the policy was "
                "made for this env."
            )
    return cast
