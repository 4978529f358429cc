"""The tuned path of mujoco-v1, against Gymnasium's own envs."""

import inspect
import shutil
from dataclasses import fields, replace
from functools import partial
from itertools import cycle
from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import SyncVectorEnv

from plugrl_async import make_vec
from plugrl_async.envs import Spot
from plugrl_async.envs.mujoco import env as mujoco_env
from plugrl_async.envs.mujoco.family import MuJoCo, TaskArguments
from plugrl_async.envs.mujoco.simulator import Simulator
from plugrl_async.errors import ConfigError, EnvError
from tests.datasets.test_dataset import load  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:.*out of date")
TASKS = [
    spec.id
    for spec in gym.registry.values()
    if str(spec.entry_point).startswith("gymnasium.envs.mujoco.")
    and spec.version >= 4  # the earlier ones need mujoco-py
    and spec.id != "Pusher-v4"
]
OTHER_VALUES = {
    "frame_skip": 3,
    "reset_noise_scale": 0.02,
    "healthy_reward": 3,
    "healthy_z_range": (0.5, 1.39),
    "healthy_angle_range": (-0.1, 0.3),
    "healthy_state_range": (-9.0, 8.0),
    "main_body": "front_left_leg",
    "contact_cost_range": (0.1, 2.0),
    "impact_cost_range": (0.1, 2.0),
    "contact_force_range": (-0.5, 3.0),
}


def parameters_of(name):
    found = inspect.signature(load_env_creator(gym.spec(name).entry_point)).parameters
    return {k: x.default for k, x in found.items() if k not in ("kwargs", "default_camera_config")}


def tuned(env):
    return isinstance(env, mujoco_env.TunedEnv) and env._plain is None


def assert_same(ours, theirs):
    (obs, *outcome, info), (expected, *expected_outcome, expected_info) = ours, theirs
    assert obs.dtype == np.float32 and (obs == expected.astype(np.float32)).all()
    assert np.abs(np.array(outcome, float) - expected_outcome).max(initial=0) <= 1e-6
    assert info.keys() == expected_info.keys()
    for key, value in info.items():
        value, wanted = np.asarray(value), np.asarray(expected_info[key])
        assert value.dtype == wanted.dtype and (abs(value - wanted) <= 1e-6).all(), key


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


def assert_same_episodes(family, plain, before_reset=lambda info: {}):
    """`before_reset` gets our reset's info, and returns what every info has beside Gymnasium's."""
    (ours, neighbour), rng = (family.make(Spot()) for _ in range(2)), np.random.default_rng(0)
    assert ours.action_space == plain.action_space
    assert ours.observation_space.shape == plain.observation_space.shape
    neighbour.reset()
    # Wild actions end episodes early, and none at all lets the Ant stand to the time limit.
    for seed, scale, dtype in [(5, 1, "f4"), (None, 4, "f8"), (None, 0.3, "f4"), (6, 0, "f4")]:
        more = before_reset((result := ours.reset(seed=seed))[1])
        *expected, info = plain.reset(seed=seed)
        assert_same(result, (*expected, info | more))
        while True:
            neighbour.step(neighbour.action_space.sample())
            action = rng.normal(0, scale, plain.action_space.shape).astype(dtype)
            *expected, info = plain.step(action)
            assert_same(result := ours.step(action), (*expected, info | more))
            if result[2] or result[3]:
                break
        state = ours.record[ours.joint_stepper.task.state]
        assert (state == plain.unwrapped.state_vector()).all()
    assert tuned(ours) and ours.joint_stepper is neighbour.joint_stepper


@pytest.mark.parametrize("name", TASKS)
def test_whole_episodes_equal_gymnasiums(name):
    short = {} if name in ("HalfCheetah-v5", "Hopper-v5") else {"max_episode_steps": 150}
    assert_same_episodes(MuJoCo(name=name, kwargs=short), gym.make(name, **short))


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.parametrize("flips", [False, True])
def test_every_keyword_argument_is_followed(name, flips):
    keywords = {}
    for key, default in parameters_of(name).items():
        if key.endswith("weight"):
            keywords[key] = default * 1.7
        elif isinstance(default, bool):
            keywords[key] = default != flips
        elif key != "xml_file":
            keywords[key] = OTHER_VALUES[key]
    family = MuJoCo(name=name, kwargs=("max_episode_steps=40",), **keywords)
    family.check()
    assert_same_episodes(family, gym.make(name, 40, **keywords))


def test_the_family_has_an_option_for_each_argument_of_any_task():
    arguments = {key for name in TASKS for key in parameters_of(name)}
    assert arguments == {option.name for option in fields(TaskArguments)} and len(TASKS) == 21


@pytest.fixture
def hopper_file(tmp_path):
    def write(old, new):
        text = Path(HopperEnv().fullpath).read_text()
        assert old in text
        (path := tmp_path / "robot.xml").write_text(text.replace(old, new))
        return str(path)

    return write


def test_a_model_whose_actuators_have_a_state_is_tuned(hopper_file):
    path = hopper_file(
        '<motor ctrllimited="true" ctrlrange="-1.0',
        '<general dyntype="filter" dynprm="0.05" ctrlrange="-1.0',
    )
    plain = gym.make("Hopper-v5", xml_file=path)
    assert plain.unwrapped.model.na == 3
    assert_same_episodes(MuJoCo(name="Hopper-v5", xml_file=path), plain)


@pytest.mark.skipif(not hasattr(mujoco.mjtEnableBit, "mjENBL_SLEEP"), reason="an older MuJoCo")
def test_a_model_whose_bodies_may_sleep_keeps_its_own_data(hopper_file):
    path = hopper_file(
        "<worldbody>", '<option integrator="Euler"><flag sleep="enable"/></option><worldbody>'
    )
    assert not tuned(MuJoCo(name="Hopper-v5", xml_file=path).make(Spot()))


