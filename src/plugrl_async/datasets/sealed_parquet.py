"""Write and read Parquet files in which every byte has a checksum.

Parquet's own checksums cover only the values in its pages. So the footer gets one more entry, with
a CRC-32 of the footer itself, and the end and CRC-32 of each row group. Other readers ignore it.
"""

import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from plugrl_async.recording.files import write_all

_KEY = "plugrl_async_crc32"
_ENTRY = re.compile(rb"footer=([0-9a-f]{8}) groups=([0-9a-f:,]*);")
_BLANK = b"00000000"  # stands for the footer's checksum while that is worked out
_TRAILER = 8  # bytes: the footer's length, and "PAR1"


class _Sink:
    """Holds what Arrow writes, until it is known which checksum that belongs to."""

    closed = False

    def __init__(self) -> None:
        self.data = bytearray()

    def write(self, data: bytes) -> None:
        self.data += data


class SealedWriter:
    def __init__(self, path: Path, schema: Any, **options: Any) -> None:
        self._file, self._sink = path.open("wb", buffering=0), _Sink()
        options |= {"compression": "zstd", "write_page_checksum": True}
        self._parquet = pq.ParquetWriter(self._sink, schema, **options)
        self._groups: list[str] = []
        self.size = 0

    def write(self, table: Any) -> None:
        """As one row group."""
        self._parquet.write_table(table, row_group_size=len(table))
        checksum = zlib.crc32(self._sink.data)
        self._pass_on()
        self._groups.append(f"{self.size:x}:{checksum:x}")

    def finish(self) -> None:
        """Write the footer, and have the file reach the disk."""
        entry = f"footer={_BLANK.decode()} groups={','.join(self._groups)};"
        self._parquet.add_key_value_metadata({_KEY: entry})
        self._parquet.close()
        tail = self._sink.data
        at = tail.rindex(entry.encode()) + len("footer=")
        tail[at : at + len(_BLANK)] = b"%08x" % zlib.crc32(tail[-_footer_size(tail) :])
        self._pass_on()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._parquet.close()
        self._file.close()

    def _pass_on(self) -> None:
        data, self._sink.data = self._sink.data, bytearray()
        write_all(self._file, data)
        self.size += len(data)


class SealedFile:
    """It keeps no file open. Damage raises a `ValueError` that names it."""

    def __init__(self, path: Path, needs_checksums: bool) -> None:
        """Files from before format version 4 have only Parquet's own."""
        self._path = path
        with self._naming_damage():
            self._read_footer(needs_checksums)

    def _read_footer(self, needs_checksums: bool) -> None:
        with self._path.open("rb") as file:
            file.seek(-_TRAILER, os.SEEK_END)
            file.seek(-_footer_size(file.read()), os.SEEK_END)
            footer = file.read()
        entries = list(_ENTRY.finditer(footer))
        self._groups: list[tuple[int, ...]] = []  # the end and checksum of each
        if entries:
            (start, stop), entry = entries[-1].span(1), entries[-1]
            self._check(footer[:start] + _BLANK + footer[stop:], int(entry[1], 16))
            self._groups = [(*(int(x, 16) for x in g.split(b":")),) for g in entry[2].split(b",")]
        elif needs_checksums:
            raise ValueError("its checksums are missing")
        self._footer = pq.read_metadata(pa.BufferReader(footer))
        sizes = [self._footer.row_group(k).num_rows for k in range(self._footer.num_row_groups)]
        self.first_rows = [0, *accumulate(sizes)]  # of each group, and then the total

    def read_group(self, group: int) -> Any:
        with self._naming_damage(), self._path.open("rb") as file:
            if self._groups:
                start, (end, checksum) = (
                    self._groups[group - 1][0] * bool(group),
                    self._groups[group],
                )
                file.seek(start)
                self._check(file.read(end - start), checksum)
            parquet = pq.ParquetFile(file, metadata=self._footer, page_checksum_verification=True)
            return parquet.read_row_group(group, use_threads=False)

    def read(self) -> Any:
        return pa.concat_tables(map(self.read_group, range(len(self.first_rows) - 1)))

    def _check(self, data: bytes, checksum: int) -> None:
        if zlib.crc32(data) != checksum:
            raise ValueError("it does not match its checksum")

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError, pa.ArrowException) as error:
            raise ValueError(f"{self._path} is damaged or missing: {error}") from error


def _footer_size(tail: bytes | bytearray) -> int:
    return int.from_bytes(tail[-_TRAILER:-4], "little") + _TRAILER
