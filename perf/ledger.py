"""An env whose observations say who and when they are, and the checks made possible by that.

An observation is (life, episode, step) followed by a pattern made from them, where `life` is a
random number that names one instance of one env. The checks use nothing of the product.
"""

import ctypes
import os
import time
from collections import Counter, defaultdict
from pathlib import Path

import gymnasium as gym
import numpy as np

WIDTH = 64
FOLDER_VARIABLE = "LEDGER_FOLDER"


def stamp(life, episode, step):
    obs = (life * 31 + episode * 1009 + step * 7919) * np.arange(WIDTH) % 1_000_003
    obs[:3] = life, episode, step
    return obs


class StampedEnv(gym.Env):
    """Commits the fault named in the file `fault-INDEX`, if that appears."""

    observation_space = gym.spaces.Box(0, 2**62, (WIDTH,), np.int64)
    action_space = gym.spaces.Discrete(4)

    def __init__(self, spot=None, pause=0.02):
        self.life, self.episode, self.pause = int.from_bytes(os.urandom(5)), 0, pause
        self.order = spot and Path(os.environ[FOLDER_VARIABLE]) / f"fault-{spot.index}"

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t, self.length = self.episode + 1, 0, self.np_random.integers(20, 120)
        return stamp(self.life, self.episode, 0), {}

    def step(self, action):
        if self.order and self.order.exists():
            fault = self.order.read_text()
            self.order.unlink()
            if fault == "segfault":
                ctypes.string_at(0)
            if fault == "hang":
                time.sleep(3600)
            raise RuntimeError("injected")
        time.sleep(self.pause)
        self.t += 1
        return stamp(self.life, self.episode, self.t), 1.0, self.t == self.length, False, {}


def faults_in(obs, next_obs, steps):
    """What is wrong with one transition of `steps` env steps."""
    found = [] if all((stamp(*row[:3]) == row).all() for row in (obs, next_obs)) else ["torn"]
    if (obs[:2] != next_obs[:2]).any() or next_obs[2] - obs[2] != steps:
        found.append("spliced")
    return found


def hook(done):
    """At the server: one line per transition, written before the server goes on."""
    obs, next_obs = done.obs["states"]["obs"], done.next_obs["states"]["obs"]
    lines = []
    for k, env in enumerate(done.env_ids):
        faults = "+".join(faults_in(obs[k], next_obs[k], done.rewards[k])) or "whole"
        ended = int(done.terminated[k] or done.truncated[k])
        chain = f"{os.getpid()}-{done.connection}-{env}"
        lines.append(
            f"{chain} {' '.join(map(str, obs[k][:3]))} {next_obs[k][2]} {ended} {faults}\n"
        )
    with open(Path(os.environ[FOLDER_VARIABLE]) / f"server-{os.getpid()}.txt", "a") as file:
        file.write("".join(lines))


def audit(folder, dataset, lost_spans):
    """Compare the server's ledger, the dataset and the run's own report of possible losses."""
    found, served, chains = Counter(), defaultdict(set), {}
    for path in folder.glob("server-*.txt"):
        for line in path.read_text().split("\n")[:-1]:
            chain, *numbers, faults = line.split()
            life, episode, first, last, ended = map(int, numbers)
            found.update(fault for fault in faults.split("+") if fault != "whole")
            found["spliced"] += chains.get(chain) not in (None, (life, episode, first))
            chains[chain] = None if ended else (life, episode, last)
            steps = set(range(first, last))
            found["repeated"] += len(steps & served[life, episode])
            served[life, episode] |= steps
    served_steps = sum(map(len, served.values()))
    excused, counts, stored = defaultdict(set), Counter(), set()
    for env, start, end in lost_spans:
        excused[env].update(range(start, end))
    missing = 0
    for number, details in enumerate(dataset.storage.get_episode_metadata(range(len(dataset)))):
        episode, env = dataset[number], details["env_index"]
        obs = episode.observations
        key = tuple(obs[0, :2].tolist())
        found["repeated"] += key in stored
        found["spliced"] += obs[0, 2] != 0 or not (
            episode.terminations[-1] or episode.truncations[-1]
        )
        stored.add(key)
        arrived = served.pop(key, set())
        for step in range(len(episode)):
            found.update(faults_in(obs[step], obs[step + 1], 1))
            missing += step not in arrived
            found["missing but not reported"] += (
                step not in arrived and counts[env] not in excused[env]
            )
            counts[env] += 1
        found["served but not stored"] += len(arrived - set(range(len(episode))))
    found["served but not stored"] += sum(map(len, served.values()))
    kinds = ("repeated", "torn", "spliced", "missing but not reported", "served but not stored")
    violations = {kind: int(found[kind]) for kind in kinds}
    return {
        "violations": violations,
        "served": served_steps,
        "stored": counts.total(),
        "missing": missing,
    }
