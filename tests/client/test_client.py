"""The client against a server that knows only plain PlugRL."""

import threading
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

from plugrl_async import collect
from plugrl_async.client import framing, link
from plugrl_async.client.conversation import Conversation
from plugrl_async.errors import ConfigError, EnvError, ProtocolError, ServerError
from tests.plain_server import PlainServer, pack, split
from tests.relay import Relay, free_port
from tests.toys import Counter, Faulty, Sampled, until

REUSE = ["reuse-feedback-obs"]
FNS = [
    partial(Counter, n, delays=[0, 0, 0, 0.004], truncates=n == 4) for n in (1, 3, 4, 7, 9, 2, 5)
]


@pytest.mark.parametrize(
    ("server", "options"),
    [
        ({}, {"pipeline": 1}),
        ({"features": REUSE}, {"skip": 0.5}),
        ({"features": REUSE, "horizon": 4}, {"skip": 0.5, "pipeline": 3, "max_lag": 1}),
        ({"horizon": 4, "used": 3}, {"skip": 1.0, "replan_steps": 3}),
        ({"horizon": 2}, {"skip": 0.9, "pipeline": 4, "min_batch": 3}),
        ({"lockstep": True, "horizon": 3, "features": [*REUSE, "masked-slots"]}, {"skip": 0.5}),
    ],
)
def test_every_step_arrives_once_and_no_dummy_does(server, options, logs):
    with PlainServer(10**9, **server) as server:
        summary = collect(FNS, server.url, num_steps=300, **options)
        until(lambda: server.closes)
    assert summary["env_steps"] == server.steps >= 300 and server.closes == [1000]
    assert summary["episodes"] == sum(
        done for chain in server.transitions.values() for _, done in chain
    )
    assert min(len(infer["env_indices"]) for infer in server.infers) >= options.get("min_batch", 1)
    assert all(len(feedback["env_indices"]) for feedback in server.feedbacks)
    assert any(infer.get("reuse", np.zeros(1)).any() for infer in server.infers) == (
        "features" in server.metadata
    )
    assert ("lockstep" in "".join(logs)) == ("lockstep" in server.metadata)
    assert "Sec-WebSocket-Extensions" not in server.requests[0].headers


def test_one_group_simulates_while_the_other_is_with_the_server(gate):
    def meddle(server, link, exchange):
        if exchange == 2:  # group 0 is here, so the server now withholds its answer
            gate.await_arrival()
            gate.open()

    with PlainServer(5, meddle=meddle) as server:
        summary = collect([Counter, partial(Counter, gate=gate)], server.url, num_workers=2)
    assert summary["reason"] == "server stopped"
    assert [infer["env_indices"].tolist() for infer in server.infers[:4]] == [[0, 1], [0], [1], [0]]


@pytest.mark.parametrize(
    "close",
    [
        (1001, "plugrl-server-resync"),
        (1001, "Feedback timeout"),
        (1011, "Internal server error."),
        None,
    ],
)
def test_reconnects_repeat_nothing_and_report_what_may_be_lost(close):
    def meddle(server, link, exchange):
        if exchange % 7 == 0:
            link.close(*close) if close else link.socket.shutdown(2)
            return True

    with PlainServer(30, horizon=2, features=REUSE, meddle=meddle) as server:
        summary = collect(FNS, server.url, skip=0.5)
    assert summary["reconnects"] == 4 and summary["reason"] == "server stopped"
    assert 0 < summary["env_steps"] - server.steps <= summary["possibly_lost_steps"]


def test_a_chunk_from_before_a_reconnect_is_never_fed_back(gate):
    def meddle(server, link, exchange):
        if exchange == 4:
            link.close(1001, "plugrl-server-resync")
            return True
        if exchange == 6:
            gate.open()

    fns = [partial(Counter, 999, gate), partial(Counter, 999, delays=[0.002])]
    with PlainServer(60, meddle=meddle) as server:
        collect(fns, server.url, skip=0.5, pipeline=1, num_workers=2, max_lag=20)
    first = next(infer for infer in server.infers[1:] if 0 in infer["env_indices"])
    assert first["data"]["states"]["obs"][0, 1] == 1 and (1, 0) not in server.transitions


