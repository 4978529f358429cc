"""An `Agent` behind the server: what it is given, and when."""

import json
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation

from plugrl_async import Agent, RemoteVectorEnv, collect, serve_agent
from plugrl_async.client.conversation import Conversation
from plugrl_async.errors import ConfigError, ServerError
from plugrl_async.protocol.spaces import to_header
from plugrl_async.server.batcher import Batcher, Request
from plugrl_async.server.options import ServerOptions
from plugrl_async.server.server import PolicyServer
from tests.agents import Keeper
from tests.client.test_client import FNS, CrashesOnce
from tests.conftest import logged, scrape, summary_of
from tests.plain_client import PlainClient, observation
from tests.relay import Relay
from tests.toys import Counter, Masked, Sampled, until

QUICK = {"backend": "thread", "num_workers": 1}
FOR_EVER = 1000  # seconds


@pytest.fixture
def clients(stack):
    return lambda url, count=1: [stack.enter_context(PlainClient(url)) for _ in range(count)]


def echo(request):
    obs = request.observations
    return obs[:, 1].astype(int) + 10, {
        "seen": obs,
        "more": (request.first, {"id": request.env_ids}),
    }


@pytest.mark.parametrize(("batching", "horizon"), [("padded", 1), ("padded", 3), ("compact", 1)])
def test_every_step_of_several_collectors_is_learned_once_with_its_extras(
    policy_server, batching, horizon
):
    agent = Keeper(echo, info_keys=["t", "fresh"], max_batch=3)
    url = policy_server(agent=agent, action_horizon=horizon)
    job = partial(collect, FNS, url, skip=0.5, batching=batching, num_steps=300, backend="thread")
    with ThreadPoolExecutor(3) as threads:
        summaries = [future.result() for future in [threads.submit(job) for _ in range(3)]]
    until(lambda: agent.has_lost(3))
    assert sum(x.steps.sum() for x in agent.steps) == sum(x["env_steps"] for x in summaries)
    expected = {}
    for steps in agent.steps:
        before, after, (first, more) = (
            steps.observations,
            steps.next_observations,
            steps.extras["more"],
        )
        assert (steps.extras["seen"] == before).all() and (more["id"] == steps.env_ids).all()
        assert (first == (before[:, 1] == 0)).all() and (steps.infos["t"] == after[:, 1]).all()
        assert (steps.actions == after[:, 2]).all() and (after[:, 2] == before[:, 1] + 10).all()
        assert (steps.steps == after[:, 1] - before[:, 1]).all()
        for k, env in enumerate(steps.env_ids):
            assert first[k] if expected.get(env) is None else (before[k] == expected[env]).all()
            expected[env] = None if steps.terminated[k] or steps.truncated[k] else after[k]
    assert sorted(expected) == [*range(3 * len(FNS))]
    for request in agent.requests:
        assert request.mask.all() and len(request) <= 3
        assert (request.infos["_fresh"] == request.first).all()
        assert (request.infos.get("t", 0) == request.observations[:, 1]).all()


@pytest.mark.parametrize("batching", ["padded", "compact"])
def test_a_group_asks_while_the_agent_works_on_the_one_before(policy_server, monkeypatch, batching):
    def add(batcher, request):
        asked.append(request)
        original(batcher, request)

    def choose(request):
        done = sum(map(len, agent.requests))
        if len(agent.requests) > 2 and len(request) == 1 and done < 30:
            until(lambda: sum(len(x.env_ids) for x in asked) > done)
        return echo(request)

    asked, original, agent = [], Batcher.add, Keeper(choose, max_batch=1)
    monkeypatch.setattr(Batcher, "add", add)
    monkeypatch.setattr(
        Conversation, "_waited", property(lambda _: FOR_EVER, lambda *_: None), False
    )
    monkeypatch.setattr("plugrl_async.client.gathering._BRIEF", FOR_EVER)
    url = policy_server(agent=agent)
    summary = collect([Counter] * 2, url, batching=batching, num_steps=40, **QUICK)
    until(lambda: agent.has_lost(1))
    assert (agent.rows, summary["possibly_lost_steps"]) == (summary["env_steps"], 0)
    assert all((x.extras["seen"] == x.observations).all() for x in agent.steps)


