"""Store infos as JSON, and give them back as Minari does: an array for each key."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plugrl_async.recording.files import plain


def info_text(info: Mapping[str, Any]) -> str:
    try:
        return json.dumps(info, default=plain, separators=(",", ":"))
    except TypeError:  # a key that JSON lacks
        return json.dumps(plain(dict(info)))


def stack_infos(infos: Sequence[Any]) -> dict[str, Any]:
    """Every value is as it was stored. Where a step lacks a key, floats are NaN and others None."""
    stacked: dict[str, Any] = {}
    for key in dict.fromkeys(key for info in infos for key in info):
        values = [info.get(key) for info in infos]
        present = [value for value in values if value is not None]
        if present and all(isinstance(value, dict) for value in present):
            stacked[key] = stack_infos([value or {} for value in values])
            continue
        numbers = _as_numbers(present)
        if numbers is not None and len(present) == len(values):
            stacked[key] = numbers
        elif numbers is not None and numbers.dtype.kind == "f":
            stacked[key] = np.full((len(values), *numbers.shape[1:]), np.nan)
            stacked[key][[value is not None for value in values]] = numbers
        else:
            stacked[key] = np.fromiter(values, object)
    return stacked


def _as_numbers(values: list[Any]) -> np.ndarray | None:
    """None unless one array of numbers holds them all unchanged."""
    try:
        numbers = np.array(values)
    except ValueError:  # their shapes differ
        return None
    if not values or numbers.dtype.kind not in "biuf":
        return None
    given = np.array(values, object).ravel().tolist()
    kinds = {*map(type, given)}
    if bool in kinds and len(kinds) > 1:
        return None
    if int in kinds and numbers.dtype.kind == "f":
        exact = all(a == b for a, b in zip(given, numbers.ravel().tolist()) if type(a) is int)
        return numbers if exact and float in kinds else None
    return numbers


def info_at(stacked: Mapping[str, Any], row: int) -> dict[str, Any]:
    return {
        key: info_at(values, row) if isinstance(values, Mapping) else values[row]
        for key, values in stacked.items()
    }
