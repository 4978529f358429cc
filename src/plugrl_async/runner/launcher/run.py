"""Run a `Runner` from start to summary."""

import json
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from loguru import logger

from plugrl_async._base.limits import check_fits
from plugrl_async._base.logs import log_to_stderr
from plugrl_async._base.signals import stopping_on_signals
from plugrl_async._base.streams import forgive_streams
from plugrl_async.errors import PlugRLAsyncError, ServerError
from plugrl_async.recording.files import plain, write_json
from plugrl_async.recording.run_folder import claim, new_run_name, writing
from plugrl_async.runner.base import Runner
from plugrl_async.runner.launcher.display import Display, summary_text
from plugrl_async.runner.launcher.local import launch_local
from plugrl_async.runner.launcher.mpi import MPIRanks, is_under_mpirun
from plugrl_async.runner.launcher.previous_attempts import holds_a_run
from plugrl_async.runner.launcher.progress import Progress
from plugrl_async.runner.launcher.ranks import Ranks
from plugrl_async.runner.launcher.slurm import SlurmTasks, is_under_srun
from plugrl_async.runner.launcher.splitting import local_jobs, plan_split
from plugrl_async.runner.launcher.start import plan_start, with_orders
from plugrl_async.runner.messages import Place
from plugrl_async.runner.process_files import write_process_files
from plugrl_async.runner.scores import format_scores
from plugrl_async.vector.shared.rows import skip_count


def execute(runner: Runner, family: str) -> None:
    """Raises `PlugRLAsyncError` if the run failed."""
    forgive_streams()
    with ExitStack() as stack:
        if (ranks := _join_ranks(runner)) is not None:
            stack.callback(ranks.close)
        _execute(runner, family, ranks)


def _join_ranks(runner: Runner) -> Ranks | None:
    """None unless Slurm or MPI has started this process as one of a job's."""
    if runner.launcher == "slurm" or (runner.launcher == "auto" and is_under_srun()):
        return SlurmTasks(runner)
    if runner.launcher == "mpi" or (runner.launcher == "auto" and is_under_mpirun()):
        return MPIRanks(runner)
    return None


def _execute(runner: Runner, family: str, ranks: Ranks | None) -> None:
    if ranks is None and runner.launcher != "ray" and runner.num_procs > 1:
        workers = min(runner.num_workers or 1, runner.num_envs) * (runner.backend == "process")
        check_fits(runner.num_envs, workers, runner.num_procs)
    stop, interrupted = threading.Event(), threading.Event()
    name = runner.exp_name or new_run_name(f"{family}-nenv{runner.num_envs}")
    folder = runner.runs_dir / (name if ranks is None else ranks.agree(name))
    with ExitStack() as stack:
        display = stack.enter_context(closing(Display()))
        log_to_stderr(display.write)
        stack.enter_context(stopping_on_signals(display.write, stop, interrupted))
        if ranks is not None and ranks.rank:
            if orders := ranks.agree(None):
                ranks.follow(with_orders(runner, orders), folder, stop)
            return
        _open_folder(stack, runner, folder)
        world = ranks.size if ranks else runner.num_procs
        with writing(folder):
            start = plan_start(runner, family, folder, world)
        progress = Progress(runner, folder, world, display, stop, start)
        orders = None if start.is_done or progress.no_room else start.orders()
        if orders is not None or not start.config["attempt"]:
            with writing(folder):
                write_json(folder / "client_config.json", start.config, durable=True)
        if ranks is not None:
            ranks.agree(orders)
        if orders is None:
            logger.info("There is nothing left to do.")
        else:
            progress.begin(stack)
            _launch(with_orders(runner, orders), folder, progress, stop, ranks)
        summary = progress.finish(interrupted.is_set())
        _announce(summary, display, runner.json)
    if progress.error:
        raise PlugRLAsyncError(progress.error)


def _launch(
    runner: Runner, folder: Path, progress: Progress, stop: threading.Event, ranks: Ranks | None
) -> None:
    if ranks is not None:
        ranks.lead(runner, folder, progress, stop)
    elif runner.launcher == "ray":
        from plugrl_async.runner.launcher.ray import launch_ray

        launch_ray(runner, folder, progress, stop)
    else:
        _launch_here(runner, folder, progress, stop)


def _launch_here(runner: Runner, folder: Path, progress: Progress, stop: threading.Event) -> None:
    try:
        with ExitStack() as stack:
            split = plan_split(runner)
            has_copies = split is not None and split.copies_policy
            check = (lambda: None) if has_copies else runner._services(stack, folder)
            jobs = local_jobs(runner, folder, split)  # only now does the runner know its server
            if split is not None:
                progress.split_at([job.place.first_env for job in jobs])
                stack.enter_context(_process_files(runner, folder, progress))
            launch_local(jobs, progress, stop, check)
    except ServerError as error:
        # An embedded agent has failed as it stopped. The run's summary must still be written.
        progress.error = progress.error or str(error)


@contextmanager
def _process_files(runner: Runner, folder: Path, progress: Progress) -> Iterator[None]:
    """A run that is split has those of one process."""
    write = partial(write_process_files, runner, Place(folder), runner.runner.seed)
    write([])
    yield
    write(progress.live_snapshots())


def _open_folder(stack: ExitStack, runner: Runner, folder: Path) -> None:
    claim(stack, folder, runner._resumes(), holds_a_run)
    with writing(folder):
        # loguru fills {time} into a path, so braces in a name must be doubled.
        path = str(folder / "logs" / "client.log").replace("{", "{{").replace("}", "}}")
        text: Any = {"encoding": "utf-8", "errors": "backslashreplace"}
        sink = logger.add(
            path, rotation="10 MB", retention=5, level="DEBUG", diagnose=False, **text
        )
    stack.callback(_remove_sink, sink)
    logger.info(f"Run folder: {folder}")
    for note in runner._notes():
        logger.info(note)
    if runner.skip and not skip_count(runner.skip, runner.num_envs):
        logger.warning(
            f"--skip {runner.skip:g} of {runner.num_envs} envs rounds down to no env, so nothing "
            "is skipped. Raise --skip or --num-envs."
        )


def _remove_sink(sink: int) -> None:
    with suppress(OSError):  # its last lines, on a full disk
        logger.remove(sink)


def _announce(summary: dict[str, Any], display: Display, as_json: bool) -> None:
    text = summary_text(summary)
    logger.debug(f"Summary:\n{text}\n{summary['error'] or ''}")
    if summary["env_steps"] or not summary["error"]:
        display.write(f"\n{text}\n")
    if "evaluation" in summary and not summary["error"] and as_json:
        display.write(format_scores(summary["evaluation"]) + "\n")
    display.flush()
    if "evaluation" in summary and not summary["error"] and not as_json:
        print(format_scores(summary["evaluation"]))
    if as_json:
        print(json.dumps(plain(summary)), flush=True)
