"""No client harms another, or either server."""

import random
import signal
import socket
import threading
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from websockets.client import ClientProtocol
from websockets.exceptions import InvalidStatus
from websockets.uri import parse_uri

from plugrl_async import RemoteVectorEnv, collect, serve_envs
from plugrl_async._base import network
from plugrl_async._base.serving import _MIN_HANDSHAKES, _Peer
from plugrl_async._base.system import run_loop
from plugrl_async.cli.main import main
from plugrl_async.client.framing import Framer
from plugrl_async.errors import ConfigError, EnvError, NotReady, ProtocolError, ServerError
from plugrl_async.protocol import codec
from plugrl_async.protocol.spaces import describe
from plugrl_async.remote import host, wire
from plugrl_async.remote.host import EnvHost
from plugrl_async.server.options import ServerOptions
from plugrl_async.server.server import PolicyServer
from tests import hostile, hostile_sessions
from tests.agents import Keeper
from tests.conftest import in_thread
from tests.hostile_decoders import DECODERS, client, result_sessions
from tests.plain_client import PlainClient, observation
from tests.plain_server import serving
from tests.toys import Counter, Faulty, Sampled, alternate, until

QUICK = {"backend": "thread", "num_steps": 4}


def test_a_key_may_be_required(policy_server, monkeypatch, logs):
    with pytest.raises(ConfigError, match="needs the key in PLUGRL_API_KEY"):
        policy_server(require_key=True)
    monkeypatch.setenv("PLUGRL_API_KEY", " secret\n")
    url = policy_server(require_key=True)
    assert collect([Counter], url, **QUICK)["env_steps"]
    for wrong in ("", "secre"):
        monkeypatch.setenv("PLUGRL_API_KEY", wrong)
        with pytest.raises(ServerError, match="HTTP 401"):
            collect([Counter], url, **QUICK)
    assert "secre" not in "".join(logs)


@pytest.mark.parametrize("secret", [" ", "top\nsecret", "top secr\xe9t"])
def test_a_blank_or_broken_secret_is_refused_and_not_shown(monkeypatch, secret):
    monkeypatch.setenv("PLUGRL_API_KEY", secret)
    for start in (
        lambda: serve_envs([Counter], port=0, token=secret),
        lambda: RemoteVectorEnv("127.0.0.1:1", token=secret),
        lambda: PolicyServer(ServerOptions(require_key=True)),
    ):
        with pytest.raises(ConfigError, match="one line of ASCII") as refused:
            start()
        assert "top" not in str(refused.value)


def test_a_password_in_an_address_is_not_shown(policy_server, logs):
    collect([Counter], policy_server().replace("//", "//me:hunter2@") + "/?key=hunter2", **QUICK)
    with pytest.raises(ConfigError) as refused:
        network.url_for("ws://me:hunter2/x@127.0.0.1", None)
    assert "Connected" in "".join(logs) and "hunter2" not in f"{logs}{refused.value}"


@pytest.mark.parametrize("blank", ["", " ", "[]"])
def test_a_blank_host_binds_nothing(capsys, blank):
    for words in (
        ["serve-policy", "--port", "0", "--host"],
        ["serve-policy", "--port", "0", "--metrics-port", "0", "--metrics-host"],
        ["serve-envs", "classic-v1", "--allow-no-token", "--port", "0", "--host"],
    ):
        assert main([*words, blank]) == 2 and "is blank" in capsys.readouterr().err


def test_beyond_loopback_a_server_needs_a_key_unless_it_is_told_otherwise(monkeypatch, stack):
    def start(**options):
        server = PolicyServer(ServerOptions(action_dim=1, **options))
        return stack.enter_context(in_thread(server.serve, server.stop))

    monkeypatch.setattr(network, "is_loopback", lambda _: False)
    with pytest.raises(ConfigError, match=r"PLUGRL_API_KEY.*--no-key"):
        start()
    monkeypatch.setenv("PLUGRL_API_KEY", "secret")
    with pytest.raises(InvalidStatus, match="401"):
        PlainClient(start()).__enter__()
    with PlainClient(start(no_key=True)) as client:
        assert len(client.infer([0]))


