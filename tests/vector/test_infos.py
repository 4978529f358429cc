"""Infos give what Gymnasium gives, whether they travel in shared columns or pickled."""

import random
from functools import partial

import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import SyncVectorEnv

from plugrl_async.transitions.infos import merge, split
from plugrl_async.vector.parent import pool
from tests.toys import Counter
from tests.vector.test_contract import assert_same, theirs


def fixed(t):
    return {
        "action_mask": np.arange(600) % 7 == t,
        "won": np.bool_(t % 2),
        "goal": {"at": np.full((2, 3), t, "f4").T, "near": t > 1, "more": {}},
        "numbers": {"a": t, "b": t / 3, "c": np.float16(t), "d": np.uint8(t), "e": np.array(t)},
    }


def mixed(t):
    """Keys that come and go, and one whose value needs a pickle."""
    return [{"a": t, "n": {"x": 1.5}}, {"a": t, "n": {"y": np.ones(2)}}, {"a": t, "s": "text"}][
        t % 3
    ]


class Telling(Counter):
    def __init__(self, info, length):
        super().__init__(length)
        self.info = info

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], {"goal": {"near": False}}

    def step(self, action):
        return *super().step(action)[:4], self.info(int(action))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("info", [fixed, mixed])
def test_they_are_batched_as_in_gymnasium(make, mode, info):
    fns = [partial(Telling, info, length) for length in (2, 3, 1, 9)]
    envs, sync = make(fns, autoreset_mode=mode), SyncVectorEnv(fns, autoreset_mode=mode)
    assert_same(envs.reset(seed=0), sync.reset(seed=0))
    for t in range(12):
        actions = np.arange(4) * (t % 2) + t
        assert_same(envs.step(actions), sync.step(actions))


def test_episode_ends_and_fixed_shapes_need_no_pickle(engine, monkeypatch):
    fns = [partial(Telling, fixed, length) for length in (1, 2, 3, 4)]
    envs = engine(fns, autoreset_mode="SameStep")
    envs.reset()
    envs.step([0] * 4)  # each layout is pickled when it is first seen
    replies = []
    monkeypatch.setattr(pool.Pool, "_on_reply", lambda *message: replies.append(message))
    for t in range(6):
        infos = envs.step([t] * 4)[4]
        assert infos["final_obs"][0][2] == infos["final_info"]["numbers"]["a"][0] == t
    assert not replies


def unsteady(t):
    """More layouts than there are schemas, with keys whose type and shape change."""
    value = [t, t / 2, np.float32(t), np.full(t, t), {"in": t}, None, 2**70][t % 7]
    return {"value": value, f"key {t % 11}": t, "large": np.zeros(20_000 * (t == 5))}


@pytest.mark.parametrize("skip", [0, 0.5])
def test_any_mixture_arrives_exactly(make, skip):
    envs, rng = make([partial(Telling, unsteady, 10**6)] * 5, skip=skip), random.Random(0)
    envs.reset()
    for _ in range(120):
        envs.send([rng.randrange(60) for _ in range(5)])
        left = 5
        while left:
            batch = envs.recv(1)
            left -= len(batch)
            given = [unsteady(int(t)) for t in batch.observations[:, 2]]
            expected, infos = merge(len(batch), list(enumerate(given))), theirs(batch.infos)
            assert infos.keys() == expected.keys()
            for k in range(len(batch)):
                assert data_equivalence(split(infos, k), split(expected, k), exact=True)
