"""Cut an engine's results into episodes, and have them stored.

Each env has a stretch of rows in one buffer, which the stepping path fills by column. A stretch
that is full goes to the writer thread as a piece, so memory does not grow with episode length.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from plugrl_async.errors import InvalidAction
from plugrl_async.recording.backlog import Backlog
from plugrl_async.recording.stats import Stats
from plugrl_async.recording.storage.episodes import WHOLE, About, Episode, Piece
from plugrl_async.recording.storage.infos import info_text
from plugrl_async.recording.storage.waiting import WaitingPieces
from plugrl_async.recording.storage.writer import Writer
from plugrl_async.vector.delivery import Delivery
from plugrl_async.vector.parent.pool import Pool
from plugrl_async.vector.source import Tap

_BUFFERED = 192 << 20  # bytes that all open episodes together may keep in memory
_PIECE_BYTES, _PIECE_ROWS = 8 << 20, 2048
_WAKE_AT = 2 << 20  # bytes; without that much, the writer comes by twice a second
_COPIED_SINGLY = 1 << 13  # bytes of an observation, from which a second copy costs more than a loop
_JOB_BYTES = 4096  # so that many tiny episodes count too
MAX_EPISODE_BYTES = 1 << 30  # readers load an episode whole; a longer one is stored in parts


@dataclass(slots=True)
class _Open:
    seed: int | None
    first_step: int  # of its env, in this attempt
    objects: list[Any]
    steps: int = 0  # in the pieces that have left, as is `total`
    total: float = 0.0


class DatasetTap(Tap):
    """Comes after `stats` among the taps."""

    def __init__(
        self,
        writer: Writer,
        pool: Pool,
        stats: Stats,
        tasks: Sequence[str | None],
        source: tuple[str, int, int],
        exactly: int | None = None,
        seed_in: Callable[[dict[str, Any]], int | None] | None = None,
    ) -> None:
        """`source` is the run, attempt and process. With `exactly` it stores that many whole
        episodes: the first that begin, as the first that end would be the short ones. `seed_in`
        finds the seed in an episode's last info, for envs that seed themselves.
        """
        self._writer, self._stats, self._tasks, self._source = writer, stats, tasks, source
        self._layout = layout = writer.layout
        self._to_begin = self._to_end = exactly
        self._seed_in = seed_in
        size, self._row_bytes = pool.table.size, layout.dtype.itemsize
        most = min(_PIECE_BYTES, _BUFFERED // size, MAX_EPISODE_BYTES) // self._row_bytes
        self._stretch = max(2, min(_PIECE_ROWS, most))
        self._rows = rows = np.zeros(size * self._stretch, layout.dtype)
        self._bytes = rows.view(np.uint8).data
        self._observed = [(rows[k], pool.table.rows.obs[int(k[1:])]) for k in layout.observed]
        self._acted, self._rewards = [rows[name] for name in layout.acted], rows["reward"]
        self._no_step = bytes(self._row_bytes - layout.dtype.fields["a0"][1])  # of a last row
        self._at = np.arange(size) * self._stretch  # the row of each env's latest observation
        self._last = self._at + self._stretch - 1
        self._room = 0  # steps that every env can surely take before its stretch is full
        self._open: dict[int, _Open] = {}
        self._is_open = np.zeros(size, bool)
        self._seeds: list[tuple[int | None, int]] = [(None, -1)] * size  # and episodes since
        self._chunks: dict[int, tuple[list[np.ndarray], int]] = {}
        self._jobs: deque[tuple[int, Piece | None, About | None]] = deque()
        self._unannounced = self._steps_to_save = 0
        self._waiting = WaitingPieces(writer.scratch)
        self._backlog = Backlog(f"the dataset {writer.folder}", self._work)
        pool.trace(layout.infos)
        pool.refuse_wild_rewards()
        pool.taps.append(self)

    @property
    def has_exactly(self) -> bool:
        return self._to_end == 0

    def congested(self) -> bool:
        return self._backlog.congested()

    def accepted(self, ids: np.ndarray, columns: Sequence[np.ndarray], horizon: int) -> None:
        for leaf, column in zip(self._layout.actions.leaves, columns):
            if not leaf.keeps(column.dtype):  # the env would get them as they are
                raise InvalidAction(
                    f"{leaf.name('actions')} holds numbers that its space's {leaf.dtype} cannot, "
                    "so the dataset would have other actions than the env. No env was stepped."
                )
        if horizon:
            chunks = [np.array(column) for column in columns]
            self._chunks.update((i, (chunks, k)) for k, i in enumerate(ids.tolist()))
            return
        at = self._at.take(ids)
        for field, column in zip(self._acted, columns):
            field[at] = column

    def delivered(self, delivery: Delivery) -> None:
        stepped = delivery.mask & self._is_open
        unusual = 1 in delivery.flags[2:4].tobytes()
        if unusual:
            stepped &= ~(delivery.reset_only | delivery.restarted)
        rewards = self._add_chunks(delivery) if self._chunks else delivery.rewards
        if len(ids := stepped.nonzero()[0]):
            self._add_steps(ids, rewards, delivery)
        if unusual or delivery.any_ended:
            self._end_and_begin(delivery)
        if self._unannounced >= _WAKE_AT:
            self._backlog.add(self._unannounced, self._work)
            self._unannounced = 0

    def _add_steps(self, ids: np.ndarray, rewards: np.ndarray, delivery: Delivery) -> None:
        if not self._room:
            for i in ids[(self._at == self._last)[ids]].tolist():
                self._make_room(i)
            self._room = max(1, int((self._last - self._at).min()))
        self._room -= 1
        at, last = self._at.take(ids), delivery.rows.shown
        self._rewards[at] = rewards.take(ids)
        self._at[ids] = at = at + 1
        last = (delivery.last_rows() if delivery.any_ended else last).take(ids)
        self._copy_observations(at, last)
        if self._layout.has_objects:
            ended = delivery.ended
            for i, row in zip(ids.tolist(), last.tolist()):
                info = delivery.last_info if ended[i] else delivery.info
                self._add_objects(i, [x[row] for x in delivery.rows.obs], info, i)

    def _copy_observations(self, at: np.ndarray, rows: np.ndarray) -> None:
        for field, column in self._observed:
            if column.strides[0] < _COPIED_SINGLY:
                field[at] = column.take(rows, 0)
                continue
            for target, row in zip(at.tolist(), rows.tolist()):
                field[target] = column[row]

    def _add_chunks(self, delivery: Delivery) -> np.ndarray:
        """All their steps but the last, which is left as a single one. Returns its rewards."""
        rewards = delivery.rewards.copy()
        for i in delivery.mask.nonzero()[0].tolist():
            chunks, k = self._chunks.pop(i, ([], 0))
            if not chunks or i not in self._open or delivery.reset_only[i]:
                continue
            earlier = delivery.earlier_steps(i)
            for t in range(len(earlier) + 1):
                for field, chunk in zip(self._acted, chunks):
                    field[self._at[i]] = chunk[min(t, len(chunk) - 1), k]
                if t < len(earlier):
                    self._add_earlier_step(i, *earlier[t])
            rewards[i] = delivery.last_reward(i)
        self._room = 0
        return rewards

    def _add_earlier_step(self, i: int, leaves: list[Any], reward: float, info: Any) -> None:
        if self._at[i] == self._last[i]:
            self._make_room(i)
        self._rewards[self._at[i]] = reward
        self._at[i] += 1
        for name in self._layout.observed:
            self._rows[name][self._at[i]] = leaves[int(name[1:])]
        if self._layout.has_objects:
            self._add_objects(i, leaves, dict, info or {})

    def _add_objects(self, i: int, leaves: list[Any], read_info: Any, argument: Any) -> None:
        info = info_text(read_info(argument)) if self._layout.infos else None
        self._open[i].objects.append((*(leaves[k] for k in self._layout.observations.opaque), info))

    def _end_and_begin(self, delivery: Delivery) -> None:
        ids = np.flatnonzero(delivery.flags[:4].any(0))
        for i, (terminated, truncated, reset, restarted) in zip(
            ids.tolist(), delivery.flags[:4, ids].T.tolist()
        ):
            if i not in self._open:
                continue
            if reset or restarted:
                self._end(i, "fault" if restarted else "reset")
                continue
            if self._seed_in is not None:
                self._open[i].seed = self._seed_in(delivery.last_info(i))
            self._end(i, "terminated" if terminated else "time_limit", terminated, truncated)
        if len(ids := delivery.begun().nonzero()[0]):
            self._begin(ids, delivery)

    def _begin(self, ids: np.ndarray, delivery: Delivery) -> None:
        rows = delivery.rows
        self._copy_observations(self._at.take(ids), rows.shown.take(ids))
        for i in ids.tolist():
            seed = rows.take_seed(i)
            first, count = self._seeds[i]
            self._seeds[i] = (first, count + 1) if seed is None else (seed, 0)
            if self._to_begin == 0:
                continue
            if self._to_begin is not None:
                self._to_begin -= 1
            self._open[i], self._is_open[i] = _Open(seed, self._stats.steps.item(i), []), True
            if self._layout.has_objects:
                self._add_objects(i, [x[rows.shown[i]] for x in rows.obs], delivery.info, i)

    def _make_room(self, i: int) -> None:
        """Send off the env's rows but the latest, which becomes its first."""
        episode, at, size = self._open[i], self._at.item(i), self._row_bytes
        start, latest = at + 1 - self._stretch, self._bytes[at * size : (at + 1) * size].tobytes()
        objects = episode.objects[-1:]
        if (episode.steps + 2 * self._stretch - 1) * size > MAX_EPISODE_BYTES:
            self._end(i, "continued")
            episode = _Open(None, episode.first_step + episode.steps + at - start, [])
            self._open[i], self._is_open[i] = episode, True
        else:
            self._queue(i, self._bytes[start * size : at * size], episode.objects[:-1], None)
            episode.steps += at - start
            episode.total += self._rewards[start:at].sum()
        self._bytes[start * size : (start + 1) * size] = latest
        self._at[i], episode.objects = start, objects

    def _end(self, i: int, ending: str, terminated: bool = False, truncated: bool = True) -> None:
        episode, start, at = self._open.pop(i), i * self._stretch, self._at.item(i)
        self._at[i], self._is_open[i] = start, False
        if self._to_begin is not None and self._to_end is not None and ending != "continued":
            if ending not in WHOLE:
                self._to_begin += 1
                self._jobs.append((i, None, None))
                return
            self._to_end -= 1
        if at == start:  # a piece leaves only as a step comes, so there has been none
            return
        size, rows = self._row_bytes, self._bytes
        end, flags = (at + 1) * size, (at - 1) * size + self._layout.dtype.fields["terminated"][1]
        rows[end - len(self._no_step) : end] = self._no_step
        rows[flags], rows[flags + 1] = terminated, truncated
        env_seed, env_episode = self._seeds[i]
        about = About(
            episode.steps + at - start,
            episode.total + sum(self._rewards[start:at].tolist()),
            ending,
            self._tasks[i],
            episode.seed,
            env_seed,
            env_episode,
            i,
            episode.first_step,
            time.time(),
            *self._source,
        )
        self._queue(i, rows[start * size : end], episode.objects, about)
        rows[flags] = rows[flags + 1] = 0

    def _queue(self, i: int, rows: memoryview, objects: list[Any], about: About | None) -> None:
        self._jobs.append((i, Piece(rows.tobytes(), objects), about))
        self._unannounced += len(rows) + _JOB_BYTES

    def _work(self) -> None:
        """On the writer thread."""
        try:
            for _ in range(len(self._jobs)):
                self._do_next_job()
                self._writer.commit_if_due()
            self._writer.commit_if_due()
        finally:
            self._report()

    def _do_next_job(self) -> None:
        i, piece, about = self._jobs.popleft()
        if piece is not None and about is None:
            self._waiting.add(i, piece)
            return
        try:
            if piece is not None and about is not None:
                self._steps_to_save += about.total_steps
                self._writer.add(Episode(about, chain(self._waiting.pieces(i), [piece])))
        finally:
            self._waiting.drop(i)

    def _report(self) -> None:
        stats, saved = self._stats, self._writer.saved
        stats.saved_episodes, stats.saved_steps = saved["episodes"], saved["steps"]
        stats.saved_whole_episodes = saved["whole_episodes"]

    def close(self) -> None:
        """Store the episodes that are still open, as stopped."""
        for i in list(self._open):
            self._end(i, "stopped")
        self._backlog.close()
        error = self._backlog.error
        # After a failure too, because a smaller episode may fit where a larger one did not.
        for last_step in [self._do_next_job] * len(self._jobs) + [self._writer.commit]:
            try:
                last_step()
            except Exception as failure:
                error = error or failure
        self._observed = []  # they keep the shared rows mapped
        self._writer.close()
        self._report()
        self._stats.unsaved_steps = lost = self._steps_to_save - self._writer.saved["steps"]
        if error is not None:
            self._stats.event("unsaved", f"{lost:,} steps could not be stored: {error}")
            raise self._backlog.failure(error, f"{lost:,} steps are not stored. ") from error
