"""Keep the earlier pieces of open episodes: compressed, and on disk once they are many."""

import pickle
from collections.abc import Iterator
from pathlib import Path

import lz4.block

from plugrl_async.recording.storage.episodes import Piece

IN_MEMORY = 64 << 20


class WaitingPieces:
    def __init__(self, scratch: Path) -> None:
        self._scratch, self._bytes = scratch, 0
        # By env. A piece whose data is a number has that many bytes in the env's file.
        self._pieces: dict[int, list[tuple[bytes | int, bytes]]] = {}

    def add(self, env_id: int, piece: Piece) -> None:
        data, objects = lz4.block.compress(piece.data), b""
        if piece.objects:
            objects = lz4.block.compress(pickle.dumps(piece.objects))
        if self._bytes + len(data) > IN_MEMORY:
            with (self._scratch / str(env_id)).open("ab") as file:
                data = file.write(data)
        else:
            self._bytes += len(data)
        self._pieces.setdefault(env_id, []).append((data, objects))

    def take(self, env_id: int) -> Iterator[Piece]:
        at = 0
        for data, objects in self._pieces.get(env_id, ()):
            if isinstance(data, int):
                with (self._scratch / str(env_id)).open("rb") as file:
                    file.seek(at)
                    at, data = at + data, file.read(data)
            listed = pickle.loads(lz4.block.decompress(objects)) if objects else []
            yield Piece(lz4.block.decompress(data), listed)
        self.drop(env_id)

    def drop(self, env_id: int) -> None:
        held = [data for data, _ in self._pieces.pop(env_id, ())]
        self._bytes -= sum(len(data) for data in held if isinstance(data, bytes))
        if any(isinstance(data, int) for data in held):
            (self._scratch / str(env_id)).unlink()
