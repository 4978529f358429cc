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
    """A large string, container or object, pickled apart from the factories that hold it."""

    data: Span
    arrays: list[Span]
    atoms: Span | None  # its strings and numbers, by persistent id; None if it holds no more


@dataclass(frozen=True)
class Pickled:
    data: bytes
    arrays: list[Span] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)  # by persistent id


class Loader:
    def __init__(self, arena: Arena, region: Region | None) -> None:
        self._arena, self._region = arena, region
        self._once: dict[Span, Any] = {}

    def load(self, factory: Pickled) -> Any:
        if self._region is None or not (factory.arrays or factory.parts):
            return pickle.loads(factory.data)
        memory = self._arena.map(self._region, private=True)[0].data
        parts = [self._load_part(part, memory) for part in factory.parts]
        buffers = [memory[start:stop] for start, stop in factory.arrays]
        return _Unpickler(factory.data, buffers, parts).load()

    def _load_part(self, part: Part, memory: memoryview) -> Any:
        if (shared := part.atoms or part.data) not in self._once:
            self._once[shared] = pickle.loads(memory[slice(*shared)])
        if part.atoms is None:
            return copy.copy(self._once[shared])
        buffers = [memory[start:stop] for start, stop in part.arrays]
        return _Unpickler(memory[slice(*part.data)], buffers, self._once[shared]).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: Any, buffers: list[memoryview], apart: list[Any]) -> None:
        super().__init__(io.BytesIO(data), buffers=buffers)
        self._apart = apart

    def persistent_load(self, index: int) -> Any:
        return self._apart[index]
