"""The engine's optional C kernels give what its plain Python gives, and are used when built."""

import shutil
import sys
from collections import OrderedDict
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

from plugrl_async._base.spaces import Tree
from plugrl_async.errors import EnvError, InvalidAction, NotReady
from plugrl_async.vector.parent.pool import Pool
from plugrl_async.vector.shared.rows import Rows
from plugrl_async.vector.tracker import Tracker
from plugrl_async.vector.workers.env_slot import EnvSlot
from tests.toys import Counter, Steered, until

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
GRID = spaces.Box(-9, 9, (2, 3), np.float32)


class Marked(np.ndarray):
    pass


ARRAYS = [  # the same numbers, held in other ways
    lambda a: a.astype(np.float64),
    lambda a: a.astype(np.int32),  # of float32's size
    lambda a: a.astype(">f4"),
    lambda a: np.repeat(a, 2, -1)[..., ::2],
    lambda a: a[::-1].copy()[::-1],
    lambda a: np.frombuffer(b"\0" + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
    lambda a: a.view(Marked),
    np.asfortranarray,
    np.ndarray.tolist,
]
IDS = [partial(np.array, dtype=kind) for kind in ("i4", "u8", ">i8")]
IDS += [lambda ids: ids.repeat(2)[::2], np.ndarray.tolist]
REWARDS = [int, bool, np.float32, np.int8, np.array, lambda x: np.array([x])]
FLAGS = [np.bool_, int, np.array]
INFOS = [
    lambda a, n: {},
    lambda a, n: {"n": float(n), "in": {"a": a}},
    lambda a, n: {"n": np.int64(n), "in": {"a": a}},
    lambda a, n: {"m": n, "in": {}},
    lambda a, n: {"in": {"a": a}, "n": n},
    lambda a, n: {"n": n, "in": {"b": a}},
    lambda a, n: {"n": n, "in": {"a": a.astype(np.int32)}},
    lambda a, n: {"n": n, "in": {"a": np.asfortranarray(a)}},
    lambda a, n: {"n": n, "in": {"a": a}, "text": str(n)},
    lambda a, n: OrderedDict({"n": n, "in": {"a": a}}),
]


def now_and_then(rng, forms, usual=lambda value: value):
    return usual if rng.random() < 0.6 else forms[rng.integers(len(forms))]


class Varied(gym.Env):
    """Mostly returns what a kernel can write, and now and then something just short of that."""

    action_space = GRID

    def __init__(self, nested):
        inner = spaces.Tuple((GRID, GRID if nested == "arrays" else spaces.Discrete(9)))
        self.nested = nested
        self.observation_space = spaces.Dict(a=GRID, b=inner) if nested else GRID

    def observe(self, grid):
        rng = self.np_random
        first, second = (now_and_then(rng, ARRAYS)(grid * sign) for sign in (1, -1))
        last = grid.copy() if self.nested == "arrays" else rng.integers(9)
        info = now_and_then(rng, INFOS, lambda a, n: {"n": n, "in": {"a": a}})
        obs = {"b": (second, last), "a": first} if self.nested else first
        return obs, info(grid, int(rng.integers(99)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(np.ones(GRID.shape, GRID.dtype))

    def step(self, action):
        rng = self.np_random
        obs, info = self.observe(action.astype(GRID.dtype))
        reward = now_and_then(rng, REWARDS)(float(action.sum()) + action.itemsize)
        flags = [now_and_then(rng, FLAGS)(bool(rng.random() < 0.05)) for _ in range(2)]
        return now_and_then(rng, [list], tuple)((obs, reward, *flags, info))


@pytest.fixture
def both(engine, monkeypatch):
    """Builds an engine with the kernels, and its twin without."""

    def build(fns, **options):
        quick = engine(fns, backend="thread", **options)
        with monkeypatch.context() as patch:
            patch.setenv("PLUGRL_ASYNC_PORTABLE", "1")
            plain = engine(fns, backend="thread", **options)
            plain.reset(seed=0)  # by now its workers have chosen
        quick.reset(seed=0)
        assert quick.source.table.kernel and not plain.source.table.kernel
        return quick, plain

    return build


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("nested", [None, "arrays", "numbers"])
def test_every_call_returns_the_same(both, nested, mode):
    twins = both([partial(Varied, nested)] * 5, num_workers=2, autoreset_mode=mode)
    rng = np.random.default_rng(0)
    for _ in range(300):
        ids = rng.permutation(5)[: rng.integers(1, 6)]
        numbers = rng.integers(-4, 5, (len(ids), *GRID.shape)).astype(GRID.dtype)
        actions, named = now_and_then(rng, ARRAYS)(numbers), now_and_then(rng, IDS)(ids)
        results = []
        for envs in twins:
            if len(ids) == 5:
                results.append(envs.step(actions))
            else:
                envs.send(actions, named)
                parts = [part for part in (ids[:1], ids[1:]) if len(part)]
                results.append([vars(envs.recv(env_ids=part, by_id=True)) for part in parts])
        assert data_equivalence(*results, exact=True)


@pytest.mark.parametrize("block_starts", [None, np.repeat([0, 3, 4], [3, 1, 5])])
def test_the_trackers_agree_on_any_state(block_starts):
    tree, rng = Tree(GRID), np.random.default_rng(0)
    rows = [Rows(tree, [np.zeros(*field) for field in Rows.fields(tree, 9)]) for _ in range(2)]
    trackers = [Tracker(each, block_starts) for each in rows]
    for seed in range(300):
        among = None if seed % 2 else (rng.random(18) < 0.5)[::2]
        ids, states = rng.permutation(9)[: rng.integers(10)], []
        for tracker, methods in zip(trackers, (trackers[0].kernel(), trackers[1])):
            own, same = tracker.rows, np.random.default_rng(seed)
            own.flags[...] = same.random((5, 9)) < same.choice([0, 0.2, 0.9, 1], (5, 1))
            own.done |= (
                False if block_starts is None else own.done[block_starts]
            )  # its head is set last
            own.reward[...] = same.choice([np.nan, -np.inf, -0.0, 1.5], 9)
            own.finished_at[...], own.obs[0][...] = (
                same.integers(4, size=9),
                same.random((27, 2, 3)),
            )
            tracker.pending[...] = True
            methods.look()
            taken = methods.take(among)
            mask, ended = taken[5:7]
            arrays = *taken[:8], methods.in_order(mask), own.flags, own.shown, tracker.pending
            finals = [x if x is None else x.tolist() for x in methods.finals(ended[ids], ids)]
            described = [(a.dtype, a.shape, a.tobytes()) for a in (*arrays, tracker.finished)]
            states.append((described, taken[8:], finals))
        assert states[0] == states[1]


@pytest.mark.parametrize(
    ("ids", "rows", "error"),
    [
        ([1, 1], 2, InvalidAction),
        ([1, 4], 2, InvalidAction),
        ([1, -1], 2, InvalidAction),
        ([[1, 2]], 2, InvalidAction),
        ([1.0, 2.0], 2, InvalidAction),
        ([1, 2, 3, 1, 2], 5, InvalidAction),
        ([1, 2], 3, InvalidAction),
        ([1, 0], 2, NotReady),
    ],
)
def test_a_bad_send_raises_the_same_and_starts_nothing(both, ids, rows, error):
    messages = set()
    for envs in both([Counter] * 4, num_workers=2):
        envs.send(np.array([5]), np.array([0]))
        with pytest.raises(error) as caught:
            envs.send(np.zeros(rows, int), np.array(ids))
        messages.add(str(caught.value))
        envs.send(np.array([6, 7, 8]), np.array([1, 2, 3]))
        assert envs.recv(by_id=True).observations[:, 1:3].tolist() == [[1, k] for k in range(5, 9)]
    assert len(messages) == 1


def test_envs_run_in_the_same_order(both):
    for envs in both([Counter] * 3, num_workers=1):
        for i in (turns := [2, 0, 1]):
            envs.send(np.array([0]), np.array([i])), envs.recv()
        envs.send(np.zeros(3, int), np.arange(3))
        assert envs.recv().env_ids.tolist() == turns


class Spoilt(Counter):
    def step(self, action):
        obs, *rest = super().step(action)
        return [(obs[:3], *rest), (obs.reshape(2, 2), *rest), (obs, "one", *rest[1:]), obs][action]


@pytest.mark.parametrize("action", range(4))
def test_a_bad_result_raises_the_same(both, action):
    messages = set()
    for envs in both([Spoilt]):
        with pytest.raises(EnvError) as caught:
            envs.step(np.array([action]))
        messages.add(str(caught.value.__cause__))
    assert len(messages) == 1


def test_commands_that_find_the_socket_full_arrive_in_order(engine, gate):
    envs = engine([partial(Counter, 9, gate), *[partial(Counter, 9)] * 999], num_workers=1)
    envs.reset()
    for i in range(999):
        envs.send(np.array([i % 100]), np.array([i]))
        gate.await_arrival()
    assert envs.source._workers.backlog
    gate.open()
    until(lambda: envs.source.table.rows.done[1])  # so the socket has room again
    envs.send(np.array([99]), np.array([999]))
    batch = envs.recv()
    assert batch.env_ids.tolist() == list(range(1000))
    assert batch.observations[:, 1:3].tolist() == [[1, i % 100] for i in range(1000)]


def test_plain_steps_need_none_of_the_general_code(engine, monkeypatch):
    envs = engine([partial(Counter, 99)] * 4, backend="thread", num_workers=2)
    envs.reset()
    for _ in range(2):  # in which the actions and the infos get their shared columns
        envs.step(np.arange(4))
    monkeypatch.delattr(Pool, "_suits_the_kernel")
    monkeypatch.delattr(EnvSlot, "_write")
    assert envs.step(np.arange(4))[4]["t"].tolist() == [3] * 4
    envs.send(np.array([7]), np.array([2]))
    assert envs.recv().observations[0, 1:3].tolist() == [4, 7]


class Keeps(Steered):
    """Keeps each action, and fails on a negative one."""

    def reset(self, **kwargs):
        self.actions, self.callers = [], []
        return super().reset(**kwargs)

    def step(self, action):
        if action[0] < 0:
            raise ZeroDivisionError
        self.actions.append(action)
        self.callers.append(sys._getframe(2).f_code.co_name)
        return super().step(action)


def test_crowded_workers_with_one_env_each_step_it_in_the_kernel(engine, one_core):
    envs = engine([partial(Keeps, length=99)] * 3, num_workers=3)
    envs.reset()
    given = np.arange(18.0).reshape(6, 3, 1) / 32
    for t, actions in enumerate(given):
        envs.step(actions.astype(np.float32) if t % 3 else actions)  # each dtype has its own rows
        assert envs.get_attr("t") == (t + 1,) * 3
    assert np.array_equal(envs.get_attr("actions"), given.swapaxes(0, 1))
    assert [callers[-3:] for callers in envs.get_attr("callers")] == [["step_alone"] * 3] * 3
    with pytest.raises(EnvError, match=r"(?s)Env 1 raised in step.*ZeroDivisionError"):
        envs.step(np.array([[0.0], [-1.0], [0.0]]))
