"""The journal of a shard that is still being filled: its rows, in a form that is always readable.

A Parquet file can be read only once it is closed, and closing one every second would make too many.
So a writer appends the same rows to a journal, and deletes that once the shard is published.
Readers show a journal's episodes, and the next writer makes a shard of one whose writer has died.

The file's header says how many of its bytes are on the disk. Records follow it. Each has a head, a
JSON `Note`, and a table of steps as an Arrow stream. Every part has a CRC-32.
"""

import json
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from plugrl_async.datasets.episodes import About
from plugrl_async.errors import StorageError
from plugrl_async.recording.files import sync_folder, write_all

_HEADER = struct.Struct("<QI")  # the length that counts, and that number's checksum
_HEAD = struct.Struct("<QIQI")  # the size and checksum of a note, and of a table
_IPC = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)

Finished = tuple[int, About]
"""An episode's number in the steps, and what is said of it."""


class Note(NamedTuple):
    run_id: str | None
    first: int  # the episodes that have rows in the table are numbered from this
    last: int  # to this
    finished: list[Finished]  # those of them whose last row is there


class Record(NamedTuple):
    note: Note
    path: Path
    place: tuple[int, int, int]  # the table's offset, size and checksum

    def table(self) -> Any:
        offset, size, checksum = self.place
        with self.path.open("rb") as file:
            file.seek(offset)
            return pa.ipc.open_stream(_checked(file.read(size), checksum, self.path)).read_all()


class JournalWriter:
    def __init__(self, data: Path, first_episode: int) -> None:
        self.path = data / "journals" / f"{first_episode}.bin"
        self._file = self.path.open("wb", buffering=0)
        self.size, self._is_new = _HEADER.size, True

    def append(self, note: Note, table: Any) -> None:
        """After an `OSError` the journal is as it was."""
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema, options=_IPC) as stream:
            stream.write_table(table)
        text, rows = json.dumps(note).encode(), sink.getvalue()
        head = _HEAD.pack(len(text), zlib.crc32(text), len(rows), zlib.crc32(rows))
        try:
            self._file.seek(self.size)
            write_all(self._file, head + text)
            write_all(self._file, rows)
        except OSError:
            with suppress(OSError):
                self._file.truncate(self.size)
            raise
        self.size = self._file.tell()

    def sync(self) -> None:
        """The records first, so that the header never counts one that a power cut could tear."""
        os.fsync(self._file.fileno())
        self._file.seek(0)
        write_all(self._file, _HEADER.pack(self.size, zlib.crc32(b"%d" % self.size)))
        os.fsync(self._file.fileno())
        if self._is_new:
            sync_folder(self.path.parent)
            self._is_new = False

    def close(self) -> None:
        self._file.close()


def journals_in(data: Path) -> dict[int, Path]:
    """By the number of their first episode."""
    paths = (data / "journals").glob("*.bin")
    return dict(sorted((int(path.stem), path) for path in paths if path.stem.isdigit()))


def read_journal(path: Path) -> list[Record]:
    """Empty if its writer has published it meanwhile."""
    try:
        with path.open("rb") as file:
            return list(_records(file, path))
    except FileNotFoundError:
        return []
    except (ValueError, TypeError, struct.error):
        raise StorageError(f"{path} is damaged. Restore it, or delete it to do without.") from None


def _records(file: Any, path: Path) -> Iterator[Record]:
    if not any(header := file.read(_HEADER.size)):  # nothing in it has been saved yet
        return
    length, checksum = _HEADER.unpack(header)
    _checked(b"%d" % length, checksum, path)
    if length > os.fstat(file.fileno()).st_size:
        raise ValueError("it is cut short")
    while file.tell() < length:
        size, checksum, table_size, table_checksum = _HEAD.unpack(file.read(_HEAD.size))
        if file.tell() + size + table_size > length:
            raise ValueError("a record is too long")
        *numbers, finished = json.loads(_checked(file.read(size), checksum, path))
        note = Note._make([*numbers, [(number, About(*about)) for number, about in finished]])
        yield Record(note, path, (file.tell(), table_size, table_checksum))
        file.seek(table_size, os.SEEK_CUR)


def _checked(data: bytes, checksum: int, path: Path) -> bytes:
    if zlib.crc32(data) != checksum:
        raise ValueError(f"{path} is damaged: it does not match its checksum")
    return data
