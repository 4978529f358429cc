"""The action message: how a server writes it, and the checks that a client makes of it.

Successive answers for one group of envs differ only in their numbers. So an answer whose other
bytes equal those of one that has passed the checks is not decoded again.
"""

import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from plugrl_async.errors import ProtocolError
from plugrl_async.protocol import codec
from plugrl_async.protocol.codec import brief
from plugrl_async.protocol.messages import expect_type, finite, read_map

_SECONDS = struct.Struct(">d")
_BEFORE_SECONDS = codec.encode({"server_seconds": 0.0})[1 : -_SECONDS.size]
_MAX_FORMS = 16


def write_action(env_ids: np.ndarray, action: np.ndarray, seconds: float) -> bytes:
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
        self._space = space
        self._forms: dict[bytes, _Form] = {}  # by the env indices that were asked for

    def read(self, frame: bytes, env_indices: np.ndarray, real: np.ndarray) -> tuple[Any, Any]:
        """The real rows' actions, [horizon, rows, ...], and what the server says of its time."""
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
            message = codec.decode(frame)
            action = _read_array(message, env_indices, self._space)
            seconds = message["data"].get("server_seconds")
            if len(self._forms) < _MAX_FORMS and isinstance(seconds, float):
                self._learn(asked, frame, write_action(env_indices, action, seconds), action)
        if 0 in real.tobytes():
            action = action.compress(real, 1)
        return check_actions(action, self._space), seconds

    def _learn(self, asked: bytes, frame: bytes, ours: bytes, action: np.ndarray) -> None:
        if frame == ours:
            stop = len(frame) - _SECONDS.size - len(_BEFORE_SECONDS)
            head = frame[: stop - action.nbytes]
            self._forms[asked] = _Form(head, len(frame), stop, action.shape, action.dtype)


def _read_array(message: Mapping[str, Any], env_indices: np.ndarray, space: Any) -> np.ndarray:
    expect_type(message, "action")
    data = read_map(message.get("data"), "action.data")
    if "env_ids" in data:
        _check_echo(data["env_ids"], env_indices)
    action, shape = data.get("action"), tuple(space.shape)
    if not isinstance(action, np.ndarray) or action.dtype.kind not in "biuf":
        raise ProtocolError(f"action must be an array of numbers, not {brief(action)}.")
    if not shape and action.ndim == 3 and action.shape[2] == 1:
        action = action[:, :, 0]  # a discrete action with action_dim 1
    if action.shape[1:] != (len(env_indices), *shape) or not len(action):
        raise ProtocolError(
            f"action has shape {list(action.shape)}, but {len(env_indices)} rows of {space} need "
            f"{['horizon', len(env_indices), *shape]}. Check the policy's action size."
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
