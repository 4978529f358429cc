"""Save every Nth episode's metrics, first and last observation, and video."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from plugrl_async.protocol.observation import WireFormat
from plugrl_async.recording.backlog import Backlog
from plugrl_async.recording.files import append_json, write_json
from plugrl_async.recording.options import RecorderOptions
from plugrl_async.recording.stats import ScoredEpisode, Stats
from plugrl_async.recording.video import Videos, file_name, grid, picture
from plugrl_async.vector.delivery import Delivery
from plugrl_async.vector.source import Source, Tap


class Sampler(Tap):
    """Comes after `stats` among the taps, so it knows which episodes a delivery has ended."""

    keeps_records = True

    def __init__(
        self,
        folder: Path,
        options: RecorderOptions,
        source: Source,
        stats: Stats,
        rank: int,
        texts: Sequence[str],
    ) -> None:
        self._folder, self._options, self._stats, self._rank = folder, options, stats, rank
        self._wire = WireFormat(source.table.tree, texts)
        self._row_bytes = sum(column[0:1].nbytes for column in source.table.rows.obs)
        self._games = bool(source.metadata.get("scores_games"))
        self._first: dict[int, list[Any]] = {}
        self._samples: dict[int, dict[str, Any]] = {}
        self._rows_since_grid = 0
        self._film = Videos(folder / ".filming", options.video_fps)
        self._grid = Videos(folder / "videos" / "full" / "images", options.video_fps)
        self._backlog = Backlog(f"the samples in {folder}")
        stats.on_episode.append(self._choose)
        source.taps.append(self)

    def congested(self) -> bool:
        return self._backlog.congested()

    def _choose(self, episode: ScoredEpisode) -> None:
        stats = self._stats
        if stats.episodes % self._options.episode_freq == 0:
            self._samples[episode.env_id] = {
                "completed_episode": stats.episodes,
                "process_id": self._rank,
                "env_id": episode.env_id,
                "env_episode_id": episode.number,
                "episode_return": episode.episode_return,
                "episode_success": episode.success,
                "mean_return": np.mean(stats.scores.recent) if stats.scores.recent else None,
                "mean_success_rate": stats.recent_success_rate,
                "info": episode.info,
            } | ({"game_score": episode.score} if self._games else {})

    def delivered(self, delivery: Delivery) -> None:
        table, rows, add, size = delivery.table, delivery.rows, self._backlog.add, self._row_bytes
        ended, begun = delivery.ended, delivery.begun()
        filming = delivery.mask & (table.everyone == 0) & self._options.record_video
        for i in np.flatnonzero(ended | begun | filming).tolist():
            if ended[i]:
                sample = self._samples.pop(i, None)
                last = table.leaves_at(delivery.last_rows()[i])
                if filming[i]:
                    add(size, self._add_frame, last)
                if sample is not None:
                    add(2 * size, self._save, sample, self._first[i], last, filming[i])
            if begun[i]:
                self._first[i] = table.leaves_at(rows.shown[i])
                if filming[i]:
                    add(0, self._discard_film)
            if filming[i] and (begun[i] or not ended[i]):
                add(size, self._add_frame, table.leaves_at(rows.shown[i]))
        self._rows_since_grid += int(delivery.mask.sum())
        if self._options.record_full_rollout and self._rows_since_grid >= table.size:
            self._rows_since_grid -= table.size
            images = self._wire.observe(rows.obs, rows.shown, table.everyone)["images"]
            add(size * table.size, self._add_grid, {k: v.array() for k, v in images.items()})

    def _add_frame(self, leaves: list[Any]) -> None:
        self._film.add(self._wire.one(leaves)["images"])

    def _add_grid(self, images: dict[str, np.ndarray]) -> None:
        self._grid.add({key: grid(batch) for key, batch in images.items()})

    def _discard_film(self) -> None:
        self._film.close()
        shutil.rmtree(self._film.folder, ignore_errors=True)

    def _save(
        self, sample: dict[str, Any], first: list[Any], last: list[Any], filmed: bool
    ) -> None:
        info, number, env_id = sample.pop("info"), sample["completed_episode"], sample["env_id"]
        folder = self._folder / "sampled" / f"ep_{number:06d}" / f"env_{env_id:03d}"
        ends = {"first": self._wire.one(first, env_id), "last": self._wire.one(last, env_id)}
        for end, obs in ends.items():
            place = folder / "obs" / end
            for group in ("images", "states"):
                (place / group).mkdir(parents=True, exist_ok=True)
            for key, image in obs["images"].items():
                picture(image).save(place / "images" / file_name(key, ".png"))
            for key, state in obs["states"].items():
                np.save(place / "states" / file_name(key, ".npy"), state)
            (place / "text.txt").write_text(obs["text"], encoding="utf-8")
        write_json(folder / "obs" / "last" / "info.json", info)
        if self._options.record_episode_metrics:
            append_json(self._folder / "metrics" / "episode_metrics.jsonl", sample)
        if self._options.record_obs_stats:
            names = {key: sample[key] for key in ("completed_episode", "process_id", "env_id")}
            described = {end: _statistics(obs) for end, obs in ends.items()}
            append_json(self._folder / "metrics" / "obs_stats.jsonl", {**names, **described})
        if filmed and self._film.folder.exists():
            self._film.close()
            shutil.rmtree(folder / "images", ignore_errors=True)
            self._film.folder.rename(folder / "images")

    def close(self) -> None:
        self._backlog.close()
        self._discard_film()
        self._grid.close()
        self._backlog.check()


def _statistics(obs: dict[str, Any]) -> dict[str, Any]:
    return {
        group: {
            key: {"shape": v.shape, "dtype": v.dtype.name}
            | {name: getattr(v, name)() for name in ("min", "max", "mean", "std") if v.size}
            for key, v in obs[group].items()
        }
        for group in ("images", "states")
    }
