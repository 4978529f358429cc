"""The local engine: data, the rest of Gymnasium's API, and hand-over."""

import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from plugrl_async import AsyncVectorEnvWithSkipping, make_vec
from plugrl_async._base.system import cgroup_quota
from plugrl_async.errors import ConfigError, EnvError
from plugrl_async.vector.shared.rows import skip_count
from tests.toys import Counter, Scripted
from tests.vector.test_contract import assert_same, step_until_valid

ZEROS = np.zeros((1, 2), np.float32)


def returning(obs, info=None, space=None, reward=0):
    return partial(Scripted, lambda env, action: (obs, reward, False, False, info or {}), space)


def test_final_observation_and_info_survive_a_reused_buffer(engine):
    class Reusing(Counter):
        buffer, info = np.zeros(4), {}

        def reset(self, **kwargs):
            self.buffer[:], self.info["where"] = 0, ["start"]
            return self.buffer, self.info

        def step(self, action):
            self.buffer[:], self.info["where"][0] = 7, "end"
            return self.buffer, 0, True, False, self.info

    envs = engine([Reusing], autoreset_mode="SameStep")
    envs.reset()
    obs, *_, infos = envs.step([0])
    envs.step([0])
    assert (obs[0, 0], infos["final_obs"][0][0]) == (0, 7)
    assert (infos["where"][0], infos["final_info"]["where"][0]) == (["start"], ["end"])


@pytest.mark.parametrize("value", [[1, 2], np.array([1.0, 2.0]), np.array([1, 0, 2], np.int8)[::2]])
def test_observations_are_converted_exactly(engine, value):
    envs = engine([returning(value, reward=np.array([2.5]))], backend="thread")
    envs.reset()
    for _ in range(2):  # the first step takes the general path, the second the quick one
        obs, rewards, *_ = envs.step(ZEROS)
        assert (obs.tolist(), obs.dtype, rewards.tolist()) == ([[1, 2]], np.int32, [2.5])


@pytest.mark.parametrize("value", [{"x": 1}, {"x": [1]}, {"x": [0.5, 1]}, {}, {"x": None}])
def test_a_misfit_observation_names_env_and_key(engine, value):
    space = spaces.Dict(x=Scripted.observation_space)
    envs = engine(
        [returning({"x": [1, 1]}, space=space), returning(value, space=space)], backend="thread"
    )
    envs.reset()
    with pytest.raises(EnvError, match=r"(?s)Env 1 .*observation\['x'\]"):
        envs.step(np.zeros((2, 2)))


@pytest.mark.parametrize(
    "values",
    [
        (0, 0.5, None),
        (0, 0.5, 1),
        (2**62 + 1, 0.5, 1),
        (2**70, 1, 2),
        ("a", 1, {"b": 2}),
        (np.float32(0.1), 0.1, True),
    ],
)
def test_each_env_gets_its_exact_info_value(engine, values):
    envs = engine(
        [*(returning([0, 0], {"k": v}) for v in values), returning([0, 0])], backend="thread"
    )
    envs.reset()
    infos = envs.step(np.zeros((4, 2)))[4]
    assert infos["k"].tolist()[:3] == [v.item() if isinstance(v, np.generic) else v for v in values]
    assert infos["_k"].tolist() == [True, True, True, False]


def test_an_info_key_does_not_overwrite_the_mask(engine):
    envs = engine([returning([0, 0], {"valid": False})], backend="thread")
    envs.reset()
    with pytest.warns(UserWarning, match="env_valid"):
        infos = envs.step(ZEROS)[4]
    assert (infos["valid"][0], infos["env_valid"][0]) == (True, False)


def test_actions_arrive_unchanged_and_are_each_envs_own(engine):
    def keep_and_spoil(env, action):
        info = {"now": action.copy(), "kept": getattr(env, "kept", action).copy()}
        env.kept = action
        action += 1
        return [0, 0], 0, False, False, info

    envs = engine([partial(Scripted, keep_and_spoil)] * 2, num_workers=1)
    envs.reset()
    strided = (np.arange(8).reshape(2, 4) / 10)[:, ::2]
    strided.flags.writeable = False
    before = strided - 1
    for actions in (strided, strided.tolist(), strided.astype(np.float32), np.ones((2, 2), int)):
        infos = envs.step(actions)[4]
        assert (infos["now"] == actions).all()
        assert actions is strided or (infos["kept"] == before + 1).all()
        before = infos["now"]
    assert strided[0, 0] == 0


def test_calls_wait_for_steps_in_flight_and_lose_nothing(engine, gate):
    fns = [partial(Counter, 9, g, render_mode="rgb_array") for g in (None, gate)]
    envs = engine(fns, skip=0.5, num_workers=2)
    envs.reset(seed=4)
    assert not envs.step([1, 2])[4]["valid"][1]
    threading.Timer(0.05, gate.open).start()
    assert envs.get_attr("t") == (1, 1)
    envs.set_attr("length", [20, 30])
    assert envs.call("length") == (20, 30) and envs.np_random_seed == (4, 5)
    assert [frame[0, 0, 0] for frame in envs.render()] == [1, 1]
    with pytest.raises(AttributeError, match="nothing"):
        envs.get_attr("nothing")
    assert step_until_valid(envs, 1)[0][1, 1:3].tolist() == [1, 2]


