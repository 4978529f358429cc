"""Clone a scripted player of two Atari games from one dataset, and score both by `eval`."""

import subprocess
import sys
import tempfile

import numpy as np

from perf.harness import ROOT, run_command
from plugrl_async import Agent

GAMES = "atari-v1", "--env.name", "BreakoutNoFrameskip-v4", "FreewayNoFrameskip-v4"
FIRE, UP, RIGHT_AND_FIRE, LEFT_AND_FIRE = 1, 2, 11, 12


def _middle(brightness):
    """Along the last axis, where the bright pixels are. NaN if there are none."""
    is_bright = brightness > 15
    with np.errstate(invalid="ignore"):
        return is_bright @ np.arange(brightness.shape[-1]) / is_bright.sum(-1)


def _ahead(places, steps):
    """From where something was in the last two frames to where it will be."""
    return places[:, 1] + steps * np.nan_to_num(places[:, 1] - places[:, 0])


class Follower(Agent):
    """In Breakout it moves the paddle to where the ball is going. In Freeway it walks on."""

    def act(self, request):
        frames = request.observations[:, -2:, :, 5:79]  # between the walls
        ball, paddle = _middle(frames[:, :, 39:74].max(2)), _middle(frames[:, :, 76])
        gap = _ahead(ball, 1) - _ahead(paddle, 0.5)
        is_freeway = np.array(["Freeway" in task for task in request.tasks])
        cases = [is_freeway, gap > 2.5, gap < -2.5]
        return np.select(cases, [UP, RIGHT_AND_FIRE, LEFT_AND_FIRE], FIRE)


def _scores(folder, *agent):
    limit = "--env.max-frames", 18_000  # a player that never misses would take half an hour
    job = "eval", *GAMES, *limit, "--env.no-episodic-life", "--num-episodes", 10, "--num-envs", 10
    return run_command(folder, *job, *agent)["evaluation"]["tasks"]


def cloning(steps=50_000, updates=3500):
    with tempfile.TemporaryDirectory() as folder:
        dataset, job = f"{folder}/games-v0", (*GAMES, "--num-envs", 16, "--runner.seed", 100)
        player = "--agent", "perf.cloning:Follower"
        run_command(
            folder, *job, *player, "--epsilon", 0.05, "--dataset", dataset, "--num-steps", steps
        )
        options = ["--folder", f"{folder}/clone", "--updates", str(updates), "--batch-size", "32"]
        subprocess.run([sys.executable, ROOT / "examples/clone.py", dataset, *options], check=True)
        clone = f"{ROOT}/examples/ppo.py:Trained", "--agent-kwargs", f"folder={folder}/clone"
        facts = {
            "random": _scores(folder),
            "scripted": _scores(folder, *player),
            "clone": _scores(folder, "--agent", *clone),
        }
    print(f"  {facts}")
    return {"facts": facts}, []