def test_a_feedback_that_comes_before_its_action_waits_for_it(policy_server, gate):
    agent = Keeper(lambda request: gate.wait() or np.full(len(request), 2))
    ours = {"PlugRL-Action-Space": to_header(spaces.Discrete(3))[0]}
    with PlainClient(policy_server(agent=agent), additional_headers=ours) as client:
        assert "overlapping-infers" in client.metadata["features"]
        client.ask([0])
        client.feedback([0])
        gate.await_arrival()
        gate.open()
        assert until(lambda: agent.steps)[0].actions.tolist() == [2]


def test_masks_reach_the_agent_from_the_first_step_on(policy_server):
    agent = Keeper(
        lambda request: request.infos["action_mask"].argmax(1), info_keys=["action_mask"]
    )
    fns = [partial(Masked, n, delays=[0, 0.002]) for n in (1, 2, 5)]  # they raise on a wrong one
    assert collect(fns, policy_server(agent=agent), skip=0.5, num_steps=99)["env_steps"] >= 99


SPACES = [
    spaces.Box(0, 255, (3, 32, 32), np.uint8),
    spaces.Tuple([spaces.Discrete(3, start=1), spaces.Dict({"a b": spaces.MultiBinary(2)})]),
    spaces.Dict({f"part {k}": spaces.Box(-k, k, (2, 1), np.float32) for k in range(1, 70)}),
]


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("space", SPACES)
def test_observations_and_actions_have_the_envs_own_structure(policy_server, space, declared):
    class Checked(Sampled):
        def step(self, action):
            np.testing.assert_equal(action, self.shown)
            self.shown, *rest = super().step(action)
            return self.shown, *rest

        def reset(self, **options):
            self.shown = super().reset(**options)[0]
            return self.shown, {}

    agent = Keeper(lambda request: request.observations)
    agent.observation_space = agent.action_space = space if declared else None
    collect([partial(Checked, space)] * 3, policy_server(agent=agent), num_steps=12, **QUICK)
    assert agent.observation_space == agent.action_space == space and until(
        lambda: agent.rows >= 12
    )
    for steps in agent.steps:
        np.testing.assert_equal(steps.actions, steps.observations)
    random = collect([partial(Sampled, space)], policy_server(epsilon=0.5), num_steps=4, **QUICK)
    assert random["env_steps"] >= 4


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (spaces.Text(4, charset="a\0"), "a\0"),
        (spaces.Box(0, 255, (0, 4, 3), np.uint8), np.zeros((0, 4, 3), np.uint8)),
        (spaces.Box(0, 1, (2,), np.longdouble), np.ones(2, np.longdouble) / 3),
    ],
)
def test_rare_observations_arrive_unchanged(policy_server, space, value):
    def make():
        both = spaces.Dict(usual=Counter.observation_space, rare=space)
        return TransformObservation(Counter(), lambda obs: {"usual": obs, "rare": value}, both)

    collect([make], policy_server(agent=(agent := Keeper())), num_steps=3, **QUICK)
    seen = agent.requests[0].observations["rare"][0]
    assert seen == value if isinstance(value, str) else np.array_equal(seen, value)


def test_requests_are_joined_and_padded(policy_server, clients):
    agent = Keeper(max_wait=FOR_EVER, batch_sizes=[4, 8], action_space=spaces.Discrete(9))
    agent.observation_space = spaces.Box(-9, 9, (3,))
    agent.choose = lambda request: request.observations[:, 0].astype(int)
    first, second, third = clients(policy_server(agent=agent), 3)
    asked = {first: [1, 2], second: [2, 0], third: [5]}
    for client, ids in asked.items():
        client.ask(ids)
    assert [client.answer()["action"].tolist() for client in asked] == [[x] for x in asked.values()]
    (request,) = agent.requests
    assert request.mask.tolist() == [True] * 5 + [False] * 3 and request.observations.shape == (
        8,
        3,
    )
    assert sorted(request.env_ids) == [-1, -1, -1, 0, 1, 2, 3, 4]
    assert sorted(request.connections) == [-1, -1, -1, 0, 0, 1, 1, 2]
    third.feedback([5])
    third.ask(range(8))  # a full batch waits for nobody
    assert third.answer()["action"].tolist() == [[*range(8)]]