def test_constructor_arguments_of_async_vector_env(engine):
    fns = [returning([1, 1], space=spaces.Box(0, high, (2,), np.int32)) for high in (5, 9)]
    with pytest.raises(ConfigError, match="observation_mode='different'"):
        engine(fns)
    envs = engine(fns, False, False, None, True, None, "different")
    assert envs.observation_space.high[:, 0].tolist() == [5, 9]
    assert envs.reset()[0] is envs.step(np.zeros((2, 2)))[0]  # copy=False


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"skip": 10}, "Did you mean 0.1"),
        ({"skip": float("nan")}, "share"),
        ({"num_workers": 0}, "num_workers"),
        ({"dummy": "none"}, "dummy"),
        ({"max_lag": -1}, "max_lag"),
        ({"backend": "fiber"}, "'thread'"),
        ({"autoreset_mode": "next"}, "NextStep"),
        ({"worker": print}, "wrapper"),
        ({"backend": "thread", "recycle_episodes": 3}, "backend='process'"),
    ],
)
def test_bad_arguments(options, says):
    with pytest.raises(ConfigError, match=says):
        AsyncVectorEnvWithSkipping([Counter], **options)


def test_make_vec_under_gymnasiums_wrappers():
    def wrap(envs):
        vector = gym.wrappers.vector
        envs = vector.NormalizeObservation(vector.RecordEpisodeStatistics(envs))
        return vector.NormalizeReward(envs)

    limit = partial(gym.wrappers.TimeLimit, max_episode_steps=4)
    with make_vec("Pendulum-v1", 3, wrappers=[limit], env_kwargs={"g": 5.0}) as plain:
        ours, theirs = (
            wrap(plain),
            wrap(gym.make_vec("Pendulum-v1", 3, "sync", wrappers=[limit], g=5.0)),
        )
        assert (ours.reset(seed=0)[0] == theirs.reset(seed=0)[0]).all()
        for t in range(9):
            actions = np.full((3, 1), t / 7)
            a, b = ours.step(actions), theirs.step(actions)
            assert_same((*a[:4], {}), (*b[:4], {}))
            assert np.array_equal(*(x[4].get("episode", {}).get("r") for x in (a, b)))
        assert gym.wrappers.vector.DictInfoToList(plain).step(actions)[4][0]["valid"]


def test_zero_copy_in_and_out(engine):
    torch = pytest.importorskip("torch")

    class InPlace(Counter):
        def set_observation_buffer(self, buffer):
            self.buffer = buffer

        def observe(self, action):
            self.buffer[...] = super().observe(action)
            return self.buffer

    envs = engine([InPlace] * 2, autoreset_mode="SameStep")
    sync = gym.vector.SyncVectorEnv([Counter] * 2, autoreset_mode="SameStep")
    storage, rewards = torch.zeros((8, 2, 4), dtype=torch.float64), torch.zeros((8, 2))
    assert_same(envs.reset(seed=0), sync.reset(seed=0))
    for t in range(8):
        envs.use_buffers(storage[t], rewards[t])
        result, expected = envs.step([t, t]), sync.step([t, t])
        assert_same((result[0], *result[2:]), (expected[0], *expected[2:]))
        assert (storage[t].numpy() == expected[0]).all() and rewards[t, 0] == expected[1][0]
    with pytest.raises(ConfigError, match="float64"):
        envs.use_buffers(torch.zeros((2, 4)))


def test_skipping_is_fair(engine):
    envs = engine([partial(Counter, 10**6, delays=[0.0005])] * 12, skip=0.5, num_workers=1)
    envs.reset()
    steps = sum(envs.step(np.zeros(12, int))[4]["valid"].astype(int) for _ in range(150))
    assert steps.max() < 150 and steps.min() > 0.8 * steps.max()


def test_skip_count_has_no_float_error():
    assert [skip_count(0.29, 100), skip_count(0.1, 256), skip_count(0.1, 9)] == [29, 25, 0]


def test_the_tightest_cgroup_quota_counts(tmp_path):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/cpu.max").write_text("150000 100000\n")
    (tmp_path / "job/step/cpu.max").write_text("max 100000\n")
    (tmp_path / "member").write_text("0::/job/step\n")
    assert cgroup_quota(tmp_path, tmp_path / "member") == 1.5


@pytest.mark.parametrize("value", [np.array([1, 2**31]), [1, -(2**40)], np.array([1, 2**63], "u8")])
def test_an_integer_that_its_space_cannot_hold_is_the_envs_fault(engine, value):
    envs = engine([returning([1, 1]), returning(value)], backend="thread")
    envs.reset()
    with pytest.raises(EnvError, match=r"(?s)Env 1 .*int32"):
        envs.step(np.zeros((2, 2)))