@pytest.mark.parametrize("same_origin", [True, False])
def test_a_key_follows_a_redirect_only_within_its_origin(monkeypatch, stack, same_origin):
    def listen(respond):
        return f"ws://127.0.0.1:{stack.enter_context(serving(bool, process_request=respond))}"

    def respond(link, request):
        keys.append(request.headers.get("Authorization"))
        response = link.respond(401 if request.path == "/moved" else 302, "")
        response.headers["Location"] = f"{first if same_origin else other}/moved"
        return response

    keys, first, other = [], listen(respond), listen(respond)
    monkeypatch.setenv("PLUGRL_API_KEY", "secret")
    with pytest.raises(ServerError, match="401"):
        collect([Counter], first, **QUICK)
    with pytest.raises(ServerError):
        RemoteVectorEnv(first, token="sesame")
    sent = ["Api-Key secret", "Bearer sesame"]
    assert (keys[::2], keys[1::2]) == (sent, sent if same_origin else [None, None])


def test_keepalive_goes_by_the_name_that_macos_has_for_it(monkeypatch):
    idle = socket.TCP_KEEPIDLE
    monkeypatch.delattr(socket, "TCP_KEEPIDLE")
    monkeypatch.setattr(socket, "TCP_KEEPALIVE", idle, raising=False)
    with socket.socket() as sock:
        network.prepare_connection(sock)
        assert sock.getsockopt(socket.IPPROTO_TCP, idle) == 30


def test_connections_are_capped_and_silent_ones_keep_nobody_out(policy_server, stack):
    url = policy_server(max_connections=1, action_dim=1)
    address = "127.0.0.1", parse_uri(url).port
    silent = [
        stack.enter_context(socket.create_connection(address)) for _ in range(_MIN_HANDSHAKES)
    ]
    with PlainClient(url) as client:
        assert silent[0].recv(1) == b"" and len(client.infer([0]))
        with pytest.raises(InvalidStatus, match="503"):
            PlainClient(url).__enter__()
    assert collect([Counter], url, **QUICK)["env_steps"]


def test_a_collector_with_the_wrong_env_is_closed_alone(policy_server):
    url = policy_server(alternate)
    for _ in range(2):
        assert collect([lambda: gym.make("CartPole-v1")], url, **QUICK)["env_steps"]
        with pytest.raises(ServerError, match=r"ValueError.*the same env"):
            collect([lambda: gym.make("Acrobot-v1")], url, **QUICK)


def test_our_client_fails_with_the_reason_when_it_breaks_a_rule(policy_server, monkeypatch):
    monkeypatch.setattr(Framer, "feedback", lambda *_: codec.encode(hostile.infer()))
    with pytest.raises(ServerError, match="Expected a message of type 'feedback'"):
        collect([Counter], policy_server(), **QUICK)


def vast_answer(client):
    client.ask(range(1000))


def vast_reuse(client):
    obs = observation([], camera=np.zeros((0, 224, 224, 3), np.uint8))
    client.send("infer", range(20), obs, reuse=np.ones(20, bool), mask=np.zeros(20, bool))


def ever_more_envs(client):
    for k in range(8):
        client.infer([k], observation([k], width=2**17 - 4))
        client.feedback([])
    client.ask([8], observation([8], width=2**17 - 4))


def one_long_text(client):
    client.infer(range(20))
    client.feedback([])
    client.ask([20], observation([20]) | {"text": np.array(["x" * 10**5])})


@pytest.mark.parametrize("code", ["policy", "agent"])
@pytest.mark.parametrize("attack", [vast_answer, vast_reuse, ever_more_envs, one_long_text])
def test_a_small_message_cannot_take_much_memory(policy_server, logs, attack, code):
    def zeros(request):
        return np.zeros((len(request.mask), 4096), np.float32)

    given = {code: zeros if code == "policy" else Keeper(zeros)}
    with PlainClient(policy_server(**given, action_dim=4096, max_message_mb=1)) as client:
        attack(client)
        assert client.last_words() == (1001, "plugrl-server-resync")
    assert ("no observation" if attack is vast_reuse else "--max-message-mb") in logs[-1]


