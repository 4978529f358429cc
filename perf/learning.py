"""Does skipping cost return? `python -m perf.learning` trains the PPO examples on MuJoCo.

Each run has one core to itself. A run that perf/results has already is not made again, so this can
be stopped and started. Delete learning.json there to begin anew.
"""

import json
import os
import queue
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import tyro

from perf.harness import RESULTS, ROOT, run_command, save
from perf.stalls import StallsWhileRising
from plugrl_async import make_vec
from plugrl_async.recording.files import read_lines
from plugrl_async.wrappers import RecordEpisodeStatistics

TASKS = ("Hopper-v4", "Walker2d-v4", "HalfCheetah-v4")
ARMS = PLAIN, SKIPPING, GYMNASIUM, CONTROL, SERVED = (
    "skip 0",
    "skip 0.1",
    "AsyncVectorEnv",
    "dummies taken as steps",
    "behind the server",
)
NUM_ENVS, SKIP, _POINTS = 32, 0.1, 50


class AllValid(gym.vector.VectorWrapper):
    """Calls every row real. That is true of Gymnasium's vector env, and the control's mistake."""

    rows = real_rows = 0

    def mark(self, infos, reset_only):
        everyone = np.ones(self.num_envs, bool)
        flags = {"valid": everyone, "reset_only": everyone & reset_only, "restarted": ~everyone}
        return infos | flags

    def reset(self, **kwargs):
        obs, infos = self.env.reset(**kwargs)
        return obs, self.mark(infos, True)

    def step(self, actions):
        *results, infos = self.env.step(actions)
        self.rows += self.num_envs
        self.real_rows += np.count_nonzero(infos["valid"]) if "valid" in infos else self.num_envs
        return *results, self.mark(infos, False)


def make_arm(task, arm):
    """Returns the envs, and the wrapper among them that counts the real episodes."""
    options = {"autoreset_mode": "SameStep", "skip": 0 if arm in (PLAIN, GYMNASIUM) else SKIP}
    # Without skipping, stalls change only the time. Gymnasium's arm has them, and the same returns.
    wrappers = [] if arm == PLAIN else [StallsWhileRising]
    envs = make_vec("mujoco-v1", NUM_ENVS, name=task, wrappers=wrappers, **options)
    if arm == GYMNASIUM:  # with the very same envs
        envs.close()
        envs = AllValid(gym.vector.AsyncVectorEnv(envs.env_fns, autoreset_mode="SameStep"))
    episodes = RecordEpisodeStatistics(envs)
    return AllValid(episodes) if arm == CONTROL else episodes, episodes


def train_here(task, arm, seed, steps, folder):
    """Returns points of (real steps, seconds, the mean of the last 100 returns)."""
    from examples.ppo import Args, train

    envs, episodes = make_arm(task, arm)
    args, points = Args(total_steps=steps, seed=seed, folder=folder), []
    with closing(envs):
        began = time.perf_counter()
        for done, _ in train(envs, args):
            if isinstance(envs, AllValid):  # the control gets as many real steps as the others
                done, args.total_steps = envs.real_rows, steps * envs.rows / envs.real_rows
            if episodes.return_queue:
                points.append((done, time.perf_counter() - began, np.mean(episodes.return_queue)))
    return points


def train_served(task, seed, steps, folder):
    job = f"mujoco-v1 --env.name {task} --num-envs {NUM_ENVS} --skip {SKIP} --exp-name run"
    job += f" --env.wrappers perf.stalls:StallsWhileRising --runner.seed {seed * NUM_ENVS}"
    job += f" --agent examples/served_ppo.py:PPO --agent-kwargs seed={seed} total_steps={steps}"
    summary = run_command(folder, *job.split())
    rows = [*read_lines(folder / "run" / "timeline.jsonl"), summary]
    return [(x["env_steps"], x["seconds"], x["recent_return"]) for x in rows if x["episodes"]]


def one_run(task, arm, seed, steps, core):
    os.sched_setaffinity(0, {core})
    with tempfile.TemporaryDirectory() as folder:
        if arm == SERVED:
            points = train_served(task, seed, steps, Path(folder))
        else:
            points = train_here(task, arm, seed, steps, Path(folder))
    kept = np.unique(np.linspace(0, len(points) - 1, _POINTS).round().astype(int))
    print(json.dumps([[round(float(x), 1) for x in points[k]] for k in kept]))


def finals(results, task, arm):
    """The last point of each seed's curve."""
    return [curve[-1] for name, curve in results.items() if name.startswith(f"{task}, {arm}, ")]


def print_table(results):
    for task in TASKS:
        for arm in ARMS:
            if last := finals(results, task, arm):
                _, seconds, returns = zip(*last)
                spread = f"{np.mean(returns):,.0f} ± {np.std(returns):,.0f}"
                print(f"{task}, {arm}: {spread}, of {returns}, in {seconds} s")


def main(
    arms: tuple[str, ...] = ARMS,
    tasks: tuple[str, ...] = TASKS,
    seeds: int = 3,
    steps: int = 1_000_000,
):
    path, cores = RESULTS / "learning.json", queue.SimpleQueue()
    results = json.loads(path.read_text())["curves"] if path.exists() else {}
    for core in os.sched_getaffinity(0):
        cores.put(core)

    def in_own_process(run):
        call = f"from perf.learning import one_run; one_run(*{(*run, steps, core := cores.get())})"
        try:
            return json.loads(subprocess.check_output([sys.executable, "-c", call], cwd=ROOT))
        finally:
            cores.put(core)

    pairs = [(task, arm) for arm in arms for task in tasks]
    runs = {f"{x}, {arm}, seed {k}": (x, arm, k) for k in range(seeds) for x, arm in pairs}
    with ThreadPoolExecutor(cores.qsize()) as threads:
        names = {threads.submit(in_own_process, x): k for k, x in runs.items() if k not in results}
        for done in as_completed(names):
            results[names[done]] = done.result()
            print(names[done], results[names[done]][-1], flush=True)
            save("learning", {"curves": dict(sorted(results.items()))})
    print_table(results)


if __name__ == "__main__":
    tyro.cli(main)
