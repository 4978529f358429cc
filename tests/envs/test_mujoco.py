"""The tuned path of mujoco-v1, against Gymnasium's own envs."""

from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
from gymnasium.vector import SyncVectorEnv

from plugrl_async import make_vec
from plugrl_async.envs import Spot
from plugrl_async.envs.gym import MuJoCo
from plugrl_async.envs.mujoco import env as mujoco_env
from plugrl_async.envs.mujoco.simulator import Simulator
from plugrl_async.envs.mujoco.tasks import TASKS
from tests.datasets.test_dataset import load  # noqa: F401


def tuned(env):
    return isinstance(env, mujoco_env.TunedEnv) and env._plain is None


def assert_same(ours, theirs):
    (obs, *outcome, info), (expected, *expected_outcome, expected_info) = ours, theirs
    assert obs.dtype == np.float32 and (obs == expected.astype(np.float32)).all()
    assert outcome == pytest.approx(expected_outcome, rel=0, abs=1e-6)
    assert info.keys() == expected_info.keys()
    for key, value in info.items():
        assert np.asarray(value).dtype == np.asarray(expected_info[key]).dtype, key
        assert np.allclose(value, expected_info[key], rtol=0, atol=1e-6), key


def assert_same_batch(ours, theirs):
    (obs, *outcome, infos), (expected, *expected_outcome, expected_infos) = ours, theirs
    assert (obs == expected.astype(np.float32)).all()
    assert np.allclose(outcome, expected_outcome, rtol=0, atol=1e-6)
    if "final_obs" in expected_infos:
        ended = expected_infos["_final_obs"]
        finals = [
            (np.stack(i.pop("final_obs")[ended]), i.pop("final_info"))
            for i in (infos, expected_infos)
        ]
        assert_same_batch(*finals)
    for key, values in expected_infos.items():
        assert infos[key].dtype == values.dtype and np.allclose(infos[key], values, 0, 1e-6), key


@pytest.mark.parametrize("name", TASKS)
def test_whole_episodes_equal_gymnasiums(name):
    ours, neighbour = (MuJoCo(name=name).make(Spot()) for _ in range(2))
    plain, rng = gym.make(name), np.random.default_rng(0)
    assert ours.action_space == plain.action_space
    neighbour.reset()
    # Wild actions end episodes early, and none at all lets the Ant stand to the time limit.
    for seed, scale, dtype in [(5, 1, "f4"), (None, 4, "f8"), (None, 0.3, "f4"), (6, 0, "f4")]:
        assert_same(ours.reset(seed=seed), plain.reset(seed=seed))
        neighbour.step(neighbour.action_space.sample())
        while True:
            action = rng.normal(0, scale, plain.action_space.shape).astype(dtype)
            assert_same(result := ours.step(action), plain.step(action))
            if result[2] or result[3]:
                break
        state = ours.record[ours.joint_stepper.task.state]
        assert (state == plain.unwrapped.state_vector()).all()
    assert tuned(ours) and ours.joint_stepper is neighbour.joint_stepper


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_envs_that_are_stepped_jointly_equal_gymnasiums_vector_env(name, mode, monkeypatch):
    sizes, step = [], Simulator.step
    monkeypatch.setattr(Simulator, "step", lambda *args: sizes.append(len(args[1])) or step(*args))
    sync = SyncVectorEnv([partial(gym.make, name, 60)] * 5, autoreset_mode=mode)
    options = {"env_kwargs": {"name": name, "max_episode_steps": 60}, "autoreset_mode": mode}
    with make_vec("mujoco-v1", 5, backend="thread", num_workers=2, **options) as envs:
        sync.action_space.seed(0)
        assert_same_batch(envs.reset(seed=3), sync.reset(seed=3))
        for t in range(130):
            if t == 90:  # from here on, one env is Gymnasium's own
                envs.source.call("get", "init_qpos", (), {}, [1])
            actions = sync.action_space.sample()
            assert_same_batch(envs.step(actions), sync.step(actions))
    assert 3 in sizes and sum(sizes) > 400


def test_envs_that_are_stepped_jointly_keep_their_turns():
    """Or the same envs would come last in each job, and be the ones that are skipped."""
    with make_vec("mujoco-v1", 6, backend="thread", num_workers=1) as envs:
        envs.reset(seed=0)
        for i in (turns := [4, 0, 5, 2, 1, 3]):
            envs.send(np.zeros((1, 6)), [i]), envs.recv()
        for _ in range(2):
            envs.send(np.zeros((6, 6)))
            assert envs.recv().env_ids.tolist() == turns


def test_a_joint_step_that_raises_restarts_each_of_its_envs(monkeypatch):
    with make_vec("mujoco-v1", 3, backend="thread", num_workers=1, on_error="restart") as envs:
        last = envs.reset(seed=0)[0]
        with monkeypatch.context() as patch:
            patch.setattr(Simulator, "step", lambda *_: 1 / 0)
            obs, *_, infos = envs.step(np.zeros((3, 6)))
        assert infos["restarted"].all() and (obs == last).all()
        assert envs.step(np.zeros((3, 6)))[4]["reset_only"].all()
        assert envs.step(np.zeros((3, 6)))[4]["_x_velocity"].all()


