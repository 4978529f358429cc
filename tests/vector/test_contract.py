"""The promises, on every backend."""

import asyncio
import random
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import SyncVectorEnv

from plugrl_async.errors import CallTimeout, EnvError, InvalidAction, NotReady, WrongCount
from tests.toys import Counter, Faulty, Sampled

MODES = ["NextStep", "SameStep", "Disabled"]
OURS = {"valid", "reset_only", "restarted", "offline", "episode_id"}


def theirs(infos):
    return {key: value for key, value in infos.items() if key.lstrip("_") not in OURS}


def assert_same(ours, expected):
    ours = (*ours[:-1], theirs(ours[-1]))
    assert data_equivalence(ours, tuple(expected), exact=True), (ours, expected)


def gated(make, gate, held=(1,), count=4, **options):
    envs = make(
        [partial(Counter, 99, gate if i in held else None) for i in range(count)], **options
    )
    envs.reset(seed=0)
    return envs


def step_until_valid(envs, env_id, action=0):
    while not (result := envs.step(np.full(envs.num_envs, action)))[4]["valid"][env_id]:
        pass
    return result


@pytest.mark.parametrize("mode", MODES)
def test_without_skipping_it_is_sync_vector_env(make, mode):
    fns = [partial(Counter, n, truncates=n == 4) for n in (3, 4, 1, 5)]
    envs, sync = make(fns, autoreset_mode=mode), SyncVectorEnv(fns, autoreset_mode=mode)
    assert_same(envs.reset(seed=5), sync.reset(seed=5))
    assert (envs.observation_space, envs.action_space) == (
        sync.observation_space,
        sync.action_space,
    )
    assert envs.metadata == sync.metadata
    done = np.zeros(4, bool)
    for t in range(14):
        result = envs.step(np.arange(4) + t)
        assert_same(result, sync.step(np.arange(4) + t))
        assert result[4]["valid"].all()
        assert (result[4]["reset_only"] == (done & (mode == "NextStep"))).all()
        done = result[2] | result[3]
        if mode == "Disabled" and done.any():
            assert_same(*(v.reset(options={"reset_mask": done}) for v in (envs, sync)))


class Alone:
    """One env with Gymnasium's autoreset rules, to replay accepted actions on."""

    def __init__(self, fn, mode, seed):
        self.env, self.mode, self.ended = fn(), mode, False
        self.obs = self.env.reset(seed=seed)[0]

    def reset(self):
        self.obs, self.ended = self.env.reset()[0], False

    def step(self, action):
        if self.ended:
            self.reset()
            return 0.0, False, False, True, None
        self.obs, reward, terminated, truncated, _ = self.env.step(action)
        self.ended, final = terminated or truncated, None
        if self.ended and self.mode == "SameStep":
            final = self.obs.tolist()
            self.reset()
        return reward, terminated, truncated, False, final


@pytest.mark.parametrize("seed", range(6))
def test_valid_rows_are_what_each_env_gives_alone(make, seed):
    rng = random.Random(seed)
    count, mode = rng.randint(3, 12), MODES[seed % 3]
    skip, dummy = rng.choice([0.2, 0.34, 0.5, 1.0]), rng.choice(["last", "zeros"])
    max_lag = rng.choice([None, None, 1, 3])
    plain = [
        partial(Counter, rng.randint(1, 9), truncates=rng.random() < 0.5) for _ in range(count)
    ]
    delays = [[0] * rng.randint(2, 12) + [0.0005, 0.002, 0.012] for _ in plain]
    fns = [partial(fn, delays=d) for fn, d in zip(plain, delays)]
    options = {"skip": skip, "dummy": dummy, "max_lag": max_lag, "num_workers": rng.randint(1, 3)}
    envs = make(fns, autoreset_mode=mode, **options)
    alone = [Alone(fn, mode, seed + i) for i, fn in enumerate(plain)]
    valid = envs.reset(seed=seed)[1]["valid"]
    accepted, lag, skipped, kept = np.zeros(count, int), np.zeros(count, int), 0, []
    for _ in range(200):
        actions = np.array([rng.randrange(99) for _ in plain])
        accepted[valid] = actions[valid]
        obs, rewards, terminated, truncated, infos = envs.step(actions)
        kept.append((obs, obs.copy()))
        valid = infos["valid"]
        lag, skipped = (lag + 1) * ~valid, skipped + (~valid).sum()
        assert valid.any() and (~valid).sum() <= skip * count and lag.max() <= (max_lag or 200)
        for i, env in enumerate(alone):
            final = infos["final_obs"][i] if "final_obs" in infos else None
            row = rewards[i], terminated[i], truncated[i], infos["reset_only"][i]
            expected = env.step(accepted[i]) if valid[i] else (0, False, False, False, None)
            assert (*row, None if final is None else final.tolist()) == expected
            assert (obs[i] == (env.obs if valid[i] or dummy == "last" else 0)).all()
            assert valid[i] or not any(infos[k][i] for k in theirs(infos) if k[0] == "_")
        if mode == "Disabled" and (done := terminated | truncated).any():
            obs, infos = envs.reset(options={"reset_mask": done})
            assert (infos["valid"] == valid).all() and (infos["reset_only"] == done).all()
            for i in np.flatnonzero(done):
                alone[i].reset()
                assert (obs[i] == alone[i].obs).all()
    assert skipped or skip * count < 1
    assert all((batch == copy).all() for batch, copy in kept)


