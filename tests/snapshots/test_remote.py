"""States travel to and from hosts as plain data."""

import pickle
from functools import partial

import gymnasium as gym
import lz4.block
import numpy as np
import pytest
from websockets.sync.client import connect

from plugrl_async import RemoteVectorEnv, errors, make_vec
from plugrl_async.envs import Spot
from plugrl_async.envs.atari.family import Atari
from plugrl_async.envs.snapshots import ale
from plugrl_async.protocol import codec
from plugrl_async.remote import states, wire
from tests.remote.test_remote import ask
from tests.snapshots.replay import assert_restores
from tests.toys import Counter


@pytest.mark.parametrize(
    "family, options",
    [
        ("atari-v1", {"protocol": "machado"}),
        ("mujoco-v1", {"randomize": ["body_mass=0.5:2"]}),
        ("gym-v1", {"name": "Ant-v5"}),
        ("classic-v1", {}),
        ("dummy-v1", {}),
    ],
)
def test_states_go_both_ways(stack, env_host, family, options):
    local = stack.enter_context(make_vec(family, 2, num_workers=1, max_episode_steps=9, **options))
    remote = stack.enter_context(RemoteVectorEnv(env_host(local.env_fns, num_workers=1)))
    assert_restores(local, remote, 5, 12)
    assert_restores(remote, local, 9, 12)


def test_an_env_with_the_users_code_is_refused(stack, engine, env_host):
    local, remote = engine([Counter]), stack.enter_context(RemoteVectorEnv(env_host([Counter])))
    local.reset()
    remote.reset()
    for call in (remote.get_state, partial(remote.set_state, local.get_state())):
        with pytest.raises(errors.ConfigError, match="only the states of the built-in families"):
            call()
    assert remote.step([1])[4]["valid"].all()


def test_a_host_unpickles_nothing_and_outlives_a_malformed_state(engine, env_host, tmp_path):
    class Plants:
        def __reduce__(self):
            return open, (str(tmp_path / "planted"), "w")

    factories = [partial(gym.make, "CartPole-v1")]
    (local := engine(factories)).reset()
    (state,), payload = local.get_state(), pickle.dumps(Plants())
    with connect(env_host(factories), proxy=None) as link:
        ask(link, type="hello", version=wire.VERSION)
        for content in (payload, lz4.block.compress(payload), [[], None, 3]):
            sent = wire.to_data({"EnvState": (state.kind, content, False, (0.0, 0, 0))})
            reply = ask(link, type="restore", ids=np.arange(1), state=sent)
            assert "refused" in wire.from_data(reply["extras"])[0]
        link.send(
            codec.encode({"type": "restore", "ids": np.arange(1), "state": states.pack(state)})
        )
        assert not wire.from_data(codec.decode(link.recv())["extras"])
    assert not (tmp_path / "planted").exists()


def test_a_state_whose_pointers_lead_astray_is_refused_before_any_is_written():
    env = Atari().make(Spot())
    env.reset(seed=0)
    state, actions, pictures, masks, frame = ale.save(env.ale)
    for damaged in (
        (state, actions, pictures, [(0, 10**6)] * 6, frame),
        (state, actions, pictures, masks, (True, False, 10**6)),
        (state, actions, [picture * 2 for picture in pictures], masks, frame),
    ):
        with pytest.raises(ValueError, match=r"outside its table|do not fit"):
            ale.restore(env.ale, damaged)
