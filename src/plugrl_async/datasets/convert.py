"""Copy a dataset into the other format."""

import shutil
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from plugrl_async._base.spaces import Tree
from plugrl_async.datasets.episodes import About, Episode, Piece, RowLayout
from plugrl_async.datasets.folder import (
    ID_KEY,
    PUBLISHED_KEY,
    RESUMED_KEY,
    SEAL_KEY,
    Origin,
    breaks_listing,
    dataset_id,
    format_of,
    writable,
)
from plugrl_async.datasets.formats import open_writer
from plugrl_async.datasets.info_text import info_at, info_text
from plugrl_async.datasets.opening import open_dataset
from plugrl_async.datasets.seeds import SEEDS_FILE
from plugrl_async.errors import ConfigError
from plugrl_async.recording.files import plain

_PIECE_BYTES = 8 << 20
_OF_THE_FILES = ("observation_space", "action_space", "shards", "writers", "last_index")
_OF_THIS_COPY = (ID_KEY, PUBLISHED_KEY, RESUMED_KEY, SEAL_KEY)


def convert(source: Path, target: Path, kind: str | None) -> Any:
    """`target` appears only once it is whole. Returns it, opened."""
    storage = open_dataset(source).storage
    metadata = storage.metadata
    kind = kind or ("minari" if format_of(metadata) == "shards" else "shards")
    with writable(target):
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise ConfigError(f"{target} exists already. Name a new folder.")
        if breaks_listing(target):
            raise ConfigError(f"Minari cannot list a name without a version. Name it {target}-v0.")
        draft = target.absolute().with_name(f".{target.absolute().name[:200]}.converting")
        kept = {key: value for key, value in metadata.items() if key not in _OF_THE_FILES}
        kept |= {key: sorted(value) for key, value in kept.items() if isinstance(value, set)}
        kept = {key: value for key, value in kept.items() if key not in _OF_THIS_COPY}
        shutil.rmtree(draft, ignore_errors=True)
        try:
            _copy(storage, draft, kind, plain(kept), dataset_id(target))
            with suppress(FileNotFoundError):
                shutil.copy(source / SEEDS_FILE, draft)
            draft.replace(target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return open_dataset(target)


def _copy(storage: Any, folder: Path, kind: str, metadata: dict[str, Any], name: str) -> None:
    trees = Tree(storage.observation_space), Tree(storage.action_space)
    numbers = range(storage.total_episodes)
    layout = RowLayout(*trees, infos=any(x["infos"] for x in _sample_of_runs(storage)))
    with closing(open_writer(kind, folder, layout, Origin(metadata=metadata, name=name))) as writer:
        for episode, said in zip(
            storage.get_episodes(numbers), storage.get_episode_metadata(numbers)
        ):
            said = {"ending": _ending(episode), "rewards_sum": episode["rewards"].sum()} | said
            said |= {"total_steps": len(episode["rewards"]), "resumes": None}
            about = About(*(plain(said.get(field)) for field in About._fields))
            writer.add(Episode(about, _pieces(layout, episode)))
            writer.commit_if_due()
        writer.commit()


def _sample_of_runs(storage: Any) -> Iterator[dict[str, Any]]:
    """An episode of each attempt of each run, which either stored infos or did not."""
    said = storage.get_episode_metadata(range(storage.total_episodes))
    return storage.get_episodes(
        {(x.get("run"), x.get("attempt")): k for k, x in enumerate(said)}.values()
    )


def _ending(episode: dict[str, Any]) -> str | None:
    """Of an episode that does not say. A truncation could have had any cause."""
    return "terminated" if episode["terminations"][-1:].any() else None


def _pieces(layout: RowLayout, episode: dict[str, Any]) -> Iterator[Piece]:
    observed = [leaf.pick(episode["observations"], "") for leaf in layout.observations.leaves]
    columns = {f"o{k}": values for k, values in enumerate(observed) if f"o{k}" in layout.observed}
    columns |= {name: leaf.pick(episode["actions"], "") for name, leaf in layout.acted.items()}
    columns |= {"reward": episode["rewards"], "terminated": episode["terminations"]}
    columns["truncated"] = episode["truncations"]
    count, size = len(episode["rewards"]) + 1, max(1, _PIECE_BYTES // layout.dtype.itemsize)
    for start in range(0, count, size):
        rows = np.zeros(min(size, count - start), layout.dtype)
        for name, values in columns.items():
            rows[name][: len(values) - start] = values[start : start + size]
        objects = [
            (
                *(observed[k][t] for k in layout.observations.opaque),
                info_text(info_at(episode["infos"] or {}, t)),
            )
            for t in (range(start, start + len(rows)) if layout.has_objects else ())
        ]
        yield Piece(rows.tobytes(), objects)
