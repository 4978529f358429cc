"""The tuned path of mujoco-v1: Gymnasium's results, without its Python or a model for each env.

A task takes this path only if, in this process, it agrees with the installed Gymnasium on test
episodes. An env whose simulator someone reaches for turns into Gymnasium's own, in the same state.
"""

import pickle
import threading
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.utils import seeding

from plugrl_async.envs.layers import layers_of
from plugrl_async.envs.mujoco import v4, v5
from plugrl_async.envs.mujoco.randomizing import scale_generator
from plugrl_async.envs.mujoco.ranges import Ranges
from plugrl_async.envs.mujoco.simulator import Simulator
from plugrl_async.envs.mujoco.task import TunedTask
from plugrl_async.envs.snapshots.generators import generator_in, generator_state
from plugrl_async.envs.snapshots.mujoco import has_plain_state
from plugrl_async.envs.snapshots.stack import Stack, describe_arguments, release_of

TASKS: dict[str, type[TunedTask]] = {  # by the entry point of Gymnasium's env
    f"gymnasium.envs.mujoco.{task.module}_{version}:{task.__name__}Env": task
    for version, tasks in (("v4", v4.TASKS), ("v5", v5.TASKS))
    for task in tasks
}
_TEST_EPISODES, _TEST_STEPS = 3, 40
_CONSTANTS = ("render_mode", "metadata", "spec", "dt", "frame_skip")
_OWN = ("observation_space", "action_space")
_RANDOM = ("np_random", "np_random_seed")
_testing = threading.Lock()
_shared: dict[bytes, tuple[Simulator, Any] | None] = {}


class TunedEnv:
    joint_stepper: Simulator | None = None  # lets a worker step many at once; None once plain

    def __init__(self, simulator: Simulator, template: Any, make_plain: Callable[[], Any]) -> None:
        """`template` is the plain env whose model all share."""
        self.joint_stepper = self._simulator = simulator
        self._template, self._make_plain = template, make_plain
        self._plain: Any = None
        self._plain_stack: Stack | None = None
        self.record: Any = None
        self.observation_space = template.observation_space
        self.action_space = deepcopy(template.action_space)  # it has a generator of its own
        self._limit: int = template.spec.max_episode_steps
        self._generator, self._seed = seeding.np_random(None)
        self._scales = self._scale_generator(None)

    def _scale_generator(self, seed: int | None) -> np.random.Generator | None:
        return None if self._simulator.variants is None else scale_generator(seed)

    def limit_steps(self, limit: int) -> None:
        self._limit = limit

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if self._plain is not None:
            return self._plain.reset(seed=seed, options=options)
        if seed is not None:
            self._generator, self._seed = seeding.np_random(seed)
            self._scales = self._scale_generator(seed)
        self.record, obs, info = self._simulator.begin(self._generator, self._scales, self._limit)
        return obs, info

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

    def snapshot_kind(self) -> str:
        spec = self._template.spec
        arguments = describe_arguments(spec.kwargs | self._simulator.ranges)
        return f"mujoco-v1 {spec.id} {arguments}".strip() + f", {release_of('mujoco')}"

    def get_snapshot(self) -> Any:
        if self._plain is not None:
            return {"plain": self._stack_of_plain().save(), "limit": self._limit}
        generators = generator_state(self._generator), generator_state(self._scales)
        return self.record.tobytes(), self._seed, self._limit, *generators

    def set_snapshot(self, snapshot: Any) -> None:
        if type(snapshot) is dict:
            self._limit = snapshot["limit"]
            self._stack_of_plain().restore(snapshot["plain"])
            return
        if self._plain is not None:
            self._plain.close()
            self._plain, self._plain_stack, self.joint_stepper = None, None, self._simulator
        record, self._seed, self._limit, generator, scales = snapshot
        self.record = np.frombuffer(record).reshape(self._simulator.width)
        self._generator = generator_in(generator, self._generator)
        self._scales = generator_in(scales, self._scales)

    def _stack_of_plain(self) -> Stack:
        self._plain_stack = self._plain_stack or Stack(layers_of(self._turn_plain()))
        return self._plain_stack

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
            inner, variants = plain.unwrapped, self._simulator.variants
            inner.reset(seed=self._seed)  # which is the only way to set `np_random_seed`
            plain.set_wrapper_attr("_max_episode_steps", self._limit)
            if self.record is not None:
                plain.reset()
                if variants is not None:
                    plain.use_values(variants.values_in(self.record))
                left = self._simulator.restore(self.record, inner.model, inner.data)
                plain.set_wrapper_attr("_elapsed_steps", self._limit - left)
            inner.np_random.bit_generator.state = self._generator.bit_generator.state
            if variants is not None:
                plain.set_wrapper_attr("scale_generator", self._scales)
            self._plain, self.joint_stepper = plain, None
        return self._plain


def make_tuned(
    spec: Any, keywords: dict[str, Any], ranges: Ranges, make_plain: Callable[[], Any]
) -> TunedEnv | None:
    """None for an env that the tuned path does not cover.

    `make_plain` makes Gymnasium's env from the other arguments, with float32 observations.
    """
    task, arguments = TASKS.get(spec.entry_point), spec.kwargs | keywords
    if task is None or spec.additional_wrappers or arguments.get("render_mode"):
        return None
    key = pickle.dumps((spec.id, spec.max_episode_steps, arguments, ranges))
    with _testing:  # workers may be threads, and only envs of one simulator are stepped jointly
        if key not in _shared:
            _shared[key] = _tested(task, make_plain(), arguments, ranges)
    found = _shared[key]
    return found and TunedEnv(*found, make_plain)


def _tested(
    task: type[TunedTask], plain: Any, arguments: dict[str, Any], ranges: Ranges
) -> tuple[Simulator, Any] | None:
    if not (plain.spec.max_episode_steps and has_plain_state(plain.unwrapped.model)):
        return None
    rng = np.random.default_rng(0)
    try:
        simulator = Simulator(task, plain.unwrapped, arguments, ranges)
        tuned, neighbour = (TunedEnv(simulator, plain, lambda: None) for _ in range(2))
        neighbour.reset(seed=_TEST_EPISODES)
        for seed in range(_TEST_EPISODES):
            if not _same(tuned.reset(seed=seed), plain.reset(seed=seed)):
                return None
            for action in rng.normal(size=(_TEST_STEPS, *plain.action_space.shape)):
                neighbour.step(-action)  # it must leave nothing behind in the shared MjData
                if not _same(ours := tuned.step(action), plain.step(action)):
                    return None
                if ours[2] or ours[3]:
                    break
    except (AttributeError, LookupError, TypeError, ValueError):
        # A setting has gone or has another form, or the model lacks a part that the task reads.
        return None
    return simulator, plain


def _same(ours: Any, theirs: Any) -> bool:
    (obs, *outcome, info), (their_obs, *their_outcome, their_info) = ours, theirs
    if not np.array_equal(obs, their_obs) or info.keys() != their_info.keys():
        return False
    pairs = zip([*outcome, *info.values()], [*their_outcome, *map(their_info.get, info)])
    return all(np.all(abs(np.float64(a) - b) <= 1e-9 + 1e-12 * np.abs(b)) for a, b in pairs)
