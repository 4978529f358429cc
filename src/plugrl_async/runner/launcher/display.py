"""Progress on stderr: one live line on a terminal, plain lines now and then elsewhere."""

import shlex
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from plugrl_async._base.logs import progress_pause
from plugrl_async.recording.tables import describe_across, task_rows
from plugrl_async.runner.launcher.disk import span
from plugrl_async.runner.scores import align

if TYPE_CHECKING:
    from rich.live import Live

_MOST_WAITING = 2000  # texts


class Display:
    """It prints on a thread of its own, so that a reader of stderr that stalls stops no run."""

    def __init__(self) -> None:
        self._line = _live_line()
        self._waiting: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()  # signal handlers put
        self._closed = False
        self._began = time.monotonic()
        self._due = self._began + 1.0
        threading.Thread(target=self._work, daemon=True).start()

    def write(self, text: str) -> None:
        """Print above the live line."""
        if self._closed:
            print(text, end="", file=sys.stderr)
        elif self._line is None:
            self._later(partial(print, text, end="", file=sys.stderr, flush=True))
        else:
            self._later(partial(self._line.console.out, text, end="", highlight=False))

    def status(self, line: str) -> None:
        now = time.monotonic()
        if self._line is not None:
            from rich.text import Text

            shown = Text(line, no_wrap=True, overflow="crop")
            self._later(partial(self._line.update, shown, refresh=True))
        elif line and now >= self._due:
            self._due = now + progress_pause(now - self._began)
            self.write(f"{time.strftime('%H:%M:%S')} {line}\n")

    def flush(self) -> None:
        printed = threading.Event()
        self._waiting.put(printed.set)
        printed.wait(2.0)

    def close(self) -> None:
        if self._line is not None:
            self._waiting.put(self._line.stop)
        self.flush()
        self._closed = True
        self._waiting.put(None)

    def _later(self, work: Callable[[], Any]) -> None:
        if self._waiting.qsize() < _MOST_WAITING:
            self._waiting.put(work)

    def _work(self) -> None:
        for work in iter(self._waiting.get, None):
            with suppress(OSError, ValueError):
                work()


def _live_line() -> "Live | None":
    """None unless stderr is a terminal that can rewrite a line."""
    if not sys.stderr.isatty():
        return None
    from rich.console import Console
    from rich.live import Live

    if (console := Console(stderr=True)).is_dumb_terminal:
        return None
    line = Live(
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    line.start()
    console.show_cursor()  # or it would stay hidden after a kill, and during Ctrl-Z
    return line


def _return(value: float | None) -> str:
    return "-" if value is None else f"{value:,.1f}"


def progress_line(summary: Mapping[str, Any]) -> str:
    line = (
        f"{summary['current_steps_per_second']:,.0f} steps/s | {summary['episodes']:,} episodes | "
        f"return {_return(summary['recent_return'])} | skipped {summary['skipped_share']:.0%} | "
        f"bottleneck: {summary['bottleneck']} | {summary['env_steps']:,} steps"
    )
    for key, label in (
        ("saved_episodes", "saved"),
        ("restarts", "restarts"),
        ("reconnects", "reconnects"),
    ):
        if summary[key]:
            line += f" | {summary[key]:,} {label}"
    if summary.get("disk_full_seconds") is not None:
        line += f" | disk full in {span(summary['disk_full_seconds'])}"
    return line


def summary_text(summary: Mapping[str, Any]) -> str:
    scored, episodes = summary["scored_episodes"], summary["episodes"]
    rows = {
        "Ended": f"{summary['reason']}, after {timedelta(seconds=round(summary['seconds']))} "
        f"(and {summary['startup_seconds']:.1f} s to start)",
        "Env steps": f"{summary['env_steps']:,} ({summary['steps_per_second']:,.0f} per second)",
        "Episodes": f"{episodes:,}",
        "Return": f"{_return(summary['recent_return'])} recently. The mean is "
        + _return(summary["mean_return"])
        + (f" over {scored:,} whole games" if scored != episodes else "")
        + (" for all agents of a game together" if "policies" in summary else ""),
        "Skipped": f"{summary['skipped_share']:.1%} of rows",
        "Bottleneck": summary["bottleneck"],
    }
    if summary["restarts"] or summary["reconnects"]:
        rows["Faults"] = f"{summary['restarts']} restarts, {summary['reconnects']} reconnects"
    if summary["possibly_lost_steps"]:
        rows["Unconfirmed"] = f"{summary['possibly_lost_steps']:,} steps may not have been learned"
    if summary["saved_episodes"]:
        rows["Saved"] = f"{summary['saved_episodes']:,} episodes, {summary['saved_steps']:,} steps"
        if "dataset_bytes" in summary:  # a resumed run may have stored only in earlier attempts
            from rich import filesize

            rows["Saved"] += f". The dataset has {filesize.decimal(summary['dataset_bytes'])}"
    if summary["unsaved_steps"]:
        rows["Not saved"] = f"{summary['unsaved_steps']:,} steps"
    rows["Run folder"] = summary["run_dir"]
    folder = Path(summary["run_dir"])
    folder = folder.absolute() if str(folder).startswith("-") else folder  # or it would be a flag
    rows["Report"] = f"plugrl-async report {shlex.quote(str(folder))} --open"
    lines = [*(f"{label:<12}{text}" for label, text in rows.items()), *summary["notes"]]
    if tasks := task_rows(summary):
        lines += ["", align(tasks), describe_across(summary)]
    return "\n".join(lines).rstrip()
