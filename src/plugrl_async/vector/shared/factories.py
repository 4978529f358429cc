"""Send factories to workers, so that what many of them hold is sent and held once.

Invariant: each env gets a copy of its own, as in a process of its own. Only the memory is shared:
large arrays are mapped copy-on-write, and what cannot change is loaded once in each worker.
"""

import copy
import io
import pickle
from dataclasses import dataclass, field
from typing import Any

from plugrl_async._base.memory import Arena, Region

Span = tuple[int, int]  # a start and a stop in the region that holds the large data


@dataclass(frozen=True)
class Part:
    """A long string or container, pickled apart from the factories that hold it."""

    data: Span
    arrays: list[Span]
    flat: bool  # nothing inside it can change


@dataclass(frozen=True)
class Pickled:
    data: bytes
    arrays: list[Span] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)  # by persistent id


class Loader:
    def __init__(self, arena: Arena, region: Region | None) -> None:
        self._arena, self._region = arena, region
        self._flat: dict[Span, Any] = {}

    def load(self, factory: Pickled) -> Any:
        if self._region is None or not (factory.arrays or factory.parts):
            return pickle.loads(factory.data)
        memory = self._arena.map(self._region, private=True)[0].data
        parts = [self._load_part(part, memory) for part in factory.parts]
        buffers = [memory[start:stop] for start, stop in factory.arrays]
        return _Unpickler(factory.data, buffers, parts).load()

    def _load_part(self, part: Part, memory: memoryview) -> Any:
        if part.data not in self._flat:
            buffers = [memory[start:stop] for start, stop in part.arrays]
            value = pickle.loads(memory[slice(*part.data)], buffers=buffers)
            if not part.flat:
                return value
            self._flat[part.data] = value
        return copy.copy(self._flat[part.data])


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, buffers: list[memoryview], parts: list[Any]) -> None:
        super().__init__(io.BytesIO(data), buffers=buffers)
        self._parts = parts

    def persistent_load(self, index: int) -> Any:
        return self._parts[index]
