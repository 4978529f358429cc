"""Cut an engine's results into episodes, and have them stored.

Each env has a stretch of rows in one buffer, which every delivery fills by column. When a stretch
is full, its rows go to the writer thread as a piece. So memory does not grow with episode length.

Observations can be large, and should be copied only once. So the ledger is given the numbers of the
engine's shared rows in their place, and the rows are then copied straight into the buffer.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from plugrl_async.datasets.actors import Actors
from plugrl_async.datasets.episodes import About, Episode, Piece
from plugrl_async.datasets.info_text import info_text
from plugrl_async.datasets.waiting import Packed, WaitingPieces
from plugrl_async.datasets.writer import Writer
from plugrl_async.errors import InvalidAction
from plugrl_async.recording.backlog import Backlog
from plugrl_async.recording.stats import Stats
from plugrl_async.transitions.episodes import WHOLE, Ending, EpisodeCounter, EpisodeTotal
from plugrl_async.transitions.ledger import Ledger
from plugrl_async.transitions.steps import Results, Steps
from plugrl_async.vector.delivery import Delivery
from plugrl_async.vector.source import Source, Tap

_BUFFERED = 192 << 20  # bytes that all open episodes together may keep in memory
_PIECE_BYTES, _PIECE_ROWS = 8 << 20, 2048
_WAKE_AT = 2 << 20  # bytes; without that much, the writer comes by twice a second
_COPIED_SINGLY = 1 << 13  # bytes of an observation, from which a second copy costs more than a loop
_JOB_BYTES = 4096  # so that many tiny episodes count too
_MOST_CARRIED = 1 << 30  # bytes of the `pieces` of all that is `Unfinished`
MAX_EPISODE_BYTES = 1 << 30  # readers load an episode whole; a longer one is stored in parts


@dataclass(slots=True)
class _Open:
    seed: int | None
    first_step: int  # of its env, in this attempt
    objects: list[Any]
    restored_at_step: int | None = None
    resumes: int | None = None  # the entry in which an earlier attempt has stored it
    stored: int = 0  # steps, by all earlier attempts
    about: dict[str, Any] | None = None  # fields of its `About` that we would not know


class Unfinished(NamedTuple):
    """What the next attempt must know to go on with an env's open episode."""

    entry: int | None  # the last that holds steps of it
    stored: int  # the steps in such entries
    seed: int | None
    env_seeds: tuple[int | None, int]
    # With `exactly`, no entry holds an episode that is not whole. So these hold its steps.
    pieces: Sequence[Packed] = ()
    length: int = 0
    episode_return: float = 0.0
    actors: tuple[Any, ...] = ()


