"""Run a `Runner` from start to summary."""

import json
import os
import secrets
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from loguru import logger

from plugrl_async import __version__
from plugrl_async._base.logs import log_to_stderr
from plugrl_async.errors import PlugRLAsyncError, StorageError
from plugrl_async.recording.files import FORMAT_VERSION, plain, write_json
from plugrl_async.runner.base import Runner
from plugrl_async.runner.launcher.display import Display, summary_text
from plugrl_async.runner.launcher.local import launch_local
from plugrl_async.runner.launcher.mpi import join_mpi
from plugrl_async.runner.launcher.progress import Progress
from plugrl_async.runner.scores import format_scores
from plugrl_async.vector.shared.rows import skip_count


def execute(runner: Runner, family: str) -> None:
    """Raises `PlugRLAsyncError` if the run failed."""
    mpi = join_mpi(runner)
    stop, interrupted = threading.Event(), threading.Event()
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
    name = runner.exp_name or f"{family}-nenv{runner.num_envs}-{stamp}"
    folder = runner.runs_dir / (name if mpi is None else mpi.agree(name))
    display = Display()
    log_to_stderr(display.write)
    with ExitStack() as stack:
        stack.enter_context(stopping_on_signals(stop, interrupted))
        if mpi is not None and mpi.rank:
            mpi.follow(runner, folder, stop)
            return
        _open_folder(stack, runner, family, folder)
        progress = Progress(runner, folder, mpi.size if mpi else runner.num_procs, display, stop)
        progress.serve_metrics(stack)
        if mpi is not None:
            mpi.lead(runner, folder, progress, stop)
        elif runner.launcher == "ray":
            from plugrl_async.runner.launcher.ray import launch_ray

            launch_ray(runner, folder, progress, stop)
        else:
            with ExitStack() as services:
                launch_local(runner, folder, progress, stop, runner._services(services))
        summary = progress.finish(interrupted.is_set())
        _announce(summary, display, runner.json)
    if progress.error:
        raise PlugRLAsyncError(progress.error)


def _open_folder(stack: ExitStack, runner: Runner, family: str, folder: Path) -> None:
    config = {"format_version": FORMAT_VERSION, "version": __version__, "family": family}
    config |= {"exp_name": folder.name, "options": asdict(runner)}
    try:
        write_json(folder / "client_config.json", config)
        # loguru fills {time} into a path, so braces in a name must be doubled.
        path = str(folder / "logs" / "client.log").replace("{", "{{").replace("}", "}}")
        sink = logger.add(
            path, rotation="10 MB", retention=5, level="DEBUG", diagnose=False, encoding="utf-8"
        )
    except OSError as error:
        raise StorageError(
            f"{folder} cannot be written: {error}. Pass another --runs-dir."
        ) from None
    stack.callback(logger.remove, sink)
    logger.info(f"Run folder: {folder}")
    for note in runner._notes():
        logger.info(note)
    if runner.skip and not skip_count(runner.skip, runner.num_envs):
        logger.warning(
            f"--skip {runner.skip:g} of {runner.num_envs} envs rounds down to no env, so nothing "
            "is skipped. Raise --skip or --num-envs."
        )


def _announce(summary: dict[str, Any], display: Display, as_json: bool) -> None:
    text = summary_text(summary)
    logger.debug(f"Summary:\n{text}\n{summary['error'] or ''}")
    if summary["env_steps"] or not summary["error"]:
        display.write(f"\n{text}\n")
    if "evaluation" in summary and not summary["error"]:
        print(format_scores(summary["evaluation"]), file=sys.stderr if as_json else sys.stdout)
    if as_json:
        print(json.dumps(plain(summary)), flush=True)


@contextmanager
def stopping_on_signals(*events: threading.Event) -> Iterator[None]:
    """The first SIGINT or SIGTERM sets the events. Then a Ctrl-C exits at once."""

    def handle(number: int, _: Any) -> None:
        if events[-1].is_set() and number == signal.SIGINT:
            os._exit(130)  # every helper ends when its lifeline closes
        for event in events:
            event.set()
        os.write(2, b"\nStopping. Ctrl-C again exits at once.\n")

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
