"""Count what an engine delivers."""

import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from plugrl_async.recording.step_times import BUCKETS, StepTimes
from plugrl_async.transitions.episodes import WHOLE, Ending, EpisodeCounter, EpisodeTotal, succeeded
from plugrl_async.vector.delivery import Delivery
from plugrl_async.vector.env import SkippingVectorEnv
from plugrl_async.vector.shared.rows import count
from plugrl_async.vector.source import Fault, Tap

SUMMED = (
    *("env_steps", "episodes", "successes", "judged", "rows", "skipped"),
    *("env_wait", "network", "server_wait", "disk_wait", "sent_bytes"),
    *("reconnects", "possibly_lost", "markers", "saved_episodes", "saved_steps"),
    *("saved_whole_episodes", "unsaved_steps"),
)


@dataclass(frozen=True)
class ScoredEpisode:
    env_id: int
    number: int  # among its env's episodes, from 0
    episode_return: float
    success: bool | None
    score: float | None  # what people are shown: the return, or for Atari a whole game's
    info: dict[str, Any]


class Scores:
    """Of a whole run, or of one task."""

    def __init__(self, window: int | None) -> None:
        self._count, self._sum = 0, 0.0
        self.recent: deque[float] = deque(maxlen=window)

    def add(self, score: float) -> None:
        self._count, self._sum = self._count + 1, self._sum + score
        self.recent.append(score)

    def snapshot(self) -> dict[str, Any]:
        return {"scored": self._count, "score_sum": self._sum, "recent_scores": list(self.recent)}


class Stats(Tap):
    keeps_records = True

    def __init__(self, window: int = 100) -> None:
        self.created = time.monotonic()
        self.first_step: float | None = None
        self.last_step = 0.0
        self.env_steps = self.episodes = self.successes = 0
        self.judged = 0  # episodes that said whether they were a success
        self.rows = self.skipped = self.sent_bytes = 0
        self.reconnects = self.possibly_lost = self.markers = 0
        self.saved_episodes = self.saved_steps = self.saved_whole_episodes = self.unsaved_steps = 0
        self.env_wait = self.network = self.server_wait = self.disk_wait = 0.0
        self.num_workers = 0
        self.actor: tuple[str | None, int] | None = (
            None  # the agent that acted last, and its version
        )
        self.faults: Counter[str] = Counter()
        self.scores = Scores(window)
        self.recent_successes: deque[bool] = deque(maxlen=window)
        self.round_trips = [0] * (len(BUCKETS) + 1)
        self.round_trip_sum = 0.0
        self.steps = np.zeros(0, np.int64)  # by env
        self._times = StepTimes(0)
        self._by_task: dict[str, Scores] = {}
        self.on_event: Callable[[dict[str, Any]], None] = lambda event: None
        self.on_episode: list[Callable[[ScoredEpisode], None]] = []

    def attach(
        self, envs: SkippingVectorEnv, counts_skips: bool = False, tasks: Sequence[str] = ()
    ) -> None:
        """With `counts_skips`, every env still pending at a delivery counts as skipped.

        `tasks` has a label for each env, by which scores are also kept.
        """
        self._by_task = {task: Scores(self.scores.recent.maxlen) for task in tasks}
        self._tasks = [self._by_task[task] for task in tasks]
        self._counts_skips = counts_skips
        source, size = envs.source, envs.num_envs
        self._games = bool(envs.metadata.get("scores_games"))
        self.num_workers = getattr(envs, "num_workers", 1)
        if len(self.steps) != size:
            self._times, self.steps = StepTimes(size), np.zeros(size, np.int64)
        self._counter = EpisodeCounter(size)
        self._numbers = np.zeros(size, np.int64)  # of each env's open episode
        source.taps.append(self)
        source.on_fault = self._fault

    def event(self, kind: str, message: str, **details: Any) -> None:
        self.on_event({"time": time.time(), "kind": kind, "message": message, **details})

    def _fault(self, fault: Fault) -> None:
        self.faults[fault.kind.value] += 1
        self.event(fault.kind.value, fault.message, env_ids=list(fault.env_ids))

    def accepted(self, ids: np.ndarray, columns: Sequence[np.ndarray], horizon: int) -> None:
        if self.first_step is None:
            self.first_step = time.monotonic()

    def delivered(self, delivery: Delivery) -> None:
        if not (rows := count(delivery.mask)):
            return
        if self._counts_skips and self.first_step is not None:
            self.rows += rows
            self.skipped += count(delivery.table.pending)
        results = delivery.results()
        self.last_step = time.monotonic()
        self.env_steps += sum(results.steps.data)
        self.steps += results.steps
        self._times.add(results.steps, delivery.rows.seconds)
        for total in self._counter.count(results):
            if total.ending in WHOLE:
                self._score(total, delivery.last_info(total.env_id))
            elif total.ending is Ending.FAULT:
                # The steps that a chunk had made before its env failed are real, and are stored.
                recovered = len(delivery.earlier_steps(total.env_id))
                self.steps[total.env_id] += recovered
                self.env_steps += recovered
                self.markers += 1

    def _score(self, total: EpisodeTotal, info: dict[str, Any]) -> None:
        i, success = total.env_id, succeeded(info)
        score = info.get("game_score") if self._games else total.episode_return
        self.episodes += 1
        self.successes += bool(success)
        self.judged += success is not None
        self.recent_successes.append(bool(success))
        if score is not None:
            self.scores.add(score)
            if self._tasks:
                self._tasks[i].add(score)
        for listener in self.on_episode:
            listener(
                ScoredEpisode(i, int(self._numbers[i]), total.episode_return, success, score, info)
            )
        self._numbers[i] += 1

    def exchanged(self, sending: float, waiting: float, told: object, ping: float) -> None:
        """Split one round trip between the network and the server, which `told` its share."""
        server = min(waiting, told) if isinstance(told, float) and told >= 0 else waiting - ping
        self.server_wait += max(0.0, server)
        self.network += sending + waiting - max(0.0, server)
        self.round_trips[bisect_left(BUCKETS, sending + waiting)] += 1
        self.round_trip_sum += sending + waiting

    @property
    def recent_success_rate(self) -> float | None:
        return float(np.mean(self.recent_successes)) if self.judged else None

    def reached(self, steps: int | None, episodes: int | None, seconds: float | None) -> bool:
        running_for = 0.0 if self.first_step is None else time.monotonic() - self.first_step
        return (
            (steps is not None and self.env_steps >= steps)
            or (episodes is not None and self.episodes >= episodes)
            or (seconds is not None and running_for >= seconds)
        )

    def snapshot(self) -> dict[str, Any]:
        """Plain data. Another thread may call this."""
        started = self.first_step
        return {
            **{name: getattr(self, name) for name in SUMMED},
            "startup": (started or time.monotonic()) - self.created,
            "seconds": 0.0 if started is None else max(0.0, self.last_step - started),
            "num_workers": self.num_workers,
            "faults": dict(self.faults),
            **self.scores.snapshot(),
            "recent_successes": list(self.recent_successes),
            "steps": self.steps.tolist(),
            **self._times.totals(),
            "tasks": {task: scores.snapshot() for task, scores in self._by_task.items()},
            "round_trips": list(self.round_trips),
            "round_trip_sum": self.round_trip_sum,
        }
