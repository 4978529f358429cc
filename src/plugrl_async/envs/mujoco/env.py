"""The tuned path of mujoco-v1: Gymnasium's results, without its Python or a model for each env.

A task takes this path only if, in this process, it agrees with the installed Gymnasium on test
episodes. An env whose simulator someone reaches for turns into Gymnasium's own, in the same state.
"""

import threading
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.utils import seeding

from plugrl_async.envs.mujoco.simulator import Simulator
from plugrl_async.envs.mujoco.tasks import TASKS, TunedTask
from plugrl_async.envs.wrappers import Float32

_TEST_EPISODES, _TEST_STEPS = 3, 40
_CONSTANTS = ("render_mode", "metadata", "spec", "dt", "frame_skip")
_OWN = ("observation_space", "action_space")
_RANDOM = ("np_random", "np_random_seed")
_testing = threading.Lock()
_shared: dict[tuple[str, int], tuple[Simulator, Any] | None] = {}


class TunedEnv:
    joint_stepper: Simulator | None = None  # lets a worker step many at once; None once plain

    def __init__(self, simulator: Simulator, template: Any, make_plain: Callable[[], Any]) -> None:
        """`template` is the plain env whose model all share."""
        self.joint_stepper = self._simulator = simulator
        self._template, self._make_plain = template, make_plain
        self._plain: Any = None
        self.record: Any = None
        self.observation_space = template.observation_space
        self.action_space = deepcopy(template.action_space)  # it has a generator of its own
        self._limit: int = template.spec.max_episode_steps
        self._generator, self._seed = seeding.np_random(None)

    def limit_steps(self, limit: int) -> None:
        self._limit = limit

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if self._plain is not None:
            return self._plain.reset(seed=seed, options=options)
        if seed is not None:
            self._generator, self._seed = seeding.np_random(seed)
        self.record = self._simulator.begin(self._generator, self._limit)
        return self._simulator.task.observe(self.record), self._simulator.task.place(self.record)

    def step(self, action: Any) -> tuple[Any, ...]:
        if self._plain is not None:
            return self._plain.step(action)
        if self.record is None:
            raise ResetNeeded("Cannot call env.step() before calling env.reset()")
        if (action := np.asarray(action)).shape != (shape := self.action_space.shape):
            raise ValueError(f"An action has the shape {shape}, not {action.shape}.")
        self.record, result = self._simulator.advance(self.record, action)
        obs, reward, terminated, truncated, info = result
        return obs, reward, bool(terminated), bool(truncated), info

    def close(self) -> None:
        if self._plain is not None:
            self._plain.close()

    def get_wrapper_attr(self, name: str) -> Any:
        if self._plain is None:
            if name in _CONSTANTS:
                return deepcopy(self._template.get_wrapper_attr(name))
            if name in _OWN:
                return getattr(self, name)
            if name in _RANDOM:
                return self._generator if name == "np_random" else self._seed
            self._template.get_wrapper_attr(name)  # raises if there is none
        return self._turn_plain().get_wrapper_attr(name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env" or not hasattr(self._template, name):
            raise AttributeError(f"The env has no attribute {name!r}.")
        if self._plain is None and name in (*_CONSTANTS, *_RANDOM):
            return self.get_wrapper_attr(name)
        return getattr(self._turn_plain(), name)

    def _turn_plain(self) -> Any:
        if self._plain is None:
            plain = self._make_plain()
            inner = plain.unwrapped
            inner.reset(seed=self._seed)  # which is the only way to set `np_random_seed`
            plain.set_wrapper_attr("_max_episode_steps", self._limit)
            if self.record is not None:
                plain.reset()
                left = self._simulator.restore(self.record, inner.model, inner.data)
                plain.set_wrapper_attr("_elapsed_steps", self._limit - left)
            inner.np_random.bit_generator.state = self._generator.bit_generator.state
            self._plain, self.joint_stepper = plain, None
        return self._plain


def make_tuned(spec: Any, make_plain: Callable[[], Any]) -> TunedEnv | None:
    """None for an env that the tuned path does not cover."""
    task = TASKS.get(spec.id)
    if task is None or spec.kwargs or spec.additional_wrappers or not spec.max_episode_steps:
        return None
    if spec.entry_point != f"gymnasium.envs.mujoco.{task.entry_point}":
        return None
    with _testing:  # workers may be threads, and only envs of one simulator are stepped jointly
        if (key := (spec.id, spec.max_episode_steps)) not in _shared:
            _shared[key] = _tested(task, Float32(make_plain()))
    found = _shared[key]
    return found and TunedEnv(*found, lambda: Float32(make_plain()))


def _tested(task: type[TunedTask], plain: Any) -> tuple[Simulator, Any] | None:
    rng = np.random.default_rng(0)
    try:
        simulator = Simulator(task, plain.unwrapped)
        tuned, neighbour = (TunedEnv(simulator, plain, lambda: None) for _ in range(2))
        neighbour.reset(seed=_TEST_EPISODES)
        for seed in range(_TEST_EPISODES):
            if not _same(tuned.reset(seed=seed), plain.reset(seed=seed)):
                return None
            for action in rng.normal(size=(_TEST_STEPS, *plain.action_space.shape)):
                neighbour.step(-action)  # it must leave nothing behind in the shared MjData
                if not _same(ours := tuned.step(action), plain.step(action)):
                    return None
                if ours[2]:
                    break
    except (AttributeError, TypeError, ValueError):  # a setting has gone, or has another form
        return None
    return simulator, plain


def _same(ours: Any, theirs: Any) -> bool:
    (obs, *outcome, info), (their_obs, *their_outcome, their_info) = ours, theirs
    if not np.array_equal(obs, their_obs) or info.keys() != their_info.keys():
        return False
    pairs = zip([*outcome, *info.values()], [*their_outcome, *map(their_info.get, info)])
    return all(np.all(abs(np.float64(a) - b) <= 1e-9) for a, b in pairs)
