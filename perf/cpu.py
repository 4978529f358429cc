"""The CPU time of a process and its descendants, by what each does. For Linux."""

import os
import time
from collections import Counter
from contextlib import suppress

import psutil


def cpu_seconds(pid):
    return time.clock_gettime(~pid << 3 | 2)  # the process's CPU clock


class CpuMeter:
    """Counts from its creation. A peer's child processes all count as workers."""

    def __init__(self, pid=None):
        top = psutil.Process(pid)
        below = [process.pid for process in top.children(recursive=True)]
        ours = [pid for pid in below if os.sched_getscheduler(pid) == os.SCHED_BATCH]
        self.roles = {top.pid: "parent"}
        self.roles |= {pid: "workers" if pid in ours or not ours else "server" for pid in below}
        self.restart()

    def restart(self):
        self.began = self._read()

    def _read(self):
        seconds = Counter()
        for pid, role in self.roles.items():
            with suppress(OSError):
                seconds[role] += cpu_seconds(pid)
        return seconds

    def figures(self, rows, calls=None):
        """Microseconds per row, and per call, of each role and of all together."""
        used = {role: seconds - self.began[role] for role, seconds in self._read().items()}
        used["all"] = sum(used.values())
        counts = {"row": rows, "call": calls}
        return {
            f"{role}_us_per_{unit}": 1e6 * seconds / count
            for role, seconds in used.items()
            for unit, count in counts.items()
            if count
        }
