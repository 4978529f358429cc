"""rlmesh's remote env inside our engine, and our engine behind rlmesh's server."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest

rlmesh = pytest.importorskip("rlmesh")
pytestmark = pytest.mark.keeps_descriptors


def cartpole():
    return gym.make("CartPole-v1")


def hosted(address):
    from rlmesh.numpy import RemoteEnv

    return RemoteEnv(address)


def serve(stack, env):
    server = rlmesh.EnvServer(env, "127.0.0.1:0")
    server.start()
    stack.callback(server.shutdown)
    return server.address


def assert_plays_like_sync(envs):
    sync = gym.vector.SyncVectorEnv([cartpole] * 2)
    assert (envs.reset(seed=[3, 4])[0] == sync.reset(seed=[3, 4])[0]).all()
    ends = 0
    for _ in range(25):
        ours, expected = envs.step(np.array([0, 1])), sync.step(np.array([0, 1]))
        assert all((a == b).all() for a, b in zip(ours[:4], expected[:4]))
        ends += expected[2].sum()
    assert ends


def test_we_host_its_remote_envs(engine, stack):
    envs = engine([partial(hosted, serve(stack, cartpole())) for _ in range(2)])
    assert envs.single_action_space == gym.spaces.Discrete(2)
    assert_plays_like_sync(envs)


def test_it_serves_our_engine(engine, stack):
    from rlmesh.numpy import RemoteVectorEnv

    address = serve(stack, engine([cartpole] * 2))
    assert_plays_like_sync(stack.enter_context(RemoteVectorEnv(address)))
