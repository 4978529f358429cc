"""Our policy server, with our client and with rude ones."""

import time
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from plugrl_async import StopServing, collect
from plugrl_async.errors import ServerError
from plugrl_async.protocol import codec
from plugrl_async.protocol.spaces import to_header
from plugrl_async.server.actions import RandomPolicy
from tests import hostile
from tests.client.test_client import FNS
from tests.plain_client import PlainClient
from tests.toys import Counter, Faulty, noop, until


def echo_step(request):
    return request.obs["states"]["obs"][:, 1].astype(int) + 10


def chains_of(batches):
    chains = defaultdict(list)
    for done in batches:
        for k, env in enumerate(done.env_ids):
            rows = done.obs["states"]["obs"][k], done.next_obs["states"]["obs"][k]
            chains[env].append(
                (*rows, done.actions[0, k], done.steps[k], done.terminated[k], done.truncated[k])
            )
    return chains


@pytest.mark.parametrize(("batching", "horizon"), [("padded", 1), ("padded", 3), ("compact", 3)])
def test_the_hook_gets_every_real_transition_once(policy_server, batching, horizon):
    requests, batches = [], []
    url = policy_server(
        lambda r: requests.append(r) or echo_step(r), batches.append, action_horizon=horizon
    )
    summary = collect(FNS, url, skip=0.5, batching=batching, num_steps=600)
    assert summary["skipped_share"] > 0 and summary["possibly_lost_steps"] == 0
    assert until(lambda: sum(done.steps.sum() for done in batches) == summary["env_steps"])
    assert ({len(request.mask) for request in requests} == {4}) == (batching == "padded")
    chains = chains_of(batches)
    assert sorted(chains) == list(range(len(FNS)))
    for chain in chains.values():
        expected = None
        for before, after, action, steps, terminated, truncated in chain:
            assert before[1] == 0 if expected is None else (before == expected).all()
            assert (after[0], after[1] - before[1], after[2]) == (before[0], steps, action)
            assert action == before[1] + 10
            expected = None if terminated or truncated else after
        assert expected is None  # the disconnect truncated what was open


def test_a_restart_truncates_the_last_real_step(policy_server):
    batches = []

    def policy(request):
        return np.where(request.obs["states"]["obs"][:, 1] == 2, 99, 0)

    url = policy_server(policy, batches.append)
    collect([partial(Faulty, length=9)], url, on_error="restart", num_steps=5, backend="thread")
    chain = until(lambda: len(found := chains_of(batches)[0]) >= 4 and found)
    assert [(after[1], truncated) for _, after, *_, truncated in chain[:4]] == [
        (1, False),
        (2, True),
    ] * 2


def test_a_stuck_group_sends_masked_messages(policy_server, gate):
    masks = []

    def policy(request):
        masks.append(request.env_ids.tolist())
        if len(masks) == 4:
            gate.open()
        return echo_step(request)

    fns = [partial(Counter, gate=gate), Counter]
    summary = collect(fns, policy_server(policy), stuck_timeout=0.2, num_steps=20, num_workers=2)
    assert masks[:4] == [[0], [1], [1], [1]] and summary["reconnects"] == 0


REUSING = hostile.infer(reuse=np.array([True, False]), data=hostile.observation(1))
RUDE = {
    "binary frames": ["hello"],
    "msgpack": [b"\xc1"],
    "type 'infer'": [hostile.feedback()],
    "at least one row": [hostile.infer(())],
    "distinct": [hostile.infer((1, 1))],
    "n=2": [hostile.infer(data=hostile.observation(3))],
    "exactly images": [hostile.infer(data={})],
    "no observation to reuse": [REUSING],
    "has no action": [hostile.infer(), hostile.feedback((5,))],
    "NaN": [hostile.infer(), hostile.feedback(rewards=np.array([0, np.nan]))],
    "asks again": [hostile.infer(), hostile.feedback((0,)), hostile.infer()],
    "to reuse": [hostile.infer(), hostile.feedback(terminated=np.ones(2, bool)), REUSING],
    "changed": [hostile.infer(), hostile.feedback(obs={**hostile.observation(2), "images": {}})],
    "exceeds limit": [bytes(3 << 20)],
    "Feedback timeout": [hostile.infer()],
}


@pytest.mark.parametrize("reason", RUDE)
def test_a_bad_client_is_closed_with_a_reason_and_others_go_on(policy_server, reason):
    url = policy_server(discrete_actions=3, max_message_mb=2, feedback_timeout=2)
    ours = {"PlugRL-Action-Space": to_header(spaces.Discrete(3))[0]}
    with connect(url, proxy=None) as good, connect(url, proxy=None, additional_headers=ours) as bad:
        with pytest.raises(ConnectionClosed) as closed:
            for message in RUDE[reason]:
                bad.send(codec.encode(message) if isinstance(message, dict) else message)
            while True:
                bad.recv()
        assert reason in closed.value.rcvd.reason
        assert "masked-slots" in codec.decode(good.recv())["data"]["features"]
        frames = {str(k): np.zeros((64, 84, 84, 1), np.uint8) for k in range(4)}
        good.send(
            codec.encode(
                hostile.infer(range(64), data={**hostile.observation(64), "images": frames})
            )
        )
        assert codec.decode(good.recv())["data"]["action"].shape == (1, 64)


def test_browsers_are_refused(policy_server):
    with pytest.raises(InvalidStatus, match="403"):
        connect(policy_server(), origin="http://page.example", proxy=None).__enter__()


def test_a_message_past_the_limit_is_a_clear_error(policy_server):
    with pytest.raises(ServerError, match="too large"):
        collect([Counter] * 64, policy_server(max_message_mb=0.001), backend="thread")


def test_a_policy_that_computes_past_the_ping_timeout_keeps_its_link(policy_server):
    def policy(request):
        time.sleep(2.5)
        raise StopServing

    summary = collect(
        [Counter], policy_server(policy, ping_timeout=1), ping_timeout=1, backend="thread"
    )
    assert (summary["reason"], summary["reconnects"]) == ("server stopped", 0)


def test_random_actions_lie_in_their_space():
    open_sided = spaces.Box(
        np.array([-np.inf, 5, -np.inf]), np.array([-7, np.inf, np.inf]), dtype=np.float64
    )
    others = spaces.Discrete(2, start=-5), spaces.MultiBinary(2), spaces.Box(3, 4, (2,), np.uint8)
    for space in (*hostile.ACTION_SPACES, open_sided, *others):
        actions = RandomPolicy(space, np.random.default_rng(0)).draw((1, 50))[0]
        assert all(action in space for action in actions) and len(np.unique(actions)) > 1


def test_a_plain_client_may_send_what_plugrls_server_accepts(policy_server, logs):
    requests, batches = [], []
    url = policy_server(lambda r: requests.append(r) or noop(r), batches.append, action_dim=1)
    states = {"flat": np.arange(2.0), "grid": np.ones((2, 3, 4), np.float32)}
    obs = {"images": {}, "states": states, "text": "for all"}
    with PlainClient(url) as client:
        client.infer([0, 1], obs)
        client.feedback([0, 5], done=[0, 5], obs=obs)  # env 5 has no action
        client.infer([0, 2], obs)
    np.testing.assert_equal(requests[0].obs, obs | {"text": ["for all"] * 2})
    assert batches[0].env_ids.tolist() == [0] and "env 5, which has no action" in "".join(logs)
