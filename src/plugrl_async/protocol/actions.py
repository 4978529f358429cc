"""The action message: how a server writes it, and the checks that a client makes of it.

Successive answers for one group of envs differ only in their numbers. So an answer whose other
bytes equal those of one that has passed the checks is not decoded again.
"""

import struct
from collections.abc import Mapping
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from plugrl_async._base.spaces import Tree
from plugrl_async.errors import ProtocolError
from plugrl_async.protocol import codec
from plugrl_async.protocol.codec import brief
from plugrl_async.protocol.messages import expect_type, finite, read_count, read_map

STOPPING = codec.encode({"message_type": "stopping"})  # in place of an action

_SECONDS, _COUNT = struct.Struct(">d"), struct.Struct(">Q")
_WIDEST = 2**64 - 1
_BEFORE_SECONDS = codec.encode({"server_seconds": 0.0})[1 : -_SECONDS.size]
# An answer ends with none of these counts, with the first, or with both. Each takes eight bytes, so
# that the answers keep their form as it grows.
_COUNTS = ("settled", "version")
_BEFORE_COUNTS = [codec.encode({name: _WIDEST})[1 : -_COUNT.size] for name in _COUNTS]
_MAX_FORMS = 16
_MOST_REMEMBERED = 4096  # rows of an answer


def write_action(
    env_ids: np.ndarray,
    action: np.ndarray | list[np.ndarray],
    seconds: float,
    settled: int | None = None,
    version: int | None = None,
) -> bytes:
    """A Dict or Tuple action is a list, with an array for each leaf. `version` needs `settled`."""
    counts = () if settled is None else (settled,) if version is None else (settled, version)
    if type(action) is np.ndarray and len(env_ids) <= _MOST_REMEMBERED:
        head = _head(env_ids.tobytes(), env_ids.dtype, action.dtype, action.shape, len(counts))
        parts = [head, action.tobytes()]
    else:
        parts = [_encode_start(env_ids, action, len(counts))]
    parts += _BEFORE_SECONDS, _SECONDS.pack(seconds)
    for before, count in zip(_BEFORE_COUNTS, counts):
        parts += before, _COUNT.pack(count)
    return b"".join(parts)


def _encode_start(env_ids: np.ndarray, action: Any, counts: int) -> bytes:
    """An answer up to the end of its action."""
    data = {"env_ids": env_ids, "action": action, "server_seconds": 0.0}
    data |= dict.fromkeys(_COUNTS[:counts], _WIDEST)
    return codec.encode({"message_type": "action", "data": data})[: -_tail_size(counts)]


def _tail_size(counts: int) -> int:
    size = len(_BEFORE_SECONDS) + _SECONDS.size
    return size + sum(len(before) + _COUNT.size for before in _BEFORE_COUNTS[:counts])


@lru_cache(maxsize=256)
def _head(
    env_ids: bytes, id_dtype: np.dtype, dtype: np.dtype, shape: tuple[int, ...], counts: int
) -> bytes:
    """An answer up to its action's numbers."""
    start = _encode_start(np.frombuffer(env_ids, id_dtype), blank := np.zeros(shape, dtype), counts)
    return start[: len(start) - blank.nbytes]


class Answer(NamedTuple):
    chunks: list[np.ndarray]  # the real rows' actions, [horizon, rows, ...] for each leaf
    seconds: Any  # that the server says it took
    settled: int | None = None  # feedbacks that the server is done with, if it says
    version: int | None = None  # of the agent that chose the actions, if it says


class _Form(NamedTuple):
    """An answer that `write_action` could have written, without its numbers."""

    head: bytes
    size: int
    stop: int  # of the action's bytes
    shape: tuple[int, ...]
    dtype: np.dtype

    def read(self, frame: bytes) -> list[Any] | None:
        """The action, the seconds and the counts. None if the frame has another form."""
        if len(frame) != self.size or not frame.startswith(self.head):
            return None
        if not frame.startswith(_BEFORE_SECONDS, self.stop):
            return None
        at = self.stop + len(_BEFORE_SECONDS)
        action = np.ndarray(self.shape, self.dtype, frame, len(self.head))
        numbers, at = [action, *_SECONDS.unpack_from(frame, at)], at + _SECONDS.size
        for before in _BEFORE_COUNTS:
            if at == self.size:
                break
            if not frame.startswith(before, at):
                return None
            numbers += _COUNT.unpack_from(frame, at + len(before))
            at += len(before) + _COUNT.size
        return numbers


class ActionReader:
    def __init__(self, space: Space[Any]) -> None:
        self._tree, self._space = Tree(space), space
        self._forms: dict[bytes, _Form] = {}  # by the env indices that were asked for

    def read(self, frame: bytes, env_indices: np.ndarray, real: np.ndarray) -> Answer:
        form = self._forms.get(env_indices.tobytes())
        if form is not None and (numbers := form.read(frame)) is not None:
            return Answer([_real_rows(numbers[0], real, self._space)], *numbers[1:])
        data = _read_data(codec.decode(frame), env_indices)
        seconds = data.get("server_seconds")
        # Another server may have a "version" of its own, but none has it beside "settled".
        counts = [read_count(data, name) for name in takewhile(data.__contains__, _COUNTS)]
        if not self._tree.bare:
            return Answer(self._read_leaves(data.get("action"), real), seconds, *counts)
        action = _read_array(data.get("action"), len(real), self._space)
        has_room = len(self._forms) < _MAX_FORMS
        if (
            has_room
            and isinstance(seconds, float)
            and frame == write_action(env_indices, action, seconds, *counts)
        ):
            self._forms[env_indices.tobytes()] = _form_of(frame, action, len(counts))
        return Answer([_real_rows(action, real, self._space)], seconds, *counts)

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


def _form_of(frame: bytes, action: np.ndarray, counts: int) -> _Form:
    stop = len(frame) - _tail_size(counts)
    return _Form(frame[: stop - action.nbytes], len(frame), stop, action.shape, action.dtype)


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
    if type(space) is spaces.Discrete and cast is action and _all_within(action, space):
        return action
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


def _all_within(action: np.ndarray, space: Any) -> bool:
    """For few actions, in a process that has just slept, Python is quicker at this than NumPy."""
    values, low = {*action.ravel().tolist()}, int(space.start)
    return bool(values) and low <= min(values) and max(values) < low + int(space.n)
