"""What saving and restoring a batch of envs costs, in steps of that batch."""

import pickle
import time
from functools import partial
from itertools import cycle

import numpy as np

from perf.harness import ratio, summarize
from plugrl_async import make_vec

NUM_ENVS, ROUNDS = 256, 15
ENVS = {
    "Breakout": ("atari-v1", {}),
    "Breakout, machado": ("atari-v1", {"protocol": "machado"}),
    "HalfCheetah": ("mujoco-v1", {}),
    "Humanoid": ("mujoco-v1", {"name": "Humanoid-v5"}),
    "InvertedPendulum": ("mujoco-v1", {"name": "InvertedPendulum-v5"}),
    "HalfCheetah, Gymnasium's": ("gym-v1", {"name": "HalfCheetah-v5"}),
    "CartPole": ("classic-v1", {}),
    "Acrobot": ("classic-v1", {"name": "Acrobot-v1"}),
}


def _rate(call, seconds=0.15):
    began, calls = time.perf_counter(), 0
    while (took := time.perf_counter() - began) < seconds:
        call()
        calls += 1
    return {"rate": calls * NUM_ENVS / took}


def _rounds(envs):
    """Restores go back and forth between two moments, so that each has something to undo."""
    envs.reset(seed=0)
    actions = cycle([envs.action_space.sample() for _ in range(64)])
    samples = {"step": [], "save": [], "restore": []}

    def step():
        envs.step(next(actions))

    def restore(moments):
        envs.set_state(next(moments))

    _rate(step, 2.0)
    envs.set_state(now := envs.get_state())
    for _ in range(ROUNDS):
        samples["step"].append(_rate(step))
        samples["save"].append(_rate(envs.get_state))
        before, now = now, envs.get_state()
        samples["restore"].append(_rate(partial(restore, cycle([before, now]))))
        envs.set_state(now)
    return samples, np.mean([len(pickle.dumps(state)) for state in now])


def snapshots():
    results, ratios = {}, []
    for name, (family, options) in ENVS.items():
        with make_vec(family, NUM_ENVS, **options) as envs:
            samples, size = _rounds(envs)
        results |= summarize({f"{name}, {what}": found for what, found in samples.items()})
        results[f"{name}, save"]["state_bytes"] = size
        ratios += [ratio(results, f"{name}, step", f"{name}, {x}") for x in ("save", "restore")]
    return results, ratios
