"""The training examples learn, go on from their checkpoints, and can be evaluated."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from examples import dqn, ppo, random_shooting, self_play
from plugrl_async import make_vec
from tests.conftest import ROOT

QUICK = {"rollout_steps": 1024, "epochs": 6, "minibatches": 2, "learning_rate": 4e-3}
TRAINED = "--agent", f"{ROOT}/examples/ppo.py:Trained", "--agent-kwargs"
SERVED = "--agent", f"{ROOT}/examples/served_ppo.py:PPO", "--agent-kwargs"


def score(run, *job):
    summary = run("eval", *job, "--num-episodes", 8, "--num-envs", 8)
    return summary["evaluation"]["overall"]["mean_return"]


@pytest.mark.keeps_descriptors
def test_ppo_learns_and_resumes_and_a_clone_of_it_learns_too(run, monkeypatch):
    with make_vec("CartPole-v1", 32, skip=0.25) as envs:
        *_, (first, _) = ppo.train(envs, ppo.Args(total_steps=8000, **QUICK))
        (second, _), *_ = ppo.train(envs, ppo.Args(total_steps=12_000, **QUICK))
    assert 8000 <= first < second < 12_000
    collecting = "--num-envs", 16, "--num-steps", 3000, "--dataset", "set-v0"
    assert run("classic-v1", *collecting, *TRAINED, "folder=runs/ppo")["saved_steps"] >= 3000
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(
        sys, "argv", ["clone.py", "set-v0", "--updates", "300", "--learning-rate", "2e-3"]
    )
    runpy.run_path(str(ROOT / "examples/clone.py"), run_name="__main__")
    assert score(run, "classic-v1", *TRAINED, "folder=runs/clone") > 60  # a random policy gets 22


def test_served_ppo_learns_continuous_actions_and_resumes(run):
    envs = "mujoco-v1", "--env.name", "InvertedPendulum-v5"
    job = *envs, "--num-envs", 64, "--skip", 0.1, "--exp-name", "x", "--resume", *SERVED
    settings = [f"{name}={value}" for name, value in QUICK.items()]
    first = run(*job, *settings, "total_steps=12000", "--num-steps", 3000)
    whole = run(*job, *settings, "total_steps=12000")
    assert first["reason"] == "finished" and whole["reason"] == "server stopped"
    assert 12_000 <= whole["env_steps"] < 14_500
    assert score(run, *envs, *SERVED, "load=runs/x") > 15  # a random policy gets 5


@pytest.mark.parametrize("shape", [(4, 40, 40), (40, 40, 3)])
def test_ppo_takes_pixels(shape):
    def pictures(env):
        space = type(env.observation_space)(0, 255, shape, np.uint8)
        return ppo.gym.wrappers.TransformObservation(env, lambda _: space.sample(), space)

    args = ppo.Args(total_steps=16, rollout_steps=16, epochs=1, minibatches=2)
    with make_vec("CartPole-v1", 4, wrappers=[pictures], backend="inline") as envs:
        list(ppo.train(envs, args))
        untrained = ppo.Learner(envs.single_observation_space, envs.single_action_space, args, {})
    saved = torch.load(Path("runs/ppo/checkpoint.pt"))["network"]["features.layers.0.weight"]
    assert 0 < (saved - untrained.network.features.layers[0].weight).abs().max() < 0.01


def test_the_dqn_example_learns():
    with make_vec("CartPole-v1", 16, skip=0.25) as envs:
        assert any(mean_return > 80 for _, mean_return in dqn.train(envs, dqn.Args()))


def test_the_sb3_example_learns(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["sb3_ppo.py", "--total-steps", "12000"])
    model = runpy.run_path(str(ROOT / "examples/sb3_ppo.py"), run_name="__main__")["model"]
    assert sum(episode["r"] for episode in model.ep_info_buffer) / 100 > 35


def test_random_shooting_beats_the_random_policy():
    planned, at_random = random_shooting.main(steps=40, candidates=24, horizon=6)
    assert planned > max(at_random, 0) + 10


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_self_play_beats_a_random_player():
    args = self_play.Args(num_games=64, total_moves=24_000, rollout_moves=1024, test_games=256)
    wins, _, losses = self_play.against_random(self_play.train(args), args)
    assert wins - losses > 0.25  # a random player gets 0, with a deviation of 0.06
