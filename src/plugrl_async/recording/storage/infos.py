"""Store infos as JSON, and give them back as Minari does: an array for each key."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from plugrl_async.recording.files import plain


def info_text(info: Mapping[str, Any]) -> str:
    try:
        return json.dumps(info, default=plain, separators=(",", ":"))
    except TypeError:  # a key that JSON lacks
        return json.dumps(plain(dict(info)))


def stack_infos(infos: Sequence[Any]) -> dict[str, Any]:
    """Where a step lacks a key, numbers are NaN and other values None."""
    stacked: dict[str, Any] = {}
    for key in dict.fromkeys(key for info in infos for key in info):
        values = [info.get(key) for info in infos]
        present = [value for value in values if value is not None]
        if present and all(isinstance(value, dict) for value in present):
            stacked[key] = stack_infos([value or {} for value in values])
            continue
        stacked[key] = np.fromiter(values, object)
        with suppress(ValueError):  # their shapes differ
            if present and (numbers := np.array(present)).dtype.kind in "biuf":
                if len(present) < len(values):
                    gap = np.full(numbers.shape[1:], np.nan)
                    numbers = np.array([gap if value is None else value for value in values], float)
                stacked[key] = numbers
    return stacked


def info_at(stacked: Mapping[str, Any], row: int) -> dict[str, Any]:
    return {
        key: info_at(values, row) if isinstance(values, Mapping) else values[row]
        for key, values in stacked.items()
    }
