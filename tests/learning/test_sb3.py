"""Stable-Baselines3: `AsyncVecEnv`, and the algorithms of `with_skipping`."""

import subprocess
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import ARS, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common import callbacks, vec_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise

from plugrl_async.errors import ConfigError, NotReady
from plugrl_async.sb3 import AsyncVecEnv, with_skipping
from tests.toys import Counter, Faulty, Film, Masked, Steered

DELAYS = [0] * 8 + [0.012]
OFF_POLICY = {"learning_starts": 24, "batch_size": 8, "buffer_size": 4000, "train_freq": 2}
NOISE = OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))
ALGORITHMS = {
    "PPO": (PPO, Counter, {"n_steps": 16, "n_epochs": 1}),
    "PPO with gSDE": (PPO, Steered, {"n_steps": 16, "use_sde": True, "sde_sample_freq": 4}),
    "A2C": (A2C, Steered, {}),
    "MaskablePPO": (MaskablePPO, Masked, {"n_steps": 16, "n_epochs": 1}),
    "DQN": (DQN, Counter, {**OFF_POLICY, "target_update_interval": 16}),
    "SAC": (SAC, Steered, OFF_POLICY),
    "SAC with gSDE": (SAC, Steered, {**OFF_POLICY, "use_sde": True}),
    "TD3": (TD3, Steered, {**OFF_POLICY, "action_noise": NOISE}),
}
torch.set_num_threads(1)


@pytest.fixture
def vec(stack):
    def make(fns, **options):
        options.setdefault("backend", "thread")  # or VecMonitor has each worker import torch
        stack.callback((envs := AsyncVecEnv(fns, **options)).close)
        return envs

    return make


def small():
    return {"policy_kwargs": {"net_arch": [8]}, "seed": 0, "device": "cpu"}


def four(kind, **options):
    return [partial(kind, length=n, truncates=n % 2 == 0, **options) for n in (3, 4, 6, 50)]


def weights_of(model):
    return torch.nn.utils.parameters_to_vector(model.policy.parameters())


class Watch(callbacks.BaseCallback):
    """Keeps what callbacks are shown, and a copy of each rollout."""

    def __init__(self, stop_at=None):
        super().__init__()
        self.rows, self.rollouts, self.stop_at = [], [], stop_at

    def _on_step(self):
        row = {
            key: np.array(self.locals[key]) for key in ("new_obs", "actions", "rewards", "dones")
        }
        if normalizer := self.model.get_vec_normalize_env():
            row["original"] = normalizer.get_original_obs(), normalizer.get_original_reward()
        self.rows.append(
            row | {"steps": self.num_timesteps, "t": [i.get("t") for i in self.locals["infos"]]}
        )
        return self.n_calls != self.stop_at

    def _on_rollout_end(self):
        if buffer := getattr(self.model, "rollout_buffer", None):
            arrays = {k: v.copy() for k, v in vars(buffer).items() if isinstance(v, np.ndarray)}
            self.rollouts.append(arrays)


def test_sb3_ppo_learns_the_same_weights_as_on_dummy_vec_env():
    torch.set_num_threads(1)

    def weights(kind):
        envs = make_vec_env(
            "CartPole-v1", 4, seed=0, vec_env_cls=kind, env_kwargs={"max_episode_steps": 15}
        )
        envs = vec_env.VecNormalize(vec_env.VecFrameStack(envs, 2))
        model = PPO("MlpPolicy", envs, n_steps=64, n_epochs=2, seed=0, device="cpu").learn(768)
        envs.close()
        return torch.nn.utils.parameters_to_vector(model.policy.parameters()), [
            e["r"] for e in model.ep_info_buffer
        ]

    (ours, returns), (theirs, expected) = weights(AsyncVecEnv), weights(vec_env.DummyVecEnv)
    assert torch.equal(ours, theirs) and returns == expected and 15 in returns


def test_sb3s_conventions(stack):
    fns = [partial(Counter, 2, truncates=t, render_mode="rgb_array") for t in (False, True)]
    pair = [vec_env.VecMonitor(kind(fns)) for kind in (AsyncVecEnv, vec_env.DummyVecEnv)]
    stack.callback(pair[0].close)
    results = []
    for envs in pair:
        envs.seed(3)
        envs.set_options([{"a": 1}, {}])
        seen = [
            envs.reset(),
            list(envs.venv.reset_infos),
            *(envs.step(np.array([t, 9])) for t in range(3)),
        ]
        for info in seen[3][3]:
            del info["episode"]["t"]
        envs.set_attr("length", 7, 1)
        seen += [envs.get_attr("length"), envs.env_method("render", indices=[1]), envs.get_images()]
        results.append(
            [
                *seen,
                envs.env_is_wrapped(Monitor),
                envs.has_attr("t"),
                envs.has_attr("x"),
                envs.render(),
            ]
        )
    np.testing.assert_equal(*results)
    assert [info["TimeLimit.truncated"] for info in results[0][3][3]] == [False, True]