def test_an_error_of_the_servers_own_ends_the_client_with_the_cause(policy_server, monkeypatch):
    def fail(*_):
        raise MemoryError("no room")

    monkeypatch.setattr("plugrl_async.server.actions.RandomPolicy.draw", fail)
    with pytest.raises(ServerError, match=r"MemoryError.*no room"):
        collect([Counter], policy_server(), **QUICK)


def test_a_hooks_time_is_the_servers(policy_server):
    with PlainClient(policy_server(hook=lambda _: time.sleep(0.1), action_dim=1)) as client:
        client.infer([0])
        client.feedback([0], done=[0])
        client.ask([0])
        assert client.answer()["server_seconds"] >= 0.1


def handshake(url, stack):
    protocol = ClientProtocol(parse_uri(url))
    sock = stack.enter_context(socket.create_connection(("127.0.0.1", protocol.uri.port)))
    protocol.send_request(protocol.connect())
    sock.sendall(b"".join(protocol.data_to_send()))
    while not protocol.events_received():
        protocol.receive_data(sock.recv(1))
    return protocol, sock


@pytest.mark.parametrize("kind", ["envs", "policy"])
@pytest.mark.parametrize("flood", ["pings", "fragments"])
def test_frames_that_no_size_limit_covers_are_bounded(policy_server, env_host, stack, kind, flood):
    url = policy_server(action_dim=1) if kind == "policy" else env_host([Counter], backend="thread")
    protocol, sock = handshake(url, stack)
    protocol.send_binary(b"", fin=False)
    sock.sendall(b"".join(protocol.data_to_send()))
    protocol.send_ping(bytes(125)) if flood == "pings" else protocol.send_continuation(b"", False)
    frames = b"".join(protocol.data_to_send()) * 1000
    with pytest.raises(ConnectionError):
        for _ in range(2**26 // len(frames)):
            sock.sendall(frames)


@pytest.fixture
def frozen(stack):
    """Connects, sends messages, and reads nothing more once the answers have begun."""

    def start(url, *messages):
        protocol, sock = handshake(url, stack)
        for message in messages:
            protocol.send_binary(codec.encode(message))
        sock.sendall(b"".join(protocol.data_to_send()))
        until(lambda: len(sock.recv(20_000, socket.MSG_PEEK)) == 20_000)

    return start


HUGE = partial(Sampled, spaces.Box(0, 1, (2**22,), np.float32))
RESET = {"type": "reset", "ids": np.arange(1), "seeds": wire.to_data([0]), "options": None}
HELLO = {"type": "hello", "version": 1, "client": "frozen"}


def test_a_frozen_driver_gives_way_to_the_next(env_host, frozen, monkeypatch, logs):
    monkeypatch.setattr(host, "SILENT_SECONDS", 1.0)
    # A ping that went out before the large message would find the driver out instead.
    monkeypatch.setattr(_Peer, "start_keepalive", lambda _: None)
    frozen(url := env_host([HUGE], backend="thread"), HELLO, RESET)
    until(lambda: "has detached" in "".join(logs))
    with RemoteVectorEnv(url) as envs:
        assert envs.num_envs == 1


@pytest.mark.parametrize("kind", ["envs", "policy"])
def test_a_frozen_client_keeps_no_server_from_stopping(engine, frozen, monkeypatch, kind):
    async def serve(sock):
        await server.serve(sock)
        ended.set()

    monkeypatch.setattr(host, "SILENT_SECONDS", 1000)
    if kind == "envs":
        server, ended = EnvHost(engine([HUGE], backend="thread"), None), threading.Event()
        stop, messages = server.stop.set, [HELLO, RESET]
    else:
        server, ended = PolicyServer(ServerOptions(action_dim=2**21)), threading.Event()
        stop, messages = server.stop, [hostile.infer()]
    with in_thread(serve, stop) as url:
        frozen(url, *messages)
    assert ended.is_set()


class Picky(Faulty):
    def reset(self, *, seed=None, options=None):
        if options or seed == 100:
            self.commit()
        return super().reset(seed=seed)


@pytest.mark.parametrize(("fault", "on_error"), [("raise", "raise"), ("kill", "restart")])
def test_a_reset_that_an_env_refuses_fails_alone(env_host, fault, on_error):
    url = env_host([partial(Picky, fault), Counter], on_error=on_error, num_workers=2)
    with RemoteVectorEnv(url) as envs:
        for arguments in ({"options": {"low": 1}}, {"seed": 100}):
            with pytest.raises(EnvError, match=r"(?s)refused.*(broke|SIGKILL)") as refused:
                envs.reset(**arguments)
            with pytest.raises(NotReady, match="refused"):
                envs.step([0, 0])
            assert refused.value.env_ids == (0,)
        envs.reset(seed=1)
        assert envs.step([4, 5])[0][:, 1:3].tolist() == [[1, 4], [1, 5]]


def test_serve_envs_restores_the_signal_handlers(logs):
    def interrupt():
        until(lambda: signal.getsignal(signal.SIGTERM) is not before[1])
        signal.raise_signal(signal.SIGTERM)

    before = [*map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))]
    threading.Thread(target=interrupt, daemon=True).start()
    serve_envs([Counter], port=0, backend="thread")
    assert [*map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))] == before


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_gives_a_result_or_a_refusal(name):
    (sessions, play), rng = DECODERS[name], random.Random(0)
    assert sum(whole := [*map(play, sessions())]) >= len(whole) / 2
    damaged = [hostile_sessions.damaged(rng.choice(sessions()), rng) for _ in range(300)]
    assert 0 < sum(map(play, damaged)) / 300 < sum(whole) / len(whole)


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"extras": wire.to_data({0: {"info": 3}})}, "extras of the wrong kind"),
        ({"extras": wire.to_data({0: {"last_reward": 1.0}})}, "extras of the wrong kind"),
        ({"extras": wire.to_data({0.0: {"info": {}}})}, "extras of the wrong kind"),
        ({"extras": wire.to_data({0: {"block_info": (2, {})}})}, "not the first of a block"),
        ({"ids": np.array([0, 2])}, "distinct ids"),
        ({"flags": np.zeros((4, 2), bool)}, "a step where a reset was due"),
    ],
)
def test_a_hosts_malformed_rows_are_refused(changes, says):
    message = codec.decode(result_sessions()[0][0])
    with client() as read:
        assert read(message).infos["reset_only"].tolist() == [True, True]
    with client() as read, pytest.raises(ProtocolError, match=says):
        read(message | changes)


