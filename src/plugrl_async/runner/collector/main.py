"""The first thing that a collector runs, when the launcher has started it on this machine."""

import json
import pickle
import socket
import threading
from contextlib import suppress

from plugrl_async._base.system import keep_large_buffers
from plugrl_async.runner.collector.collector import Collector
from plugrl_async.runner.messages import Report


def main(line: socket.socket, payload: bytes) -> None:
    stop = threading.Event()

    def await_stop() -> None:
        with suppress(OSError):
            line.recv(1)
        stop.set()

    def publish(report: Report) -> None:
        line.sendall(json.dumps(report).encode() + b"\n")

    threading.Thread(target=await_stop, daemon=True).start()
    keep_large_buffers()
    runner, place = pickle.loads(payload)
    collector = Collector(runner, place, publish, stop)
    collector.forward_logs()
    collector.run()