@pytest.mark.parametrize("name", ALGORITHMS)
def test_without_stragglers_it_is_the_stock_algorithm_to_the_bit(vec, name):
    algorithm, kind, options = ALGORITHMS[name]

    def train(algorithm, envs):
        envs = vec_env.VecNormalize(vec_env.VecFrameStack(vec_env.VecMonitor(envs), 2))
        model = algorithm("MlpPolicy", vec_env.VecCheckNan(envs), **small(), **options)
        model.learn(64, watch := Watch()).learn(64, watch, reset_num_timesteps=False)
        episodes = [(episode["r"], episode["l"]) for episode in model.ep_info_buffer]
        statistics = vars(envs.obs_rms), vars(envs.ret_rms)
        return weights_of(model).detach().numpy(), episodes, statistics, watch.rows, watch.rollouts

    ours = train(with_skipping(algorithm), vec(four(kind)))
    np.testing.assert_equal(ours, train(algorithm, vec_env.DummyVecEnv(four(kind))))
    assert ours[1] and len(ours[3]) >= 32


def assert_follow(obs, actions, after):
    """A `Counter` observes its episode, its step and its last action."""
    np.testing.assert_equal(after[..., :2], obs[..., :2] + [0, 1])
    np.testing.assert_allclose(after[..., 2], actions[..., 0], atol=1e-4)


def skipped_calls(envs):
    """Counts the deliveries that left an env running."""

    class Skips(list):
        accepted = congested = staticmethod(lambda *_: False)

        def delivered(self, delivery):
            self.extend([1] * bool(delivery.table.pending.any()))

    envs.engine.source.taps.append(skips := Skips())
    return skips


@pytest.mark.parametrize("name", ["PPO", "PPO with gSDE", "A2C", "MaskablePPO"])
def test_each_column_of_a_rollout_is_one_envs_own_steps(vec, name):
    algorithm, kind, options = ALGORITHMS[name]
    plain = vec(four(kind, delays=DELAYS), skip=0.5, num_workers=4)
    skips, envs = skipped_calls(plain), vec_env.VecFrameStack(vec_env.VecMonitor(plain), 2)
    model = with_skipping(algorithm)("MlpPolicy", envs, **small(), **options)
    model.learn(160, watch := Watch())
    r = {key: np.concatenate([each[key] for each in watch.rollouts]) for key in watch.rollouts[0]}
    older, obs, first = *np.split(r["observations"], 2, -1), r["episode_starts"] > 0
    goes_on, sent = ~first[1:], r["actions"].clip(-1, 1 if kind is Steered else 99)
    assert_follow(obs[:-1][goes_on], sent[:-1][goes_on], obs[1:][goes_on])
    assert (older[1:][goes_on] == obs[:-1][goes_on]).all() and not older[first].any()
    assert (obs[..., 1] == np.arange(len(obs))[:, None] % [3, 4, 6, 50]).all() and skips
    assert (first == (obs[..., 1] == 0)).all() and {e["l"] for e in model.ep_info_buffer} == {
        3,
        4,
        6,
    }
    assert [row["steps"] for row in watch.rows] == list(range(4, 4 * len(obs) + 1, 4))
    assert (np.array([row["rewards"] for row in watch.rows]) == obs[..., 1] + 1).all()
    if algorithm is MaskablePPO:
        allowed = (np.arange(100) + obs[..., :2].sum(-1, keepdims=True)) % 7 == 0
        assert (r["action_masks"] == allowed).all()


@pytest.mark.parametrize("name", ["DQN", "SAC", "SAC with gSDE", "TD3"])
def test_every_stored_transition_follows_the_envs_dynamics(vec, name):
    algorithm, kind, options = ALGORITHMS[name]
    plain = vec(four(kind, delays=DELAYS), skip=0.5, backend="process")
    skips, envs = skipped_calls(plain), vec_env.VecNormalize(plain, clip_obs=1e6)
    model = with_skipping(algorithm)("MlpPolicy", envs, **small(), **options)
    model.learn(120).learn(80, reset_num_timesteps=False)
    b = model.replay_buffer
    obs, after, dones = b.observations[:50], b.next_observations[:50], b.dones[:50]
    assert b.pos == 50 and skips and len(np.unique(obs[..., 3])) == 200
    assert_follow(obs, b.actions[:50], after.round(4))
    assert (b.rewards[:50] == obs[..., 1] + 1).all()
    assert set(b.rewards[:50][b.timeouts[:50] > 0]) - {50} == {4, 6}
    assert set(b.rewards[:50][dones > b.timeouts[:50]]) == {3}


