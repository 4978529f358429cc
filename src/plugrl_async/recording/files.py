"""Write JSON so that a reader never sees half a file."""

import ctypes
import errno
import json
import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
"""Of the run folder's files."""
LINE_FILE_BYTES = 5 << 20
_MANY_FOLDERS = 64  # for which one sync of the whole file system is quicker than three each


def plain(value: object) -> Any:
    """Anything as strict JSON data: NaN becomes null, and what JSON lacks becomes text."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if value is None or isinstance(value, (str, int, float)) else str(value)


def replace_text(path: Path, text: str, durable: bool = False) -> None:
    draft = path.with_name(f".{path.name[:200]}.draft")
    draft.write_text(text, encoding="utf-8", errors="replace")
    if durable:
        publish(draft, path)
    else:
        draft.replace(path)


def publish(draft: Path, path: Path) -> None:
    """Rename a file, so that even after a power cut `path` is either as it was, or all of it."""
    sync_file(draft)
    draft.replace(path)
    sync_folder(path.parent)


def write_all(file: Any, data: Any) -> None:
    """To a file without a buffer, whose `write` may take only a part."""
    rest = memoryview(data).cast("B")
    while rest:
        rest = rest[file.write(rest) :]


def sync_new_folders(parent: Path, folders: Sequence[Path]) -> None:
    """Have these folders in `parent`, and the files in them, reach the disk."""
    if len(folders) > _MANY_FOLDERS and _sync_file_system(parent):
        return
    for folder in folders:
        for path in folder.iterdir():
            sync_file(path)
        sync_folder(folder)
    sync_folder(parent)


def _sync_file_system(folder: Path) -> bool:
    if sys.platform != "linux":
        return False
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        return ctypes.CDLL(None).syncfs(descriptor) == 0
    finally:
        os.close(descriptor)


def sync_file(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # a file system that cannot
                raise
        finally:
            os.close(descriptor)


def write_json(path: Path, value: object, durable: bool = False) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_text(path, json.dumps(plain(value), indent=1) + "\n", durable)


def append_json(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
        torn = file.read(1) not in (b"", b"\n")  # by a kill, or a full disk
        file.write(b"\n" * torn + json.dumps(plain(value)).encode() + b"\n")


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """What `append_json` has written, if anything."""
    with suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
        for line in file:
            with suppress(ValueError):  # a killed run may leave half a line
                yield json.loads(line)


def append_capped(path: Path, value: object) -> None:
    """A full file becomes the `older_lines`, in place of those before."""
    if path.exists() and path.stat().st_size > LINE_FILE_BYTES:
        path.replace(older_lines(path))
    append_json(path, value)


def older_lines(path: Path) -> Path:
    return path.with_suffix(".1.jsonl")


def as_text(name: str) -> str:
    """A file's name may hold bytes that are not UTF-8."""
    return name.encode(errors="replace").decode()
