"""Run a job as the ranks of an MPI job.

Ranks exchange JSON by polling: MPI's blocking calls spin, and would take cores from the envs.
"""

import json
import os
import sys
import threading
import time
from typing import Any

from plugrl_async._base.loading import require
from plugrl_async.runner.base import Runner
from plugrl_async.runner.launcher.ranks import Ranks, bound_cores
from plugrl_async.runner.launcher.splitting import cores_of

_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_AGREED = 1 << 16  # bytes


def is_under_mpirun() -> bool:
    return any(os.environ.get(name, "1") != "1" for name in _SIZE_VARIABLES)


def abort_if_joined() -> None:
    """After a failure: end the other ranks too, which would otherwise wait for this one."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and mpi.Is_initialized() and mpi.COMM_WORLD.size > 1:
        sys.stderr.flush()
        mpi.COMM_WORLD.Abort(1)


class MPIRanks(Ranks):
    def __init__(self, runner: Runner) -> None:
        require("mpi", "mpi4py")
        from mpi4py import MPI

        self._mpi, self._comm = MPI, MPI.COMM_WORLD.Dup()
        self.rank, self.size = self._comm.rank, self._comm.size
        self.check_processes(runner)
        self._lock = threading.Lock()
        # Ranks that mpirun has bound to the same cores share them; others have theirs alone.
        node = self._comm.Split_type(MPI.COMM_TYPE_SHARED)
        digest = hash(tuple(bound_cores())).to_bytes(8, signed=True)
        digests = bytearray(8 * node.size)
        node.Allgather(digest, digests)
        sharing = [k for k in range(node.size) if digests[8 * k : 8 * k + 8] == digest]
        self._cores = cores_of(sharing.index(node.rank), len(sharing))

    def agree(self, value: Any) -> Any:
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