def test_waits_for_a_server_that_is_down_and_for_its_next_run(logs, monkeypatch):
    monkeypatch.setenv("PLUGRL_API_KEY", "secret")
    port, stop, found = free_port(), threading.Event(), {}
    options = {"stop": stop, "reconnect_on_server_stop": True, "backend": "thread"}
    client = threading.Thread(
        target=lambda: found.update(collect(FNS, f"127.0.0.1:{port}", **options))
    )
    client.start()
    for run in (1, 2):
        with PlainServer(5, port=port) as server:
            until(
                lambda run=run: "".join(logs).count("Waiting for another") >= run and server.steps
            )
    stop.set()
    client.join()
    assert (
        found["reason"] == "finished"
        and server.requests[0].headers["Authorization"] == "Api-Key secret"
    )


@pytest.mark.parametrize(
    ("reply", "error", "says"),
    [
        ("Traceback: out of memory", ServerError, "out of memory"),
        (b"\xc1", ProtocolError, "msgpack"),
        (
            pack({"message_type": "action", "data": {"action": np.full((1, 2), 100)}}),
            ProtocolError,
            "outside",
        ),
    ],
)
def test_a_bad_reply_is_fatal_and_steps_no_env(engine, reply, error, says):
    envs = engine([Counter] * 2, autoreset_mode="SameStep")
    with (
        PlainServer(meddle=lambda _, link, __: link.send(reply)) as server,
        pytest.raises(error, match=says),
    ):
        collect(envs, server.url)
    assert envs.get_attr("t") == (0, 0) and not server.feedbacks and len(server.requests) == 1


@pytest.mark.parametrize(
    ("options", "says"),
    [({"batching": "padded"}, "masked-slots"), ({"replan_steps": 2}, "only 1 steps")],
)
def test_options_that_this_server_cannot_honour(options, says):
    with PlainServer() as server, pytest.raises(ConfigError, match=says):
        collect([Counter], server.url, backend="thread", **options)
    assert not server.infers


def test_a_long_wait_is_explained_and_outlasts_the_ping_timeout(logs, monkeypatch):
    monkeypatch.setattr(link, "WARN_AFTER", 0.75)

    def meddle(server, link, exchange):
        until(lambda: "".join(logs).count("mini-infer-batch-size") >= 3)

    with PlainServer(2, meddle=meddle) as server:
        assert collect([Counter], server.url, ping_timeout=1.0)["reconnects"] == 0


def test_a_half_open_link_is_noticed(logs):
    def meddle(server, link, exchange):
        if exchange == 3:
            relay.flowing.clear()
            until(lambda: "ping timeout" in "".join(logs))
            relay.flowing.set()

    with PlainServer(8, meddle=meddle) as server:
        relay = Relay(server.port)
        summary = collect([Counter], f"127.0.0.1:{relay.port}", ping_timeout=0.5)
        relay.close()
    assert summary["reconnects"] >= 1 and summary["reason"] == "server stopped"


def test_a_slow_restart_trips_no_timer_and_invents_no_step(gate):
    class BreaksOnce(Faulty):
        def __init__(self):
            super().__init__(length=99)
            self.healthy = gate.path.with_suffix(".broke").exists()
            if self.healthy:
                gate.wait()

        def step(self, action):
            if self.t == 2 and not self.healthy:
                gate.path.with_suffix(".broke").touch()
                self.commit()
            return super().step(action)

    def open_after_an_empty_feedback():
        until(lambda: any(not len(feedback["env_indices"]) for feedback in server.feedbacks))
        gate.open()

    with PlainServer(8) as server:
        threading.Thread(target=open_after_an_empty_feedback, daemon=True).start()
        summary = collect([BreaksOnce], server.url, on_error="restart", stuck_timeout=1.0)
    assert (summary["reconnects"], summary["restarts"], summary["lost_episodes"]) == (0, 1, 1)
    assert server.transitions[1, 0] == [(1, False), (1, False)]
    assert len(server.transitions) == 2 and server.steps >= 5  # it goes on under a fresh index


def test_an_env_failure_ends_a_wait_for_the_server(gate):
    class Breaks(Faulty):
        def step(self, action):
            gate.wait()
            self.commit()

    def meddle(server, link, exchange):
        if exchange == 2:
            gate.open()
            link.recv()

    with PlainServer(meddle=meddle) as server, pytest.raises(EnvError, match="Env 1 raised"):
        collect([Counter, Breaks], server.url, num_workers=2)


class CrashesOnce(Faulty):
    def __init__(self, trap):
        super().__init__("kill", length=99)
        self.crashed = trap

    def step(self, action):
        if self.t == 4 and not self.crashed.exists():
            self.crashed.touch()
            self.commit()
        return super().step(action)