def test_a_straggler_holds_up_no_off_policy_learner(vec, gate):
    envs = vec([partial(Counter, gate=gate), *[Counter] * 3], skip="auto", backend="process")
    model = with_skipping(DQN)("MlpPolicy", envs, **small(), **OFF_POLICY).learn(
        80, watch := Watch()
    )
    assert model.num_timesteps == 80 and {i["env_id"] for i in watch.locals["infos"]} == {1, 2, 3}
    with pytest.raises(NotReady, match="Call reset"):
        envs.step(np.zeros(4, int))
    gate.open()
    assert not envs.reset()[:, 1].any()


def breaks_at_step_3(length):
    class Breaking(Faulty):
        def step(self, action):
            return super().step(99 if self.t == 3 else min(action, 98))

    return Breaking(length=length)


def test_a_restart_is_no_transition_and_no_score(vec):
    def train(algorithm, **options):
        fns = [partial(breaks_at_step_3, n) for n in (2, 50)]
        envs = vec_env.VecMonitor(vec(fns, skip=0.5, on_error="restart", max_restarts=99))
        model = with_skipping(algorithm)("MlpPolicy", envs, **small(), **options)
        model.learn(32, watch := Watch())
        assert {episode["l"] for episode in model.ep_info_buffer} == {2}
        return model, watch

    model, watch = train(PPO, n_steps=16, batch_size=32, learning_rate=0.0)
    (r,) = watch.rollouts
    assert r["observations"][:, 1, 1].tolist() == [t % 3 for t in range(16)]
    assert r["episode_starts"][:, 1].tolist() == [t % 3 == 0 for t in range(16)]
    for t in (2, 5):
        value = model.policy.predict_values(torch.tensor(watch.rows[t]["new_obs"][1:])).item()
        assert r["rewards"][t, 1] == pytest.approx(3 + 0.99 * value, 1e-5) and value
    b = train(DQN, **OFF_POLICY)[0].replay_buffer
    assert_follow(b.observations[:16], b.actions[:16].clip(0, 98), b.next_observations[:16])


def test_dict_observations_with_images_are_stacked_and_turned(vec):
    def film(length):
        env = gym.wrappers.FilterObservation(Film(length), ["at", "camera"])
        return gym.wrappers.TransformObservation(
            env,
            lambda obs: obs | {"camera": obs["camera"].repeat(2, 1)},
            gym.spaces.Dict(
                at=env.observation_space["at"], camera=gym.spaces.Box(0, 255, (40, 60, 3), np.uint8)
            ),
        )

    def buffer_of(algorithm, envs):
        model = algorithm(
            "MultiInputPolicy", vec_env.VecFrameStack(envs, 2), buffer_size=20, seed=0
        )
        assert isinstance(model.learn(16).env, vec_env.VecTransposeImage)
        return model.replay_buffer.observations, model.replay_buffer.next_observations

    fns = [partial(film, 3), partial(film, 5)]
    theirs = buffer_of(DQN, vec_env.DummyVecEnv(fns))
    np.testing.assert_equal(buffer_of(with_skipping(DQN), vec(fns)), theirs)


def test_learning_goes_on_after_a_stop_and_after_an_evaluation(vec):
    envs = vec(four(Counter, delays=DELAYS), skip=1, num_workers=4)
    model = with_skipping(PPO)("MlpPolicy", envs, n_steps=16, **small())
    assert model.learn(640, Watch(stop_at=2)).num_timesteps == 8
    for _ in range(2):
        model.learn(64, watch := Watch(), reset_num_timesteps=False)
        (r,) = watch.rollouts
        obs, goes_on = r["observations"], r["episode_starts"][1:] == 0
        assert_follow(obs[:-1][goes_on], r["actions"][:-1][goes_on], obs[1:][goes_on])
        envs.reset()
        envs.step(np.zeros(4, int))


