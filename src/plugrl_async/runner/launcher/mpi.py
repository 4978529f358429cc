"""Run a job as the ranks of an MPI job. Rank 0 is also the launcher.

Ranks exchange JSON by polling: MPI's blocking calls spin, and would take cores from the envs.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

from plugrl_async._base.loading import require
from plugrl_async.errors import ConfigError
from plugrl_async.runner.base import Runner
from plugrl_async.runner.collector.collector import Collector
from plugrl_async.runner.launcher.progress import Progress
from plugrl_async.runner.launcher.splitting import cores_of
from plugrl_async.runner.messages import Place, Report

_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_POLL = 0.05
_AGREED = 1 << 16  # bytes


def join_mpi(runner: Runner) -> "World | None":
    under_mpirun = any(os.environ.get(name, "1") != "1" for name in _SIZE_VARIABLES)
    if runner.launcher != "mpi" and not (runner.launcher == "auto" and under_mpirun):
        return None
    require("mpi", "mpi4py")
    world = World()
    if runner.num_procs not in (1, world.size):
        raise ConfigError(f"Under MPI the {world.size} ranks are the processes. Drop --num-procs.")
    return world


def abort_if_joined() -> None:
    """After a failure: end the other ranks too, which would otherwise wait for this one."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and mpi.Is_initialized() and mpi.COMM_WORLD.size > 1:
        sys.stderr.flush()
        mpi.COMM_WORLD.Abort(1)


class World:
    def __init__(self) -> None:
        from mpi4py import MPI

        self._mpi, self._comm = MPI, MPI.COMM_WORLD.Dup()
        self.rank, self.size = self._comm.rank, self._comm.size
        self._lock = threading.Lock()
        # Ranks that mpirun has bound to the same cores share them; others have theirs alone.
        node = self._comm.Split_type(MPI.COMM_TYPE_SHARED)
        mine = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        digest, digests = hash(tuple(mine)).to_bytes(8, signed=True), bytearray(8 * node.size)
        node.Allgather(digest, digests)
        sharing = [k for k in range(node.size) if digests[8 * k : 8 * k + 8] == digest]
        self._cores = cores_of(sharing.index(node.rank), len(sharing))

    def agree(self, value: Any) -> Any:
        """Rank 0's value, which is a little JSON data."""
        buffer = bytearray(json.dumps(value).encode()[:_AGREED].ljust(_AGREED))
        self._comm.Bcast(buffer)
        return json.loads(buffer)

    def _send(self, rank: int, message: Any) -> None:
        data = json.dumps(message).encode()
        with self._lock:
            request = self._comm.Isend(data, rank)
        while True:
            with self._lock:
                if request.Test():
                    return
            time.sleep(0.005)

    def _receive(self) -> tuple[int, Any] | None:
        status = self._mpi.Status()
        with self._lock:
            # MPI may use a first probe only to take a message in, and report it at the second.
            if not (self._comm.Iprobe(status=status) or self._comm.Iprobe(status=status)):
                return None
            data = bytearray(status.Get_count())
            self._comm.Recv(data, status.source)
        return status.source, json.loads(data)

    def _place(self, folder: Path) -> Place:
        return Place(folder, self.rank, self.size, self._cores, alone=True)

    def follow(self, runner: Runner, folder: Path, stop: threading.Event) -> None:
        told = False

        def publish(report: Report) -> None:
            nonlocal told
            self._send(0, report)
            if self._receive() is not None:
                told = True
                stop.set()

        collector = Collector(runner, self._place(folder), publish, stop)
        collector.forward_logs()
        collector.run()
        while not told and self._receive() is None:  # rank 0 tells everyone once
            time.sleep(_POLL)

    def lead(self, runner: Runner, folder: Path, progress: Progress, stop: threading.Event) -> None:
        def listen() -> None:
            untold = list(range(1, self.size))
            while untold or not (progress.error or all(map(progress.done, range(self.size)))):
                while stop.is_set() and untold:
                    self._send(untold.pop(), "stop")
                if received := self._receive():
                    progress.update(*received)
                else:
                    time.sleep(_POLL)
            deadline = time.monotonic() + 15  # after a failure, time for the others to flush
            while time.monotonic() < deadline and not all(map(progress.done, range(self.size))):
                if received := self._receive():
                    progress.update(*received)
                time.sleep(_POLL)

        listener = threading.Thread(target=listen, daemon=True)
        listener.start()
        Collector(
            runner, self._place(folder), lambda report: progress.update(0, report), stop
        ).run()
        while listener.is_alive():
            listener.join(0.2)
