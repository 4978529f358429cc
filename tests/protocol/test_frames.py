"""Packed frames: alone, with our policy server, and with env hosts."""

import random
import tracemalloc
from functools import partial

import lz4.block
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

from plugrl_async import RemoteVectorEnv, collect
from plugrl_async.errors import ProtocolError, ServerError
from plugrl_async.protocol import frames
from plugrl_async.protocol.codec import Gather
from tests.relay import Relay
from tests.toys import Film, assert_true_pictures, until
from tests.vector.test_contract import assert_same

SIZES = [1024, 1024, 1024, 2000]


def pack(packer, slots, rows):
    columns = np.split(np.array(rows), np.cumsum(SIZES)[:-1], axis=1)
    everyone = np.arange(len(rows))
    return packer.pack(np.array(slots), [Gather(c.copy(), everyone, c.shape[1:]) for c in columns])


def test_any_sequence_of_rows_comes_back_whole(monkeypatch):
    monkeypatch.setattr(frames, "HELD_BYTES", 3 * sum(SIZES))  # slots 3 and 4 find no room
    rng, packer, unpacker = random.Random(0), frames.FramePacker(SIZES), frames.FrameUnpacker(1e6)
    twin, origins = frames.FramePacker(SIZES), set()
    twin._find_changes = frames.find_changes  # in place of the kernel
    for _ in range(300):
        slots = rng.choices(range(5), k=rng.randint(1, 6))
        rows = [np.repeat(np.uint8(rng.choices(range(3), k=4)), SIZES) for _ in slots]
        packed = pack(packer, slots, rows)
        assert (unpacker.unpack(packed) == rows).all()
        assert repr(packed) == repr(pack(twin, slots, rows))
        origins.update(packed["origins"])
    assert origins == {0, 1, 2, 3} and len(unpacker._held) == 3


def test_noise_is_tried_ever_less_often_and_packing_comes_back():
    rng, packer = np.random.default_rng(0), frames.FramePacker(SIZES)
    unpacker, tries = frames.FrameUnpacker(1e6), []
    for t in range(900):
        rows = rng.integers(256 if t < 600 else 1, size=(2, sum(SIZES)), dtype=np.uint8)
        if packed := pack(packer, [0, 1], rows):
            assert (unpacker.unpack(packed) == rows).all()
            tries.append(t)
    assert sum(t < 600 for t in tries) == 10 and tries[-100:] == list(range(800, 900))


GOOD = {"sizes": [1024], "slots": np.array([0]), "origins": b"\0"}
GOOD["data"] = lz4.block.compress(bytes(1024), store_size=False)
HOSTILE = {
    "expand": {"sizes": [1 << 20], "slots": np.zeros(5000, int), "origins": b"\1" * 5000},
    "would expand": {"sizes": [1 << 62]},
    "LZ4 block of 50,000,000": {"sizes": [50_000_000]},
    "LZ4 block of 1,024": {"data": lz4.block.compress(bytes(10**7), store_size=False)},
    "LZ4 block of 1,025": {"sizes": [1025]},
    "an LZ4 block": {"data": "text"},
    "bytes or more": {"sizes": [1]},
    "from -1 to 262143": {"slots": np.array([262_144])},
    "from -1": {"slots": np.array([-2])},
    "must be int": {"slots": [0]},
    "a byte for each": {"origins": b""},
    "missing": {"origins": b"\2"},
    "does not fit": {"sizes": [1024, 1025], "origins": b"\0\3"},
}


@pytest.mark.parametrize("says", HOSTILE)
def test_what_would_expand_too_far_or_is_malformed_is_refused_in_little_memory(says):
    assert frames.FrameUnpacker(64 << 20).unpack(GOOD).shape == (1, 1024)
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError, match=says):
            frames.FrameUnpacker(64 << 20).unpack(GOOD | HOSTILE[says])
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("batching", "horizon"), [("padded", 1), ("compact", 1), ("compact", 2)])
def test_the_server_sees_every_picture_across_resets_and_reconnects(
    policy_server, batching, horizon
):
    requests, batches = [], []

    def policy(request):
        requests.append(request)
        if len(requests) % 40 == 0:
            relay.cut()
        return np.zeros(len(request.mask), int)

    url = policy_server(policy, batches.append, action_horizon=horizon)
    relay = Relay(int(url.rpartition(":")[2]))
    fns = [partial(Film, length) for length in (1, 2, 5, 9, 30)]
    summary = collect(fns, f"127.0.0.1:{relay.port}", skip=0.5, batching=batching, num_steps=500)
    relay.close()
    assert (
        summary["reconnects"] >= 2 and summary["sent_bytes"] < Film.BYTES * summary["env_steps"] / 5
    )
    for request in requests:
        assert_true_pictures(request.obs, request.mask)
    for done in until(lambda: list(batches)):
        assert_true_pictures(done.obs), assert_true_pictures(done.next_obs)


def test_the_servers_limit_holds_for_what_a_message_expands_to(policy_server):
    with pytest.raises(ServerError, match=r"would expand.*--max-message-mb"):
        collect([Film] * 8, policy_server(max_message_mb=0.02), backend="thread")


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_host_sends_each_client_few_bytes_and_every_picture(env_host, mode):
    fns = [partial(Film, length) for length in (1, 4, 30)]
    relay = Relay(int(env_host(fns, autoreset_mode=mode).rpartition(":")[2]))
    for seed in (0, 7):  # the second client holds no frames
        sync = SyncVectorEnv(fns, autoreset_mode=mode)
        with RemoteVectorEnv(f"127.0.0.1:{relay.port}") as envs:
            assert_same(envs.reset(seed=seed), sync.reset(seed=seed))
            for _ in range(40):
                assert_same(envs.step([0, 0, 0]), sync.step([0, 0, 0]))
    relay.close()
    assert 0 < relay.passed < 240 * Film.BYTES / 5


@pytest.mark.parametrize("game", ["Breakout", "MsPacman"])
def test_an_atari_step_takes_under_a_kilobyte(run, game):
    summary = run(
        *f"atari-v1 --env.name {game}NoFrameskip-v4 --num-envs 8 --num-steps 2000".split()
    )
    assert summary["sent_bytes"] / summary["env_steps"] < 1000
