"""The first thing that a collector runs, when the launcher has started it on this machine."""

import json
import os
import pickle
import signal
import socket
import threading
import time
from contextlib import suppress

import psutil

from plugrl_async._base.system import keep_large_buffers
from plugrl_async.runner.collector.collector import Collector
from plugrl_async.runner.messages import Report


def _pause_with_launcher() -> None:
    """Ctrl-Z reaches only the launcher, which wakes us when it goes on."""
    with suppress(psutil.Error):
        launcher = psutil.Process(os.getppid())
        while True:
            time.sleep(0.5)
            if launcher.status() == psutil.STATUS_STOPPED:
                os.kill(os.getpid(), signal.SIGSTOP)


def main(line: socket.socket, payload: bytes) -> None:
    stop = threading.Event()

    def await_stop() -> None:
        with suppress(OSError):
            line.recv(1)
        stop.set()

    def publish(report: Report) -> None:
        line.sendall(json.dumps(report).encode() + b"\n")

    threading.Thread(target=await_stop, daemon=True).start()
    if hasattr(signal, "SIGSTOP"):
        threading.Thread(target=_pause_with_launcher, daemon=True).start()
    keep_large_buffers()
    runner, place = pickle.loads(payload)
    collector = Collector(runner, place, publish, stop)
    collector.forward_logs()
    collector.run()
