"""What is particular to envs on other hosts. test_contract.py covers the rest."""

import asyncio
import io
import subprocess
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from PIL import Image
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from plugrl_async import RemoteVectorEnv, collect, errors
from plugrl_async._base import network
from plugrl_async.protocol import codec
from plugrl_async.remote import host, wire
from tests.conftest import logged
from tests.plain_server import PlainServer
from tests.relay import Relay, free_port
from tests.toys import Counter, until
from tests.vector.test_contract import step_until_valid

LONG = partial(Counter, 10**6)


@pytest.fixture
def remote(stack):
    return lambda *args, **options: stack.enter_context(RemoteVectorEnv(*args, **options))


def ask(link, **request):
    link.send(codec.encode(request))
    return codec.decode(link.recv())


def test_close_only_detaches_and_one_client_drives_at_a_time(env_host, remote, gate):
    url = env_host([partial(Counter, 9, gate), LONG])
    first = remote(url, skip=0.5)
    first.reset(seed=0)
    first.step([50, 50])
    with pytest.raises(errors.NotReady, match="Another client"):
        remote(url)
    with pytest.raises(errors.ConfigError, match="--allow-shutdown"):
        first.shutdown()
    with pytest.raises(errors.ConfigError, match="attributes"):
        first.get_attr("t")
    assert [record.steps for record in first.close()] == [0, 1]
    second = remote(url)
    with pytest.raises(errors.CallTimeout):
        second.reset(seed=0, timeout=0.1)
    gate.open()
    assert second.reset_wait()[0][:, 1].tolist() == [0, 0]
    assert second.step([1, 2])[0][:, 1:3].tolist() == [[1, 1], [1, 2]]


def test_a_bad_request_is_typed_and_changes_no_state(env_host):
    ids, seeds = np.arange(2), wire.to_data([0, 1])

    def step(actions, **changes):
        request = {
            "type": "step",
            "ids": ids,
            "actions": [np.array(actions)],
            "horizon": 0,
            "tolerance": 0,
        }
        return ask(link, **{**request, **changes})

    with connect(env_host([LONG] * 2, backend="thread"), proxy=None) as link:
        ask(link, type="hello", version=1)
        assert step([0, 0])["kind"] == "not_ready"
        assert (
            ask(link, type="reset", ids=ids, seeds=wire.to_data([0]), options=None)["kind"]
            == "wrong_count"
        )
        rows = len(ask(link, type="reset", ids=ids, seeds=seeds, options=None)["ids"])
        assert rows == 2 or codec.decode(link.recv())["type"] == "rows"
        refusals = [
            step([0, 100]),
            step([0, np.nan]),
            step([0]),
            step([0, 0], ids=np.array([0, 0])),
        ]
        refusals += [
            step([0, 0], horizon=10**9),
            ask(link, type="step"),
            ask(link, type="render", ids=ids[:1]),
        ]
        kinds = (
            ["invalid_action"] * 2
            + ["wrong_count"] * 2
            + ["invalid_action", "protocol", "not_ready"]
        )
        assert [refusal["kind"] for refusal in refusals] == kinds
        assert step([7, 7])["obs"][0][:, 1:3].tolist() == [[1, 7]] * 2


def test_an_absurd_number_is_refused_before_an_env_works_on_it(env_host):
    reset = {"type": "reset", "ids": np.arange(1), "options": None}
    with connect(env_host([LONG], backend="thread"), proxy=None) as link:
        ask(link, type="hello", version=1)
        refusal = ask(link, **reset, seeds=["list", [[["int", [["0x" + "f" * 10**6]]]]]])
        assert refusal["kind"] == "protocol" and "4,096 bits" in refusal["message"]
        assert ask(link, **reset, seeds=wire.to_data([2**200]))["type"] == "rows"


def test_options_that_cannot_travel_are_refused(env_host, remote):
    envs = remote(env_host([LONG], backend="thread"))
    with pytest.raises(errors.ConfigError, match="hold a range"):
        envs.reset(options={"levels": [range(3)]})
    assert envs.reset(options={"level": 2})[1]["level"].tolist() == [2]


