"""Merge the reports of all processes into the display, the run folder and the metrics."""

import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from loguru import logger

from plugrl_async.recording.files import FORMAT_VERSION, append_capped, append_json, write_json
from plugrl_async.recording.run_folder import timeline_pause
from plugrl_async.recording.summary import (
    snapshot_from,
    summarize,
    summarize_policies,
    summarize_tasks,
)
from plugrl_async.runner.base import Runner
from plugrl_async.runner.launcher.disk import DiskWatch
from plugrl_async.runner.launcher.display import Display, progress_line
from plugrl_async.runner.launcher.start import Start
from plugrl_async.runner.messages import Report
from plugrl_async.runner.scores import score_table, task_table

_RATE_WINDOW, _SHOW_EVERY = 5.0, 0.9  # seconds
_SAVE_EVERY = 5.0  # seconds between summaries, from which a killed run is resumed
_LONGEST_MESSAGE = 20_000


class Progress:
    """Sets `stop` when a process fails, or when all have reached their limits."""

    def __init__(
        self,
        runner: Runner,
        folder: Path,
        world: int,
        display: Display,
        stop: threading.Event,
        start: Start,
    ) -> None:
        self._runner, self._folder, self._world = runner, folder, world
        self._display, self._stop = display, stop
        self._first_envs: list[int] | None = None  # of the collectors, if the run is split
        self._lock = threading.RLock()
        self._reports: dict[int, Report] = {}
        self._retired: list[dict[str, Any]] = []  # the last snapshots of processes that were lost
        self._given_up: set[int] = set()
        self._history: deque[tuple[float, int]] = deque()
        self._began = time.monotonic()
        self._note_at = self._save_at = self._shown_at = 0.0
        self._complained = False
        self._tensorboard: Any = None
        self.error: str | None = None
        self.shared_server: dict[str, Any] | None = None  # its figures, if the launcher runs one
        self._start, self._has_begun = start, False
        self._previous = [snapshot_from(start.before)] if start.before else []
        self._disk = DiskWatch(runner, start.dataset_bytes)
        self.no_room: str | None = None  # which of the dataset's limits is reached
        if runner.dataset is not None:
            self.no_room = self._disk.limit_at(shutil.disk_usage(runner.dataset).free)

    def split_at(self, first_envs: list[int]) -> None:
        """The run's one process is several collectors, whose envs begin at these numbers."""
        self._world, self._first_envs = len(first_envs), first_envs

    def _name(self, rank: int) -> str:
        if self._first_envs is None:
            return f"process {rank}"
        first = self._first_envs[rank]
        return f"collector {rank}, whose env 0 is the run's env {first}" if first else "collector 0"

    def _located(self, event: dict[str, Any], rank: int) -> dict[str, Any]:
        if self._first_envs is None:
            return event | {"process": rank}
        event = event | {"process": 0, "message": f"[{self._name(rank)}] {event['message']}"}
        first = self._first_envs[rank]
        if "env_ids" in event:
            event["env_ids"] = [first + i for i in event["env_ids"]]
        if "spans" in event:
            event["spans"] = [[first + i, *steps] for i, *steps in event["spans"]]
        return event

    def begin(self, stack: ExitStack) -> None:
        self._has_begun = True
        if (event := self._start.event) is not None:
            logger.log("WARNING" if event["after_kill"] else "INFO", event["message"])
            self._note_event({"time": time.time(), **event})
        self._serve_metrics(stack)

    def _note_event(self, event: dict[str, Any]) -> None:
        ours = {
            "message": event["message"][:_LONGEST_MESSAGE],
            "attempt": self._start.config["attempt"],
        }
        self._write(append_capped, "events.jsonl", event | ours)

    def _serve_metrics(self, stack: ExitStack) -> None:
        runner = self._runner
        if runner.metrics_port is None and not runner.tensorboard:
            return
        from plugrl_async.recording.metrics import Prometheus, TensorBoard

        if runner.metrics_port is not None:
            server = Prometheus(
                runner.metrics_host,
                runner.metrics_port,
                self._folder.name,
                self.view,
                self._servers,
            )
            stack.callback(server.close)
            logger.info(f"Metrics: {server.url}")
        if runner.tensorboard:
            self._tensorboard = TensorBoard(self._folder / "tensorboard")
            stack.callback(self._tensorboard.close)

    def _servers(self, run: str) -> Iterator[Any]:
        """The metrics of embedded servers. Under MPI and Ray, each process has its own."""
        from plugrl_async.server.stats import server_metrics

        with self._lock:
            figures = {rank: report["server"] for rank, report in self._reports.items()}
        figures[0] = figures.get(0) or self.shared_server
        servers = {(run, str(rank)): now for rank, now in sorted(figures.items()) if now}
        return server_metrics(["run", "server"], servers)

    def done(self, rank: int) -> bool:
        return bool(self._reports.get(rank, {}).get("done")) or rank in self._given_up

    def give_up_on(self, rank: int, error: str) -> None:
        """It has failed, and will send no last report."""
        self._given_up.add(rank)
        self.fail(rank, error)

    def fail(self, rank: int, error: str) -> None:
        name = self._name(rank).capitalize()
        self.error = self.error or (f"{name}: {error}" if self._world > 1 else error)
        self._stop.set()

    def lost(self, rank: int, message: str) -> None:
        """A process is gone and will be started again. What it counted still counts."""
        logger.warning(message)
        with self._lock:
            if rank in self._reports:
                snapshot = self._reports.pop(rank)["snapshot"]
                snapshot["faults"]["collector"] = 1
                self._retired.append(snapshot)
            event = {"time": time.time(), "kind": "collector", "message": message, "process": rank}
            self._note_event(event)

    def update(self, rank: int, report: Report) -> None:
        with self._lock:
            self._reports[rank] = report
            for level, message in report["logs"]:
                # The parts of a split run all say the same as they start.
                is_repeat = level == "INFO" and rank > 0 and self._first_envs is not None
                logger.log("DEBUG" if is_repeat else level, f"[{self._name(rank)}] {message}")
            for event in report["events"]:
                self._note_event(self._located(event, rank))
            if report.get("error"):
                self.fail(rank, report["error"])
            reports = list(self._reports.values())
            if len(reports) == self._world and all(r["reached"] or r.get("done") for r in reports):
                self._stop.set()
            if disks := [disk for report in reports for disk in report["disks"]]:
                full = self._disk.look(disks, max(r["snapshot"]["seconds"] for r in reports))
                if full and not self._stop.is_set():
                    self.no_room = full
                    self._stop.set()
            # With many collectors, merging at each of their reports would keep the launcher busy.
            if self._world == 1 or time.monotonic() >= self._shown_at + _SHOW_EVERY:
                self._show(reports)

    def _show(self, reports: list[Report]) -> None:
        self._shown_at = now = time.monotonic()
        steps = sum(s["env_steps"] for s in self._snapshots() if "earlier" not in s)
        if not steps:
            built = sum(report["built"][0] for report in reports)
            total = self._world * max(report["built"][1] for report in reports)
            total = total if self._first_envs is None else self._runner.num_envs
            doing = (
                "resetting and connecting" if built >= total else f"{built} of {total} envs built"
            )
            self._display.status(f"Starting: {doing} ({now - self._began:.0f} s)")
            self._history = deque([(now, 0)])
            return
        self._history.append((now, steps))
        while len(self._history) > 2 and now - self._history[1][0] > _RATE_WINDOW:
            self._history.popleft()
        summary, snapshots = self.view()
        self._display.status(progress_line(summary))
        if now >= self._note_at:
            self._note_at = now + timeline_pause(now - self._began)
            scalars = {k: v for k, v in summary.items() if not isinstance(v, (list, dict, str))}
            scalars.pop("across_tasks", None)
            self._write(append_json, "timeline.jsonl", {"time": time.time(), **scalars})
            if self._first_envs is None:  # a split run's summary may list thousands of envs
                self._save_at = now
            if self._tensorboard is not None:
                self._tensorboard.add(summary, snapshots)
        if now >= self._save_at:
            self._save_at = now + _SAVE_EVERY
            self._write(partial(write_json, durable=True), "summary.json", summary)

    def live_snapshots(self) -> list[dict[str, Any]]:
        return [self._reports[rank]["snapshot"] for rank in sorted(self._reports)]

    def _snapshots(self) -> list[dict[str, Any]]:
        return self.live_snapshots() + self._retired + self._previous

    def _by_env(self, key: str) -> list[Any]:
        live = [n for rank in sorted(self._reports) for n in self._reports[rank]["snapshot"][key]]
        return [*map(sum, zip_longest(live, *(s[key] for s in self._previous), fillvalue=0))]

    def view(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        with self._lock:
            snapshots = self._snapshots()
            (start, before), (end, after) = (
                (self._history or [(0.0, 0)])[0],
                (self._history or [(0.0, 0)])[-1],
            )
            return {
                "format_version": FORMAT_VERSION,
                "run_id": self._start.config["run_id"],
                "attempt": self._start.config["attempt"]
                - bool(self._start.event and not self._has_begun),
                **summarize(snapshots),
                **(self._disk.figures if self._runner.dataset is not None else {}),
                **task_table(summarize_tasks(snapshots), self._runner.env),
                **summarize_policies(snapshots),
                "current_steps_per_second": (after - before) / (end - start)
                if end > start
                else 0.0,
                "memory_bytes": sum(report["memory"] for report in self._reports.values()),
                "has_random_policy": any(x["has_random_policy"] for x in self._reports.values())
                if self._reports
                else bool(self._start.before.get("has_random_policy")),
                "steps_by_env": self._by_env("steps"),
                "seconds_by_env": self._by_env("busy"),
            }, snapshots

    def finish(self, interrupted: bool) -> dict[str, Any]:
        self._display.status("")
        summary, _ = self.view()
        reports = [self._reports[rank] for rank in sorted(self._reports)]
        reason = "interrupted" if interrupted else self.no_room or "finished"
        faults = sum(
            n for r in reports for kind, n in r["snapshot"]["faults"].items() if kind != "recycle"
        )
        if not (self.error or interrupted or summary["episodes"]) and faults >= max(
            3, 2 * len(summary["steps_by_env"])
        ):
            self.error = (
                f"No episode was finished, and envs failed {faults} times. The log has why."
            )
        if any(report.get("reason") == "server stopped" for report in reports):
            reason = "server stopped"
        summary |= {"reason": "failed" if self.error else reason, "error": self.error}
        summary |= {"run_dir": str(self._folder), "notes": self._runner._notes()}
        if any(report.get("result") is not None for report in reports):
            summary["results"] = [report.get("result") for report in reports]
        if any(report.get("evaluated") is not None for report in reports):
            table = score_table([e for report in reports for e in report.get("evaluated") or ()])
            summary["evaluation"] = table
            self._write(write_json, "evaluation.json", {"format_version": FORMAT_VERSION, **table})
        self._write(partial(write_json, durable=True), "summary.json", summary)
        return summary

    def _write(self, write: Callable[[Path, Any], None], name: str, value: Any) -> None:
        try:
            write(self._folder / name, value)
        except OSError as error:  # the collecting itself can go on
            if not self._complained:
                logger.warning(f"{self._folder / name} cannot be written: {error}. Going on.")
            self._complained = True
