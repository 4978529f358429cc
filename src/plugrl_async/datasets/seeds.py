"""Keep seeded runs that add to one dataset from storing the same episodes."""

import json
import zlib
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from plugrl_async.recording.files import replace_text

SEEDS_FILE = ".seeds.json"  # the ranges [start, stop) that runs have claimed


def claim_seeds(folder: Path, first: int, count: int, steps_stored: int) -> int:
    """The start of `count` seeds that the dataset has not had. It is `first` if that will do."""
    with FileLock(folder / ".seeds.lock"):
        used: list[list[int]] = []
        with suppress(FileNotFoundError, ValueError):
            used = json.loads((folder / SEEDS_FILE).read_bytes())
        # The dataset has steps but no record of their seeds. So we go far from any that a user
        # would have chosen.
        if steps_stored and not used:
            used = [[0, first + (1 << 24) + zlib.crc32(b"%d" % steps_stored) % (1 << 28)]]
        for start, stop in sorted(used):
            if start < first + count and first < stop:
                first = stop
        merged: list[list[int]] = []
        for start, stop in sorted([*used, [first, first + count]]):
            if merged and merged[-1][1] >= start:
                merged[-1][1] = max(merged[-1][1], stop)
            else:
                merged.append([start, stop])
        replace_text(folder / SEEDS_FILE, json.dumps(merged), durable=True)
    return first