def test_a_slow_or_stopped_collector_is_waited_for_once(monkeypatch):
    def round_with(*connections, after=0.001):
        now[0] += after
        for connection in connections:
            batcher.add(Request(None, connection, None, np.zeros(1), None, None, None, {}, {}))
        now[0] += (left := batcher.time_left())
        assert not batcher.time_left()
        batcher.answered(batcher.take(), 0.01)
        return bool(left)

    now, batcher = [0.0], Batcher(99, None)
    monkeypatch.setattr("plugrl_async.server.batcher.monotonic", lambda: now[0])
    assert not any(round_with(0, 1, 2) for _ in range(3))
    assert [round_with(0, 1) for _ in range(20)] == [True] + [False] * 19
    assert not round_with(0, 1, 2) and not round_with(0, 1)  # it came back, but slowly
    assert not round_with(0, 1, 2) and round_with(0, 1)  # once it is quick, it is waited for


def test_actions_are_served_while_it_learns_until_the_queue_is_full(policy_server, clients, gate):
    agent = Keeper(max_queue=6)
    agent.learn = lambda steps: gate.wait() or agent.steps.append(steps)
    (client,) = clients(policy_server(agent=agent))
    for _ in range(3):
        client.infer([0, 1])
        client.feedback([0, 1])
    answered = 3
    with pytest.raises(TimeoutError):
        for answered in (3, 4):  # noqa: B007 (the last feedback may not count yet)
            client.ask([0, 1])
            client.answer(0.3)
            client.feedback([0, 1])
    gate.open()
    assert client.answer() and until(lambda: agent.rows == 2 * answered)


@pytest.mark.parametrize("hold", [True, False])
def test_an_update_raises_the_version_and_may_hold_actions(policy_server, clients, gate, hold):
    class Updating(Keeper):
        def learn(self, steps):
            super().learn(steps)
            if len(self.steps) == 1:
                with self.updating(hold):
                    gate.wait()

    (client,) = clients(policy_server(agent=(agent := Updating())))
    client.infer([0])
    client.feedback([0])
    gate.await_arrival()
    client.ask([0])
    if hold:
        with pytest.raises(TimeoutError):
            client.answer(0.3)
        gate.open()
    client.answer()
    gate.open()
    client.feedback([0])
    until(lambda: agent.rows == 2)
    assert [x.versions.tolist() for x in agent.steps] == [[0], [hold]] and agent.version == 1


def test_a_restarted_env_is_gone_and_comes_back_under_a_new_id(policy_server, tmp_path):
    url = policy_server(agent=(agent := Keeper()))
    collect([partial(CrashesOnce, tmp_path / "crashed")], url, on_error="restart", num_steps=6)
    until(lambda: agent.has_lost(1))
    rows = [(x.env_ids[0], x.next_observations[0, 1]) for x in agent.steps]
    assert rows[:6] == [(0, 1), (0, 2), (0, 3), (0, 4), (1, 1), (1, 2)]
    assert agent.events == ["start", ("envs", [0], 4), ("envs", [1], len(rows)), ("connection", 0)]


def test_a_lost_env_host_gives_no_invented_step(policy_server, env_host, stack):
    def choose(request):
        if len(agent.requests) == 5:
            relay.cut()
        return np.zeros(len(request), int)

    host = env_host([partial(Counter, 99)], autoreset_mode="SameStep")
    stack.callback((relay := Relay(int(host.rpartition(":")[2]))).close)
    envs = stack.enter_context(RemoteVectorEnv(f"127.0.0.1:{relay.port}", on_error="restart"))
    summary = collect(envs, policy_server(agent=(agent := Keeper(choose))), num_steps=12)
    until(lambda: agent.has_lost(1))
    assert summary["lost_episodes"] == 1 and agent.rows == summary["env_steps"]
    assert all(x.next_observations[0, 1] == x.observations[0, 1] + 1 for x in agent.steps)


def test_a_plain_client_is_served_with_what_it_sends(policy_server, clients):
    agent = Keeper(info_keys=["goal", "restarted"])
    (client,) = clients(policy_server(agent=agent))
    camera = np.ones((2, 5, 4, 6), np.uint8)
    client.infer([7, 3], observation([7, 3], camera=camera))
    info = {"goal": {"at": np.array([1.0, 2.0])}, "restarted": np.ones(2, bool), "steps": "many"}
    client.feedback([7, 3], done=[3], info=info, obs=observation([7, 3], 1, camera=camera))
    client.infer([3, 7], observation([3], camera=camera[:1]), reuse=[False, True])
    before, request = agent.requests
    np.testing.assert_equal(before.observations, observation([7, 3], camera=camera))
    assert request.observations["states"]["obs"][:, :2].tolist() == [[3, 0], [7, 1]]
    assert (request.env_ids.tolist(), request.first.tolist()) == ([1, 0], [True, False])
    np.testing.assert_equal(request.infos["goal"], {"at": [0, 1], "_at": [False, True]})
    (steps,) = until(lambda: agent.steps)
    assert steps.infos["goal"]["at"].tolist() == [1, 2] and steps.steps.tolist() == [1, 1]


