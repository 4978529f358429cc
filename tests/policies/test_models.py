"""Saved models as policies."""

import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from plugrl_async import collect
from plugrl_async._base.spaces import Tree
from plugrl_async.cli.parse import parse
from plugrl_async.errors import ConfigError, ServerError
from plugrl_async.policies.agent import AgentRequest, Mismatch
from plugrl_async.policies.functions import PolicyRequest, load_code
from plugrl_async.policies.loading import load_model
from plugrl_async.policies.options import PolicyOptions
from plugrl_async.policies.statistics import find_statistics
from plugrl_async.protocol.observation import WireFormat
from plugrl_async.server.actions import Actions
from plugrl_async.server.options import ServerOptions
from plugrl_async.server.server import PolicyServer
from plugrl_async.server.structure import Structure
from plugrl_async.wrappers import ActionMaskInInfo
from tests.toys import Counter, Masked, Sampled, Steered, until

torch.set_num_threads(1)
BOX = spaces.Box(-1, 1, (2,), np.float32)
SEEN = spaces.Dict(
    camera=spaces.Box(0, 255, (36, 36, 3), np.uint8),
    stack=spaces.Box(0, 255, (4, 36, 36), np.uint8),
    grid=spaces.Box(-1, 1, (2, 3)),
    gear=spaces.Discrete(3),
)


def env_of(observation_space, action_space):
    env = Sampled(observation_space)
    env.action_space = action_space
    return env


def ask(path, observation_space, action_space, rows=5, **options):
    """A batch of observations, and the actions that a server's model gives them on the wire."""
    model = load_model(Path(path), PolicyOptions(**options), np.random.default_rng(0))
    model.observation_space, model.action_space = observation_space, action_space
    model.start()
    batch = gym.vector.utils.batch_space(observation_space, rows)
    batch.seed(0)
    tree, ids = Tree(observation_space), np.arange(rows)
    columns = tree.columns(observations := batch.sample(), "", (rows,))
    obs = WireFormat(tree).observe(columns, ids, ids)
    obs["images"] = {key: image.array() for key, image in obs["images"].items()}
    structure, real = Structure(observation_space), np.ones(rows, bool)
    request = AgentRequest(structure.nest(structure.leaves(obs)), real, ids, real, {}, ids)
    return observations, model.act(request)


def test_eval_gives_the_scores_of_sb3_itself_with_the_statistics_beside_the_model(run):
    envs = VecNormalize(DummyVecEnv([lambda: gym.make("CartPole-v1")] * 4))
    model = PPO("MlpPolicy", envs, n_steps=128, n_epochs=4, seed=0, device="cpu").learn(1024)
    model.save("ppo")
    envs.save("vecnormalize.pkl")

    def score(seed, see):
        env, total = gym.make("CartPole-v1"), 0
        result = [env.reset(seed=seed)[0], 0, False, False]
        while not any(result[2:4]):
            result = env.step(model.predict(see(result[0]), deterministic=True)[0])
            total += result[1]
        return total

    found = run("eval", "classic-v1", "--policy", "ppo.zip", "--num-episodes", 6, "--num-envs", 3)
    returns = [episode["return"] for episode in found["evaluation"]["episodes"]]
    assert returns == [score(seed, envs.normalize_obs) for seed in range(6)]
    assert returns != [score(seed, np.asarray) for seed in range(6)]


@pytest.mark.parametrize(
    ("algorithm", "actions", "options"),
    [
        (PPO, BOX, {"use_sde": True}),
        (SAC, BOX, {"buffer_size": 9}),
        (DQN, spaces.Discrete(9), {"buffer_size": 9}),
    ],
)
def test_a_model_gets_the_envs_own_structure_and_may_sample(algorithm, actions, options):
    # SB3 takes pictures with their channels first, or last, but not both.
    seen = spaces.Dict(
        {k: x for k, x in SEEN.items() if k != ("camera", "stack")[algorithm is PPO]}
    )
    model = algorithm("MultiInputPolicy", env_of(seen, actions), device="cpu", **options)
    model.exploration_rate = 0.9 * (algorithm is DQN)
    model.save("model")
    observations, chosen = ask("model.zip", seen, actions, policy_mode="deterministic")
    np.testing.assert_array_equal(chosen, model.predict(observations, deterministic=True)[0])
    assert (ask("model.zip", seen, actions)[1] != chosen).any()


class Branching(FlattenExtractor):
    def forward(self, observations):
        return observations if observations.max() < 5 else -observations