def test_saved_models_load_where_there_is_only_sb3(vec):
    for name in ("PPO", "MaskablePPO", "DQN", "TD3"):
        algorithm, kind, options = ALGORITHMS[name]
        envs = vec_env.VecNormalize(vec(four(kind), skip=0.5))
        model = with_skipping(algorithm)("MlpPolicy", envs, **small(), **options).learn(64)
        model.save(name)
        envs.save("statistics.pkl")
        assert torch.equal(weights_of(algorithm.load(name)), weights_of(model))
        resumed = with_skipping(algorithm).load(name, envs, force_reset=False)
        assert resumed.learn(64, reset_num_timesteps=False).num_timesteps == 128
    script = (
        "import pickle, sys, warnings\n"
        "from stable_baselines3 import PPO, DQN, TD3\nfrom sb3_contrib import MaskablePPO\n"
        "sys.modules['plugrl_async'] = None\nwarnings.simplefilter('error', UserWarning)\n"
        "warnings.filterwarnings('ignore', '.*deprecated')\n"
        "pickle.load(open('statistics.pkl', 'rb'))\n"
        "for kind in (PPO, MaskablePPO, DQN, TD3): kind.load(kind.__name__).predict([0.0] * 4)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_stock_algorithm_never_sees_a_dummy(vec):
    def train(envs):
        return weights_of(PPO("MlpPolicy", envs, n_steps=16, **small()).learn(128))

    with pytest.warns(UserWarning, match="skip=1 has no effect.*with_skipping"):
        ours = train(vec(four(Counter, delays=DELAYS), skip=1, num_workers=4))
    assert torch.equal(ours, train(vec_env.DummyVecEnv(four(Counter))))


def test_what_cannot_work_is_refused_by_name(vec):
    class Own(vec_env.VecMonitor):
        def step_wait(self):
            return super().step_wait()

    class Resetting(Watch):
        def _on_step(self):
            return self.training_env.reset() is not None

    envs = vec([Counter] * 2, skip=0.5)
    goals = vec([partial(BitFlippingEnv, 3)] * 2)
    dqn, ppo = with_skipping(DQN), partial(with_skipping(PPO), "MlpPolicy", n_steps=32)
    compact = {
        "optimize_memory_usage": True,
        "replay_buffer_kwargs": {"handle_timeout_termination": False},
    }
    for attempt, message in [
        (lambda: with_skipping(RecurrentPPO), "cannot take RecurrentPPO"),
        (lambda: with_skipping(ARS), "cannot take ARS"),
        (lambda: with_skipping("PPO"), "takes a class"),
        (lambda: ppo("CartPole-v1"), "not a DummyVecEnv"),
        (lambda: ppo(Own(envs)), "cannot use Own"),
        (lambda: dqn("MlpPolicy", envs, n_steps=3), "n_steps > 1"),
        (lambda: dqn("MlpPolicy", envs, **compact), "optimize_memory_usage"),
        (lambda: dqn("MultiInputPolicy", goals, replay_buffer_class=HerReplayBuffer), "HerReplay"),
        (lambda: ppo(envs).learn(64, [callbacks.EvalCallback(envs)]), "EvalCallback would reset"),
        (lambda: ppo(envs).learn(640, Resetting()), "env of its own"),
        (lambda: with_skipping(MaskablePPO)("MlpPolicy", envs).learn(1), "no action_masks"),
    ]:
        with pytest.raises(ConfigError, match=message):
            attempt()
    assert with_skipping(dqn) is dqn is with_skipping(DQN) and issubclass(dqn, DQN)


class Reader(callbacks.BaseCallback):
    def _on_training_start(self):
        self.pairs = []

    def _on_step(self):
        self.pairs.append((self.read(), tuple(info["t"] for info in self.locals["infos"])))
        return True

    def read(self):
        return tuple(self.training_env.get_attr("t"))


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_a_callback_reads_the_attributes_of_its_own_step_or_is_told_why_not(vec, name):
    def learn(callback):
        envs = vec([partial(Counter, 999, delays=DELAYS)] * 4, skip=0.5)
        with_skipping(algorithm)("MlpPolicy", envs, **small(), **options).learn(64, callback)

    algorithm, _, options = ALGORITHMS[name]
    learn(reader := Reader())
    assert len(reader.pairs) == 16 and all(read == true for read, true in reader.pairs)
    hidden = callbacks.ConvertCallback(lambda *_: reader.read())  # which its code does not show
    reader.read = lambda: hidden.training_env.get_attr("t")
    with pytest.raises(NotReady, match="info"):
        learn(hidden)


class Still(Steered):
    """Its observation never changes, so its action changes only with the noise."""

    action_space = gym.spaces.Box(-99, 99, (1,), np.float32)

    def __init__(self):
        super().__init__(999, delays=DELAYS)
        self.taken = []

    def observe(self, action):
        return np.ones(4)

    def step(self, action):
        self.taken.append(float(action[0]))
        return super().step(action)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [(PPO, {"n_steps": 32}), (SAC, {"learning_starts": 0, "train_freq": 32, "gradient_steps": 0})],
)
def test_state_dependent_noise_lasts_for_each_envs_own_steps(vec, algorithm, options):
    envs = vec([Still] * 4, skip=0.5)
    noise = {"use_sde": True, "sde_sample_freq": 4}
    with_skipping(algorithm)("MlpPolicy", envs, **small(), **noise, **options).learn(128)
    for taken in envs.get_attr("taken"):
        changes = np.flatnonzero(abs(np.diff(taken)) > 1e-5) + 1
        assert changes.tolist() == [*range(4, len(taken), 4)]