def test_a_client_that_does_not_suit_is_closed_alone(policy_server, clients):
    url = policy_server(agent=(agent := Keeper(info_keys=["t"])))
    collect([Counter], url, num_steps=2, **QUICK)
    with pytest.raises(ServerError, match=r"observation space Discrete.5."):
        collect([partial(Sampled, spaces.Discrete(5))], url, **QUICK)
    with pytest.raises(ServerError, match="action space Box"):
        collect([partial(Sampled, Counter.observation_space)], url, **QUICK)
    narrow, wordy, good = clients(url, 3)
    narrow.ask([0])
    wordy.infer([0], wide := observation([0], width=4))
    wordy.feedback([0], info={"t": np.ones((1, 2))}, obs=wide)
    assert "of 4 values was not sent" in narrow.last_words() and "one shape" in wordy.last_words()
    good.infer([0], wide)
    assert agent.requests[-1].observations.dtype == np.float64
    assert agent.requests[-1].infos["_t"].tolist() == [False]


@pytest.mark.parametrize("allowed", [False, True])
def test_a_nan_reaches_the_learner_only_if_that_allows_it(policy_server, clients, allowed):
    (client,) = clients(policy_server(agent=(agent := Keeper(allows_nan=allowed))))
    client.infer([0])
    client.feedback([0], obs=observation([0], np.nan))
    if not allowed:
        assert "holds NaN" in client.last_words()
    client.socket.close()
    assert until(lambda: agent.has_lost(1)) and agent.rows == allowed


def served(agent, drive, **options):
    """`serve_agent` on this thread, until `drive(url)` has returned on another."""
    stop, futures = threading.Event(), []

    def begin(url):
        futures.append(thread.submit(drive, url))
        futures[0].add_done_callback(lambda _: stop.set())

    with ThreadPoolExecutor(1) as thread:
        summary = serve_agent(agent, port=0, stop=stop, listening=begin, **options)
    return summary, futures[0].result()


def test_the_python_call_checkpoints_and_restores_the_signal_handlers():
    def drive(url):
        summary = collect([Counter] * 2, url, num_steps=30, **QUICK)
        until(lambda: agent.events.count("checkpoint") >= 2)
        return summary, pickle.loads(pickle.dumps(agent)).version

    agent, handler = Keeper(checkpoint_seconds=0.01), signal.getsignal(signal.SIGTERM)
    ours, (theirs, version) = served(agent, drive)
    assert (agent.events[0], agent.events[-2:], version) == ("start", ["checkpoint", "stop"], 0)
    assert (ours["transitions"], ours["episodes"]) == (theirs["env_steps"], theirs["episodes"])
    assert ours["recent_return"] == 6 and signal.getsignal(signal.SIGTERM) is handler


@pytest.mark.parametrize(
    ("choose", "says"),
    [
        (lambda request: np.zeros((len(request), 2), int), r"shape \[1\] or \[1, 1\]"),
        (lambda request: ([0], {"value": 1.0}), r"extra \['value'\] has shape \(\)"),
        (lambda request: ([0], {str(request.first[0]): [0]}), "at first"),
    ],
)
def test_a_wrong_answer_ends_the_server_without_a_checkpoint(choose, says):
    def drive(url):
        with PlainClient(url) as client:
            for _ in range(2):
                client.ask([0])
                if client.last_words() == (1011, "Internal server error."):
                    return
                client.feedback([0])

    with pytest.raises(ServerError, match=says):
        served(agent := Keeper(choose), drive, discrete_actions=2)
    assert agent.events[-1] == "stop" and "checkpoint" not in agent.events