@pytest.mark.parametrize("mode", ["deterministic", "sample"])
@pytest.mark.parametrize(
    ("algorithm", "layers", "is_traced"),
    [(PPO, {}, True), (SAC, {}, True), (PPO, {"features_extractor_class": Branching}, False)],
)
def test_a_traced_model_gives_the_actions_of_sb3_itself(algorithm, layers, is_traced, mode):
    saved = algorithm("MlpPolicy", env_of(BOX, BOX), device="cpu", policy_kwargs=layers)
    saved.save("model")
    model = load_model(Path("model.zip"), PolicyOptions(policy_mode=mode), np.random.default_rng(0))
    assert ("_predict" in vars(model._policy)) == is_traced
    for rows in (1, 2, 17):
        observations = np.random.default_rng(rows).normal(0, 9, (rows, 2)).astype(np.float32)
        torch.manual_seed(rows)
        expected = saved.predict(observations, deterministic=mode == "deterministic")[0]
        torch.manual_seed(rows)
        np.testing.assert_array_equal(model._predict(observations, None), expected)


@pytest.mark.parametrize(
    ("model", "others", "found"),
    [
        ("best_model.zip", ["Env.zip", "Env/vecnormalize.pkl"], "Env/vecnormalize.pkl"),  # RL Zoo
        ("Env.zip", ["best_model.zip", "Env/vecnormalize.pkl"], "Env/vecnormalize.pkl"),
        ("a.zip", ["b.zip", "vecnormalize.pkl"], "vecnormalize.pkl"),
        ("a_1_steps.zip", ["a_vecnormalize_2_steps.pkl", "a_vecnormalize_1_steps.pkl"], "_1_steps"),
        ("a.zip", ["one.pkl", "two.pkl"], "unclear"),
        ("a.zip", ["b.zip", "b_vecnormalize.pkl"], "not beside it"),
        ("a.onnx", ["vecnormalize.pkl"], "unclear"),
    ],
)
def test_a_models_statistics_are_found_or_asked_for(model, others, found):
    for path in map(Path, [model, *others]):
        path.parent.mkdir(exist_ok=True)
        VecNormalize(DummyVecEnv([Counter])).save(path)
    if found in ("unclear", "not beside it"):
        with pytest.raises(ConfigError, match=f"{found}.*--policy-stats"):
            find_statistics(Path(model), None, True)
    else:
        assert found in str(find_statistics(Path(model), None, True))
    assert find_statistics(Path(model), "none", True) is None


@pytest.mark.parametrize("normalized", [True, False])
def test_a_model_knows_whether_it_needs_statistics(normalized):
    envs = DummyVecEnv([Counter])
    envs = VecNormalize(envs) if normalized else envs
    PPO("MlpPolicy", envs, n_steps=2, batch_size=2, device="cpu").learn(2).save("model")
    with pytest.raises(ConfigError, match="not beside it") if normalized else nullcontext():
        assert not load_model(
            Path("model.zip"), PolicyOptions(), np.random.default_rng()
        ).normalizer


def test_an_sb3_model_gets_the_atari_frames_that_it_was_trained_on(policy_server, spawn):
    def protocol(*words):
        (job := parse(["atari-v1", *words])[0]).check()
        return job.env.protocol

    env = env_of(spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(4))
    PPO("CnnPolicy", env, n_steps=64, device="cpu").save("model")
    model = "--policy", "model.zip"
    assert [protocol(), protocol(*model)] == ["plugrl", "sb3"]
    assert protocol(*model, "--env.protocol", "plugrl") == "plugrl"
    job = spawn("atari-v1", "--num-envs", 1, "--server-host", policy_server("model.zip"), "--json")
    assert job.wait(60) and "--env.protocol sb3" in job.log.read_text()


def test_a_mismatch_ends_that_client_before_any_step(policy_server, engine):
    PPO("MlpPolicy", "CartPole-v1", device="cpu").save("pole")
    url = policy_server("pole.zip")
    envs = engine([Counter], autoreset_mode="SameStep", backend="thread")
    with pytest.raises(ServerError, match=r"pole.zip does not suit.*actions Discrete\(2\)"):
        collect(envs, url)
    assert envs.get_attr("t") == (0,)
    with pytest.raises(ServerError, match=r"takes observation of shape \(4,\)"):
        collect([lambda: gym.make("Acrobot-v1")], url, backend="thread")
    assert collect([lambda: gym.make("CartPole-v1")], url, num_steps=9, backend="thread")[
        "env_steps"
    ]


def test_a_recurrent_model_has_a_state_for_each_env(policy_server):
    model, batches = RecurrentPPO("MlpLstmPolicy", Steered(), device="cpu", seed=0), []
    model.policy.action_net.weight.data *= 30
    model.save("model")
    url = policy_server("model", batches.append, policy_mode="deterministic")
    fns = [partial(Steered, n, delays=[0, 0.002]) for n in (3, 5, 7)]
    steps = collect(fns, url, skip=0.5, num_steps=60, backend="thread")["env_steps"]
    until(lambda: sum(len(done.env_ids) for done in batches) == steps)
    states, matters = {}, 0
    for done in batches:
        for env, obs, action in zip(done.env_ids, done.obs["states"]["obs"], done.actions[0]):
            start = np.array([obs[1] == 0])
            expected, states[env] = model.predict(obs, states.get(env), start, deterministic=True)
            np.testing.assert_allclose(action, expected, atol=1e-5)
            matters += abs(action - model.predict(obs, deterministic=True)[0]) > 1e-3
    assert matters > steps / 3


