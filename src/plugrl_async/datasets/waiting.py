"""Keep the earlier pieces of open episodes: compressed, and on disk once they are many."""

import pickle
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import lz4.block

from plugrl_async.datasets.episodes import Piece

IN_MEMORY = 64 << 20
Packed = tuple[bytes, bytes]
"""A piece's data and its objects, compressed."""


class WaitingPieces:
    def __init__(self, scratch: Path) -> None:
        self._scratch, self._bytes = scratch, 0
        # By env. A piece whose data is a range has those bytes of the env's file.
        self._pieces: dict[int, list[tuple[bytes | range, bytes]]] = {}

    def add(self, env_id: int, piece: Piece) -> None:
        objects = lz4.block.compress(pickle.dumps(piece.objects)) if piece.objects else b""
        self.add_packed(env_id, lz4.block.compress(piece.data), objects)

    def add_packed(self, env_id: int, data: Any, objects: bytes) -> None:
        if self._bytes + len(data) > IN_MEMORY:
            # If the disk is full, the piece just stays in memory. The writer will meet the same
            # error with its next episode, and end the run.
            with suppress(OSError):
                data = self._spill(env_id, data)
        if isinstance(data, bytes):
            self._bytes += len(data)
        self._pieces.setdefault(env_id, []).append((data, objects))

    def _spill(self, env_id: int, data: bytes) -> range:
        with (self._scratch / str(env_id)).open("ab") as file:
            return range(start := file.tell(), start + file.write(data))

    def total_bytes(self) -> int:
        return sum(len(data) + len(objects) for x in self._pieces.values() for data, objects in x)

    def packed(self, env_id: int) -> Iterator[Packed]:
        for data, objects in self._pieces.get(env_id, ()):
            if isinstance(data, range):
                with (self._scratch / str(env_id)).open("rb") as file:
                    file.seek(data.start)
                    data = file.read(len(data))
            yield data, objects

    def pieces(self, env_id: int) -> Iterator[Piece]:
        for data, objects in self.packed(env_id):
            listed = pickle.loads(lz4.block.decompress(objects)) if objects else []
            yield Piece(lz4.block.decompress(data), listed)

    def drop(self, env_id: int) -> None:
        held = [data for data, _ in self._pieces.pop(env_id, ())]
        self._bytes -= sum(len(data) for data in held if isinstance(data, bytes))
        if any(isinstance(data, range) for data in held):
            (self._scratch / str(env_id)).unlink(missing_ok=True)
