"""Small envs for the tests. Workers import this module, so it stays light."""

import ctypes
import os
import time
from copy import deepcopy
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.003)
    return value


class Gate:
    """Holds whoever passes it, in any process, until it is opened."""

    def __init__(self, path):
        self.path = Path(path)

    def wait(self):
        self.path.with_suffix(".reached").touch()
        until(self.path.exists, 170)

    def await_arrival(self):
        until(self.path.with_suffix(".reached").exists)

    def open(self):
        self.path.touch()

    def close(self):
        self.path.unlink(missing_ok=True)


def built_once_open(env):
    """A wrapper that changes nothing, but waits for the file `open` in the current folder."""
    Gate("open").wait()
    return env


class Counter(gym.Env):
    """Observes (episode, step, last action, a random number). The reward is the step's number."""

    observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float64)
    action_space = spaces.Discrete(100)
    metadata = {"render_modes": ["rgb_array"]}

    def __init__(self, length=3, gate=None, delays=None, truncates=False, render_mode=None):
        self.length, self.gate, self.truncates = length, gate, truncates
        self.delays, self.render_mode = delays, render_mode
        self.clock = np.random.default_rng()
        self.episode, self.t = -1, 0

    def observe(self, action):
        return np.array([self.episode, self.t, action, self.np_random.random()], float)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = 0 if seed is not None else self.episode + 1, 0
        return self.observe(-1), dict(options or {"fresh": True})

    def step(self, action):
        if self.gate is not None:
            self.gate.wait()
        if self.delays is not None and (delay := self.clock.choice(self.delays)):
            time.sleep(delay)
        self.t += 1
        done = self.t >= self.length
        flags = done and not self.truncates, done and self.truncates
        return self.observe(action), float(self.t), *flags, {"t": self.t}

    def render(self):
        return np.full((4, 6, 3), self.t, np.uint8)

    def pid(self):
        return os.getpid()


class Faulty(Counter):
    """Commits `fault` on the action 99, or in a reset while the file `trap` exists."""

    def __init__(self, fault="raise", trap=None, **options):
        super().__init__(**options)
        self.fault, self.trap = fault, trap

    def commit(self):
        if self.fault == "segfault":
            ctypes.string_at(0)
        if self.fault == "kill":
            os.kill(os.getpid(), 9)
        if self.fault == "exit":
            raise SystemExit(3)
        if self.fault == "hang":
            time.sleep(1000)
        if self.fault == "hang with the GIL":
            ctypes.PyDLL(None).sleep(1000)
        raise ZeroDivisionError("the simulator broke")

    def reset(self, **kwargs):
        if self.trap is not None and self.trap.exists():
            self.trap.unlink()
            self.commit()
        return super().reset(**kwargs)

    def step(self, action):
        if action == 99:
            self.commit()
        return super().step(action)


class Runs(Counter):
    """Runs the test's own functions in its worker: as it is built, on request, and as it closes."""

    def __init__(self, at_start=bool, at_close=bool):
        super().__init__()
        self.kept, self.close = at_start(), at_close

    def run(self, function):
        return function()

    def use(self, function):
        return function(self.kept)


class Steered(Counter):
    """Its action is a number from -1 to 1."""

    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def step(self, action):
        return super().step(action[0])


class Masked(Counter):
    """Allows a few actions, which follow from its observation, and raises on any other."""

    def action_masks(self):
        return (np.arange(100) + self.t + self.episode) % 7 == 0

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], {"action_mask": self.action_masks()}

    def step(self, action):
        assert self.action_masks()[action]
        return *super().step(action)[:4], {"action_mask": self.action_masks()}


class Changeable(Counter):
    """By its action, its info is flat numbers, nested arrays or text."""

    def step(self, action):
        flat = {"t": self.t, "x": np.float32(action), "on": True}
        nested = {"t": self.t, "goal": {"at": np.full(2, action)}}
        return *super().step(action)[:4], [flat, flat, nested, {"say": "so"}][action % 4]


class Sampled(gym.Env):
    """Observes samples of any space, and echoes its action in its info."""

    def __init__(self, space):
        self.observation_space, self.action_space = deepcopy(space), deepcopy(space)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.t += 1
        return self.observation_space.sample(), 1, self.t == 2, False, {"action": [action]}


class Scripted:
    """Not a `gymnasium.Env`. Its step returns whatever `script(self, action)` does."""

    observation_space = spaces.Box(0, 9, (2,), np.int32)
    action_space = spaces.Box(-9, 9, (2,), np.float32)

    def __init__(self, script, observation_space=None):
        self.script = script
        self.observation_space = observation_space or self.observation_space

    def reset(self, seed=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.script(self, action)


def alternate(request):
    """A deterministic CartPole policy."""
    return (request.obs["states"]["obs"] @ [0, 0.05, 1, 0.02] > 0).astype(np.int64)


def explode(request):
    raise ArithmeticError("bad weights")


def noop(request):
    return np.zeros((len(request.mask), *request.action_space.shape), request.action_space.dtype)


def uneven(spot):
    """Lengths 5 and 50 in turn."""
    return Counter(length=(5, 50)[spot.index % 2])


class Film(gym.Env):
    """Pictures that follow from the state beside them: a stack, a camera, and a tiny one."""

    BYTES = 3 * 64 * 64 + 40 * 30 * 3
    observation_space = gym.spaces.Dict(
        at=gym.spaces.Box(0, 2**30, (2,), np.int64),
        camera=gym.spaces.Box(0, 255, (40, 30, 3), np.uint8),
        icon=gym.spaces.Box(0, 255, (4, 4, 1), np.uint8),
        stack=gym.spaces.Box(0, 255, (3, 64, 64), np.uint8),
    )
    action_space = gym.spaces.Discrete(100)

    def __init__(self, length=9):
        self.length = length

    @classmethod
    def picture(cls, episode, t):
        obs = {key: np.zeros(s.shape, s.dtype) for key, s in cls.observation_space.items()}
        obs["at"][:], obs["icon"][:], obs["camera"][t // 2] = (episode, t), t, episode % 251
        for k, frame in enumerate(obs["stack"]):
            frame[max(0, t - 2 + k)] = 1 + episode % 255
        return obs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = int(self.np_random.integers(2**30)), 0
        return self.picture(self.episode, 0), {}

    def step(self, action):
        self.t += 1
        return self.picture(self.episode, self.t), 1.0, self.t == self.length, False, {}


def assert_true_pictures(obs, rows=slice(None)):
    for k in np.arange(len(obs["text"]))[rows]:
        expected = Film.picture(*obs["states"]["at"][k])
        stack = np.stack([obs["images"][f"stack.{n}"][k, ..., 0] for n in range(3)])
        assert (stack == expected["stack"]).all()
        assert all((obs["images"][key][k] == expected[key]).all() for key in ("camera", "icon"))


def watch_film(request):
    assert_true_pictures(request.obs, request.mask)
    return noop(request)
