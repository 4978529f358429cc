"""The policy server with several collectors, beside a learner, and with many connections."""

import asyncio
import hashlib
import multiprocessing
import os
import signal
import threading
import time
from collections import Counter
from queue import SimpleQueue

import gymnasium as gym
import numpy as np
import psutil
from loguru import logger
from websockets.asyncio.client import connect

from perf.cpu import CpuMeter
from perf.harness import compete, entry, ratio
from plugrl_async import Agent, collect
from plugrl_async._base.system import run_loop
from plugrl_async.protocol import codec
from plugrl_async.server.options import ServerOptions
from plugrl_async.server.server import PolicyServer
from tests import hostile

ENVS, ROWS = 8, 8  # of a collector, and of a bare connection's message
UPDATE = 0.25  # seconds, and as many between updates
TARGET = 195
SPAWN = multiprocessing.get_context("spawn")


class Counting(Agent):
    def __init__(self, seconds=0.0, learner=None):
        self.seconds, self.learner, self.rows = seconds, learner, Counter()
        self.busy = self.rested_at = 0.0
        self.block = bytes(1 << 22)

    def act(self, request):
        if self.seconds:
            time.sleep(self.seconds)
        self.rows.update(request.connections.tolist())
        return np.zeros(len(request), int), {"log_probs": np.zeros(len(request), "f4")}

    def learn(self, transitions):
        if self.learner and (began := time.monotonic()) >= self.rested_at:
            with self.updating(hold=False):
                while time.monotonic() < began + UPDATE:  # both release the GIL
                    hashlib.sha256(self.block) if self.learner == "computes" else time.sleep(UPDATE)
            self.busy += time.monotonic() - began
            self.rested_at = time.monotonic() + UPDATE


def _serve(**code):
    """In this process, which the harness freezes for long."""
    logger.remove()
    options, urls = ServerOptions(port=0, discrete_actions=2, feedback_timeout=3600), SimpleQueue()
    server = PolicyServer(options, **code)
    threading.Thread(target=server.run, args=(None, urls.put), daemon=True).start()
    return urls.get()


def _collect(url, delay, envs=ENVS):
    class Delayed(gym.Wrapper):
        def step(self, action):
            time.sleep(delay / (ENVS / 2))  # for each of its two groups
            return self.env.step(action)

    logger.remove()
    wrap = Delayed if delay else lambda env: env
    collect([lambda: wrap(gym.make("CartPole-v1"))] * envs, url, num_workers=1)


def fleet(seconds=0.01, learner=None, delay=0.0, stops=False):
    """Four collectors. `others` is the rate of the three fastest."""
    agent = Counting(seconds, learner)
    url = _serve(agent=agent)
    collectors = [SPAWN.Process(target=_collect, args=(url, x)) for x in (delay, 0, 0, 0)]
    for collector in collectors:
        collector.start()
    while len(agent.rows) < len(collectors):
        time.sleep(0.1)
    duration = yield None
    while True:
        time.sleep(0.3)
        before, busy, began = agent.rows.copy(), agent.busy, time.monotonic()
        if stops:
            os.kill(collectors[0].pid, signal.SIGSTOP)
        time.sleep(duration)
        rows, took = sorted((agent.rows.copy() - before).values()), time.monotonic() - began
        figures = {"rate": sum(rows) / took, "others": sum(rows[-3:]) / took}
        duration = yield figures | {"learner_busy": (agent.busy - busy) / took}


def batching():
    entries = {
        "agent": entry("serving:fleet"),
        "one delayed": entry("serving:fleet", delay=0.2),
        "one stopped": entry("serving:fleet", stops=True),
        "learner waits": entry("serving:fleet", learner="waits"),
        "learner computes": entry("serving:fleet", learner="computes"),
        "instant": entry("serving:fleet", seconds=0),
        "instant, learner waits": entry("serving:fleet", seconds=0, learner="waits"),
    }
    results = compete(entries, 2.0, 9)
    return results, [
        *(ratio(results, name, "agent", key="others") for name in ("one delayed", "one stopped")),
        *(ratio(results, name, "agent") for name in ("learner waits", "learner computes")),
        ratio(results, "instant, learner waits", "instant"),
    ]


def _exchange_for_ever(url, count):
    infer, feedback = (codec.encode(x(range(ROWS))) for x in (hostile.infer, hostile.feedback))

    async def client():
        async with connect(url, compression=None, proxy=None, ping_interval=None) as link:
            await link.recv()
            while True:
                await link.send(infer)
                await link.recv()
                await link.send(feedback)

    async def main():
        await asyncio.gather(*(client() for _ in range(count)))

    run_loop(main())


def crowd(count, collectors=False):
    """Bare clients, all in one other process, or our own collectors. The "parent" is the server."""
    url = _serve(agent=(agent := Counting()))
    for _ in range(count if collectors else 0):
        SPAWN.Process(target=_collect, args=(url, 0, 2 * ROWS)).start()  # in two groups
    if not collectors:
        SPAWN.Process(target=_exchange_for_ever, args=(url, count)).start()
    while len(agent.rows) < count:
        time.sleep(0.1)
    duration = yield None
    while True:
        meter, before, began = CpuMeter(), agent.rows.copy().total(), time.monotonic()
        time.sleep(duration)
        rows, memory = agent.rows.copy().total() - before, psutil.Process().memory_full_info()
        figures = {"rate": rows / (time.monotonic() - began), "server_mb": memory.uss / 1e6}
        duration = yield figures | meter.figures(rows)


def connections():
    counts = 4, 50, 100, 200, 400
    results = compete({f"{n}": entry("serving:crowd", count=n) for n in counts}, 1.0, 9)
    for n in counts[1:]:
        each = 1e3 * (results[f"{n}"]["server_mb"] - results["4"]["server_mb"]) / (n - 4)
        print(f"  {n} connections: {each:.0f} kB for each")
    return results, [ratio(results, "200", "4", key="parent_us_per_row")]


SUITES = (batching, connections)
