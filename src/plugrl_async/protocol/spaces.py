"""Describe Gymnasium spaces as plain data, and rebuild them from a peer's description."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from plugrl_async._base.spaces import Tree
from plugrl_async.errors import ConfigError, ProtocolError

_MAX_ELEMENTS = 1 << 26
_MAX_DEPTH = 16
_DTYPE = re.compile(r"[a-z]+[0-9]{0,3}")  # NumPy reads other names as Python expressions
_MAX_HEADER, _MAX_VALUES = 4000, 16


def describe(space: Any) -> dict[str, Any]:
    """JSON-able where bounds are short, and always encodable by the codec."""
    kind = next((k for k in _KINDS if isinstance(space, getattr(spaces, k))), None)
    fields: dict[str, Any]
    match kind:
        case "Box":
            bounds = {"low": _bound(space.low), "high": _bound(space.high)}
            fields = {"shape": list(space.shape), "dtype": space.dtype.name, **bounds}
        case "Discrete":
            fields = {"n": int(space.n), "start": int(space.start), "dtype": space.dtype.name}
        case "MultiDiscrete":
            counts = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
            fields = {**counts, "dtype": space.dtype.name}
        case "MultiBinary":
            fields = {"n": np.asarray(space.n).tolist()}
        case "Text":
            sizes = {"min": space.min_length, "max": space.max_length}
            fields = {**sizes, "charset": space.characters}
        case "Dict":
            fields = {"keys": list(space.spaces), "spaces": [*map(describe, space.spaces.values())]}
        case "Tuple" | "OneOf":
            fields = {"spaces": [describe(part) for part in space.spaces]}
        case "Sequence":
            fields = {"spaces": [describe(space.feature_space)], "stack": space.stack}
        case "Graph":
            parts = (space.node_space, space.edge_space)
            fields = {"spaces": [describe(part) for part in parts if part is not None]}
        case _:
            raise ConfigError(f"The space {space} cannot be sent. Use Gymnasium's own spaces.")
    return {"type": kind, **fields}


_KINDS = (
    *("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Text"),
    *("Dict", "Tuple", "OneOf", "Sequence", "Graph"),
)


def _bound(values: np.ndarray) -> Any:
    if not values.size:
        return 0
    if values.dtype.itemsize > 8:  # neither JSON nor MessagePack has a longer float
        with np.errstate(over="ignore"):
            values = values.astype(np.float64)
    if (values == values.flat[0]).all():
        return values.flat[0].item()
    return values.tolist() if values.size <= 256 else values


def rebuild(data: Any, max_elements: int = _MAX_ELEMENTS) -> Space[Any]:
    try:
        with np.errstate(invalid="raise"):  # a NaN bound of an int Box
            return _rebuild(data, [max_elements], 0)
    except (LookupError, TypeError, ValueError, AssertionError, ArithmeticError) as error:
        raise ProtocolError(f"A space's description is malformed: {str(error)[:200]}.") from None


def _rebuild(data: Any, budget: list[int], depth: int) -> Any:
    if depth > _MAX_DEPTH or not isinstance(data, dict):
        raise ValueError("it is nested too deeply, or not a map")
    shape: Any = data.get("shape", data["n"] if data["type"] == "MultiBinary" else [])
    budget[0] -= math.prod(max(1, int(n)) for n in (shape if isinstance(shape, list) else [shape]))
    if budget[0] < 0:
        raise ValueError("it is too large")
    dtype: Any = data.get("dtype", "int64")
    if not (isinstance(dtype, str) and _DTYPE.fullmatch(dtype) and np.dtype(dtype).kind in "biuf"):
        raise ValueError("its dtype is refused")
    parts = [_rebuild(part, budget, depth + 1) for part in data.get("spaces", ())]
    match data["type"]:
        case "Box":
            low, high = (
                np.broadcast_to(np.asarray(data[k], dtype), shape) for k in ("low", "high")
            )
            return spaces.Box(low.copy(), high.copy(), tuple(shape), np.dtype(dtype).type)
        case "Discrete":
            typed: Any = {} if dtype == "int64" else {"dtype": dtype}
            return spaces.Discrete(data["n"], start=data["start"], **typed)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], dtype, start=data["start"])
        case "MultiBinary":
            return spaces.MultiBinary(data["n"])
        case "Text":
            return spaces.Text(data["max"], min_length=data["min"], charset=data["charset"])
        case "Dict":
            return spaces.Dict(list(zip(data["keys"], parts, strict=True)))
        case "Tuple":
            return spaces.Tuple(parts)
        case "OneOf":
            return spaces.OneOf(parts)
        case "Sequence":
            return spaces.Sequence(parts[0], stack=bool(data["stack"]))
        case "Graph":
            return spaces.Graph(parts[0], parts[1] if len(parts) > 1 else None)
    raise ValueError("its type is unknown")


def check_action_space(space: Space[Any]) -> None:
    if not (tree := Tree(space)).leaves or tree.opaque:
        raise ConfigError(
            f"PlugRL carries actions as arrays, which those of {space} are not. Wrap the env to "
            "take Box, Discrete, MultiDiscrete or MultiBinary actions, or a Dict or Tuple of them."
        )


def to_header(space: Space[Any], widest: bool = False) -> list[str]:
    """A space as the values of a repeated HTTP header. There are none if it is too long.

    A long Box keeps only the bounds that all its elements have, or with `widest` that any has.
    """

    def shorten(data: dict[str, Any]) -> None:
        if data["type"] == "Box":
            low, high = np.asarray(data["low"]), np.asarray(data["high"])
            bounds = (low.min(), high.max()) if widest else sorted([low.max(), high.min()])
            data["low"], data["high"] = (bound.item() for bound in bounds)
        for part in data.get("spaces", ()):
            shorten(part)

    def text() -> str:  # without spaces, which the end of a value would lose
        compact = json.dumps(data, default=np.ndarray.tolist, separators=(",", ":"))
        return compact.replace(" ", "\\u0020")

    data = describe(space)
    if len(text()) > _MAX_HEADER:
        shorten(data)
    whole = text()
    values = [whole[k : k + _MAX_HEADER] for k in range(0, len(whole), _MAX_HEADER)]
    return values if len(values) <= _MAX_VALUES else []


def from_header(values: Sequence[str], max_elements: int) -> Space[Any]:
    try:
        return rebuild(json.loads("".join(values)), max_elements)
    except (ValueError, RecursionError) as error:
        raise ProtocolError(f"A header's space is malformed: {str(error)[:99]}") from None


def actions_from_header(values: Sequence[str]) -> Space[Any]:
    try:
        check_action_space(space := from_header(values, 1 << 16))
    except ConfigError as error:
        raise ProtocolError(f"The action space is refused: {str(error)[:99]}") from None
    return space
