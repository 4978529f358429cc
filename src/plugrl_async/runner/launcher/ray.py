"""Run a job's processes as Ray actors, and start again those that are lost."""

import copy
import queue
import sys
import threading
import time
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from plugrl_async.remote.cluster import RayCluster
from plugrl_async.runner.base import Runner
from plugrl_async.runner.collector.collector import Collector
from plugrl_async.runner.launcher.progress import Progress
from plugrl_async.runner.messages import Place, Report


class _Actor:
    def __init__(self, runner: Runner, place: Place) -> None:
        self._reports: queue.SimpleQueue[Report] = queue.SimpleQueue()
        self._stop = threading.Event()
        collector = Collector(runner, place, self._reports.put, self._stop)
        collector.forward_logs()
        threading.Thread(target=collector.run, daemon=True).start()

    def poll(self, stop: bool) -> Report:
        if stop:
            self._stop.set()
        return self._reports.get()


def launch_ray(runner: Runner, folder: Path, progress: Progress, stop: threading.Event) -> None:
    world = runner.num_procs
    with redirect_stdout(sys.stderr), RayCluster(runner.ray_address) as cluster:  # Ray prints
        ray = cluster.ray
        cores, cpus = cluster.share(world, runner.num_workers)
        if runner.dataset is not None:
            runner.dataset = runner.dataset.resolve()
        places = [Place(folder.resolve(), rank, world, cores, alone=True) for rank in range(world)]
        jobs, last = [runner] * world, dict[int, dict[str, Any]]()
        failures = [0] * world
        actors = [cluster.place(_Actor, cpus, runner, place) for place in places]
        polls = {actor.poll.remote(False): rank for rank, actor in enumerate(actors)}
        stopped_at = None
        while polls:
            for poll in ray.wait(list(polls), timeout=0.2)[0]:
                rank = polls.pop(poll)
                try:
                    report = ray.get(poll)
                except ray.exceptions.RayError as error:
                    failures[rank] += 1
                    if runner.on_error == "raise" or failures[rank] > runner.max_restarts:
                        progress.fail(rank, f"Its Ray actor was lost: {error}")
                    if stop.is_set():
                        continue
                    # The lost actor may still be running on a node that is out of reach.
                    ray.kill(actors[rank])
                    progress.lost(rank, f"Collector {rank} was lost. Starting it again.\n{error}")
                    places[rank] = replace(places[rank], life=places[rank].life + (rank in last))
                    jobs[rank] = _what_is_left(jobs[rank], last.pop(rank, None), world)
                    actors[rank] = cluster.place(_Actor, cpus, jobs[rank], places[rank])
                else:
                    last[rank] = report["snapshot"]
                    failures[rank] *= not last[rank]["episodes"]
                    progress.update(rank, report)
                if progress.done(rank):
                    ray.kill(actors[rank])
                else:
                    polls[actors[rank].poll.remote(stop.is_set())] = rank
            if stop.is_set():
                stopped_at = stopped_at or time.monotonic()
                # An actor that is still waiting for a place on the cluster will never answer a
                # stop.
                if time.monotonic() - stopped_at > 3:
                    polls = {poll: rank for poll, rank in polls.items() if rank in last}


def _what_is_left(runner: Runner, done: dict[str, Any] | None, world: int) -> Runner:
    """The same job, with its limits lowered by what a lost process had done."""
    rest = copy.copy(runner)
    if done is not None and runner.exact_episodes:  # then the limit is that of all processes
        done = done | {"episodes": world * done["saved_whole_episodes"]}
    for limit, key in (
        ("num_steps", "env_steps"),
        ("num_episodes", "episodes"),
        ("duration", "seconds"),
    ):
        if done is not None and getattr(rest, limit) is not None:
            setattr(rest, limit, max(0, getattr(rest, limit) - done[key]))
    return rest