NAN_BOUND = describe(spaces.Box(0, 9, (2,), np.int64)) | {"low": np.array([np.nan, 0])}


@pytest.mark.parametrize(
    ("changes", "error", "says"),
    [
        ({"num_envs": 0}, ProtocolError, "has 0 envs"),
        ({"num_envs": 2.0}, ProtocolError, "has 2.0 envs"),
        ({"num_envs": 1 << 40}, ConfigError, "GB of memory"),
        ({"heads": np.array([1, 0])}, ProtocolError, "not runs of its envs"),
        ({"heads": np.array([0, 7])}, ProtocolError, "not runs of its envs"),
        ({"heads": np.array([0])}, ProtocolError, "not runs of its envs"),
        ({"action_space": NAN_BOUND}, ProtocolError, "malformed"),
    ],
)
def test_a_hosts_malformed_hello_is_refused(changes, error, says):
    with pytest.raises(error, match=says), client(**changes):
        pass


@pytest.mark.parametrize("target", ["agent", "policy", "host"])
def test_damaged_sessions_harm_no_server(stack, target):
    async def play_all():
        rng, answers = random.Random(0), []
        for session in sessions:
            assert len(await talk(session)) >= 2
        for _ in range(300):
            session = hostile_sessions.damaged(rng.choice(sessions), rng)
            answers.append(len(await talk(hostile_sessions.damaged(session, rng))))
        assert len({*answers}) >= 3  # they fail at different depths

    sessions = hostile_sessions.collector_sessions()
    talk = partial(hostile_sessions.talk_to_policy_server, with_agent=target == "agent")
    if target == "host":
        sessions, (envs, server) = hostile_sessions.driver_sessions(), hostile_sessions.env_host()
        talk = partial(
            hostile_sessions.talk_to_env_host, envs=stack.enter_context(envs), host=server
        )
    run_loop(play_all())
