"""A finished episode is stored even while its last result has to wait for the server."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pprint import pformat

import numpy as np
import pytest

from plugrl_async import collect, open_dataset
from tests.agents import Keeper
from tests.datasets.test_dataset import assert_whole, recording
from tests.datasets.test_durability import lengths
from tests.relay import Relay
from tests.toys import Changeable, Counter, Gate, until


@pytest.mark.parametrize("delay", ["server away", "server busy", "slow env"])
def test_an_episode_is_saved_while_its_last_result_cannot_be_sent(
    delay, engine, policy_server, stack, logs, monkeypatch
):
    def choose(request):
        if delay == "server busy" and len(agent.requests) > 2:  # each env has had one action
            hold.wait()
        return np.zeros(len(request), int)

    # Or the second group might be quick enough to ask while the first waits for its answer.
    monkeypatch.setattr("plugrl_async.client.conversation._SLOW", np.inf)
    agent, hold, last_step, stop = Keeper(choose), Gate("hold"), Gate("last"), threading.Event()
    relay = stack.enter_context(closing(Relay(int(policy_server(agent=agent).rpartition(":")[2]))))
    endless = partial(Counter, 10**9, hold if delay == "slow env" else None)
    fns = [endless, partial(Counter, 1, last_step)]
    envs = engine(fns, autoreset_mode="SameStep", backend="thread", num_workers=2)
    options = {"pipeline": 1 if delay == "slow env" else 2, "stop": stop}
    with closing(recording("shards", envs)), ThreadPoolExecutor(1) as thread, ExitStack() as ending:
        job = thread.submit(collect, envs, f"127.0.0.1:{relay.port}", **options)
        for release in (hold.open, last_step.open, stop.set):
            ending.callback(release)
        last_step.await_arrival()
        if delay == "server away":
            (deaf := stack.enter_context(socket.socket())).bind(("127.0.0.1", 0))
            relay.target = deaf.getsockname()[1]
            relay.cut()
            until(lambda: any("Reconnecting" in line for line in logs))
        else:
            hold.await_arrival()
        last_step.open()
        until(lambda: 1 in lengths(), 20)
    summary = job.result()
    assert_whole(open_dataset("set-v0"))
    assert sum(lengths()) == summary["env_steps"]
    if delay == "server away":
        assert 0 < summary["env_steps"] - agent.rows <= summary["possibly_lost_steps"]
    else:
        assert (agent.rows, summary["possibly_lost_steps"]) == (summary["env_steps"], 0)


@pytest.mark.parametrize("portable", ["", "1"])
def test_results_that_are_recorded_early_are_delivered_and_stored_like_any(
    portable, engine, monkeypatch
):
    def play(folder, share_recorded_early):
        envs = engine([Changeable] * 4, autoreset_mode="SameStep", backend="thread")
        rng, results = np.random.default_rng(0), []
        with closing(recording("shards", envs, True, folder)):
            envs.reset(seed=0)
            for _ in range(20):
                envs.step_async(rng.integers(100, size=4))
                envs.source.settle(envs.source.table.all)
                for mask in rng.random((2, 4)) < share_recorded_early:
                    envs.source.record_early(mask)
                results.append(envs.step_wait())
        episodes = [(x.observations, x.actions, x.infos) for x in open_dataset(folder)]
        return (*results, *sorted(episodes, key=lambda episode: episode[0][0, 3]))

    monkeypatch.setenv("PLUGRL_ASYNC_PORTABLE", portable)
    assert pformat(play("early-v0", 0.3)) == pformat(play("usual-v0", 0))  # it sorts the keys
