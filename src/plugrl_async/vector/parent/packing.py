"""Pickle factories, with their large data set apart. `shared/factories.py` loads them."""

import io
import mmap
import pickle
import sys
from collections.abc import Callable, Sequence
from enum import Enum
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from plugrl_async._base import pickling
from plugrl_async._base.memory import Arena, Region
from plugrl_async._base.pickling import CommonObjects, common_object
from plugrl_async.errors import ConfigError
from plugrl_async.vector.shared import attaching
from plugrl_async.vector.shared.factories import Part, Pickled, Span
from plugrl_async.vector.shared.libraries import is_copied
from plugrl_async.vector.shared.raised import FORK_HINT

_LARGE_ARRAY, _LARGE_ARRAY_IN_PART = 1 << 14, 1 << 7  # bytes
# From this length on, a value is a part.
_LONG: dict[type, int] = dict.fromkeys((list, tuple, dict, set, frozenset), 200)
_LONG |= dict.fromkeys((str, bytes), 1 << 12)
_LARGE_FACTORY = 1 << 16  # bytes. From this size on, all that a factory holds is in parts
_ALIGNMENT = 64
_ATOMS = frozenset((str, bytes, int, float))
_CONSTANT = (
    *(str, bytes, tuple, frozenset, complex, range, Enum, np.dtype, np.generic),
    *(type, FunctionType, BuiltinFunctionType, ModuleType),
)


class Packer:
    def __init__(
        self, factories: Sequence[Callable[[], Any]], common: CommonObjects | None = None
    ) -> None:
        """With `common`, the workers will be forks. What they need no copy of is put there.

        A fork has the factory itself too. So for one that cannot be pickled, `pickled` says why.
        """
        self.common = common
        # Some keys contain an object's id or address. We keep that object alive, or a new one could
        # get the same id and be mistaken for it.
        self._spans: dict[Any, tuple[Span, np.ndarray]] = {}
        self._parts: dict[int, tuple[Part, set[int], Any]] = {}
        self._contiguous: dict[int, tuple[np.ndarray, Any]] = {}
        self.in_large_factories: dict[int, Any] = {}
        self._size = 0
        by_id: dict[int, Pickled | str] = {}
        for k, factory in enumerate(factories):
            try:
                by_id[id(factory)] = by_id.get(id(factory)) or self._pickle(factory)
            except Exception as error:
                if common is not None:
                    by_id[id(factory)] = str(error)[:200]
                    continue
                raise ConfigError(
                    f"env_fns[{k}] ({factory!r:.200}) cannot be sent to a worker: {error}. Create "
                    f"such objects inside the factory. {FORK_HINT}"
                ) from None
        self.pickled = [by_id[id(factory)] for factory in factories]

    def store(self, arena: Arena) -> Region | None:
        """Write the large data where the workers can map it."""
        if not self._size:
            return None
        region = arena.reserve([((self._size,), "u1")])
        (memory,) = arena.map(region)
        for (start, stop), data in self._spans.values():
            memory[start:stop] = data
        return region

    def _pickle(self, factory: Any) -> Pickled:
        pickler = _PartPickler(self, factory)
        if len(data := pickler.pickle(factory)) >= _LARGE_FACTORY:
            self.in_large_factories |= pickler.changeable()
            pickler = _PartPickler(self, factory)
            data = pickler.pickle(factory)
        changeable = [{*pickler.changeable()}, *(self._parts[key][1] for key in pickler.parts)]
        # Parts are pickled separately. If two of them hold the same changeable object, it would
        # arrive as two copies.
        if pickler.parts and _overlap(changeable):
            whole = _Pickler(self, _LARGE_ARRAY_IN_PART)
            return Pickled(whole.pickle(factory), whole.arrays)
        return Pickled(data, pickler.arrays, [self._parts[key][0] for key in pickler.parts])

    def add_part(self, value: Any) -> None:
        if id(value) in self._parts:
            return
        pickler = _Pickler(self, _LARGE_ARRAY_IN_PART)
        data, atoms = pickler.pickle(value), None
        inner = pickler.changeable().keys() - {id(value)}
        if inner or type(value) not in _LONG:
            pickler = _AtomPickler(self, _LARGE_ARRAY_IN_PART)
            data, atoms = pickler.pickle(value), self.span_of(pickle.dumps(pickler.atoms, 5))
            inner = pickler.changeable().keys() - {id(value)}
        self._parts[id(value)] = Part(self.span_of(data), pickler.arrays, atoms), inner, pickler

    def span_of(self, buffer: Any) -> Span:
        """A pickle goes by its content, as an object may give a new list each time it is asked."""
        data = np.frombuffer(buffer, np.uint8)
        key = buffer if type(buffer) is bytes else (data.ctypes.data, len(data))
        if key not in self._spans:
            self._spans[key] = (self._size, self._size + len(data)), data
            self._size += len(data) + -len(data) % _ALIGNMENT
        return self._spans[key][0]

    def contiguous(self, array: np.ndarray) -> np.ndarray:
        if id(array) not in self._contiguous:
            self._contiguous[id(array)] = np.array(array), array
        return self._contiguous[id(array)][0]


