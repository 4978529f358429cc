"""Batched envs hosted as blocks of rows."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

from plugrl_async.errors import ConfigError, InvalidAction, WrongCount
from tests.toys import Counter, Faulty
from tests.vector.test_contract import assert_same


def numpy_cartpole():
    return gym.make_vec("CartPole-v1", 3, "vector_entry_point")


def envpool_cartpole():
    import envpool

    return envpool.make("CartPole-v1", "gymnasium", num_envs=3, seed=1)


def ale_breakout():
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv("breakout", 3, episodic_life=True, num_threads=1)


@pytest.mark.parametrize(
    ("fn", "needs"),
    [(numpy_cartpole, "numpy"), (envpool_cartpole, "envpool"), (ale_breakout, "ale_py")],
)
def test_a_block_gives_what_it_gives_alone(engine, fn, needs):
    pytest.importorskip(needs)
    envs, alone = engine([fn] * 2), fn()
    obs = alone.reset()[0] if needs == "envpool" else alone.reset(seed=3)[0]
    assert envs.num_envs == 6 and (envs.reset(seed=0)[0][3:] == obs).all()
    done, ends = np.zeros(3, bool), 0
    for _ in range(60):
        *ours, infos = envs.step(np.ones(6, int))
        *expected, own_infos = alone.step(np.ones(3, int))
        assert all((a[3:] == b).all() for a, b in zip(ours, expected))
        assert (infos["reset_only"][3:] == done).all() and own_infos.keys() <= infos.keys()
        done = expected[2] | expected[3]
        ends += done.sum()
    assert ends


@pytest.mark.parametrize("kind", ["NextStep", "SameStep", "sb3"])
def test_blocks_equal_their_single_envs(engine, kind):
    fns = [partial(Counter, n, truncates=n == 2) for n in (3, 2, 4, 1, 5)]
    mode = "SameStep" if kind == "sb3" else kind
    block = partial(SyncVectorEnv, autoreset_mode=mode)
    if kind == "sb3":
        block = pytest.importorskip("stable_baselines3.common.vec_env").DummyVecEnv
    envs = engine([partial(block, fns[:2]), partial(block, fns[2:])], autoreset_mode=mode)
    sync = SyncVectorEnv(fns, autoreset_mode=mode)
    assert_same(envs.reset(seed=1), sync.reset(seed=1))
    for t in range(9):
        ours, expected = envs.step(np.arange(5) + t), sync.step(np.arange(5) + t)
        if kind == "sb3":  # which keeps the infos of resets to itself
            expected[4].pop("fresh", None), expected[4].pop("_fresh", None)
        assert_same(ours, expected)
    envs.set_attr("length", [1, 2, 3, 4, 5])
    assert envs.get_attr("length") == (1, 2, 3, 4, 5)


def test_a_block_is_skipped_and_restarted_whole(engine, gate):
    held = partial(SyncVectorEnv, [partial(Faulty, length=99, gate=gate), partial(Counter, 99)])
    free = partial(SyncVectorEnv, [partial(Counter, 99)] * 2)
    envs = engine([held, free], skip=0.5, on_error="restart", num_workers=1)
    envs.reset(seed=0)
    with pytest.raises(WrongCount, match="whole blocks"):
        envs.send([0], [0])
    with pytest.raises(InvalidAction, match="chunk"):
        envs.send(np.zeros((2, 4), int), chunk=True)
    assert envs.step([0] * 4)[4]["valid"].tolist() == [False, False, True, True]
    gate.open()
    last = envs.recv(2).observations
    envs.send([99, 0], [0, 1])
    marker = envs.recv(2)
    assert (marker.observations == last).all() and (
        marker.infos["restarted"] & marker.truncated
    ).all()
    envs.send([0, 0], [0, 1])
    assert envs.recv(2).infos["reset_only"].all()


def test_a_block_in_another_mode_is_refused(engine):
    with pytest.raises(ConfigError, match=r"Pass autoreset_mode=AutoresetMode\.NEXT_STEP"):
        engine([numpy_cartpole], autoreset_mode="SameStep")
