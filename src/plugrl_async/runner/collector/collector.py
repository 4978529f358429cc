"""One process's part of a run: its engine, its recorders, and its reports to the launcher."""

import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from loguru import logger

from plugrl_async._base.system import process_age, tree_memory
from plugrl_async.datasets.folder import policy_folder
from plugrl_async.envs.games.family import PettingZoo
from plugrl_async.errors import CallTimeout, ConfigError, PlugRLAsyncError
from plugrl_async.recording.files import plain
from plugrl_async.recording.game_stats import GameStats
from plugrl_async.recording.stats import Stats
from plugrl_async.runner import factories
from plugrl_async.runner.base import Runner
from plugrl_async.runner.collector.evaluation import Evaluation
from plugrl_async.runner.collector.playing import Playing
from plugrl_async.runner.messages import Check, Place, Report
from plugrl_async.runner.process_files import process_folder, write_process_files
from plugrl_async.runner.scores import score_table
from plugrl_async.vector.engine import AsyncVectorEnvWithSkipping
from plugrl_async.vector.source import Source, Tap

if TYPE_CHECKING:
    from plugrl_async.datasets.recorder import DatasetTap
    from plugrl_async.datasets.writer import Writer

REPORT_EVERY = 0.5
_WEIGH_EVERY = 10.0
# A split run has many collectors. One launcher reads their reports, and each lists all processes.
_PART_REPORTS_EVERY, _PART_WEIGHS_EVERY = 1.0, 60.0