def test_a_host_that_rejoins_with_other_blocks_is_refused(env_host, remote, stack):
    first, second = (
        int(env_host([partial(SyncVectorEnv, [LONG] * n) for n in sizes]).rpartition(":")[2])
        for sizes in ([2, 1], [1, 2])
    )
    stack.callback((relay := Relay(first)).close)
    envs = remote(f"127.0.0.1:{relay.port}", on_error="restart")
    envs.reset()
    relay.target = second
    relay.cut()
    with pytest.raises(errors.ConfigError, match="other batched envs"):
        for _ in range(9):
            envs.step([0] * 3)


def test_an_invalid_action_steps_no_host(env_host, remote):
    envs = remote([env_host([LONG], backend="thread") for _ in range(2)])
    envs.reset()
    with pytest.raises(errors.InvalidAction, match="100 is outside"):
        envs.step([1, 100])
    assert envs.step([2, 2])[0][:, 1].tolist() == [1, 1]


def test_versions_tokens_origins_and_limits(env_host, remote):
    url = env_host([LONG], token="sesame", serving=(None, 0.01), backend="thread")
    with pytest.raises(errors.ServerError, match="PLUGRL_ENV_TOKEN"):
        remote(url, token="wrong")
    dial = partial(connect, url, additional_headers={"Authorization": "Bearer sesame"}, proxy=None)
    with pytest.raises(InvalidStatus, match="403"), dial(origin="http://page.example"):
        pass
    with dial() as link:
        assert "version 2" in ask(link, type="hello", version=2)["message"]
    with dial() as link, pytest.raises(ConnectionClosed, match="1009"):
        ask(link, type="hello", padding=bytes(20_000))
    assert remote(url, token="sesame").reset()[1]["valid"].all()
    with ExitStack() as links, pytest.raises(InvalidStatus, match="503"):
        for _ in range(host.MAX_CONNECTIONS):
            links.enter_context(dial())


def test_hosts_that_differ_or_are_absent_are_named(env_host, remote):
    urls = [
        env_host([LONG], autoreset_mode=mode, backend="thread") for mode in ("NextStep", "SameStep")
    ]
    with pytest.raises(errors.ConfigError, match="autoreset mode"):
        remote(urls)
    with pytest.raises(errors.ServerError, match="did not answer"):
        remote(f"127.0.0.1:{free_port()}", connect_timeout=0.2)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_partition_truncates_masks_and_heals(env_host, remote, stack, mode):
    near, far = (env_host([LONG] * 2, autoreset_mode=mode, backend="thread") for _ in range(2))
    relay = Relay(int(far.rpartition(":")[2]))
    stack.callback(relay.close)
    envs = remote([near, f"127.0.0.1:{relay.port}"], on_error="restart", host_timeout=2, max_lag=1)
    envs.reset(seed=0)
    last = envs.step([1] * 4)[0]
    relay.flowing.clear()
    obs, rewards, _, truncated, infos = envs.step([2] * 4)
    away = [False, False, True, True]
    assert truncated.tolist() == infos["restarted"].tolist() == infos["offline"].tolist() == away
    assert (obs[2:] == last[2:]).all() and rewards.tolist() == [2, 2, 0, 0]
    assert [(r.env_index, r.steps, r.truncated) for r in envs.finished_episodes()] == [
        (2, 1, True),
        (3, 1, True),
    ]
    for _ in range(5):
        infos = envs.step([3] * 4)[4]
        assert (~infos["valid"]).tolist() == infos["offline"].tolist() == away
    relay.flowing.set()
    obs, *_, infos = step_until_valid(envs, 2)
    assert infos["reset_only"][2] and obs[2, 1] == 0 and not infos["offline"].any()
    assert step_until_valid(envs, 2, action=9)[0][2, 1:3].tolist() == [1, 9]
    assert not envs.finished_episodes()


