"""Evaluation."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image
from scipy import stats

from plugrl_async.runner.scores import mean_interval, wilson_interval
from plugrl_async.transitions.episodes import succeeded
from tests.conftest import needs_gl

CARTPOLE = ("eval", "classic-v1", "--policy", "tests.toys:alternate", "--runner.seed", 5)


def alone(seed):
    env = gym.make("CartPole-v1")
    obs, steps, done = env.reset(seed=seed)[0], 0, False
    while not done:
        obs, _, *flags, _ = env.step(int(obs @ [0, 0.05, 1, 0.02] > 0))
        steps, done = steps + 1, any(flags)
    return steps


@pytest.mark.parametrize(
    "options",
    [
        "--num-envs 1",
        "--num-envs 4 --skip 0.5 --batching compact",
        "--num-envs 6 --skip 0.5 --num-procs 2 --num-workers 2",
    ],
)
def test_a_deterministic_policy_scores_the_same_however_it_is_run(run, options):
    table = run(*CARTPOLE, "--num-episodes", 7, *options.split())["evaluation"]
    assert [(e["seed"], e["return"]) for e in table["episodes"]] == [
        (s, alone(s)) for s in range(5, 12)
    ]
    assert table["tasks"] == {"CartPole-v1": table["overall"]}


def test_short_episodes_are_not_favoured(spawn):
    process = spawn(
        "eval",
        "--env.factory",
        "tests.toys:uneven",
        "--num-envs",
        2,
        "--skip",
        0.5,
        "--num-episodes",
        20,
    )
    assert f"20        {(15 + 1275) / 2:.2f} [" in process.communicate(timeout=60)[0]


def test_atari_is_scored_by_whole_games(run):
    summary = run(
        "eval",
        "atari-v1",
        "--num-episodes",
        2,
        "--num-envs",
        2,
        "--render",
        "human",
        "--gif-fps",
        1000,
    )
    assert summary["evaluation"]["overall"]["episodes"] == 2 and summary["episodes"] >= 10


@needs_gl
def test_a_gif_and_normalised_scores(run):
    limit = ("--num-episodes", 1, "--env.max-episode-steps", 4, "--exp-name", "x")
    table = run("eval", "d4rl-v1", *limit, "--render", "gif", "--gif-fps", 10)["evaluation"][
        "overall"
    ]
    assert table["normalized_score"] == pytest.approx(
        100 * (table["mean_return"] + 20.272305) / 3254.572305
    )
    with Image.open(Path("runs/x/gifs/seed_0.gif")) as gif:
        assert (gif.n_frames, gif.info["duration"]) == (5, 100)


@pytest.mark.parametrize("count", [2, 5, 6, 40])
def test_intervals_agree_with_scipy(count):
    values = [k**2 for k in range(count)]
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert mean_interval(values) == pytest.approx(
        list(expected), abs=1e-3 * (expected[1] - expected[0])
    )
    assert wilson_interval(1, count) == pytest.approx(
        list(stats.binomtest(1, count).proportion_ci(method="wilson"))
    )


@pytest.mark.parametrize(
    ("said", "meant"),
    [
        *[(value, True) for value in (True, 1.0, np.True_, np.ones(1))],
        *[(value, False) for value in (False, 0, [False])],
        *[(value, None) for value in ("False", [False, False], np.ones(2), {"task": False})],
        *[(value, None) for value in (0.3, np.nan, None, [[1], []])],
    ],
)
def test_success_is_a_single_truth_value(said, meant):
    assert succeeded({"success": said}) is succeeded({"is_success": said}) is meant