def _overlap(sets: list[set[int]]) -> bool:
    *others, largest = sorted(sets, key=len)
    rest = set[int]().union(*others)
    return len(rest) < sum(map(len, others)) or not rest.isdisjoint(largest)


class _Pickler(pickling.Pickler):
    def __init__(self, packer: Packer, large: int) -> None:
        self.packer, self._large, self._file = packer, large, io.BytesIO()
        self.arrays: list[Span] = []
        arrays = self.arrays

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if not (small := buffer.raw().nbytes < large):
                arrays.append(packer.span_of(buffer.raw()))
            return small

        super().__init__(self._file, 5, stays_inside)

    def pickle(self, value: Any) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def changeable(self) -> dict[int, Any]:
        """The pickled objects that an env could change, by id."""
        memo: Any = self.memo
        return {key: x for key, (_, x) in memo.copy().items() if not isinstance(x, _CONSTANT)}

    def reducer_override(self, value: Any) -> Any:
        common = self.packer.common
        if common is not None and _is_inherited(value):
            return NotImplemented if value is common_object else common.reduce(value)
        if reduced := attaching.reduce_shared(value):
            return reduced
        if _is_in_shared_memory(value):
            raise TypeError("an array or tensor in shared memory would arrive as a copy")
        torch: Any = sys.modules.get("torch")
        if type(value) is np.ndarray:
            if not value.flags.forc and value.nbytes >= self._large:
                return self.packer.contiguous(value).__reduce_ex__(5)
        elif torch and type(value) is torch.Tensor:
            array = _as_array(value)
            if array is not None and array.nbytes >= self._large:
                return torch.from_numpy, (array,)
        return super().reducer_override(value)


class _AtomPickler(_Pickler):
    """Sets strings and numbers apart, so that every env's copy of a part can hold the same ones."""

    def __init__(self, packer: Packer, large: int) -> None:
        self.atoms: list[Any] = []
        self._places: dict[int, int] = {}
        super().__init__(packer, large)

    def persistent_id(self, value: Any) -> int | None:
        if type(value) not in _ATOMS:
            return None
        if (place := self._places.setdefault(id(value), len(self.atoms))) == len(self.atoms):
            self.atoms.append(value)
        return place


class _PartPickler(_Pickler):
    def __init__(self, packer: Packer, factory: Any) -> None:
        self.parts: dict[int, int] = {}  # from a value's id to its persistent id
        self._factory = factory
        super().__init__(packer, _LARGE_ARRAY)

    def persistent_id(self, value: Any) -> int | None:
        long = type(value) in _LONG and len(value) >= _LONG[type(value)]
        if not long and (id(value) not in self.packer.in_large_factories or value is self._factory):
            return None
        self.packer.add_part(value)
        return self.parts.setdefault(id(value), len(self.parts))


def _as_array(tensor: Any) -> np.ndarray | None:
    """None for a tensor that is more than its numbers, or shares them with another."""
    try:
        array = tensor.numpy()
    except (TypeError, RuntimeError):
        return None
    whole = array.nbytes == tensor.untyped_storage().nbytes() and array.flags.forc
    return array if whole and not vars(tensor) else None


def _is_inherited(value: Any) -> bool:
    """Whether every env of a fork is to have this very object: code, or what processes share."""
    kind = type(value)
    if kind is FunctionType:
        return not is_copied(value)
    is_code = issubclass(kind, (type, ModuleType, CodeType))
    is_marker = kind is object  # which is compared by `is`
    of_processes = kind.__module__.startswith(("multiprocessing.", "multiprocess.", "_thread"))
    return is_code or is_marker or of_processes or _is_in_shared_memory(value)


def _is_in_shared_memory(value: Any) -> bool:
    torch: Any = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return value.is_cpu and value.layout is torch.strided and value.is_shared()
    if not isinstance(value, np.ndarray) or getattr(value, "mode", None) == "c":
        return False  # what is written to a memmap in that mode stays private
    base: Any = value
    while isinstance(base, (np.ndarray, memoryview)):
        base = base.base if isinstance(base, np.ndarray) else base.obj
    mapped = isinstance(base, mmap.mmap) or hasattr(base, "_wrapper")  # as multiprocessing's have
    return value.flags.writeable and (mapped or _is_in_shared_memory(base))
