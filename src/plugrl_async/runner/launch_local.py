"""Run a job's processes on this machine."""

import json
import pickle
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import cloudpickle
from loguru import logger

from plugrl_async.errors import PlugRLAsyncError
from plugrl_async.process import Helper, explain_exit, socket_pair
from plugrl_async.runner.base import Runner
from plugrl_async.runner.board import Board
from plugrl_async.runner.shard import Place, Report, Shard
from plugrl_async.system import keep_large_buffers, usable_cores


def share_of(cores: int, rank: int, ranks: int) -> int:
    return max(1, cores // ranks + (rank < cores % ranks))


def launch_local(
    runner: Runner, folder: Path, board: Board, stop: threading.Event, check: Callable[[], None]
) -> None:
    world = runner.num_procs
    if world == 1:
        Shard(runner, Place(folder), lambda report: board.update(0, report), stop).run(check)
        return
    with ExitStack() as stack:
        lines, readers = [], []
        for rank in range(world):
            place = Place(folder, rank, world, share_of(usable_cores(), rank, world))
            ours, theirs = socket_pair()
            stack.enter_context(ours)
            helper = Helper(f"{__name__}:_main", [theirs], [cloudpickle.dumps((runner, place))])
            stack.callback(helper.kill)
            lines.append(ours)
            readers.append(threading.Thread(target=_listen, args=(ours, helper, rank, board)))
            readers[-1].start()
        for reader in readers:
            while reader.is_alive():
                reader.join(0.1)
                try:
                    check()
                except PlugRLAsyncError as error:
                    board.error = board.error or str(error)
                    stop.set()
                while stop.is_set() and lines:
                    with suppress(OSError):
                        lines.pop().shutdown(socket.SHUT_WR)


def _listen(line: socket.socket, helper: Helper, rank: int, board: Board) -> None:
    with suppress(OSError, ValueError), line.makefile() as file:
        for text in file:
            board.update(rank, json.loads(text))
            if board.done(rank):
                return
    board.fail(rank, f"It {explain_exit(helper.exit_code(2.0))}.")


def forward_logs(shard: Shard) -> None:
    """Send this process's log lines to the board with its reports."""
    logger.remove()
    logger.add(
        lambda line: shard.logs.append((line.record["level"].name, line.rstrip())),
        format="{message}",
        level="INFO",
        diagnose=False,
    )


def _main(line: socket.socket, payload: bytes) -> None:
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
    shard = Shard(runner, place, publish, stop)
    forward_logs(shard)
    shard.run()
