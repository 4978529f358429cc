"""The requests and errors between `serve-envs` and `RemoteVectorEnv`. They hold only data."""

from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance

from plugrl_async import errors
from plugrl_async._base.spaces import Tree
from plugrl_async.errors import InvalidAction, ProtocolError
from plugrl_async.protocol import codec
from plugrl_async.protocol.actions import check_actions
from plugrl_async.transitions.infos import object_column

VERSION = 1
TOKEN_VARIABLE = "PLUGRL_ENV_TOKEN"
MAX_CHUNK = 1024
_MAX_BITS = 4096  # of an int. Seeding takes a time that grows with the square of its length
REFUSALS = "refused-resets"
"""A client's hello says with this that it can read the "refused" of a reset's rows."""
ERRORS: dict[str, type[errors.PlugRLAsyncError]] = {
    "wrong_count": errors.WrongCount,
    "invalid_action": errors.InvalidAction,
    "not_ready": errors.NotReady,
    "timeout": errors.CallTimeout,
    "env_failure": errors.EnvError,
    "refused": errors.ConfigError,
    "protocol": errors.ProtocolError,
}
MALFORMED = (KeyError, TypeError, ValueError, IndexError, AttributeError, RecursionError)
"""What reading a message of the wrong form can raise."""


def error_message(error: Exception, **more: Any) -> dict[str, Any]:
    kind = next((name for name, cls in ERRORS.items() if isinstance(error, cls)), "protocol")
    env_ids = np.array(getattr(error, "env_ids", ()), np.int64)
    return {"type": "error", "kind": kind, "message": str(error), "env_ids": env_ids, **more}


def error_from(message: Mapping[str, Any], host: str, offset: int) -> Exception:
    kind, text = ERRORS.get(message["kind"], ProtocolError), f"{host}: {message['message']}"
    if kind is errors.EnvError:
        return errors.EnvError(text, tuple((message["env_ids"] + offset).tolist()))
    return kind(text)


def to_data(value: Any, foreign: Callable[[Any], Any] = repr) -> Any:
    """A Python value as codec data. An object of any other class becomes `foreign(value)`."""
    if value is None or isinstance(value, (bool, float, str, bytes)):
        return value
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufSU":
        return value
    if isinstance(value, int):
        if value.bit_length() > _MAX_BITS:
            return hex(value)
        return value if -(2**63) <= value < 2**64 else ["int", [[hex(value)]]]
    if isinstance(value, Enum):
        return to_data(value.value, foreign)
    if isinstance(value, Mapping):
        tag, items = "dict", [part for pair in value.items() for part in pair]
    elif isinstance(value, (np.ndarray, list, tuple)):
        tag = "graph" if isinstance(value, GraphInstance) else type(value).__name__
        items = list(np.atleast_1d(value) if isinstance(value, np.ndarray) else value)
    else:
        return foreign(value)
    items, size = [to_data(item, foreign) for item in items], codec.MAX_LIST
    return [tag, [items[k : k + size] for k in range(0, len(items), size)]]


def from_data(data: Any) -> Any:
    if isinstance(data, np.ndarray):
        return data.copy()
    if not isinstance(data, list):
        return data
    if type(data[1]) is not list or not all(type(part) is list for part in data[1]):
        raise TypeError("a container's items must come in lists")
    tag, items = data[0], [from_data(item) for part in data[1] for item in part]
    match tag:
        case "dict":
            return dict(zip(items[::2], items[1::2], strict=True))
        case "graph":
            return GraphInstance(*items)
        case "ndarray":
            return object_column(len(items), range(len(items)), items)
        case "int":
            if len(items[0]) > len("-0x") + _MAX_BITS // 4:
                raise ValueError(f"a number may have {_MAX_BITS:,} bits")
            return int(items[0], 16)
    return items if tag == "list" else tuple(items)


def check_ids(value: Any, size: int) -> np.ndarray:
    if not (isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu"):
        raise ProtocolError(f"ids must be an int array, not {codec.brief(value)}.")
    listed = value[: size + 1].tolist()
    if not listed or min(listed) < 0 or max(listed) >= size or len(set(listed)) != len(value):
        raise errors.WrongCount(f"ids must be 1 to {size} distinct ids from 0 to {size - 1}.")
    return value.astype(np.intp)


def check_action_values(tree: Tree, columns: Any) -> None:
    for leaf, column in zip(tree.leaves, columns, strict=True):
        if not leaf.opaque:
            try:
                check_actions(column, leaf.space)
            except ProtocolError as error:
                raise InvalidAction(f"{error} No env was stepped.") from None