@pytest.mark.parametrize(
    ("agent", "options", "says"),
    [
        (Keeper, {}, "an instance"),
        (Agent(), {}, "needs a method act"),
        (Keeper(info_keys="mask"), {}, "list of names"),
        (Keeper(batch_sizes=32), {}, "list of whole numbers"),
        (Keeper(max_queue=0), {}, "max_queue"),
        (Keeper(max_wait=-1), {}, "max_wait"),
        (Keeper(), {"key": "x"}, "no option 'key'"),
    ],
)
def test_what_cannot_work_is_refused_at_once(agent, options, says):
    with pytest.raises(ConfigError, match=says):
        serve_agent(agent, port=0, **options)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"policy": "tests.agents:Keeper"}, "Pass it as --agent"),
        ({"agent": "tests.agents:Keeper", "policy": "tests.toys:noop"}, "Give one of them"),
        ({"agent": "tests.agents:Reporter", "agent_kwargs": ["lr=1"]}, "cannot be made.*'lr'"),
        ({"agent_kwargs": ["lr=1"]}, "is for an --agent"),
    ],
)
def test_flags_that_cannot_work(options, says):
    with pytest.raises(ConfigError, match=says):
        PolicyServer(ServerOptions(**options))


REPORTER = "--agent", "tests.agents:Reporter"


def test_the_embedded_agent_learns_from_every_process_and_eval_leaves_it_alone(run):
    summary = run("classic-v1", *REPORTER, "--num-procs", 2, "--num-envs", 2, "--num-steps", 99)
    report = json.loads(Path("report.json").read_text())
    assert report["rows"] == summary["env_steps"] and report["events"][-1] == "checkpoint"
    run("eval", "classic-v1", *REPORTER, "--num-episodes", 2)
    report = json.loads(Path("report.json").read_text())
    assert report["rows"] == 0 and "checkpoint" not in report["events"]


@pytest.mark.parametrize(
    ("at", "fault", "code", "says"),
    [
        ("learn", "finish", 0, "server stopped"),
        ("start", "exit", 0, "server stopped"),
        ("learn", "raise", 1, "bad weights"),
        ("checkpoint", "raise", 1, "bad weights"),
        ("act", "vanish", 1, "embedded server failed"),
        ("act", "die", 1, "SIGKILL"),
    ],
)
def test_the_run_ends_with_its_embedded_agent(spawn, at, fault, code, says):
    limit = ["--num-steps", 9] * (at == "checkpoint")
    job = spawn(
        "classic-v1", *REPORTER, "--agent-kwargs", f"at={at}", f"fault={fault}", *limit, "--json"
    )
    summary = summary_of(job, code)
    assert says in (summary["error"] or summary["reason"])


@pytest.mark.parametrize("procs", [1, 2])
def test_a_runs_metrics_show_its_embedded_server(spawn, procs):
    options = "--num-envs", 2, "--num-procs", procs, "--metrics-port", 0, "--exp-name", "x"
    job = spawn("classic-v1", *REPORTER, *options, "--json")
    page, ours = logged(job, r"http://\S+")[0], 'run="x",server="0"'
    until(lambda: scrape(page).get(f"plugrl_server_connections{{{ours}}}") == procs)
    until(lambda: f"plugrl_server_policy_lag{{{ours}}}" in scrape(page))
    shown = scrape(page)
    job.terminate()
    assert 0 < shown[f"plugrl_server_transitions_total{{{ours}}}"] <= summary_of(job)["env_steps"]
    assert shown[f'plugrl_server_seconds_total{{{ours},use="learn"}}'] > 0
    assert shown[f"plugrl_server_batch_rows_count{{{ours}}}"] > 0
    assert not [name for name in shown if 'server="1"' in name]


def test_the_server_shows_its_work_and_saves_on_a_hang_up(spawn):
    server = spawn("serve-policy", *REPORTER, "--port", 0, "--metrics-port", 0)
    page, url = logged(server, r"http://\S+")[0], logged(server, r"ws://127.0.0.1:\d+")[0]
    collector = spawn("classic-v1", "--num-envs", 4, "--server-host", url, "--json")
    logged(server, r"1 connections . [\d,]+ rows/s . batches of [234].*return 9.*lag 0.0.*network")
    shown = scrape(page)
    assert shown["plugrl_server_connections"] == 1
    assert shown['plugrl_server_seconds_total{use="learn"}'] > 0
    assert shown['plugrl_server_batch_rows_bucket{le="1"}'] == 0
    os.kill(server.pid, signal.SIGHUP)
    report = server.wait(60), json.loads(Path("report.json").read_text())
    collector.terminate()
    summary = summary_of(collector)
    assert (report[0], report[1]["events"][-1]) == (0, "checkpoint")
    assert (summary["env_steps"], summary["possibly_lost_steps"]) == (report[1]["rows"], 0)
