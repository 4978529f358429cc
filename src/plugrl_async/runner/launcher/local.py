"""Run a job's processes on this machine."""

import json
import signal
import socket
import threading
import time
from contextlib import ExitStack, suppress

from plugrl_async._base import pickling
from plugrl_async._base.processes import Helper, explain_exit, socket_pair
from plugrl_async._base.signals import handling
from plugrl_async.errors import PlugRLAsyncError
from plugrl_async.runner.collector.collector import Collector
from plugrl_async.runner.launcher.progress import Progress
from plugrl_async.runner.launcher.splitting import Job
from plugrl_async.runner.messages import Check

_COLLECTOR = "plugrl_async.runner.collector.main:main"


def launch_local(jobs: list[Job], progress: Progress, stop: threading.Event, check: Check) -> None:
    if len(jobs) == 1:
        Collector(*jobs[0], lambda report: progress.update(0, report), stop).run(check)
        return
    with ExitStack() as stack:
        lines, readers, helpers, woken = [], [], [], [0.0]
        if hasattr(signal, "SIGCONT"):
            stack.enter_context(
                handling([signal.SIGCONT], lambda *_: woken.append(time.monotonic()))
            )
        for rank, job in enumerate(jobs):
            ours, theirs = socket_pair()
            stack.enter_context(ours)
            helper = Helper(_COLLECTOR, [theirs], [pickling.dumps((*job,))])
            stack.callback(helper.kill)
            lines.append(ours)
            helpers.append(helper)
            readers.append(threading.Thread(target=_listen, args=(ours, helper, rank, progress)))
            readers[-1].start()
        for reader in readers:
            while reader.is_alive():
                reader.join(0.1)
                # A collector pauses itself when it sees us paused, and may do so just after we were
                # continued. So we keep continuing them for a while.
                for helper in helpers if woken[-1] and time.monotonic() < woken[-1] + 2 else ():
                    helper.signal(signal.SIGCONT)
                try:
                    progress.shared_server = check()
                except PlugRLAsyncError as error:
                    progress.error = progress.error or str(error)
                    stop.set()
                while stop.is_set() and lines:
                    with suppress(OSError):
                        lines.pop().shutdown(socket.SHUT_WR)


def _listen(line: socket.socket, helper: Helper, rank: int, progress: Progress) -> None:
    with suppress(OSError, ValueError), line.makefile() as file:
        for text in file:
            progress.update(rank, json.loads(text))
            if progress.done(rank):
                return
    progress.fail(rank, f"It {explain_exit(helper.exit_code(2.0))}.")