def test_a_maskable_model_gets_the_masks(policy_server):
    class Quiet(Masked):
        def step(self, action):
            return *super().step(action)[:4], {}

    MaskablePPO("MlpPolicy", Masked(), device="cpu").save("model")
    url = policy_server("model")
    with pytest.raises(ServerError, match="ActionMaskInInfo"):
        collect([Quiet], url, backend="thread")
    for make in (Masked, lambda: ActionMaskInInfo(Quiet())):  # they raise on a forbidden action
        assert collect([make] * 3, url, num_steps=60, backend="thread")["env_steps"] >= 60


class Net(torch.nn.Module):
    def forward(self, obs: dict[str, torch.Tensor]):
        return 3 * obs["grid"][:, :, 0] + obs["gear"][:, None], obs["grid"].sum()


@pytest.mark.parametrize("name", ["net.pt2", "net.onnx", "net.pt"])
@pytest.mark.parametrize("any_batch", [True, False])
def test_exported_networks(name, any_batch):
    example = {"grid": torch.zeros(2, 2, 3), "gear": torch.zeros(2, dtype=torch.int64)}
    if name == "net.pt2":
        sizes = ({key: {0: torch.export.Dim.DYNAMIC} for key in example},) if any_batch else None
        torch.export.save(torch.export.export(Net(), (example,), dynamic_shapes=sizes), name)
    elif name == "net.pt":
        with warnings.catch_warnings(action="ignore"):
            torch.jit.save(
                torch.jit.script(Net()) if any_batch else torch.jit.trace(Net(), (example,)), name
            )
    else:
        axes = {key: {0: "batch"} for key in example} if any_batch else None
        with warnings.catch_warnings(action="ignore"):
            names = {"input_names": [*example], "dynamic_axes": axes}
            torch.onnx.export(Net(), (example, {}), name, dynamo=False, **names)
    obs, actions = ask(name, SEEN, BOX)
    scores = 3 * obs["grid"][:, :, 0] + obs["gear"][:, None]
    np.testing.assert_allclose(actions, scores.clip(-1, 1), 1e-5)
    two = spaces.Discrete(2, start=5)
    assert (ask(name, SEEN, two, policy_mode="deterministic")[1] == 5 + scores.argmax(1)).all()
    obs, sampled = ask(name, SEEN, two, 200)
    assert 0.6 < (sampled == 5 + obs["grid"][:, :, 0].argmax(1)).mean() < 0.95
    with pytest.raises(Mismatch, match="gives float32 of shape"):
        ask(name, SEEN, spaces.Discrete(3))
    with pytest.raises(Mismatch, match=None if name == "net.pt" else "its inputs are"):
        ask(name, BOX, BOX)


def test_noise():
    def still_with(**noise):
        actions = Actions(BOX, PolicyOptions(**noise), np.random.default_rng(0))
        return actions.read(np.zeros((4000, 2), np.float32), 4000)[0]

    assert still_with(action_noise=0.1).std() == pytest.approx(0.1, 0.05)
    assert still_with(action_noise=9).max() == 1
    assert still_with(epsilon=0.25).any(2).mean() == pytest.approx(0.25, 0.1)


def constant(request, action):
    return np.full(len(request.mask), action)


class Constant:
    def __init__(self, action):
        self.action = action

    def __call__(self, request):
        return constant(request, self.action)


def test_code_takes_arguments_and_gets_noise(policy_server, engine):
    request = PolicyRequest({}, np.ones(2, bool), np.arange(2), 0, 1, None)
    assert load_code(f"{__name__}:Constant", {"action": 7})(request).tolist() == [7, 7]
    with pytest.raises(ConfigError, match="cannot take"):
        load_code(f"{__name__}:constant", {"gain": 1})
    seen = []
    options = {"policy_kwargs": ("action=7",), "epsilon": 0.5, "seed": 0}
    url = policy_server(f"{__name__}:constant", lambda x: seen.extend(x.actions.flat), **options)
    collect([Counter] * 2, url, num_steps=300, backend="thread")
    assert 0.35 < np.mean(np.array(seen) == 7) < 0.65


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"policy": "absent.zip"}, "no file absent.zip"),
        ({"policy": "junk.zip"}, "cannot be loaded"),
        ({"policy": "junk.onnx"}, "cannot be loaded"),
        ({"policy": "junk.pt2"}, "torch.export or torch.jit"),
        ({"policy": "junk.onnx", "policy_device": "cuda"}, "onnxruntime-gpu"),
        ({"policy_mode": "sample"}, "is for a --policy that is a saved model"),
        ({"epsilon": 2}, "from 0 to 1"),
    ],
)
def test_what_cannot_work(options, says):
    for suffix in ("zip", "onnx", "pt2"):
        Path(f"junk.{suffix}").write_text("not a model")
    with pytest.raises(ConfigError, match=says):
        PolicyServer(ServerOptions(**options))