class Collector:
    def __init__(
        self, runner: Runner, place: Place, publish: Callable[[Report], None], stop: threading.Event
    ) -> None:
        self.runner, self.place, self.stop = runner, place, stop
        self._publish = publish
        kind = GameStats if runner.env._has_several_agents else Stats
        self.stats = kind(runner.recorder.metric_window)
        self.playing: Playing | None = None  # if its envs are games
        if place.part is not None:
            self.stats.created -= process_age() + place.part.launcher_age
        elif place.world == 1 and not place.alone:
            self.stats.created -= process_age()
        self.reason = "finished"
        self.in_lockstep = False  # whether its server is
        self.has_random_policy = False  # as its server says
        self.evaluated: list[dict[str, Any]] | None = None
        self.finished: Callable[[], bool] = lambda: self.stats.reached(
            runner.num_steps,
            None if runner.exact_episodes else runner.num_episodes,
            runner.duration,
        )
        self.logs: deque[tuple[str, str]] = deque(maxlen=10_000)
        self._events: deque[dict[str, Any]] = deque()
        self.stats.on_event = self._events.append
        self._built = (0, runner.num_envs)
        self._folder = process_folder(place)
        self._stack = ExitStack()
        self._recording = False
        self.dataset: DatasetTap | None = None
        self._writers: list[Writer] = []  # of the dataset, or of that of each policy
        self._failure: Exception | None = None
        self._server: dict[str, Any] | None = None  # the embedded one's figures
        self._memory, self._weigh_at = 0, 0.0

    @property
    def seed(self) -> int | None:
        place, base = self.place, self.runner.runner.seed
        offset = (place.life * place.world + place.rank) * self.runner.num_envs
        return None if base is None else base + offset

    def forward_logs(self) -> None:
        """Send this process's log lines to the launcher with its reports."""
        logger.remove()
        logger.add(
            lambda line: self.logs.append((line.record["level"].name, line.rstrip())),
            format="{message}",
            level="INFO",
            diagnose=False,
        )

    def should_stop(self) -> bool:
        # A lockstep server's run ends with its first client, so all go on until all are done.
        together = self.in_lockstep and self.place.world > 1
        return self.stop.is_set() or (not together and self.finished())

    def make_envs(
        self,
        env_fns: Sequence[Callable[[], Any]] | None = None,
        streaming: bool = False,
        **overrides: Any,
    ) -> AsyncVectorEnvWithSkipping:
        """The first engine is counted and recorded. Later ones, as for evaluation, are not."""
        runner, place = self.runner, self.place
        tasks = []
        if env_fns is None:
            spots = factories.spots_at(runner, place)
            env_fns = [factories.factory(runner, spot, place.env_lock) for spot in spots]
            tasks = [str(runner.env.task(spot)) for spot in spots]
        first, self._recording = not self._recording, True
        arguments = factories.engine_arguments(runner, place.cores) | overrides
        envs = AsyncVectorEnvWithSkipping(env_fns, progress=self._progress, **arguments)
        self._stack.enter_context(envs)
        source = envs.source
        if not streaming:
            source.taps.append(_Gate(self, source, limited=first))
        if not first:
            return envs
        self.stats.attach(envs, not streaming, tasks if len(tasks) == envs.num_envs else ())
        if isinstance(runner.env, PettingZoo) and isinstance(self.stats, GameStats):
            self.playing = Playing(envs, runner.env, self.stats, place.first_env)
            for policy in self.playing.policies:
                about = partial(self.playing.about, policy)
                self._start_recorders(policy.envs.source, policy.stats, policy.name, about)
        else:
            self._start_recorders(source, self.stats, None, None)
        return envs

    def _start_recorders(
        self,
        source: Source,
        stats: Stats,
        policy: str | None,
        about_agent: Callable[[int], dict[str, Any]] | None,
    ) -> None:
        """The last two are as for `start_dataset`."""
        runner, rank, options = self.runner, self.place.rank, self.runner.recorder
        if runner.dataset is not None:
            self._start_dataset(source, stats, policy, about_agent)
        if options.episode_freq and (rank == 0 or not options.thread0_only):
            from plugrl_async.recording.sampler import Sampler

            attempt = runner._attempt.number  # each numbers its episodes from 1
            folder = self._folder / f"attempt_{attempt:03d}" if attempt else self._folder
            texts = self.texts()
            texts = np.repeat(texts, max(1, source.table.size // len(texts))).tolist()
            sampler = Sampler(policy_folder(folder, policy), options, source, stats, rank, texts)
            self._stack.callback(sampler.close)

    def at_end(self, callback: Callable[[], None]) -> None:
        """It is called once all engines and recorders that are made after this have closed."""
        self._stack.callback(callback)

    def texts(self) -> list[str]:
        """What each env's rows say on the wire."""
        spots = factories.spots_at(self.runner, self.place)
        return [self.runner.env.wire_text_of(spot) for spot in spots]

    def start_evaluation(
        self, count: int, render: str = "none", fps: float = 30.0, streaming: bool = True
    ) -> tuple[Evaluation, AsyncVectorEnvWithSkipping | None]:
        """There is no engine if none of the `count` episodes falls to this process."""
        evaluation = Evaluation(self.runner, self.place, count, render, fps)
        self.evaluated = evaluation.episodes
        if not evaluation.env_fns:
            return evaluation, None
        fixed = {"on_error": "raise", "recycle_episodes": None, "recycle_memory_mb": None}
        envs = self.make_envs(evaluation.env_fns, streaming, autoreset_mode="SameStep", **fixed)
        envs.source.taps.append(evaluation)
        if self.playing is not None:
            evaluation.follow(self.playing.games)
        return evaluation, envs

    def evaluate(self, policy: Callable[[Any], Any], count: int | None) -> dict[str, Any]:
        if count is None:
            raise ConfigError("Evaluation needs --num-episodes N.")
        limits, self.finished = self.finished, lambda: False  # the quotas decide
        try:
            evaluation, envs = self.start_evaluation(count, streaming=False)
            if envs is not None:
                with envs:
                    evaluation.play(envs, policy)
        finally:
            self.finished = limits
        return score_table(evaluation.episodes)

    def _start_dataset(
        self,
        source: Source,
        stats: Stats,
        policy: str | None,
        about_agent: Callable[[int], dict[str, Any]] | None,
    ) -> None:
        from plugrl_async.runner.collector.storing import start_dataset

        runner, evaluating = self.runner, self.evaluated is not None
        tap, writer = start_dataset(
            runner, self.place, source, stats, evaluating, policy, about_agent
        )
        self.dataset = tap
        self._writers.append(writer)
        self._stack.callback(tap.close)
        if runner.exact_episodes:
            other_limits = self.finished
            self.finished = lambda: tap.has_exactly or other_limits()

    def _progress(self, built: int, total: int) -> None:
        self._built = (built, total)
        if self.stop.is_set():
            raise KeyboardInterrupt

    def reset(self, envs: AsyncVectorEnvWithSkipping, seed: int | None) -> dict[str, Any]:
        """`envs.reset`, which a stop can interrupt. Returns the infos."""
        envs.reset_async(seed)
        while not self.stop.is_set():
            with suppress(CallTimeout):
                return envs.reset_wait(0.2)[1]
        raise KeyboardInterrupt

    def run(self, check: Check = lambda: None) -> None:
        """Do the job, and report its end. `check` is called often, and may raise to end it."""
        final: Report = {"done": True, "error": None, "result": None}
        self.runner.__dict__["_collector"] = self
        try:
            with self._stack:
                if self.place.alone:
                    check = self.runner._services(self._stack, self._folder)
                self._write_files()
                with self._reporting(check):
                    final["result"] = plain(self.runner._main())
                    if self._failure is None and not self.stop.is_set():
                        check()
        except KeyboardInterrupt:
            self.reason = "finished"
        except PlugRLAsyncError as error:
            final["error"] = str(error)
        except Exception:
            final["error"] = traceback.format_exc().strip()
        if self._failure is not None:
            final["error"] = str(self._failure)
        self._write_files()
        self._publish(self._report() | final | {"reason": self.reason, "evaluated": self.evaluated})

    @contextmanager
    def _reporting(self, check: Check) -> Iterator[None]:
        over = threading.Event()

        def keep_reporting() -> None:
            while not over.wait(REPORT_EVERY if self.place.part is None else _PART_REPORTS_EVERY):
                try:
                    self._server = check()
                    self._publish(self._report())
                except Exception as error:
                    self._failure = self._failure or error
                    self.stop.set()

        thread = threading.Thread(target=keep_reporting, daemon=True, name="reporter")
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()

    def _report(self) -> Report:
        if self.stats.first_step and (now := time.monotonic()) >= self._weigh_at:
            self._memory = tree_memory() or self._memory
            self._weigh_at = now + (_WEIGH_EVERY if self.place.part is None else _PART_WEIGHS_EVERY)
        return {
            "snapshot": self.stats.snapshot(),
            "events": [self._events.popleft() for _ in range(len(self._events))],
            "logs": [self.logs.popleft() for _ in range(len(self.logs))],
            "built": self._built,
            "reached": bool(self.finished()),
            "memory": self._memory,
            "disks": [report for x in self._writers if (report := x.disk_report())],
            "server": self._server,
            "has_random_policy": self.has_random_policy,
        }

    def _write_files(self) -> None:
        if self.place.part is None:  # else the launcher writes them, for all parts together
            write_process_files(self.runner, self.place, self.seed, [self.stats.snapshot()])


class _Gate(Tap):
    """Gives a user's own loop what the pipeline does by itself: back-pressure, and stopping."""

    def __init__(self, collector: Collector, source: Source, limited: bool) -> None:
        self._source = source
        self._should_stop = collector.should_stop if limited else collector.stop.is_set

    def accepted(self, ids: np.ndarray, columns: Sequence[np.ndarray], horizon: int) -> None:
        while self._source.congested():
            time.sleep(0.01)
        if self._should_stop():
            raise KeyboardInterrupt
