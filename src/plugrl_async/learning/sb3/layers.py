"""Run SB3's own vector wrappers on the rows of some envs.

Each wrapper's `step_wait` is called with those rows in place of the env beneath it, and with its
per-env state cut down to those envs.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
from stable_baselines3.common import vec_env as sb3

from plugrl_async.errors import ConfigError
from plugrl_async.learning.sb3.vec_env import AsyncVecEnv, Rows

_STATE = {  # the attributes that have a row for each env
    sb3.VecNormalize: ("returns",),
    sb3.VecMonitor: ("episode_returns", "episode_lengths"),
    sb3.VecFrameStack: (),  # they belong to its stacks
    sb3.VecTransposeImage: (),
    sb3.VecExtractDictObs: (),
    sb3.VecCheckNan: (),
}


class Layers:
    def __init__(self, env: Any) -> None:
        self._wrappers: list[tuple[Any, list[tuple[Any, str]]]] = []  # innermost first
        while isinstance(env, sb3.VecEnvWrapper):
            self._wrappers.insert(0, (env, _state_of(env)))
            env = env.venv
        if not isinstance(env, AsyncVecEnv):
            raise ConfigError(
                f"with_skipping collects from an AsyncVecEnv, not a {type(env).__name__}. Pass "
                "vec_env_cls=AsyncVecEnv to make_vec_env."
            )
        if not env.engine.source.table.same_step:
            raise ConfigError(
                "with_skipping needs envs that reset themselves in the step that ends an episode. "
                "Make the engine, or start its hosts, with the autoreset mode SameStep."
            )
        self.base = env

    def check_actions(self, actions: np.ndarray) -> None:
        for wrapper, _ in self._wrappers:
            if isinstance(wrapper, sb3.VecCheckNan):
                with _over(wrapper, SimpleNamespace(step_async=lambda _: None)):
                    wrapper.step_async(actions)

    def rows(self, ids: np.ndarray, restarted: bool = False) -> Rows:
        """What the outermost wrapper makes of these envs' latest results."""
        rows = self.base.latest_rows(ids)
        for wrapper, state in self._wrappers:
            if restarted and isinstance(wrapper, sb3.VecMonitor):  # a lost episode has no score
                wrapper.episode_returns[ids] = wrapper.episode_lengths[ids] = 0
                continue
            beneath = SimpleNamespace(step_wait=lambda rows=rows: rows)
            with _over(wrapper, beneath), _only(state, ids):
                rows = wrapper.step_wait()
        return rows


def _state_of(wrapper: Any) -> list[tuple[Any, str]]:
    for kind, names in _STATE.items():
        methods = ("step", "step_async", "step_wait")
        if all(getattr(type(wrapper), name) is getattr(kind, name) for name in methods):
            if kind is not sb3.VecFrameStack:
                return [(wrapper, name) for name in names]
            parts = getattr(wrapper.stacked_obs, "sub_stacked_observations", None)
            stacks = parts.values() if parts else [wrapper.stacked_obs]
            return [(stack, "stacked_obs") for stack in stacks]
    raise ConfigError(
        f"with_skipping cannot use {type(wrapper).__name__}, which expects every env in every "
        f"step. Wrap each env instead. It can use {', '.join(kind.__name__ for kind in _STATE)}."
    )


@contextmanager
def _over(wrapper: Any, beneath: Any) -> Iterator[None]:
    real, wrapper.venv = wrapper.venv, beneath
    try:
        yield
    finally:
        wrapper.venv = real


@contextmanager
def _only(state: list[tuple[Any, str]], ids: np.ndarray) -> Iterator[None]:
    whole = [getattr(owner, name) for owner, name in state]
    for (owner, name), array in zip(state, whole):
        setattr(owner, name, array[ids])
    try:
        yield
    finally:
        for (owner, name), array in zip(state, whole):
            array[ids] = getattr(owner, name)
            setattr(owner, name, array)
