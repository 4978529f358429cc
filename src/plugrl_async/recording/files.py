"""Write JSON so that a reader never sees half a file."""

import json
import math
import os
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
"""Of the run folder's files and of our additions to a Minari dataset."""


def plain(value: Any) -> Any:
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
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        if durable:
            file.flush()
            os.fsync(file.fileno())
    draft.replace(path)


def write_json(path: Path, value: Any) -> None:
    replace_text(path, json.dumps(plain(value), indent=1) + "\n")


def append_json(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(plain(value)) + "\n")
