"""The messages between `serve-envs` and `RemoteVectorEnv`. They hold only data."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance

from plugrl_async import errors
from plugrl_async._base.spaces import Tree
from plugrl_async.errors import InvalidAction, ProtocolError
from plugrl_async.protocol import codec
from plugrl_async.protocol.messages import check_actions
from plugrl_async.vector.infos import PACKED_TYPES, Schema, object_column
from plugrl_async.vector.table import Extras, Table

VERSION = 1
TOKEN_VARIABLE = "PLUGRL_ENV_TOKEN"
MAX_CHUNK = 1024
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

_INFO_TYPES: dict[str, type] = {
    kind.__module__ + "." + kind.__name__: kind for kind in PACKED_TYPES
}
_EXTRAS = ("info", "final_info", "block_info")


def error_message(error: Exception, **more: Any) -> dict[str, Any]:
    kind = next((name for name, cls in ERRORS.items() if isinstance(error, cls)), "protocol")
    env_ids = np.array(getattr(error, "env_ids", ()), np.int64)
    return {"type": "error", "kind": kind, "message": str(error), "env_ids": env_ids, **more}


def error_from(message: Mapping[str, Any], host: str, offset: int) -> Exception:
    kind, text = ERRORS.get(message["kind"], ProtocolError), f"{host}: {message['message']}"
    if kind is errors.EnvError:
        return errors.EnvError(text, tuple((message["env_ids"] + offset).tolist()))
    return kind(text)


def to_data(value: Any) -> Any:
    """A Python value as codec data. An object of any other class becomes its repr."""
    if value is None or isinstance(value, (bool, float, str, bytes)):
        return value
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufSU":
        return value
    if isinstance(value, int):
        return value if -(2**63) <= value < 2**64 else ["int", [[hex(value)]]]
    if isinstance(value, Enum):
        return to_data(value.value)
    if isinstance(value, Mapping):
        tag, items = "dict", [part for pair in value.items() for part in pair]
    elif isinstance(value, (np.ndarray, list, tuple)):
        tag = "graph" if isinstance(value, GraphInstance) else type(value).__name__
        items = list(np.atleast_1d(value) if isinstance(value, np.ndarray) else value)
    else:
        return repr(value)
    size = codec.MAX_LIST
    return [tag, [[*map(to_data, items[k : k + size])] for k in range(0, len(items), size)]]


def from_data(data: Any) -> Any:
    if isinstance(data, np.ndarray):
        return data.copy()
    if not isinstance(data, list):
        return data
    tag, items = data[0], [from_data(item) for part in data[1] for item in part]
    match tag:
        case "dict":
            return dict(zip(items[::2], items[1::2], strict=True))
        case "graph":
            return GraphInstance(*items)
        case "ndarray":
            return object_column(len(items), range(len(items)), items)
        case "int":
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


def pack_rows(table: Table, ids: np.ndarray, extras: Extras, told: set[int]) -> dict[str, Any]:
    """`told` holds the info schemas that the client has been sent."""
    rows = table.rows
    finals = np.array([i for i, extra in extras.items() if "final_info" in extra], np.intp)
    picked = np.concatenate([table.shown[ids], table.final_row(finals)])
    new = {number: table.schemas[number] for number in table.schemas.keys() - told}
    told.update(new)
    names = {kind: name for name, kind in _INFO_TYPES.items()}
    return {
        "type": "rows",
        "ids": ids,
        "finals": finals,
        "obs": [
            to_data(column[picked]) if leaf.opaque else codec.Gather(column, picked, leaf.shape)
            for leaf, column in zip(table.tree.leaves, rows.obs, strict=True)
        ],
        "flags": rows.flags[:, ids],
        **{name: getattr(rows, name)[ids] for name in ("reward", "steps", "seconds", "schema")},
        "info": rows.info[ids, : max((s.size for s in table.schemas.values()), default=0)],
        "schemas": [
            [n, [[key, names[kind]] for key, kind, _ in s.columns]] for n, s in new.items()
        ],
        "extras": to_data({i: {k: e[k] for k in _EXTRAS if k in e} for i, e in extras.items()}),
    }


def unpack_rows(message: Mapping[str, Any], table: Table, ids: np.ndarray, offset: int) -> None:
    """File a host's results for `ids`, which are running, and mark them finished."""
    rows, count = table.rows, len(ids)
    extras = {i + offset: extra for i, extra in from_data(message["extras"]).items()}
    finals = message["finals"] + offset
    if not {*extras, *finals.tolist()} <= set(ids.tolist()):
        raise ValueError("it has extras for envs that it does not deliver")
    targets = np.concatenate([table.shown[ids] ^ 1, table.final_row(finals)])
    for leaf, column, data in zip(table.tree.leaves, rows.obs, message["obs"], strict=True):
        column[targets] = (
            from_data(data) if leaf.opaque else leaf.convert(data, "obs", targets.shape)
        )
    for name in ("flags", "reward", "steps", "seconds", "schema"):
        column = getattr(rows, name)
        if message[name].shape != (*column.shape[:-1], count):
            raise ValueError(f"{name} has the wrong shape")
        column[..., ids] = message[name]
    rows.info[ids, : message["info"].shape[1]] = message["info"]
    for number, columns in message["schemas"]:
        keys, kinds = zip(*columns, strict=True)
        table.schemas[number] = Schema(rows, (keys, tuple(_INFO_TYPES[kind] for kind in kinds)))
    table.extras.update(extras)
    table.finished.frombytes(ids.astype(np.int32).tobytes())
