"""Envs with one awkward habit each. Workers import this module, so it stays light."""

import threading

import gymnasium as gym
import numpy as np

from tests.toys import Counter, Gate


class Halting(Counter):
    """In its twentieth episode it waits, until the file `go` is there."""

    def step(self, action):
        if self.episode == 20:
            Gate("go").wait()
        return super().step(action)


class Chatty(Counter):
    def __init__(self):
        super().__init__(10**9)

    def step(self, action):
        print("step", flush=True)
        return super().step(action)


class Brittle(Counter):
    def step(self, action):
        assert self.t < 2
        return super().step(action)


class Reaching(Counter):
    def step(self, action):
        return *super().step(action)[:4], {"success": 1.0}


class Jammed(LookupError):
    def __init__(self, joint, *, angle):
        super().__init__(f"{joint} is stuck")
        self.angle = angle


WORLD = {"t": 0}
LOCAL = threading.local()


class InGlobal(Counter):
    def step(self, action):
        WORLD["t"] += 1
        return super().step(WORLD["t"])


class InThread(Counter):
    def __init__(self):
        super().__init__(render_mode="rgb_array")
        LOCAL.ink = 9

    def render(self):
        return super().render() + getattr(LOCAL, "ink", 0)


class Unseeded(Counter):
    def step(self, action):
        return super().step(self.clock.random())


class Alone(Counter):
    def __init__(self):
        super().__init__()
        WORLD["t"] += 1
        assert WORLD["t"] == 1, "one per process"


class Camera(gym.Wrapper):
    """Draws from its third step on, and raises when it is told to."""

    def __init__(self, name):
        super().__init__(gym.make(name, render_mode="rgb_array", width=48, height=48))
        self.observation_space = gym.spaces.Box(0, 255, (48, 48, 3), np.uint8)
        self.action_space, self.t = gym.spaces.Discrete(2), 0

    def reset(self, **kwargs):
        self.env.reset(seed=0)
        return np.zeros((48, 48, 3), np.uint8), {}

    def step(self, action):
        assert not action
        self.env.step(np.full(self.env.action_space.shape, 0.1))
        self.t += 1
        return self.render() if self.t > 2 else np.zeros((48, 48, 3), np.uint8), 0, False, False, {}


class Unprintable(Exception):
    def __repr__(self):
        return self.missing


class Bound(Counter):
    """Fails on any other thread than the main one, as EGL does."""

    def step(self, action):
        if threading.current_thread() is not threading.main_thread():
            raise Unprintable
        return super().step(action)
