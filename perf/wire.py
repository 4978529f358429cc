"""Contestants that cross a WebSocket."""

import asyncio
import multiprocessing
import time

import msgpack
import numpy as np
import psutil
import uvloop
from loguru import logger
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve

from perf.contestants import factories
from perf.cpu import CpuMeter
from plugrl_async import AsyncVectorEnvWithSkipping, collect
from plugrl_async._base import network
from plugrl_async._base.system import keep_large_buffers, run_loop
from plugrl_async.server.embedded import EmbeddedServer
from plugrl_async.server.options import ServerOptions


def streamed(env, num_envs, pipeline=2, skip=0.0, num_workers=None, **server_options):
    logger.remove()
    keep_large_buffers()  # as the command line does
    fns = factories(env, num_envs)
    envs = AsyncVectorEnvWithSkipping(
        fns, skip=skip, num_workers=num_workers, autoreset_mode="SameStep"
    )
    server = EmbeddedServer(ServerOptions(**server_options))
    seconds = yield None
    while True:
        meter = CpuMeter()
        summary = collect(envs, server.url, pipeline=pipeline, duration=seconds)
        seconds = yield {
            "rate": summary["steps_per_second"],
            "bytes_per_second": summary["sent_bytes"] / summary["seconds"],
            **meter.figures(summary["env_steps"]),
        }


def _sink(sock):
    async def answer(client):
        async for _ in client:
            await client.send(b"\0")

    async def main():
        async with serve(answer, sock=sock, compression=None, max_size=None):
            await asyncio.Future()

    run_loop(main())


def bare_socket(rows, row_bytes):
    """Send one prepared message, await a one-byte answer, repeat. Its rate is in rows."""
    keep_large_buffers()
    sock = network.listen("127.0.0.1", 0)
    multiprocessing.Process(target=_sink, args=(sock,)).start()
    message, url = b"\1" * (rows * row_bytes), f"ws://127.0.0.1:{sock.getsockname()[1]}"

    async def loop(seconds):
        async with connect(url, compression=None, max_size=None, proxy=None) as link:
            began, sent = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - began) < seconds:
                await link.send(message)
                await link.recv()
                sent += rows
        return {"rate": sent / elapsed, "bytes_per_second": sent * row_bytes / elapsed}

    seconds = yield None
    while True:
        seconds = yield run_loop(loop(seconds))


def _plain(array):
    described = {b"dtype": array.dtype.str, b"shape": array.shape}
    return {b"__ndarray__": True, b"data": array.tobytes(), **described}


def _read_plain(frame):
    def array(found):
        if b"__ndarray__" not in found:
            return found
        return np.frombuffer(found[b"data"], found[b"dtype"]).reshape(found[b"shape"])

    return msgpack.unpackb(frame, object_hook=array)


def _answerer(sock):
    packer = msgpack.Packer(default=_plain)

    async def answer(client):
        while True:
            ids = _read_plain(await client.recv())["env_indices"]
            await client.send(
                packer.pack({"env_ids": ids, "action": np.zeros((len(ids), 6), "f4")})
            )
            _read_plain(await client.recv())

    async def main():
        async with serve(answer, sock=sock, compression=None, ping_interval=None):
            await asyncio.Future()

    run_loop(main())


def bare_exchange(rows):
    """An infer, action and feedback of HalfCheetah rows, with no envs and no checks."""
    sock = network.listen("127.0.0.1", 0)
    multiprocessing.Process(target=_answerer, args=(sock,)).start()
    packer, url = msgpack.Packer(default=_plain), f"ws://127.0.0.1:{sock.getsockname()[1]}"
    head = dict.fromkeys(("env_indices", "step_ids"), np.arange(rows))
    flags = np.zeros(rows, bool)

    def obs(count):
        return {"states": {"obs": np.zeros((count, 17), "f4")}, "text": np.full(count, "x" * 14)}

    ends = {"rewards": np.zeros(rows, "f4"), "terminated": flags, "truncated": flags}
    infer = head | {"reuse": flags, "data": obs(0)}
    feedback = head | {"data": {"obs": obs(rows), **ends}}

    async def loop():
        async with connect(url, compression=None, proxy=None, ping_interval=None) as link:
            seconds = yield None
            while True:
                meter, began, done = CpuMeter(), time.perf_counter(), 0
                while (elapsed := time.perf_counter() - began) < seconds:
                    await link.send(packer.pack(infer))
                    _read_plain(await link.recv())
                    await link.send(packer.pack(feedback))
                    done += rows
                seconds = yield {"rate": done / elapsed, **meter.figures(done)}

    steps, events, seconds = loop(), uvloop.new_event_loop(), None
    while True:
        seconds = yield events.run_until_complete(steps.asend(seconds))


def cpu_share(pid, seconds):
    """The share of one core that a process and its descendants use."""
    top = psutil.Process(pid)
    tree = [top, *top.children(recursive=True)]

    def used():
        return sum(sum(process.cpu_times()[:2]) for process in tree)

    before = used()
    time.sleep(seconds)
    return (used() - before) / seconds
