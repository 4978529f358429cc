"""An agent's run folder, and the values that it logs.

Under a collecting command, that is the command's folder. A server that runs alone makes its own
when the agent first needs it, and keeps a timeline there for the report.
"""

import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from loguru import logger

from plugrl_async import __version__
from plugrl_async._base.spaces import to_numpy
from plugrl_async.errors import ConfigError, NotReady
from plugrl_async.recording import run_folder
from plugrl_async.recording.files import (
    FORMAT_VERSION,
    append_json,
    as_text,
    read_lines,
    write_json,
)
from plugrl_async.recording.metrics import TensorBoard
from plugrl_async.server.options import ServerOptions
from plugrl_async.server.stats import ServerStats

MOST_NAMES, _LONGEST_NAME = 256, 200
EXACT_POINTS = 10_000  # after so many, the calls of each second become one point: their mean


class AgentRun:
    def __init__(
        self, options: ServerOptions, name: str, stats: ServerStats, given: Path | None
    ) -> None:
        """`given` is the folder of the command that has embedded this server."""
        self._options, self._name, self._stats, self._given = options, name, stats, given
        self._lock, self._stack = threading.RLock(), ExitStack()
        self._folder: Path | None = None
        self._tensorboard: TensorBoard | None = None
        self._is_closed = self._has_complained = False
        self._steps_before = 0  # that earlier attempts had learned
        self._points, self._version = 0, 0
        self._unwritten: dict[str, tuple[float, int]] = {}  # by name: a sum, and of how many
        self._began, self._timeline_at = time.monotonic(), 0.0
        if options.exp_name or options.tensorboard:
            self.folder()

    def folder(self) -> Path:
        with self._lock:
            if self._folder is None:
                if self._is_closed:
                    raise NotReady("The agent did not use a run folder while it was served.")
                self._folder = self._open()
            return self._folder

    def _open(self) -> Path:
        options = self._options
        folder = self._given or options.runs_dir / (
            options.exp_name or run_folder.new_run_name("agent")
        )
        folder = folder.absolute()
        with ExitStack() as stack, run_folder.writing(folder):
            if self._given is None:
                run_folder.claim(stack, folder, options.resume, _holds_a_run)
                config = {"format_version": FORMAT_VERSION, "version": __version__}
                config |= {"exp_name": folder.name, "agent": self._name, "options": asdict(options)}
                write_json(folder / run_folder.SERVER_CONFIG, config, durable=True)
                logger.info(f"Run folder: {folder}")
            folder.mkdir(parents=True, exist_ok=True)
            if options.tensorboard:
                events = TensorBoard(folder / "tensorboard" / "agent")
                self._tensorboard = stack.enter_context(closing(events))
            for line in read_lines(folder / run_folder.AGENT_VALUES):
                self._steps_before = line["steps"]
            self._stack = stack.pop_all()
        return folder

    def log(self, values: Mapping[str, Any], version: int) -> None:
        numbers = _numbers_in(values)
        with self._lock:
            if self._is_closed:
                return
            if len(logged := self._stats.logged | numbers) > MOST_NAMES:
                raise ConfigError(
                    f"log() has had more than {MOST_NAMES} names. A name is a whole curve, so "
                    "leave the step's number out of it."
                )
            self.folder()
            self._stats.logged, self._version = logged, version
            for name, number in numbers.items():
                total, count = self._unwritten.get(name, (0.0, 0))
                self._unwritten[name] = total + number, count + 1
            if self._points < EXACT_POINTS:
                self._write_point()

    def each_second(self) -> None:
        with self._lock:
            self._write_point()
            if self._folder and not self._given and (now := time.monotonic()) >= self._timeline_at:
                self._timeline_at = now + run_folder.timeline_pause(now - self._began) - 0.5
                figures = {k: v for k, v in self._stats.summary().items() if type(v) is not dict}
                self._append(run_folder.SERVER_TIMELINE, figures)

    def _write_point(self) -> None:
        if not self._unwritten:
            return
        means = {name: total / count for name, (total, count) in self._unwritten.items()}
        steps = self._steps_before + self._stats.learned
        self._unwritten, self._points = {}, self._points + 1
        line = {"steps": steps, "version": self._version, "values": means}
        self._append(run_folder.AGENT_VALUES, line)
        if self._tensorboard is not None:
            self._tensorboard.add_values("agent", means, steps)

    def _append(self, name: str, line: dict[str, Any]) -> None:
        try:
            append_json(self.folder() / name, {"time": time.time(), **line})
        except OSError as error:  # the training itself can go on
            if not self._has_complained:
                logger.warning(f"{self.folder() / name} cannot be written: {error}. Going on.")
            self._has_complained = True

    def close(self) -> None:
        with self._lock, self._stack:
            self._timeline_at = 0.0
            self.each_second()
            self._is_closed, self._tensorboard = True, None


def _holds_a_run(folder: Path) -> bool:
    """A server that has failed before anything was saved or served has left nothing to keep."""
    leftovers = "logs", "tensorboard", run_folder.SERVER_CONFIG, run_folder.SERVER_TIMELINE
    timeline = read_lines(folder / run_folder.SERVER_TIMELINE)
    return any(x.name not in leftovers for x in folder.iterdir()) or any(
        line["rows"] for line in timeline
    )


def _numbers_in(values: Mapping[str, Any]) -> dict[str, float]:
    if not isinstance(values, Mapping):
        raise ConfigError(f'log() takes a dict, such as {{"loss": 0.3}}, not {values!r:.200}.')
    numbers = {}
    for name, value in values.items():
        if not (isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME):
            raise ConfigError(f"log() needs names of 1 to {_LONGEST_NAME} characters: {name!r}.")
        array = None
        with suppress(TypeError, ValueError, RuntimeError):
            array = to_numpy(value)
        if array is None or array.size != 1 or array.dtype.kind not in "biuf":
            raise ConfigError(
                f"log() needs one number for {name!r}, such as a mean, not {value!r:.200}."
            )
        numbers[as_text(name)] = float(array.item())
    return numbers
