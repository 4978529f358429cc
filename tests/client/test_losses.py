"""Each step between a collector and its learner is learned, or counted as possibly lost."""

import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from plugrl_async import collect
from plugrl_async.errors import ServerError
from plugrl_async.server.embedded import EmbeddedServer
from plugrl_async.server.options import ServerOptions
from plugrl_async.server.server import PolicyServer
from tests.agents import Keeper
from tests.client.test_client import FNS, CrashesOnce
from tests.conftest import logged, summary_of
from tests.plain_client import PlainClient
from tests.plain_server import PlainServer
from tests.relay import Relay
from tests.server.test_agent import QUICK, REPORTER, served
from tests.toys import Counter, until


def test_steps_that_wait_in_the_queue_of_a_lost_server_are_counted(policy_server, stack, gate):
    def choose(request):
        if len(stuck.requests) == 50:
            relay.target = int(policy_server(agent=successor).rpartition(":")[2])
            relay.cut()
        return np.zeros(len(request), int)

    stuck, successor = Keeper(choose, learn=lambda _: gate.wait()), Keeper()
    relay = Relay(int(policy_server(agent=stuck).rpartition(":")[2]))
    stack.callback(relay.close)
    summary = collect([Counter] * 2, f"127.0.0.1:{relay.port}", num_steps=200, **QUICK)
    gate.open()
    assert summary["possibly_lost_steps"] == summary["env_steps"] - successor.rows >= 49


@pytest.mark.parametrize("learner", ["agent", "hook"])
@pytest.mark.parametrize("horizon", [1, 3])
def test_a_server_that_stops_learns_the_steps_under_way(learner, horizon):
    def learned():
        return sum(int(x.steps.sum()) for x in agent.steps)

    def begin(url):
        jobs.extend(threads.submit(collect, FNS, url, skip=0.5, backend="thread") for _ in "ab")
        threads.submit(lambda: until(has_both_collectors) and stop.set())

    def has_both_collectors():
        return learned() > 200 and server.stats.connections == 2

    agent, stop, jobs = Keeper(), threading.Event(), []
    given = {"agent": agent} if learner == "agent" else {"hook": agent.learn}
    server = PolicyServer(ServerOptions(port=0, action_horizon=horizon), **given)
    with ThreadPoolExecutor(3) as threads:
        server.run(stop, begin)
    summaries = [job.result() for job in jobs]
    assert learned() == sum(x["env_steps"] for x in summaries)
    for summary in summaries:
        assert summary["reason"] == "server stopped"
        assert summary["possibly_lost_steps"] == summary["reconnects"] == 0


def test_a_collector_that_stops_waits_until_its_last_steps_are_learned(gate):
    def drive(url):
        with ThreadPoolExecutor(1) as thread:
            job = thread.submit(collect, [Counter], url, num_steps=9, **QUICK)
            until(lambda: len(agent.requests) >= 9)
            assert not job.done()
            gate.open()
            return job.result(), agent.rows

    agent = Keeper(learn=lambda steps: gate.wait() or agent.steps.append(steps))
    summary, learned_by_then = served(agent, drive)[1]
    assert (summary["env_steps"], summary["possibly_lost_steps"]) == (learned_by_then, 0)


def test_a_preempted_server_gets_its_collectors_back_and_ctrl_c_ends_them(spawn):
    server = spawn("serve-policy", *REPORTER, "--port", 0)
    port = logged(server, r"ws://127.0.0.1:(\d+).*256 MiB")[1]
    collector, learned = spawn("classic-v1", "--server-port", port, "--json"), 0
    for number in (signal.SIGTERM, signal.SIGINT):
        logged(server, r"1 connections . [1-9]")
        server.send_signal(number)
        assert server.wait(60) == 0
        learned += json.loads(Path("report.json").read_text())["rows"]
        if number == signal.SIGTERM:
            server = spawn("serve-policy", *REPORTER, "--port", port)
    summary = summary_of(collector)
    assert (summary["reason"], summary["reconnects"]) == ("server stopped", 1)
    assert (summary["env_steps"], summary["possibly_lost_steps"]) == (learned, 0)


def test_a_plain_client_is_not_told_that_training_has_ended_when_the_server_is_preempted(spawn):
    server = spawn("serve-policy", "--port", 0, "--action-dim", 1)
    with PlainClient(logged(server, r"ws://127.0.0.1:\d+")[0]) as client:
        server.terminate()
        assert client.last_words() == (1012, "plugrl-server-preempted")


def test_an_embedded_server_with_a_hook_is_not_started_again_without_what_it_had():
    with EmbeddedServer(ServerOptions(), hook=print) as server:
        os.kill(server.pid, signal.SIGKILL)
        with pytest.raises(ServerError, match="SIGKILL"):
            until(lambda: server.check() and False)


def crashing(spot):
    return CrashesOnce(Path("crashed"))


@pytest.mark.parametrize("asked", [False, True])
def test_under_a_lockstep_server_a_fault_ends_the_run_unless_restarts_were_asked_for(spawn, asked):
    words = ["gym-v1", "--env.factory", f"{__name__}:crashing", "--num-envs", 1, "--json"]
    with PlainServer(9, lockstep=True) as server:
        job = spawn(*words, "--server-host", server.url, *["--on-error", "restart"] * asked)
        summary = summary_of(job, 0 if asked else 1)
    invented = sum(not steps for chain in server.transitions.values() for steps, _ in chain)
    assert invented == asked and (asked or "--on-error restart" in summary["error"])