def test_a_straggler_delays_only_itself(make, gate):
    envs = gated(make, gate, held=(0,), skip=0.25, num_workers=1)
    for t in range(1, 6):
        obs, rewards, _, _, infos = envs.step(np.full(4, t))
        assert infos["valid"].tolist() == [False, True, True, True]
        assert obs[:, 1].tolist() == rewards.tolist() == [0, t, t, t]
    gate.open()
    assert step_until_valid(envs, 0, action=77)[0][0, :3].tolist() == [0, 1, 1]
    assert step_until_valid(envs, 0, action=77)[0][0, :3].tolist() == [0, 2, 77]


def test_late_result_arrives_exactly_once(make, gate):
    envs = gated(make, gate, count=3, num_workers=2)
    envs.send(np.array([5, 6, 7]))
    assert sorted(envs.recv(min_ready=2).env_ids) == [0, 2]
    assert not len(envs.recv(timeout=0.05))
    with pytest.raises(NotReady, match=r"Envs \[1\] have a result pending"):
        envs.send([1, 1], [0, 1])
    gate.open()
    batch = envs.recv()
    assert (batch.env_ids.tolist(), batch.observations[0, 2], batch.infos["t"].tolist()) == (
        [1],
        6,
        [1],
    )
    assert not len(envs.recv(timeout=0))
    with pytest.raises(NotReady, match="for ever"):
        envs.recv()


def test_an_event_loop_can_await_and_cancel(make, gate):
    envs = gated(make, gate, count=3, skip=0.5)

    async def main():
        envs.send([1, 2, 3])
        late = asyncio.create_task(envs.recv_async(env_ids=[1]))
        assert sorted((await envs.recv_async(2, env_ids=[0, 2])).env_ids) == [0, 2]
        late.cancel()
        gate.open()
        return await envs.recv_async()

    assert asyncio.run(main()).observations[:, 2].tolist() == [2]


def test_a_poll_or_a_timeout_lets_other_tasks_run(make, gate):
    envs = gated(make, gate, count=3, skip=0.5)

    async def main():
        envs.send([2], [1])
        assert not await envs.recv_async(timeout=0.15)
        asyncio.get_running_loop().call_soon(gate.open)
        while not (batch := await envs.recv_async(timeout=0)):
            pass
        return batch

    assert asyncio.run(main()).env_ids.tolist() == [1]


def test_chunks_sum_rewards_and_stop_at_the_episode_end(make):
    envs = make([partial(Counter, 2), partial(Counter, 50)], autoreset_mode="SameStep")
    envs.reset(seed=0)
    for horizon, total in ((3, 6), (9, 72)):
        envs.send(np.arange(2 * horizon).reshape(horizon, 2), chunk=True)
        batch = envs.recv(2)
        short, long = np.argsort(batch.env_ids)
        assert (batch.steps[short], batch.rewards[short], batch.terminated[short]) == (2, 3, True)
        assert batch.infos["final_obs"][short][1:3].tolist() == [2, 2]
        assert (batch.steps[long], batch.rewards[long]) == (horizon, total)
        assert batch.observations[long, 2] == 2 * horizon - 1


def test_max_lag_waits_and_a_timed_out_step_stays_pending(make, gate):
    envs = gated(make, gate, skip=0.25, max_lag=2)
    assert not any(envs.step(np.full(4, 8))[4]["valid"][1] for _ in range(2))
    with pytest.raises(CallTimeout, match="still pending"):
        envs.step(np.zeros(4, int), timeout=0.1)
    with pytest.raises(NotReady, match="step_wait"):
        envs.step(np.zeros(4, int))
    gate.open()
    assert envs.step_wait()[0][1, 1:3].tolist() == [1, 8]