class DatasetTap(Tap):
    """Stores every step of an engine. It must come after `stats` among the engine's taps.

    Args:
        writer: Of the dataset's format.
        pool: The engine's workers, or the agents of one policy of its games.
        stats: Gets the counts of what is saved.
        tasks: Each env's task, such as its game.
        source: The run's name, the attempt and the process.
        exactly: Store this many whole episodes. They are the first that begin, because the first
            that end would be the short ones.
        seed_in: Finds the seed in an episode's last info, for envs that seed themselves.
        first_env: The number under which the engine's env 0 is stored.
        about_agent: From a row to what must be said of the game whose episode it has just begun.
    """

    keeps_records = True

    def __init__(
        self,
        writer: Writer,
        pool: Source,
        stats: Stats,
        tasks: Sequence[str | None],
        source: tuple[str, int, int],
        exactly: int | None = None,
        seed_in: Callable[[dict[str, Any]], int | None] | None = None,
        first_env: int = 0,
        about_agent: Callable[[int], dict[str, Any]] | None = None,
    ) -> None:
        self._writer, self._stats, self._tasks, self._source = writer, stats, tasks, source
        self._layout = layout = writer.layout
        self._to_begin = self._to_end = exactly
        self._seed_in, self._first_env, self._about_agent = seed_in, first_env, about_agent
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
        self._ledger, self._counter = Ledger(size), EpisodeCounter(size)
        self._open: dict[int, _Open] = {}
        self._is_open = np.zeros(size, bool)
        self._seeds: list[tuple[int | None, int]] = [(None, -1)] * size  # and episodes since
        self.unfinished: dict[int, Unfinished] = {}  # by env, once it is closed
        self._awaited: dict[int, Unfinished] = {}  # by env, until it has been restored
        self._actors = Actors(size)
        self._chunks: dict[int, tuple[list[np.ndarray], int]] = {}
        self._jobs: deque[tuple[int, Piece | list[Packed] | None, About | None]] = deque()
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
            # An env gets its actions in the caller's dtype, while the dataset stores the space's.
            if not leaf.keeps(column.dtype):
                raise InvalidAction(
                    f"{leaf.name('actions')} holds numbers that its space's {leaf.dtype} cannot, "
                    "so the dataset would have other actions than the env. No env was stepped."
                )
        self._actors.act(ids, self._stats.actor)
        if horizon:
            chunks = [np.array(column) for column in columns]
            self._chunks.update((i, (chunks, k)) for k, i in enumerate(ids.tolist()))
        else:
            self._ledger.act(ids, tuple(columns))

    def delivered(self, delivery: Delivery) -> None:
        results = delivery.results_of((delivery.mask & self._is_open).nonzero()[0])
        if self._chunks:
            self._add_chunks(delivery, results)
        last_rows = delivery.last_rows() if delivery.any_ended else delivery.rows.shown
        results.observations = last_rows.take(results.env_ids)
        if steps := self._ledger.settle(results):
            self._add_steps(steps, delivery)
        for total in self._counter.count(results):
            self._end_with_result(total, delivery)
        if delivery.any_ended or 1 in delivery.reset_only.tobytes():
            self._begin(delivery)
        if self._unannounced >= _WAKE_AT:
            self._backlog.add(self._unannounced, self._work)
            self._unannounced = 0

    def _add_steps(self, steps: Steps, delivery: Delivery) -> None:
        ids, last = steps.env_ids, steps.next_observations
        if not self._room:
            for i in ids[(self._at == self._last)[ids]].tolist():
                self._make_room(i)
            self._room = max(1, int((self._last - self._at).min()))
        self._room -= 1
        at = self._at.take(ids)
        for field, column in zip(self._acted, steps.actions):
            field[at] = column
        self._rewards[at] = steps.rewards
        self._at[ids] = at = at + 1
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

    def _add_chunks(self, delivery: Delivery, results: Results) -> None:
        """Add all steps of each finished chunk but its last, and make `results` just that last."""
        ids, last_actions = [], []
        for row, i in enumerate(results.env_ids.tolist()):
            if i not in self._chunks or results.reset_only[row]:
                continue
            columns, k = self._chunks[i]
            actions = [*zip(*(column[:, k] for column in columns))]  # by step, a leaf each
            earlier = delivery.earlier_steps(i)
            for action, step in zip(actions, earlier):
                self._add_earlier_step(i, action, *step)
            if not results.restarted[row]:
                results.rewards[row], results.steps[row] = delivery.last_reward(i), 1
                ids.append(i)
                last_actions.append(actions[len(earlier)])
        if ids:
            self._ledger.act(np.array(ids), tuple(map(np.array, zip(*last_actions))))
        for i in delivery.mask.nonzero()[0].tolist():
            self._chunks.pop(i, None)
        self._room = 0

    def _add_earlier_step(
        self, i: int, action: Sequence[Any], leaves: list[Any], reward: float, info: Any
    ) -> None:
        if self._at[i] == self._last[i]:
            self._make_room(i)
        for field, leaf in zip(self._acted, action):
            field[self._at[i]] = leaf
        self._rewards[self._at[i]] = reward
        self._counter.add(i, reward, 1)
        self._at[i] += 1
        for name in self._layout.observed:
            self._rows[name][self._at[i]] = leaves[int(name[1:])]
        if self._layout.has_objects:
            self._add_objects(i, leaves, dict, info or {})

    def _add_objects(self, i: int, leaves: list[Any], read_info: Any, argument: Any) -> None:
        info = info_text(read_info(argument)) if self._layout.infos else None
        self._open[i].objects.append((*(leaves[k] for k in self._layout.observations.opaque), info))

    def _end_with_result(self, total: EpisodeTotal, delivery: Delivery) -> None:
        i = total.env_id
        if total.ending not in WHOLE:
            self._end(total)
            return
        if self._seed_in is not None:
            self._open[i].seed = self._seed_in(delivery.last_info(i))
        self._end(total, bool(delivery.terminated[i]), bool(delivery.truncated[i]))

    def _begin(self, delivery: Delivery) -> None:
        rows, ids = delivery.rows, delivery.begun().nonzero()[0]
        for i in ids[self._is_open[ids]].tolist():  # it was reset again before its first step
            self._end(self._counter.end(i, Ending.RESET))
        self._copy_observations(self._at.take(ids), rows.shown.take(ids))
        for i in ids.tolist():
            seed = rows.take_seed(i)
            first, count = self._seeds[i]
            self._seeds[i] = (first, count + 1) if seed is None else (seed, 0)
            if progress := (delivery.restored or {}).get(i):
                self._seeds[i] = None, 0  # its future no longer follows from its own seed
            earlier = self._awaited.pop(i, None) if progress else None
            if self._to_begin is not None:
                # The episodes that an earlier attempt has begun come before any new one.
                if i in self._awaited or self._to_begin <= (0 if earlier else len(self._awaited)):
                    continue
                self._to_begin -= 1
            episode = self._open[i] = _Open(seed, self._stats.steps.item(i), [])
            self._is_open[i] = True
            if self._about_agent is not None:
                episode.about = self._about_agent(i)
            if progress and progress.length:
                episode.restored_at_step = progress.length
            if earlier:
                self._go_on(i, earlier)
            if self._layout.has_objects:
                self._add_objects(i, [x[rows.shown[i]] for x in rows.obs], delivery.info, i)

    def expect(self, unfinished: dict[int, Any]) -> None:
        """These envs will be reset, and then restored to where an earlier attempt has left them."""
        self._awaited = {i: Unfinished(*fields) for i, fields in unfinished.items()}

    def _go_on(self, i: int, earlier: Unfinished) -> None:
        episode, self._seeds[i] = self._open[i], earlier.env_seeds
        episode.resumes, episode.stored, episode.seed = earlier.entry, earlier.stored, earlier.seed
        if earlier.pieces:
            self._jobs.append((i, [*earlier.pieces], None))
            self._actors.go_on(i, *earlier.actors)
            self._counter.add(i, earlier.episode_return, earlier.length)
            episode.first_step -= earlier.length
            episode.restored_at_step = earlier.stored or None

    def _make_room(self, i: int) -> None:
        """Send off the env's rows but the latest, which becomes its first."""
        episode, at, size = self._open[i], self._at.item(i), self._row_bytes
        start, latest = at + 1 - self._stretch, self._bytes[at * size : (at + 1) * size].tobytes()
        objects = episode.objects[-1:]
        length = self._counter.lengths.item(i)
        if (episode.stored + length + self._stretch) * size > MAX_EPISODE_BYTES:
            self._end(self._counter.end(i, Ending.CONTINUED))
            episode = _Open(None, episode.first_step + length, [], about=episode.about)
            self._open[i], self._is_open[i] = episode, True
        else:
            self._queue(i, self._bytes[start * size : at * size], episode.objects[:-1], None)
        self._bytes[start * size : (start + 1) * size] = latest
        self._at[i], episode.objects = start, objects

    def _end(self, total: EpisodeTotal, terminated: bool = False, truncated: bool = True) -> None:
        """Queue the episode for the writer. Its last step is stored with these flags."""
        i, ending = total.env_id, total.ending
        episode, start, at = self._open.pop(i), i * self._stretch, self._at.item(i)
        self._at[i], self._is_open[i] = start, False
        actors = self._actors.end(i, goes_on=ending is Ending.CONTINUED)
        if (
            self._to_begin is not None
            and self._to_end is not None
            and ending is not Ending.CONTINUED
        ):
            if ending not in WHOLE:
                self._to_begin += 1
                self._jobs.append((i, None, None))
                return
            self._to_end -= 1
        if not total.length:
            return
        size, rows = self._row_bytes, self._bytes
        end, flags = (at + 1) * size, (at - 1) * size + self._layout.dtype.fields["terminated"][1]
        rows[end - len(self._no_step) : end] = self._no_step
        rows[flags], rows[flags + 1] = terminated, truncated
        env_seed, env_episode = self._seeds[i]
        about = About(
            total.length,
            total.episode_return,
            ending.value,
            self._tasks[i],
            episode.seed,
            env_seed,
            env_episode,
            self._first_env + i,
            episode.first_step,
            time.time(),
            *self._source,
            *actors,
            episode.restored_at_step,
            episode.resumes,
        )
        if episode.about is not None:
            about = about._replace(**episode.about)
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
        if isinstance(piece, list):
            for packed in piece:
                self._waiting.add_packed(i, *packed)
            return
        if piece is not None and about is None:
            self._waiting.add(i, piece)
            return
        try:
            if piece is not None and about is not None:
                self._steps_to_save += about.total_steps
                entry = self._writer.add(Episode(about, chain(self._waiting.pieces(i), [piece])))
                if about.ending == Ending.STOPPED:
                    self.unfinished[i] = self.unfinished[i]._replace(entry=entry)
        finally:
            self._waiting.drop(i)

    def _report(self) -> None:
        stats, saved = self._stats, self._writer.saved
        stats.saved_episodes, stats.saved_steps = saved["episodes"], saved["steps"]
        stats.saved_whole_episodes = saved["whole_episodes"]

    def _stop(self, i: int) -> None:
        episode, total = self._open[i], self._counter.end(i, Ending.STOPPED)
        known = Unfinished(episode.resumes, episode.stored, episode.seed, self._seeds[i])
        if self._to_end is None:
            self.unfinished[i] = known._replace(stored=episode.stored + total.length)
            self._end(total)
            return
        self.unfinished[i] = known._replace(
            length=total.length,
            episode_return=total.episode_return,
            actors=self._actors.end(i, goes_on=False),
        )
        start, at, size = i * self._stretch, self._at.item(i), self._row_bytes
        if at > start:  # the restored env will show its latest observation again
            self._queue(i, self._bytes[start * size : at * size], episode.objects[:-1], None)

    def _carry_pieces(self) -> None:
        carried, self.unfinished = self.unfinished, {}
        if self._waiting.total_bytes() <= _MOST_CARRIED:
            pieces = {i: [*self._waiting.packed(i)] for i in carried}
            self.unfinished = {i: x._replace(pieces=pieces[i]) for i, x in carried.items()}

    def close(self) -> None:
        """Store the episodes that are still open, as stopped, and note them as `unfinished`."""
        for i in list(self._open):
            self._stop(i)
        self._backlog.close()
        error = self._backlog.error
        last_steps: list[Callable[[], None]] = [self._writer.commit, self._carry_pieces]
        # After a failure too, because a smaller episode may fit where a larger one did not.
        for last_step in [self._do_next_job] * len(self._jobs) + last_steps:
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