@pytest.mark.parametrize("lockstep", [False, True])
def test_a_dead_worker_gives_a_plain_server_no_invented_row(tmp_path, logs, lockstep):
    fns = [partial(CrashesOnce, tmp_path / "crashed")] * 4
    with PlainServer(40, features=REUSE, lockstep=lockstep) as server:
        summary = collect(fns, server.url, on_error="restart", num_workers=1)
    invented = sum(not steps for chain in server.transitions.values() for steps, _ in chain)
    assert (summary["lost_episodes"], summary["reconnects"], invented) == (4, 0, 4 * lockstep)
    assert "".join(logs).count("never happened") == lockstep


@pytest.mark.parametrize("indices", [65_536, 12])
def test_chunks_that_always_stall_stay_linked_and_are_not_lost(gate, logs, monkeypatch, indices):
    class OneStepAtATime(Counter):
        def step(self, action):
            result = super().step(action)
            gate.close()
            return result

    class Patient(PlainServer):
        def _read_feedback(self, feedback, *state):
            super()._read_feedback(feedback, *state)
            if not len(feedback["env_indices"]):
                gate.open()

    def let_the_last_step_finish(pipeline):
        gate.open()
        return wind_down(pipeline)

    wind_down = Conversation._wind_down
    monkeypatch.setattr(Conversation, "_wind_down", let_the_last_step_finish)
    monkeypatch.setattr(framing, "MAX_ENVS", indices)
    with Patient(10**9) as server:
        fns = [partial(OneStepAtATime, 99, gate)]
        summary = collect(fns, server.url, stuck_timeout=0.02, num_steps=15)
        until(lambda: len(server.closes) > summary["reconnects"])
    assert (summary["env_steps"], summary["possibly_lost_steps"]) == (server.steps, 0)
    assert {index for _, index in server.transitions} == {0}
    assert max(infer["env_indices"].max() for infer in server.infers) < indices
    assert summary["reconnects"] == (indices == 12)
    assert "".join(logs).count("--stuck-timeout") == 1


@pytest.mark.parametrize("forward", [True, False])
def test_a_plain_server_gets_the_envs_own_infos_where_they_make_arrays(forward):
    class Talkative(Counter):
        def step(self, action):
            info = {"t": self.t + 1, "on": np.True_, "goal": {"at": [1.5, action]}, "say": "so"}
            info |= {"thing": object(), "ragged": [[1], []], "empty": {}, "episode": "mine"}
            return *super().step(action)[:4], info | ({"odd": 1} if action % 2 else {})

    with PlainServer(12) as server:
        collect([Talkative] * 4, server.url, backend="thread", forward_infos=forward)
    for feedback in server.feedbacks:
        after, info = feedback["data"]["obs"]["states"]["obs"], feedback["data"]["info"]
        for (_, t, action, _), row in zip(after, split(info, len(after)), strict=True):
            assert row.pop("episode")["mask"] == (t == 3)
            assert row.pop("_odd", False) == row.pop("odd", 0) == action % 2 * forward
            said = {key: value for key, value in row.items() if key[0] != "_"}
            goal = {"at": [1.5, action], "_at": True}
            np.testing.assert_equal(
                said, {"t": t, "on": True, "goal": goal, "say": "so"} if forward else {}
            )


@pytest.mark.parametrize(
    ("metadata", "error", "says"),
    [
        ({"lockstep": True, "num_envs": 1}, ConfigError, "1 env slots in all"),
        ({"lockstep": True, "action_dim": 7}, ConfigError, "action_dim is 7"),
        ({"lockstep": True, "num_envs": 2, "exchanges": 0}, ServerError, "too few env slots"),
        ({"action_dim": 7, "meddle": lambda *_: True}, ServerError, "action_dim is 7"),
    ],
)
def test_a_server_that_cannot_serve_these_envs_is_an_error(metadata, error, says):
    with PlainServer(**metadata) as server, pytest.raises(error, match=says):
        collect([Counter] * 2, server.url, backend="thread")


def test_a_server_that_misstates_its_action_dim_is_still_used(logs):
    with PlainServer(3, action_dim=7) as server:
        assert collect([Counter], server.url, backend="thread")["env_steps"] == 3
    assert "action_dim is 7" in "".join(logs)


def test_nested_actions_are_refused_for_a_plain_server():
    with PlainServer() as server, pytest.raises(ConfigError, match="one array per action"):
        collect(
            [partial(Sampled, spaces.Tuple([spaces.Discrete(2)]))], server.url, backend="thread"
        )
