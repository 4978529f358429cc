"""Run a job as the tasks of one `srun`, without MPI.

Slurm tells each task its rank. The tasks exchange their messages as files in the folder of runs,
which they must share in any case. So no port is opened.
"""

import hashlib
import itertools
import json
import os
import shutil
import socket
import sys
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from plugrl_async.errors import ConfigError, PlugRLAsyncError
from plugrl_async.recording.files import replace_text
from plugrl_async.recording.run_folder import writing
from plugrl_async.runner.base import Runner
from plugrl_async.runner.launcher.progress import Progress
from plugrl_async.runner.launcher.ranks import Ranks, bound_cores
from plugrl_async.runner.launcher.splitting import cores_of

_TASKS = "SLURM_STEP_NUM_TASKS"  # a batch script that has not called srun lacks it
_STEP = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
PATIENCE = 300.0  # seconds of silence. A network file system may show a new file a minute late
_MESSAGES, _PING = "[0-9]*.json", "ping"
_OR_APART = "To make each task a run of its own, pass --launcher local and different seeds."


def is_under_srun() -> bool:
    """Not so in the shell of `srun --pty`, nor under an `mpirun` that Slurm has only placed."""
    tasks = os.environ.get(_TASKS, "1")
    is_mpis = "OMPI_COMM_WORLD_SIZE" in os.environ or os.environ.get("PMI_SIZE", tasks) != tasks
    return tasks != "1" and "SLURM_PTY_PORT" not in os.environ and not is_mpis


class SlurmTasks(Ranks):
    """Waits are counted in pauses and not by the clock, because Slurm may suspend a whole job."""

    _poll = 0.2

    def __init__(self, runner: Runner) -> None:
        try:
            self.rank, self.size = int(os.environ["SLURM_PROCID"]), int(os.environ[_TASKS])
        except (KeyError, ValueError):
            raise ConfigError("--launcher slurm needs a command that srun has started.") from None
        self.check_processes(runner)
        # The tasks of one step may run several commands in turn, or each a different one.
        command = hashlib.sha256(json.dumps(sys.argv[1:]).encode()).hexdigest()[:12]
        step = "-".join(os.environ.get(name, "0") for name in _STEP)
        self._folder = runner.runs_dir.absolute() / f".slurm-{step}-{command}"
        self._numbers, self._arrived = itertools.count(), deque[Path]()
        self._watched: Path | None = None  # a message that task 0 should read
        self._silent_pauses = [0] * self.size
        with writing(self._folder):
            self._inbox_of(0).mkdir(parents=True, exist_ok=True)
            self._inbox_of(self.rank).mkdir(exist_ok=True)
            try:
                self._cores = self._meet()
            except BaseException:
                self.close()
                raise

    def _meet(self) -> int:
        """Returns this task's cores. Tasks that are bound to the same ones divide them."""
        places = {self.rank: [socket.gethostname(), bound_cores()]}
        if self.rank:
            self._send(0, places[self.rank])
            return cores_of(*self._wait_for_message()[1])
        while len(places) < self.size:
            places.update([self._wait_for_message()])
        shares = {}
        for rank, place in places.items():
            sharing = sorted(other for other in places if places[other] == place)
            shares[rank] = sharing.index(rank), len(sharing)
            if rank:
                self._send(rank, shares[rank])
        return cores_of(*shares[0])

    def agree(self, value: Any) -> Any:
        if self.rank:
            return self._wait_for_message()[1]
        for rank in range(1, self.size):
            self._send(rank, value)
        return value

    def _wait_for_message(self) -> tuple[int, Any]:
        for _ in range(int(PATIENCE / self._poll)):
            if received := self._receive():
                return received
            time.sleep(self._poll)
        raise ConfigError(
            f"Task {self.rank} of {self.size} has waited {PATIENCE:g} s for the others. All must "
            f"run the same command, and see the same {self._folder.parent}. {_OR_APART}"
        )

    def _inbox_of(self, rank: int) -> Path:
        return self._folder / str(rank)

    def _send(self, rank: int, message: Any) -> None:
        self._send_to(self._inbox_of(rank), message)

    def _send_to(self, inbox: Path, message: Any) -> Path:
        path = inbox / f"{next(self._numbers):012d}-{self.rank}.json"
        with suppress(FileNotFoundError):  # its receiver has ended
            replace_text(path, json.dumps(message))
        return path

    def _receive(self) -> tuple[int, Any] | None:
        if not self._arrived:
            self._arrived += sorted(self._inbox_of(self.rank).glob(_MESSAGES))
        while self._arrived:
            path = self._arrived.popleft()
            sender, message = int(path.stem.partition("-")[2]), json.loads(path.read_bytes())
            path.unlink()
            self._silent_pauses[sender] = 0
            if message != _PING:
                return sender, message
        if self.rank and self._has_first_task_ended():
            raise PlugRLAsyncError(f"Task {self.rank} ends, because task 0 has. Its log says why.")
        return None

    def _has_first_task_ended(self) -> bool:
        """It removes its inbox as it ends. If it was killed, our messages stay there unread."""
        if not (inbox := self._inbox_of(0)).exists():
            return not any(self._inbox_of(self.rank).glob(_MESSAGES))  # it may just have written
        if self._watched is None or not self._watched.exists():
            self._silent_pauses[0] = 0
            self._watched = self._send_to(inbox, _PING)
        self._silent_pauses[0] += 1
        return self._silent_pauses[0] * self._poll > PATIENCE

    def _notice_lost_ranks(self, progress: Progress) -> None:
        for rank in range(1, self.size):
            self._silent_pauses[rank] += not progress.done(rank)
            if self._silent_pauses[rank] * self._poll >= PATIENCE:
                progress.give_up_on(
                    rank, f"It has been silent for {PATIENCE:g} s, and may be dead."
                )

    def close(self) -> None:
        shutil.rmtree(self._inbox_of(self.rank), ignore_errors=True)
        with suppress(OSError):  # the last to end succeeds
            self._folder.rmdir()
