"""The tuned path of mujoco-v1: Gymnasium's results, without its Python and with one model a task.

A task takes this path only if, in this process, it agrees with the installed Gymnasium on test
episodes. An env whose simulator someone reaches for turns into Gymnasium's own, in the same state.
"""

import inspect
from collections.abc import Callable
from copy import deepcopy
from functools import cache
from types import SimpleNamespace
from typing import Any

import mujoco
import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.utils import seeding

from plugrl_async.envs.mujoco_tasks import TASKS, Task
from plugrl_async.envs.wrappers import Float32

_TEST_EPISODES, _TEST_STEPS = 3, 40
_CONSTANTS = {"render_mode", "metadata", "spec", "dt", "frame_skip"}  # safe to show without a copy


class TunedEnv:
    def __init__(self, task: type[Task], template: Any, make_plain: Callable[[], Any]) -> None:
        """`template` is a plain env that all share, and that nobody else steps or changes."""
        model = template.unwrapped.model
        self._task = task(model, mujoco.MjData(model), _settings(template))
        self._template, self._make_plain = template, make_plain
        self._plain: Any = None
        self.observation_space = template.observation_space
        self.action_space = deepcopy(template.action_space)  # it has a generator of its own
        self._shape = self.action_space.shape
        self._limit = template.spec.max_episode_steps or float("inf")
        self._steps: int | None = None
        self._generator, self._seed = seeding.np_random(None)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if self._plain is not None:
            return self._plain.reset(seed=seed, options=options)
        if seed is not None:
            self._generator, self._seed = seeding.np_random(seed)
        task, draw, settings = self._task, self._generator, self._task.settings
        scale, size = settings.reset_noise_scale, len(task.qvel)
        mujoco.mj_resetData(task.model, task.data)
        task.qpos[:] = settings.init_qpos + draw.uniform(-scale, scale, len(task.qpos))
        if task.normal_velocities:
            task.qvel[:] = settings.init_qvel + scale * draw.standard_normal(size)
        else:
            task.qvel[:] = settings.init_qvel + draw.uniform(-scale, scale, size)
        mujoco.mj_forward(task.model, task.data)
        self._steps = 0
        return task.observe(), task.place()

    def step(self, action: Any) -> tuple[Any, ...]:
        if self._plain is not None:
            return self._plain.step(action)
        if self._steps is None:
            raise ResetNeeded("Cannot call env.step() before calling env.reset()")
        if type(action) is not np.ndarray or action.shape != self._shape:
            action = np.asarray(action)
            if action.shape != self._shape:
                raise ValueError(f"An action has the shape {self._shape}, not {action.shape}.")
        self._task.ctrl[...] = action
        obs, reward, terminated, info = self._task.step(action)
        self._steps += 1
        return obs, reward, terminated, self._steps >= self._limit, info

    def close(self) -> None:
        if self._plain is not None:
            self._plain.close()

    def get_wrapper_attr(self, name: str) -> Any:
        if self._plain is None:
            if name in _CONSTANTS:
                return deepcopy(self._template.get_wrapper_attr(name))
            if name in ("observation_space", "action_space"):
                return getattr(self, name)
            if name in ("np_random", "np_random_seed"):
                return self._generator if name == "np_random" else self._seed
            self._template.get_wrapper_attr(name)  # raises if there is none
        return self._turn_plain().get_wrapper_attr(name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env" or not hasattr(self._template, name):
            raise AttributeError(f"The env has no attribute {name!r}.")
        if self._plain is None and name in (*_CONSTANTS, "np_random", "np_random_seed"):
            return self.get_wrapper_attr(name)
        return getattr(self._turn_plain(), name)

    def _turn_plain(self) -> Any:
        if self._plain is None:
            plain = self._make_plain()
            inner = plain.unwrapped
            inner.reset(seed=self._seed)  # which is the only way to set `np_random_seed`
            if self._steps is not None:
                plain.reset()
                plain.set_wrapper_attr("_elapsed_steps", self._steps)
            inner.np_random.bit_generator.state = self._generator.bit_generator.state
            inner.data = self._task.data
            mujoco.mj_rnePostConstraint(inner.model, inner.data)  # not every task has needed it
            self._plain = plain
        return self._plain


@cache
def _settings(template: Any) -> SimpleNamespace:
    inner = template.unwrapped
    defaults = {name: p.default for name, p in inspect.signature(type(inner)).parameters.items()}
    return SimpleNamespace(**defaults, init_qpos=inner.init_qpos, init_qvel=inner.init_qvel)


def make_tuned(spec: Any, make_plain: Callable[[], Any]) -> TunedEnv | None:
    """None for an env that the tuned path does not cover."""
    task = TASKS.get(spec.id)
    if task is None or spec.kwargs or spec.additional_wrappers:
        return None
    if spec.entry_point != f"gymnasium.envs.mujoco.{task.entry_point}":
        return None
    if (key := (spec.id, spec.max_episode_steps)) not in _templates:
        template = Float32(make_plain())
        _templates[key] = template if _agrees(task, template) else None
    if (template := _templates[key]) is None:
        return None
    return TunedEnv(task, template, lambda: Float32(make_plain()))


_templates: dict[tuple[str, int | None], Any] = {}


def _agrees(task: type[Task], plain: Any) -> bool:
    def same(ours: Any, theirs: Any) -> bool:
        (obs, *outcome, info), (their_obs, *their_outcome, their_info) = ours, theirs
        if not np.array_equal(obs, their_obs) or info.keys() != their_info.keys():
            return False
        pairs = zip([*outcome, *info.values()], [*their_outcome, *map(their_info.get, info)])
        return all(np.all(abs(np.float64(a) - b) <= 1e-9) for a, b in pairs)

    rng = np.random.default_rng(0)
    try:
        tuned = TunedEnv(task, plain, lambda: None)
        for seed in range(_TEST_EPISODES):
            if not same(tuned.reset(seed=seed), plain.reset(seed=seed)):
                return False
            for action in rng.normal(size=(_TEST_STEPS, *plain.action_space.shape)):
                if not same(ours := tuned.step(action), plain.step(action)):
                    return False
                if ours[2]:
                    break
    except (AttributeError, TypeError, ValueError):  # a setting has gone, or has another form
        return False
    return True
