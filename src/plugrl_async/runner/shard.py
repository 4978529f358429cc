"""One process's part of a run: its engine, its recorders, and its reports to the board."""

import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from plugrl_async.errors import CallTimeout, ConfigError, PlugRLAsyncError
from plugrl_async.recording.files import FORMAT_VERSION, plain, write_json
from plugrl_async.runner import factories
from plugrl_async.runner.base import Runner
from plugrl_async.stats import Stats, summarize
from plugrl_async.system import process_age, tree_memory
from plugrl_async.vector.engine import AsyncVectorEnvWithSkipping
from plugrl_async.vector.source import Tap

Report = dict[str, Any]
"""JSON data: snapshot, events, logs, built, reached, memory; at the end also done, reason, error,
result and evaluated."""

REPORT_EVERY = 0.5
_WEIGH_EVERY = 10.0


@dataclass(frozen=True)
class Place:
    folder: Path
    rank: int = 0
    world: int = 1
    cores: int | None = None
    life: int = 0  # how often this rank has been started again
    alone: bool = False  # it cannot reach the launcher's services, and starts its own


class Shard:
    def __init__(
        self, runner: Runner, place: Place, publish: Callable[[Report], None], stop: threading.Event
    ) -> None:
        self.runner, self.place, self.stop = runner, place, stop
        self._publish = publish
        self.stats = Stats(runner.recorder.metric_window)
        self.stats.created -= process_age() if place.world == 1 and not place.alone else 0.0
        self.reason = "finished"
        self.evaluated: list[dict[str, Any]] | None = None
        self.finished: Callable[[], bool] = lambda: self.stats.reached(
            runner.num_steps, runner.num_episodes, runner.duration
        )
        self.logs: deque[tuple[str, str]] = deque(maxlen=10_000)
        self._events: deque[dict[str, Any]] = deque()
        self.stats.on_event = self._events.append
        self._built = (0, runner.num_envs)
        self._folder = place.folder / "rollout" / f"proc_{place.rank:03d}"
        self._stack = ExitStack()
        self._recording = False
        self._failure: Exception | None = None
        self._memory, self._weighed_at = 0, -_WEIGH_EVERY

    @property
    def seed(self) -> int | None:
        place, base = self.place, self.runner.runner.seed
        offset = (place.life * place.world + place.rank) * self.runner.num_envs
        return None if base is None else base + offset

    def should_stop(self) -> bool:
        # A lockstep server's run ends with its first client, so all go on until all are done.
        together = self.stats.lockstep and self.place.world > 1
        return self.stop.is_set() or (not together and self.finished())

    def factory(self, spot: Any) -> Callable[[], Any]:
        return factories.factory(self.runner, spot, self.place.folder.resolve() / ".env-lock")

    def make_envs(
        self,
        env_fns: Sequence[Callable[[], Any]] | None = None,
        streaming: bool = False,
        **overrides: Any,
    ) -> AsyncVectorEnvWithSkipping:
        """The first engine is counted and recorded. Later ones, as for evaluation, are not."""
        runner, place = self.runner, self.place
        if env_fns is None:
            env_fns = [self.factory(s) for s in factories.spots(runner, place.rank, place.world)]
        first, self._recording = not self._recording, True
        dataset = self._claim_dataset() if first else None
        arguments = factories.engine_arguments(runner, place.cores) | overrides
        envs = AsyncVectorEnvWithSkipping(env_fns, progress=self._progress, **arguments)
        self._stack.enter_context(envs)
        source = envs._source
        if not streaming:
            source.taps.append(_Gate(self, source.taps, limited=first))
        if not first:
            return envs
        self.stats.attach(envs, counts_skips=not streaming)
        if dataset is not None:
            from plugrl_async.recording.dataset import DatasetTap

            tap = DatasetTap(dataset, source, self.stats, place.folder.name)
            self._stack.callback(tap.close)
        options = runner.recorder
        if options.episode_freq and (place.rank == 0 or not options.thread0_only):
            from plugrl_async.recording.sampler import Sampler

            text = runner.env.wire_text()
            sampler = Sampler(self._folder, options, source, self.stats, place.rank, text)
            self._stack.callback(sampler.close)
        return envs

    def _claim_dataset(self) -> Path | None:
        folder = self.runner.dataset
        if folder is None:
            return None
        from plugrl_async.recording.minari_store import lock_dataset

        if self.place.world > 1:
            if (folder / "data").exists():
                raise ConfigError(f"{folder} is one process's dataset. Name another folder.")
            folder /= f"proc_{self.place.rank:03d}-v0"
        self._stack.callback(lock_dataset(folder).release)
        return folder

    def _progress(self, built: int, total: int) -> None:
        self._built = (built, total)
        if self.stop.is_set():
            raise KeyboardInterrupt

    def reset(self, envs: AsyncVectorEnvWithSkipping, seed: int | None) -> None:
        """`envs.reset`, which a stop can interrupt."""
        envs.reset_async(seed)
        while not self.stop.is_set():
            with suppress(CallTimeout):
                envs.reset_wait(0.2)
                return
        raise KeyboardInterrupt

    def run(self, check: Callable[[], None] = lambda: None) -> None:
        """Do the job, and report its end. `check` is called often, and may raise to end it."""
        final: Report = {"done": True, "error": None, "result": None}
        self.runner.__dict__["_shard"] = self
        try:
            with self._stack:
                if self.place.alone:
                    check = self.runner._services(self._stack)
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
    def _reporting(self, check: Callable[[], None]) -> Iterator[None]:
        over = threading.Event()

        def keep_reporting() -> None:
            while not over.wait(REPORT_EVERY):
                try:
                    check()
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
        if time.monotonic() - self._weighed_at > _WEIGH_EVERY and self.stats.first_step:
            self._memory, self._weighed_at = tree_memory() or self._memory, time.monotonic()
        return {
            "snapshot": self.stats.snapshot(),
            "events": [self._events.popleft() for _ in range(len(self._events))],
            "logs": [self.logs.popleft() for _ in range(len(self.logs))],
            "built": self._built,
            "reached": bool(self.finished()),
            "memory": self._memory,
        }

    def _write_files(self) -> None:
        """The per-process files that PlugRL's own client writes."""
        stats, place = self.stats, self.place
        summary = summarize([stats.snapshot()])
        identity = {"format_version": FORMAT_VERSION, "process_id": place.rank}
        manifest = {
            "exp_name": place.folder.name,
            "total_processes": place.world,
            "seed": self.seed,
        }
        manifest |= {"num_envs": self.runner.num_envs, "recorder": asdict(self.runner.recorder)}
        ending = {
            "completed_episodes": stats.episodes,
            "mean_return": summary["recent_return"],
            "mean_success_rate": np.mean(stats.recent_successes) if stats.episodes else None,
            "timing": {
                "env_steps": stats.env_steps,
                "infer_wait_s": stats.server_wait + stats.network,
                "env_step_s": stats.env_wait,
                "elapsed_s": summary["seconds"],
                "effective_fps": summary["steps_per_second"],
            },
        }
        with suppress(OSError):  # the board reports a run folder that cannot be written
            write_json(self._folder / "manifest.json", identity | manifest)
            write_json(self._folder / "summary.json", identity | ending)


class _Gate(Tap):
    """Gives a user's own loop what the pipeline does by itself: back-pressure, and stopping."""

    def __init__(self, shard: Shard, taps: list[Tap], limited: bool) -> None:
        self._taps = taps
        self._should_stop = shard.should_stop if limited else shard.stop.is_set

    def accepted(self, ids: np.ndarray, columns: Sequence[np.ndarray], horizon: int) -> None:
        while any(tap.congested() for tap in self._taps):
            time.sleep(0.01)
        if self._should_stop():
            raise KeyboardInterrupt
