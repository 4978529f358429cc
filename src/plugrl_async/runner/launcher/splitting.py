"""Split a run with many workers into several collectors, which its user need not know of.

A collector and its server each spend time on every message and on every row. Beyond some number of
workers they would be the slowest part, and further cores would idle.
"""

import copy
import math
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

from loguru import logger

from plugrl_async._base.system import process_age, usable_cores
from plugrl_async.datasets.folder import format_for
from plugrl_async.runner import factories
from plugrl_async.runner.base import Runner
from plugrl_async.runner.jobs import Collect
from plugrl_async.runner.messages import Part, Place, share_of
from plugrl_async.vector.shared.rows import skip_count

_WORKERS_EACH = 4
_WORKERS_EACH_WITH_MORE_WORK = 3  # where rows are also stored, or go through a saved model
_FEWEST_ENVS = 16  # of a collector. With fewer, nearly all of its time is per message


class Job(NamedTuple):
    """What one collector is told."""

    runner: Runner  # with its own share of the envs, the workers and the limits
    place: Place


class Split(NamedTuple):
    workers: list[int]  # of each collector
    spans: list[tuple[int, int]]  # where its envs start and stop
    copies_policy: bool  # each collector starts a server of its own


def plan_split(runner: Runner) -> Split | None:
    """None if the run has just the processes that its user has asked for."""
    if not isinstance(runner, Collect) or runner.num_procs > 1:
        return None
    if (count := _collectors_for(runner)) == 1:
        return None
    workers, total = _workers_of(runner), runner.num_envs
    shares = [share_of(workers, k, count) for k in range(count)]
    # In proportion to their workers, so that every worker has about as many envs.
    spans = [*pairwise(total * end // workers for end in accumulate(shares, initial=0))]
    if min(stop - start for start, stop in spans) < _fewest_envs(runner):
        spans = [*pairwise(total * k // count for k in range(count + 1))]
    split = Split(shares, spans, runner.has_no_shared_state())
    server = "each with a copy of the policy" if split.copies_policy else "which share one server"
    logger.info(f"{workers} workers run under {count} collectors, {server}.")
    return split


def local_jobs(runner: Runner, folder: Path, split: Split | None) -> list[Job]:
    """The collectors of a run on this machine."""
    if split is not None:
        return [_part_of(runner, folder, split, k) for k in range(len(split.spans))]
    if (world := runner.num_procs) > 1:
        return [Job(runner, Place(folder, k, world, cores_of(k, world))) for k in range(world)]
    return [Job(runner, Place(folder))]


def cores_of(rank: int, ranks: int) -> int:
    return max(1, share_of(usable_cores(), rank, ranks))


def _workers_of(runner: Runner) -> int:
    """A family may ask for more workers than cores. Those then only wait, or are slow."""
    suited = factories.engine_arguments(runner)["num_workers"] or math.inf
    return int(min(runner.num_workers or min(suited, usable_cores()), runner.num_envs))


def _collectors_for(runner: Collect) -> int:
    workers = _workers_of(runner)
    has_more_work = runner.dataset is not None or runner.model_file() is not None
    wanted = math.ceil(workers / (_WORKERS_EACH_WITH_MORE_WORK if has_more_work else _WORKERS_EACH))
    limits = [limit for limit in (runner.num_steps, runner.num_episodes) if limit is not None]
    count = min(wanted, runner.num_envs // _fewest_envs(runner), *limits)
    if count < 2 or runner.backend != "process" or runner._has_fixed_seeds():
        return 1
    if obstacle := _obstacle(runner):
        logger.info(
            f"One collector drives all {workers} workers, because {obstacle}. If it cannot keep "
            "up, divide the envs with --num-procs."
        )
        return 1
    return count


def _fewest_envs(runner: Collect) -> int:
    """Each of a collector's groups must still be able to skip an env, and to fill a batch."""
    group = runner.min_batch
    if runner.skip != "auto" and skip_count(runner.skip, runner.num_envs // runner.pipeline):
        group = max(group, math.ceil(1 / runner.skip))
    return max(_FEWEST_ENVS, group * runner.pipeline)


def _obstacle(runner: Collect) -> str | None:
    if not runner._embedded:  # noqa: SLF001
        return "a server that is named may count its connections, as a lockstep server does"
    if runner.has_functions():
        return "a --policy or --hook function would see the same env ids from every collector"
    if runner.dataset is not None and format_for(runner.dataset, runner.dataset_format) == "minari":
        return "a dataset in the minari format has one writer"
    if runner.recorder.episode_freq:
        return "the recorder samples from the episodes of all envs"
    return None


def _part_of(runner: Runner, folder: Path, split: Split, k: int) -> Job:
    (start, stop), job = split.spans[k], copy.copy(runner)
    job.num_envs = stop - start
    if runner.num_workers is not None:  # else the rule for sharing a process must still decide
        job.num_workers = split.workers[k]
    job.num_steps = _share(runner.num_steps, split.spans, k)
    job.num_episodes = _share(runner.num_episodes, split.spans, k)
    if runner.runner.seed is not None:
        job.runner = replace(runner.runner, seed=runner.runner.seed + start)
    window = math.ceil(runner.recorder.metric_window / len(split.spans))
    job.recorder = replace(runner.recorder, metric_window=window)
    part = Part(start, runner.num_envs, process_age())
    return Job(job, Place(folder, cores=split.workers[k], alone=split.copies_policy, part=part))


def _share(limit: int | None, spans: list[tuple[int, int]], k: int) -> int | None:
    """At least 1, and else in proportion to its envs, so that all collectors end together."""
    if limit is None:
        return None
    (start, stop), total, rest = spans[k], spans[-1][1], limit - len(spans)
    return 1 + rest * stop // total - rest * start // total