@pytest.mark.parametrize(
    ("on_error", "says"), [("raise", "was lost"), ("restart", "did not rejoin")]
)
def test_a_lost_host_raises_in_the_end(spawn, remote, on_error, says):
    server = spawn("serve-envs", "probe-v1", "--num-envs", 2, "--port", 0)
    envs = remote(logged(server, r"ws://127.0.0.1:\d+")[0], on_error=on_error, rejoin_timeout=0.3)
    envs.reset()
    server.kill()
    with pytest.raises(errors.WorkerDied, match=f"envs 0 to 1 {says}"):
        while True:
            envs.step(np.zeros((2, 3)))


@pytest.fixture
def certificate(tmp_path):
    path = tmp_path / "own.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    request += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*request.split(), "-keyout", path, "-out", path], check=True, capture_output=True
    )
    return path


def test_the_command_serves_pictures_over_tls_and_may_be_shut_down(spawn, remote, certificate):
    server = spawn(
        "serve-envs",
        "classic-v1",
        "--num-envs",
        2,
        "--port",
        0,
        "--render",
        "--allow-shutdown",
        "--tls-cert",
        certificate,
    )
    url = logged(server, r"wss://127.0.0.1:\d+")[0]
    with pytest.raises(errors.ServerError, match="not trusted"):
        remote(url)
    envs = remote(url, tls_ca=certificate)
    envs.reset(options={"low": 0.2, "high": 0.2})
    assert Image.open(io.BytesIO(envs.render_png(1, timeout=60))).size == (600, 400)
    assert np.array_equal(*envs.render())
    envs.shutdown()
    assert server.wait(30) == 0


def test_remote_envs_stream_to_a_plugrl_server_over_tls(env_host, remote, certificate):
    envs = remote(env_host([Counter] * 4, autoreset_mode="SameStep"), skip=0.5)
    with PlainServer(10**9, horizon=2, tls=network.server_tls(certificate, None)) as server:
        url = f"wss://127.0.0.1:{server.port}"
        with pytest.raises(errors.ServerError, match="--tls-ca"):
            collect(envs, url)
        summary = collect(envs, url, tls_ca=certificate, num_steps=100)
        assert until(lambda: server.steps == summary["env_steps"])


@pytest.mark.parametrize("others", [0, 1], ids=["the only host", "one of two"])
def test_a_reset_while_a_host_is_away_keeps_its_seed(env_host, remote, stack, others):
    relay = Relay(int(env_host([LONG] * 2, backend="thread").rpartition(":")[2]))
    stack.callback(relay.close)
    near = [env_host([LONG], backend="thread") for _ in range(others)]
    envs = remote([f"127.0.0.1:{relay.port}", *near], on_error="restart", host_timeout=1)
    expected = envs.reset(seed=123)[0]
    relay.flowing.clear()
    envs.send([0, 0], [0, 1])
    assert envs.recv(2).infos["restarted"].all()
    envs.send([0], [0])  # env 0 now waits for its host, and env 1 is idle
    envs.reset_async(seed=123, options={"level": 4})
    if others:
        assert envs.reset_wait()[1]["valid"].tolist() == [False, False, True]
        relay.flowing.set()
        batch = envs.recv(2)
        obs, infos = batch.observations[np.argsort(batch.env_ids)], batch.infos
    else:
        with pytest.raises(errors.CallTimeout):
            envs.reset_wait(0.1)
        relay.flowing.set()
        obs, infos = envs.reset_wait()
    assert (obs == expected[:2]).all() and infos["level"].tolist() == [4, 4]


def test_a_host_of_blocks_beside_one_of_single_envs(env_host, remote):
    hosts = env_host([partial(SyncVectorEnv, [LONG] * 2)]), env_host([LONG])
    envs = remote(hosts)
    envs.reset()
    for t in (1, 2, 3):
        infos = envs.step([0, 0, 0])[4]
        assert infos["t"].tolist() == [t] * 3 and infos["_t"].all()


def test_a_cancellation_that_comes_as_a_close_ends_is_not_lost():
    """Or a link that is closed just as its host goes would reconnect for ever."""

    async def main():
        async def close():
            task.cancel()

        async def close_and_go_on():
            await network.close_or_abort(None, close())
            await asyncio.sleep(0)

        await asyncio.wait([task := asyncio.create_task(close_and_go_on())])
        return task.cancelled()

    assert asyncio.run(main())
