"""An env whose observations say who and when they are, and the checks made possible by that.

An observation is (life, episode, step) followed by a pattern made from them. `life` is a random
number that names one instance of one env. `episode` is drawn from the env's own generator, so a
seed that is used twice shows. The checks use nothing of the product.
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
LOST_AT_MOST = 2.0  # seconds before a kill in which a finished episode may go unstored
UNCONFIRMED = 3.0  # and in which a stored step may not have reached the server
_LINE = ("connection", "env", "life", "episode", "first", "last", "ended", "torn", "spliced", "ms")


def stamps(heads):
    """The observations that begin with these rows of three numbers."""
    obs = (heads % 1_000_003 @ [31, 1009, 7919])[..., None] * np.arange(WIDTH) % 1_000_003
    obs[..., :3] = heads
    return obs


class StampedEnv(gym.Env):
    """Commits the fault named in the file `fault-INDEX`, if that appears."""

    observation_space = gym.spaces.Box(0, 2**62, (WIDTH,), np.int64)
    action_space = gym.spaces.Discrete(4)
    metadata = {"shares_process": True}  # so that a fault also hits an env's neighbours

    def __init__(self, spot=None, pause=0.0):
        self.life, self.pause = int.from_bytes(os.urandom(5)), pause
        self.order = spot and Path(os.environ[FOLDER_VARIABLE]) / f"fault-{spot.index}"

    def observe(self):
        return stamps(np.array([self.life, self.episode, self.t]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.length = self.np_random.integers([0, 20], [2**62, 120])
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        if self.order and self.order.exists():
            fault = self.order.read_text()
            self.order.unlink()
            if fault == "segfault":
                ctypes.string_at(0)
            if fault == "hang":
                time.sleep(3600)
            raise RuntimeError("injected")
        if self.pause:
            time.sleep(self.pause)
        self.t += 1
        return self.observe(), 1.0, self.t == self.length, False, {}


def torn_and_spliced(obs, next_obs, steps):
    """Of transitions of `steps` env steps each."""
    torn = (stamps(obs[..., :3]) != obs) | (stamps(next_obs[..., :3]) != next_obs)
    apart = (obs[..., :2] != next_obs[..., :2]).any(-1) | (next_obs[..., 2] - obs[..., 2] != steps)
    return torn.any(-1), apart


def faults_in(obs, next_obs, steps):
    found = torn_and_spliced(obs, next_obs, steps)
    return [name for name, is_so in zip(("torn", "spliced"), found) if is_so]


def hook(done):
    """At the server: a `_LINE` for each transition, written before the server goes on."""
    obs, next_obs = done.obs["states"]["obs"], done.next_obs["states"]["obs"]
    ended, faults = done.terminated | done.truncated, torn_and_spliced(obs, next_obs, done.rewards)
    line = done.connection, done.env_ids, *obs[:, :3].T, next_obs[:, 2], ended, *faults
    lines = np.stack(np.broadcast_arrays(*line, int(1000 * time.time())), 1).astype(np.int64)
    with open(Path(os.environ[FOLDER_VARIABLE]) / f"server-{os.getpid()}.bin", "ab") as file:
        file.write(lines.tobytes())


def _lines(path, start=0):
    numbers = np.fromfile(path, np.int64, offset=start - start % (8 * len(_LINE)))
    return numbers[: len(numbers) // len(_LINE) * len(_LINE)].reshape(-1, len(_LINE))


def connections_after(path, size):
    """How many have had a hundred transitions since a server's ledger had this size."""
    return (np.bincount(_lines(path, size)[:, 0]) > 2 * WIDTH).sum() if path.exists() else 0


def _read_served(folder, found):
    """By (life, episode): a bit for each step that was served, and when the last one was."""
    served, last_at = defaultdict(int), {}
    for path in folder.glob("server-*.bin"):
        lines, chains = _lines(path), {}
        for connection, env, life, episode, first, last, ended, torn, spliced, ms in lines.tolist():
            key, steps = (life, episode), (1 << last) - (1 << first)
            found["torn"] += torn
            found["spliced"] += spliced or chains.get((connection, env)) not in (
                None,
                (*key, first),
            )
            chains[connection, env] = None if ended else (*key, last)
            found["repeated"] += (steps & served[key]).bit_count()
            served[key] |= steps
            last_at[key] = max(last_at.get(key, 0), ms / 1000)
    return served, last_at


def audit(folder, dataset, events, kills):
    """Compare the server's ledger, the dataset and the run's own report of possible losses.

    `kills` has the time at which each attempt was killed. One counts as reported if the next
    attempt has said so.
    """
    found, excused, stored, missing = Counter(), defaultdict(list), set(), 0
    served, last_at = _read_served(folder, found)
    served_steps = sum(steps.bit_count() for steps in served.values())
    reported = {e["attempt"] - 1: kills[e["attempt"] - 1] for e in events if e.get("after_kill")}
    for event in events:
        for env, start, end in event.get("spans", ()):
            excused[event["attempt"], event["process"], env].append(range(start, end))
    for episode, about in zip(dataset, dataset.storage.get_episode_metadata(range(len(dataset)))):
        obs, steps = episode.observations, (1 << len(episode)) - 1
        torn, spliced = torn_and_spliced(obs[:-1], obs[1:], 1)
        ends = episode.terminations[-1] or episode.truncations[-1]
        found["torn"] += torn.sum()
        found["spliced"] += spliced.sum() + (obs[0, 2] != 0 or not ends)
        found["repeated"] += obs[0, 1] in stored
        stored.add(obs[0, 1])
        key = tuple(obs[0, :2].tolist())
        arrived = served.pop(key, 0)
        found["served but not stored"] += (arrived & ~steps).bit_count()
        missing += (steps & ~arrived).bit_count()
        near_kill = about["ended_at"] > reported.get(about["attempt"], np.inf) - UNCONFIRMED
        if steps & ~arrived and not near_kill:
            spans = excused[about["attempt"], about["process"], about["env_index"]]
            for t in [t for t in range(len(episode)) if not arrived >> t & 1]:
                step = about["first_step"] + t
                found["missing but not reported"] += not any(step in span for span in spans)
    ages = [0.0]
    for key, steps in served.items():  # a server may work off its queue for a moment after a kill
        later = [at - last_at[key] for at in reported.values() if at > last_at[key] - 1]
        ages.append(min(later, default=np.inf))
        found["served but not stored"] += steps.bit_count() * (ages[-1] > LOST_AT_MOST)
    kinds = ("repeated", "torn", "spliced", "missing but not reported", "served but not stored")
    return {
        "violations": {kind: int(found[kind]) for kind in kinds},
        "served": served_steps,
        "stored": dataset.total_steps,
        "missing": missing,
        "lost_to_kills": sum(steps.bit_count() for steps in served.values()),
        "oldest_lost_seconds": max(ages),
    }
