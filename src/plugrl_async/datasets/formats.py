"""The writer of each format."""

from pathlib import Path
from typing import Any

from filelock import FileLock

from plugrl_async.datasets.episodes import RowLayout
from plugrl_async.datasets.folder import Metadata, Origin, lock_alone
from plugrl_async.datasets.minari_writer import MinariWriter
from plugrl_async.datasets.shard_files import recover
from plugrl_async.datasets.shard_writer import ShardWriter
from plugrl_async.datasets.writer import Writer


def open_writer(kind: str, folder: Path, layout: RowLayout, origin: Origin) -> Writer:
    return (ShardWriter if kind == "shards" else MinariWriter)(folder, layout, origin)


def prepare_to_append(folder: Path, kind: str) -> dict[str, Any]:
    """Raise now if a writer would later. Returns the metadata, with all that is saved counted."""
    metadata = Metadata.existing(folder, kind)
    if kind == "minari":
        lock_alone(folder).release()
    else:
        with FileLock(folder / ".lock"):
            recover(folder, metadata)
    return metadata.values