@pytest.mark.parametrize("name", ["HalfCheetah-v5", "Ant-v5", "Humanoid-v5"])
def test_an_env_whose_simulator_is_touched_goes_on_alone_from_the_same_state(name):
    ours, neighbour = (MuJoCo(name=name).make(Spot()) for _ in range(2))
    plain, action = gym.make(name), np.full(ours.action_space.shape, 0.2, np.float32)
    for env in (ours, plain):
        env.reset(seed=1), env.step(action)
    assert ours.get_wrapper_attr("dt") == plain.unwrapped.dt
    assert (ours.np_random_seed, ours.spec.id) == (1, name)
    assert not hasattr(ours, "num_envs") and tuned(ours)
    for env in (ours, plain):
        env.unwrapped.model.opt.gravity[2] = -1
    assert neighbour.joint_stepper.model.opt.gravity[2] == -9.81 and not tuned(ours)
    assert (ours.unwrapped.data.cfrc_ext == plain.unwrapped.data.cfrc_ext).all()
    while not any((result := plain.step(action))[2:4]):
        assert_same(ours.step(action), result)
    assert_same(ours.step(action), result)
    assert_same(ours.reset(), plain.reset())


@pytest.mark.parametrize("change", ["id", "arguments", "reward", "setting"])
def test_what_is_not_covered_takes_the_plain_path(change, monkeypatch):
    name = "Reacher-v5" if change == "id" else "Hopper-v5"
    monkeypatch.setattr(mujoco_env, "_shared", {})
    if change == "arguments":
        spec = replace(gym.spec(name), kwargs={"healthy_reward": 3.0})
        monkeypatch.setitem(gym.registry, name, spec)
    elif change == "reward":
        monkeypatch.setattr(HopperEnv, "control_cost", lambda self, action: 1.0)
    elif change == "setting":
        original = HopperEnv.__init__
        monkeypatch.setattr(HopperEnv, "__init__", lambda self: original(self))
    ours, plain = MuJoCo(name=name).make(Spot()), gym.make(name)
    assert not tuned(ours)
    assert_same(ours.reset(seed=0), plain.reset(seed=0))
    action = plain.action_space.sample()
    assert_same(ours.step(action), plain.step(action))


def test_chunks_and_skipping_give_each_env_gymnasiums_trajectory():
    plain = [gym.make("Hopper-v5") for _ in range(6)]
    options = {"env_kwargs": {"name": "Hopper-v5"}, "autoreset_mode": "SameStep", "skip": 0.5}
    rng, expected, ends = np.random.default_rng(0), {}, 0
    with make_vec("mujoco-v1", 6, **options) as envs:
        envs.reset(seed=0), [env.reset(seed=i) for i, env in enumerate(plain)]
        ids = np.arange(6)
        for _ in range(60):
            envs.send(chunk := rng.uniform(-1, 1, (3, len(ids), 3)), ids, chunk=True)
            for i, actions in zip(ids, chunk.swapaxes(0, 1)):
                total = 0.0
                for action in actions:
                    obs, reward, ended, *_ = plain[i].step(action)
                    total += reward
                    if ended:
                        obs = plain[i].reset()[0]
                        break
                expected[i] = obs.astype(np.float32).tolist(), pytest.approx(total), ended
            ids = (batch := envs.recv()).env_ids
            results = zip(batch.observations.tolist(), batch.rewards, batch.terminated)
            assert list(results) == [expected[i] for i in ids]
            ends += batch.terminated.sum()
    assert ends > 5


def test_make_vec_takes_gymnasiums_wrappers_and_attributes():
    wrappers = [gym.wrappers.ClipAction, gym.wrappers.RecordEpisodeStatistics]
    with make_vec("mujoco-v1", 2, env_kwargs={"max_episode_steps": 2}, wrappers=wrappers) as envs:
        envs.reset(seed=4)
        assert envs.get_attr("dt") == (0.05, 0.05) and envs.np_random_seed == (4, 5)
        envs.step(np.zeros((2, 6)))
        envs.set_attr("_ctrl_cost_weight", [0.0, 1.0])
        infos = envs.step(np.full((2, 6), 9.0))[4]
        assert infos["reward_ctrl"].tolist() == [0, -6] and infos["episode"]["l"].tolist() == [2, 2]


@pytest.mark.parametrize("horizon", [1, 3])
def test_what_is_streamed_and_recorded_replays_in_gymnasium(run, load, horizon):  # noqa: F811
    job = f"mujoco-v1 --env.name Hopper-v5 --num-envs 8 --skip 0.25 --action-horizon {horizon}"
    summary = run(*job.split(), "--runner.seed", 0, "--num-steps", 1000, "--dataset", "set-v0")
    dataset, plain = load(), [gym.make("Hopper-v5") for _ in range(8)]
    assert dataset.total_steps == summary["env_steps"]
    notes = dataset.storage.get_episode_metadata(range(len(dataset)))
    for note, episode in sorted(zip(notes, dataset), key=lambda pair: pair[0]["first_step"]):
        env = plain[i := int(note["env_index"])]
        first = env.reset(seed=None if note["first_step"] else i)[0]
        observations, rewards, ends, *_ = zip(*map(env.step, episode.actions))
        assert (np.float32([first, *observations]) == episode.observations).all()
        assert (
            np.allclose(rewards, episode.rewards, 0, 1e-6) and (ends == episode.terminations).all()
        )
