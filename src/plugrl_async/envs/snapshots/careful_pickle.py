"""Pickle the attributes of a user's env so that they behave as before when they are loaded.

A plain pickle would copy the env wherever an attribute refers back to it, would part an array from
its views, and would quietly make a simulator anew from its arguments.
"""

import io
import pickle
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from enum import Enum
from types import FunctionType
from typing import Any

import numpy as np
from gymnasium.utils import EzPickle

from plugrl_async._base import pickling

_in_place: ContextVar[Callable[[], Sequence[Any]]] = ContextVar("in_place")
_LIBRARIES = frozenset({"numpy", *sys.stdlib_module_names})


def dumps(value: Any, in_place: Sequence[Any]) -> bytes:
    """`in_place` are objects of which the loading side has its own. They go by their numbers."""
    with io.BytesIO() as file:
        _Pickler(file, in_place).dump(value)
        return file.getvalue()


def loads(data: bytes, in_place: Callable[[], Sequence[Any]]) -> Any:
    token = _in_place.set(in_place)
    try:
        return pickle.loads(data)
    finally:
        _in_place.reset(token)


class _Pickler(pickling.Pickler):
    def __init__(self, file: io.BytesIO, in_place: Sequence[Any]) -> None:
        super().__init__(file, 4)  # with which a loaded array owns its memory, and may be written
        self._in_place = in_place
        self._numbers = {id(value): number for number, value in enumerate(in_place)}

    def reducer_override(self, value: Any) -> Any:
        if (number := self._numbers.get(id(value))) is not None:
            return _own_object, (number,)
        if type(value) is np.ndarray:
            return self._as_view(value)
        if isinstance(value, (type, FunctionType)):
            # cloudpickle would copy a class of the main script, whose members then equal no others.
            has_a_name = pickling.under_its_name(value) is value
            return NotImplemented if has_a_name else super().reducer_override(value)
        if _would_be_rebuilt(value):
            raise TypeError(f"a {type(value).__name__} would only be made anew from its arguments")
        return NotImplemented

    def _as_view(self, array: np.ndarray) -> Any:
        base, start = array.base, array.ctypes.data
        if base is None or array.dtype.hasobject or not array.size:
            return NotImplemented
        if not (type(base) is np.ndarray and base.flags.owndata):  # it may be a simulator's
            theirs = (x for x in self._in_place if type(x) is np.ndarray)
            base = next((x for x in theirs if 0 <= start - x.ctypes.data < x.nbytes), None)
        if base is None or not base.flags.c_contiguous:
            return NotImplemented
        return np.ndarray, (array.shape, array.dtype, base, start - base.ctypes.data, array.strides)


def _own_object(number: int) -> Any:
    return _in_place.get()()[number]


def _would_be_rebuilt(value: Any) -> bool:
    if isinstance(value, EzPickle):
        return True
    reduce = type(value).__reduce__
    if not isinstance(reduce, FunctionType) or isinstance(value, Enum):
        return False
    if reduce.__module__.partition(".")[0] in _LIBRARIES or isinstance(
        recipe := reduce(value), str
    ):
        return False
    attributes, arguments = getattr(value, "__dict__", {}).values(), {*map(id, recipe[1])}
    return not any(recipe[2:]) and not arguments.issuperset(map(id, attributes))
