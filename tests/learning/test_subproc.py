"""Code written for SB3's `SubprocVecEnv`."""

from contextlib import closing
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from plugrl_async import RemoteVectorEnv
from plugrl_async.errors import ConfigError, InvalidAction
from plugrl_async.sb3 import AsyncVecEnv, with_skipping
from tests.test_libraries import old_cartpole
from tests.toys import Counter, Sampled

NINE = spaces.Discrete(9)


@pytest.fixture
def vec(stack):
    return lambda *args, **options: stack.enter_context(closing(AsyncVecEnv(*args, **options)))


def test_every_public_name_is_there(vec):
    with closing(SubprocVecEnv([Counter], "fork")) as original:
        names = {name for name in dir(original) if not name.startswith("_")} - {"work_remotes"}
    envs = vec([Counter] * 2)
    assert isinstance(envs, SubprocVecEnv) and [x for x in names if not hasattr(envs, x)] == []
    envs.reset()
    envs.step_async(np.zeros(2, int))
    assert envs.waiting and envs.step_wait() and not envs.waiting
    envs.remotes[1].send(("set_attr", ("length", 9)))
    assert envs.remotes[1].recv() is None and envs.get_attr("length", [-1, 0]) == [9, 3]
    assert [process.pid for process in envs.processes] == envs.env_method("pid")
    with pytest.raises(IndexError):
        envs.get_attr("length", 2)
    with pytest.raises(AttributeError):
        envs.get_attr("missing")
    with pytest.warns(UserWarning, match="render mode"):
        assert envs.get_images() == [None, None]
    envs.close()
    assert envs.closed


@pytest.mark.parametrize(
    ("space", "actions"),
    [
        (spaces.Tuple([NINE, NINE]), [(1, 2), (3, 4)]),
        (spaces.Tuple([NINE, NINE]), [(1, 2), (3, 4), (5, 6)]),
        (spaces.Dict(a=NINE, b=spaces.Tuple([NINE])), [{"a": 1, "b": (2,)}, {"a": 3, "b": (4,)}]),
    ],
)
def test_each_env_gets_its_whole_action(vec, space, actions):
    envs = vec([partial(Sampled, space)] * len(actions), backend="thread")
    envs.reset()
    with pytest.raises(InvalidAction, match="whole one"):
        envs.step([()] * len(actions))
    assert [info["action"][0] for info in envs.step(actions)[3]] == actions


def assert_like_dummy(envs, fns, action):
    results = []
    for side in (envs, DummyVecEnv(fns)):
        side.seed(4)
        rows = [side.reset()]
        for _ in range(12):
            rows += [side.step(np.full(len(fns), action)), [dict(x) for x in side.reset_infos]]
        results.append(rows)
    assert any(row[2].any() for row in results[1][1::2])
    np.testing.assert_equal(results[0][:2] + results[0][3::2], results[1][:2] + results[1][3::2])
    np.testing.assert_equal(results[0][-1], results[1][-1])


@pytest.mark.filterwarnings("ignore")
def test_an_env_of_the_old_gym_package_is_converted(vec):
    assert_like_dummy(vec([old_cartpole] * 2), [old_cartpole] * 2, 1)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_remote_envs(vec, env_host, mode):
    fns = [partial(Counter, n, truncates=n == 4) for n in (3, 4)]
    envs = vec(RemoteVectorEnv(env_host(fns, autoreset_mode=mode, backend="thread")))
    assert_like_dummy(envs, fns, 1)
    options = {"n_steps": 8, "batch_size": 16, "n_epochs": 1, "device": "cpu"}
    assert PPO("MlpPolicy", envs, **options).learn(16).num_timesteps == 16
    if mode == "SameStep":
        assert with_skipping(PPO)("MlpPolicy", envs, **options).learn(16).num_timesteps == 16
    else:
        with pytest.raises(ConfigError, match="SameStep"):
            with_skipping(PPO)("MlpPolicy", envs, **options).learn(16)


def test_remote_envs_that_may_go_offline_are_refused(env_host, stack):
    url = env_host([Counter], backend="thread")
    with pytest.raises(ConfigError, match="on_error='raise'"):
        AsyncVecEnv(stack.enter_context(RemoteVectorEnv(url, on_error="restart")))