EVERY_FIELD = "body_mass body_inertia dof_armature dof_damping geom_friction actuator_gear gravity"


@pytest.mark.parametrize(
    ("name", "names"),
    [
        ("HalfCheetah-v5", f"{EVERY_FIELD} jnt_stiffness"),
        ("Humanoid-v5", EVERY_FIELD),
        ("Hopper-v4", "body_mass"),
        ("Swimmer-v5", "density viscosity"),
    ],
)
def test_randomized_episodes_equal_gymnasiums_with_the_values_in_the_info(name, names):
    plain, seen = gym.make(name, 60), []
    model, data = plain.unwrapped.model, plain.unwrapped.data
    owners = {x: model if hasattr(model, x) else model.opt for x in names.split()}
    nominal = {field: np.array(getattr(owner, field)) for field, owner in owners.items()}

    def use_values(info):
        for field, owner in owners.items():
            factors = (
                np.asarray(info[field])[nominal[field] != 0] / nominal[field][nominal[field] != 0]
            )
            assert ((factors >= 0.7) & (factors <= 1.2) & (factors != 1)).all()
            setattr(owner, field, info[field])
        mujoco.mj_setConst(model, data)
        seen.append(info[field].tobytes())
        return {field: info[field] for field in owners}

    words = [f"{field}=0.7:1.2" for field in owners]
    family = MuJoCo(name=name, randomize=words, kwargs={"max_episode_steps": 60})
    assert_same_episodes(family, plain, use_values)
    assert len(set(seen)) == 4


def test_the_plain_loop_gives_the_records_that_the_kernel_does(monkeypatch):
    def play():
        monkeypatch.setattr(mujoco_env, "_shared", {})
        family = MuJoCo(name="Ant-v5", randomize=["body_mass=0.5:2"])
        envs, rng = [family.make(Spot(i)) for i in range(3)], np.random.default_rng(0)
        for seed, env in enumerate(envs):
            env.reset(seed=seed)
        for actions in rng.normal(size=(20, 3, 8)):
            envs[0].joint_stepper.step(envs, actions)
        return envs[0].joint_stepper._bench._kernel, [env.record.tobytes() for env in envs]

    kernel, records = play()
    monkeypatch.setenv("PLUGRL_ASYNC_PORTABLE", "1")
    assert play() == (None, records)
    assert kernel or not shutil.which("cc")


def test_a_seed_gives_the_same_values_and_steps_on_either_path_and_with_any_workers():
    def play(touch=None, **options):
        given = {"name": "Hopper-v5", "randomize": {"body_mass": (0.5, 2), "gravity": "0.9:1.1"}}
        with make_vec("mujoco-v1", 4, env_kwargs=given, **options) as envs:
            rows = [envs.reset(seed=0)]
            for t in range(80):
                if t == touch:
                    envs.get_attr("init_qpos")
                rows.append(envs.step(np.full((4, 3), 0.5)))
        return np.array([np.c_[obs, x["body_mass"], x["gravity"]] for obs, *_, x in rows])

    joint = play(num_workers=1)
    assert len(np.unique(joint[..., -1])) > 8
    assert (play(num_workers=2, backend="thread") == joint).all()
    assert (play(touch=5) == joint).all()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("geom_size=0.8:1.2", "cannot safely change 'geom_size'"),
        ("body_mass=1.2", "as in body_mass=0.8:1.2"),
        ("body_mass", "such as body_mass=0.8:1.2"),
        ("body_mass=0:1", "above 0"),
        ("dof_damping=2:1", "smaller first"),
        ("dof_damping=1:nan", "smaller first"),
        ("dof_frictionloss=1:2", "dof_frictionloss is zero throughout"),
    ],
)
def test_what_cannot_be_randomized_is_refused_by_name(words, message):
    with pytest.raises((ConfigError, EnvError), match=message):
        make_vec("mujoco-v1", 1, randomize=[words])


def test_arguments_mean_the_same_directly_under_kwargs_and_in_a_file(run, load, tmp_path):  # noqa: F811
    job = ["mujoco-v1", "--env.name", "Hopper-v5", "--num-steps", 30, "--dataset", "set-v0"]
    direct = "--env.frame-skip 2 --env.healthy-z-range 0.9 inf --env.randomize gravity=0.5:1"
    (config := tmp_path / "job.toml").write_text(
        "[env.kwargs]\nframe_skip = 2\nhealthy_z_range = [0.9, inf]\n"
        "[env.randomize]\ngravity = [0.5, 1]\n"
    )
    steps = run(*job, *direct.split())["env_steps"] + run(*job, "--config", config)["env_steps"]
    dataset = load()
    assert dataset.total_steps == steps
    env = dataset.recover_environment()
    assert env.get_wrapper_attr("frame_skip") == 2 and -9.81 < env.reset()[1]["gravity"][2] < -4.9
    assert list(env.get_wrapper_attr("_healthy_z_range")) == [0.9, np.inf]
    with pytest.raises(ConfigError, match="Keep one"):
        make_vec("mujoco-v1", frame_skip=2, kwargs={"frame_skip": 3})


@pytest.mark.parametrize(
    ("name", "mode"), [*zip(TASKS, cycle(["NextStep", "SameStep", "SameStep"]))]
)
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


@pytest.mark.parametrize("change", ["class", "reward", "setting"])
def test_what_is_not_covered_takes_the_plain_path(change, monkeypatch):
    name = "Hopper-v5"
    monkeypatch.setattr(mujoco_env, "_shared", {})
    if change == "class":
        spec = replace(gym.spec(name), entry_point=type("Own", (HopperEnv,), {}))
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
