"""The writer of each format."""

from pathlib import Path

from plugrl_async.recording.storage.episodes import RowLayout
from plugrl_async.recording.storage.folder import Origin
from plugrl_async.recording.storage.minari_writer import MinariWriter
from plugrl_async.recording.storage.shard_writer import ShardWriter
from plugrl_async.recording.storage.writer import Writer


def open_writer(kind: str, folder: Path, layout: RowLayout, origin: Origin) -> Writer:
    return (ShardWriter if kind == "shards" else MinariWriter)(folder, layout, origin)
