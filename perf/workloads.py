"""The envs that the benchmarks step. `factory(name, index)` gives what builds one."""

import ctypes
import subprocess
import tempfile
import time
from functools import cache, partial
from pathlib import Path

import gymnasium as gym
import numpy as np

from plugrl_async.envs import Spot
from plugrl_async.envs.atari.family import Atari
from plugrl_async.envs.gym import make_gym

STEP_CPU = 200e-6
STALL = 0.05


def burn(seconds):
    """Use this much CPU time, however long a busy machine takes to grant it."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


class Timed(gym.Env):
    """200 µs of CPU a step, in episodes of 200 or 1,000 steps. `kind` adds a sort of slowness."""

    observation_space = gym.spaces.Box(-1, 1, (17,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, kind, index):
        self.kind, self.index = kind, index
        self.rng = np.random.default_rng()
        self.obs = np.zeros(17, np.float32)
        self.length = 1000 if kind == "2 s resets" else 200
        self.t = int(self.rng.integers(1, self.length))  # so that episodes do not end together

    def reset(self, *, seed=None, options=None):
        if self.kind == "slow-resets" and not self.t:
            time.sleep(2 * STALL)
        elif self.kind == "2 s resets" and not self.t:
            time.sleep(2)
        return self.obs, {}

    def step(self, action):
        kind, cpu = self.kind, STEP_CPU
        if kind == "stragglers" and self.rng.random() < 0.01:
            time.sleep(STALL)
        elif kind == "cpu-stalls" and self.rng.random() < 0.01:
            cpu += STALL
        elif kind == "log-normal":
            cpu *= self.rng.lognormal(-(1.5**2) / 2, 1.5)  # the same mean
        elif kind == "one-slow" and self.index == 0:
            cpu *= 10
        burn(cpu)
        self.t = (self.t + 1) % self.length
        return self.obs, 1.0, False, not self.t, {}


class Tally(gym.Wrapper):
    """Counts its steps in a global, so that it needs a process of its own."""

    def step(self, action):
        global tally
        tally += 1
        return self.env.step(action)


tally = 0


def make_tallied(name):
    return Tally(gym.make(name))


class Free(gym.Env):
    """Atari-sized rows of noise, which cost only a copy and cannot be packed."""

    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(4)
    metadata = {"shares_process": True}

    noise = np.random.default_rng(0).integers(256, size=(64, 4, 84, 84), dtype=np.uint8)

    def __init__(self, index):
        self.t = index

    def reset(self, *, seed=None, options=None):
        return self.noise[0], {}

    def step(self, action):
        self.t += 1
        return self.noise[self.t % len(self.noise)], 0.0, False, False, {}


class Informative(gym.Wrapper):
    """Gives an action mask, a NumPy bool and nested goals with every step and reset."""

    def __init__(self, env):
        super().__init__(env)
        self.mask, self.desired = np.ones(18, np.int8), np.zeros(3, np.float32)

    def describe(self, obs):
        goal = {"achieved": obs[:3], "desired": self.desired}
        return {"action_mask": self.mask, "is_success": obs[0] > 0, "goal": goal}

    def reset(self, **kwargs):
        obs, _ = self.env.reset(**kwargs)
        return obs, self.describe(obs)

    def step(self, action):
        obs, *outcome, _ = self.env.step(action)
        return obs, *outcome, self.describe(obs)


class Waiting(gym.Wrapper):
    """2% of its steps wait 50 ms."""

    def __init__(self, env_id):
        super().__init__(gym.make(env_id))
        self.rng = np.random.default_rng()

    def step(self, action):
        if self.rng.random() < 0.02:
            time.sleep(STALL)
        return self.env.step(action)


class Steady(Timed):
    def step(self, action):
        burn(0.001)
        return self.obs, 1.0, False, False, {}


@cache
def native_library():
    folder = tempfile.TemporaryDirectory()
    target = Path(folder.name) / "springs.so"
    source = Path(__file__).with_name("springs.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", target, "-lm"], check=True)
    library = ctypes.CDLL(str(target))  # ctypes releases the GIL around each call
    library.step.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p]
    library.step.restype = ctypes.c_double
    return library


class Springs:
    """A compiled env that is neither a `gymnasium.Env` nor picklable."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (64,), np.float32)
    action_space = gym.spaces.Discrete(3)
    metadata = {"shares_process": True}

    def __init__(self):
        self.native_step = native_library().step
        self.state, self.obs = np.zeros(128), np.zeros(64, np.float32)
        self.pointers = self.state.ctypes.data, self.obs.ctypes.data

    def reset(self, seed=None):
        self.state[:] = self.obs[:] = self.t = 0
        return self.obs, {}

    def step(self, action):
        reward = self.native_step(self.pointers[0], int(action), self.pointers[1])
        self.t += 1
        return self.obs, reward, False, self.t == 500, {}


@cache
def play_a_game():
    """A process tries out the stored starts once, as its second game begins. In a timed round, a
    peer with a process per env would pay for that 16 times as often as we do."""
    with Atari().make(Spot()) as env:
        env.reset(seed=0)
        info = {}
        while "game_score" not in info:
            *_, terminated, truncated, info = env.step(env.action_space.sample())
            if terminated or truncated:
                env.reset()


def make_atari(index):
    play_a_game()
    return Atari().make(Spot(index))


def make_informative():
    return Informative(gym.make("CartPole-v1"))


def factory(name, index=0):
    """Each workload has its own. One that could make `Tally` would keep every env apart."""
    if name.startswith("apart:"):
        return partial(make_tallied, name.removeprefix("apart:"))
    if name == "atari-wrappers":
        from tests.atari_reference import reference_env

        return partial(reference_env, "BreakoutNoFrameskip-v4")
    if name.endswith(("-v1", "-v5")):
        return partial(make_gym, name, False)
    return {
        "atari": partial(make_atari, index),
        "informative": make_informative,
        "free": partial(Free, index),
        "springs": Springs,
        "steady": partial(Steady, name, index),
    }.get(name, partial(Timed, name, index))