def test_reset_drops_steps_in_flight(make, gate):
    envs = gated(make, gate, skip=0.25)
    first = envs.reset(seed=3)[0]
    envs.step(np.full(4, 50))
    with pytest.raises(CallTimeout, match=r"\[1\]"):
        envs.reset(timeout=0.05)
    gate.open()
    assert (envs.reset(seed=[3, 4, 5, 6])[0] == first).all()
    assert step_until_valid(envs, 1, action=9)[0][1, 1:3].tolist() == [1, 9]


def test_misuse_is_named_and_changes_nothing(make):
    envs = make([partial(Counter, 1)] * 2, autoreset_mode="Disabled")
    with pytest.raises(NotReady, match="before reset"):
        envs.step([0, 0])
    with pytest.raises(WrongCount):
        envs.reset(seed=[1])
    envs.reset(seed=0)
    for actions, error in (
        ([0], WrongCount),
        ([[0, 0], [0, 0]], InvalidAction),
        ([0.5, 0], InvalidAction),
        (0, InvalidAction),
    ):
        with pytest.raises(error, match="No env was stepped"):
            envs.step(actions)
    for ids in ([0, 0], [0, 2], [-1, 0], [True, False]):
        with pytest.raises(InvalidAction, match="env_ids"):
            envs.send([0, 0], ids)
    assert envs.step([4.0, 5.0])[0][:, 1:3].tolist() == [[1, 4], [1, 5]]
    with pytest.raises(NotReady, match="reset_mask"):
        envs.step([0, 0])
    envs.close()
    envs.close()
    with pytest.raises(NotReady, match="after close"):
        envs.step([0, 0])


def test_an_env_that_raises_is_named(make):
    envs = make([Faulty] * 3)
    envs.reset()
    with pytest.raises(EnvError, match=r"(?s)raised in step.*ZeroDivisionError") as caught:
        envs.step([0, 0, 99])
    assert caught.value.env_ids == (2,)
    with pytest.raises(EnvError):
        envs.step([0, 0, 0])


BOX = spaces.Box(-1, 1, (2, 2))
ARRAYS = spaces.Dict(
    b=spaces.Tuple([BOX, spaces.Discrete(5, start=2), spaces.Box(0, 9, (), np.int16)]),
    a=spaces.Dict(x=spaces.MultiBinary(3), y=spaces.MultiDiscrete([2, 9])),
)
OPAQUE = spaces.Dict(
    box=BOX,
    graph=spaces.Graph(BOX, spaces.Discrete(3)),
    more=spaces.Tuple(
        [spaces.Text(5), spaces.OneOf([BOX, spaces.Discrete(2)]), spaces.Sequence(BOX)]
    ),
)


@pytest.mark.parametrize(
    "space", [ARRAYS, OPAQUE, spaces.Text(4)], ids=["arrays", "opaque", "text"]
)
def test_every_space(make, space):
    fns = [partial(Sampled, space)] * 3
    envs, sync = make(fns), SyncVectorEnv(fns)
    assert envs.single_observation_space == space
    assert_same(envs.reset(seed=1), sync.reset(seed=1))
    for _ in range(5):
        actions = sync.action_space.sample()
        assert_same(envs.step(actions), sync.step(actions))


def test_episode_records(make):
    envs = make([partial(Counter, 2), partial(Counter, 9)], record_episodes=True)
    ids = [envs.reset(seed=10)[1]["episode_id"].tolist()]
    ids += [envs.step([0, 0])[4]["episode_id"].tolist() for _ in range(4)]
    assert ids == [[0, 1]] * 3 + [[2, 1]] * 2
    (record,) = envs.finished_episodes()
    assert (record.id, record.seed, record.env_index, record.steps) == (0, 10, 0, 2)
    assert (record.episode_return, record.terminated, record.final_info) == (3, True, {"t": 2})
    assert record.duration == record.end - record.start > 0 and not envs.finished_episodes()
    assert [(r.id, r.seed, r.steps, r.truncated) for r in envs.close()] == [
        (2, None, 1, False),
        (1, 11, 4, False),
    ]


def test_closing_ends_a_wait_in_another_task(make, gate):
    envs = gated(make, gate, count=3, skip=0.5)

    async def main():
        envs.send([2], [1])
        waiting = asyncio.create_task(envs.recv_async())
        await asyncio.sleep(0)
        envs.close(terminate=True)
        gate.open()
        await waiting

    with pytest.raises(NotReady, match="closed"):
        asyncio.run(main())
