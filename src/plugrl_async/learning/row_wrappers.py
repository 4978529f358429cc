"""Let vector wrappers work on the rows of some envs, as `send` and `recv` have them."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.vector import (
    AutoresetMode,
    VectorActionWrapper,
    VectorObservationWrapper,
    VectorRewardWrapper,
    VectorWrapper,
)

from plugrl_async._base.spaces import Batched, Tree
from plugrl_async.errors import ConfigError
from plugrl_async.transitions.infos import Infos
from plugrl_async.transitions.steps import are_steps
from plugrl_async.vector import checks
from plugrl_async.vector.batch import Batch
from plugrl_async.vector.env import EnvIds
from plugrl_async.vector.shared.env_state import EnvState


def transitions(infos: Infos) -> np.ndarray:
    """Return a mask of the rows that are real steps: not dummies, resets or restart markers.

    Args:
        infos: As `step` or `recv` returned them.
    """
    return infos["valid"] & are_steps(infos["reset_only"], infos["restarted"])


class RowWrapper(VectorWrapper):
    """Passes the rows of every `step` and `recv` through `_process`."""

    @abstractmethod
    def _process(self, batch: Batch) -> Batch:
        """A batch from `step` has dummies, with no steps behind them."""

    def step(self, actions: Any) -> Any:
        obs, rewards, terminated, truncated, infos = self.env.step(actions)
        ids, steps = np.arange(self.num_envs), transitions(infos).astype(int)
        batch = self._process(Batch(ids, obs, rewards, terminated, truncated, infos, steps))
        return batch.observations, batch.rewards, terminated, truncated, infos

    def send(self, *args: Any, **kwargs: Any) -> None:
        self._inner.send(*args, **kwargs)

    def recv(self, *args: Any, **kwargs: Any) -> Batch:
        return self._process(self._inner.recv(*args, **kwargs))

    async def recv_async(self, *args: Any, **kwargs: Any) -> Batch:
        return self._process(await self._inner.recv_async(*args, **kwargs))

    def get_state(self, env_ids: EnvIds | None = None) -> list[EnvState]:
        """As the vector env's. A wrapper's own statistics are no part of an env's state."""
        return self._engine.get_state(env_ids)

    def set_state(
        self, states: Sequence[EnvState] | EnvState, env_ids: EnvIds | None = None
    ) -> tuple[Batched, Infos]:
        """As the vector env's, with the observations as this wrapper shows them."""
        if name := only_steps(self):
            raise ConfigError(f"{name} would not see a restore. Wrap each env instead.")
        return self._engine.set_state_under(self, states, env_ids)

    def call_on(self, env_ids: EnvIds, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """As the vector env's."""
        return self._engine.call_on(env_ids, name, *args, **kwargs)

    @property
    def _engine(self) -> Any:
        return self.unwrapped

    @cached_property
    def _inner(self) -> Any:
        return with_send_and_recv(self.env)


def with_send_and_recv(envs: Any) -> Any:
    if keeps_no_state(envs):
        return _Stateless(envs)
    if not hasattr(envs, "recv"):
        raise ConfigError(f"{type(envs).__name__} has no send and recv. Use step.")
    return envs


def keeps_no_state(envs: Any) -> bool:
    """Whether it is one of Gymnasium's wrappers that only apply a function, such as ClipReward.

    A user's own subclass might count what it sees, so it is not among them.
    """
    if not type(envs).__module__.startswith("gymnasium.wrappers.vector.vectorize_"):
        return False
    is_same_step = envs.metadata.get("autoreset_mode") is AutoresetMode.SAME_STEP
    return not (is_same_step and isinstance(envs, VectorObservationWrapper))  # `final_obs`


def only_steps(envs: Any) -> str | None:
    """The name of the outermost layer whose `step` would be left out by `send` and `recv`."""
    if keeps_no_state(envs):
        return only_steps(envs.env)
    for kind in type(envs).__mro__:
        if "recv" in vars(kind):
            return only_steps(envs.env) if isinstance(envs, VectorWrapper) else None
        if vars(kind).keys() & {"step", "step_async", "step_wait"}:
            break
    return type(envs).__name__


class _Stateless(RowWrapper):
    """Stands in for such a wrapper.

    Its function expects a row for every env, each in its own place. So the places of the envs that
    are missing are filled with a copy of another row, whose result is then dropped.
    """

    def __init__(self, wrapper: Any) -> None:
        super().__init__(wrapper.env)
        self._wrapper = wrapper
        sides = wrapper.env, wrapper
        self._observations = [Tree(side.single_observation_space) for side in sides]
        self._actions = [Tree(side.single_action_space) for side in sides]

    def __del__(self) -> None:
        """Gymnasium 1.1 would close the envs, which outlive the stream that made this stand-in."""

    def send(self, actions: Batched, env_ids: EnvIds | None = None, *, chunk: bool = False) -> None:
        if chunk:
            raise ConfigError(
                f"{type(self._wrapper).__name__} cannot see the steps of a chunk. Wrap each env."
            )
        if isinstance(self._wrapper, VectorActionWrapper):
            (inner, outer), size = self._actions, self.num_envs
            ids = np.arange(size) if env_ids is None else checks.env_id_array(env_ids, size)
            if len(ids):
                columns = checks.action_columns(outer, actions, (len(ids),))
                changed = self._wrapper.actions(outer.nest_batch(self._for_all(columns, ids)))
                columns = checks.action_columns(inner, changed, (size,))
                actions = inner.nest_batch([column[ids] for column in columns])
        self._inner.send(actions, env_ids)

    def _process(self, batch: Batch) -> Batch:
        wrapper, ids = self._wrapper, batch.env_ids
        if isinstance(wrapper, VectorRewardWrapper) and len(ids):
            rewards = wrapper.rewards(*self._for_all([batch.rewards], ids))
            return replace(batch, rewards=np.asarray(rewards)[ids])
        if isinstance(wrapper, VectorObservationWrapper):
            return replace(batch, observations=self._observed(batch.observations, ids))
        return batch

    def _observed(self, observations: Batched, ids: np.ndarray) -> Batched:
        inner, outer = self._observations
        if not len(ids):
            return outer.nest_batch([np.zeros((0, *x.shape), x.dtype) for x in outer.leaves])
        columns = inner.columns(observations, "observations", (len(ids),))
        changed = self._wrapper.observations(inner.nest_batch(self._for_all(columns, ids)))
        columns = outer.columns(changed, "observations", (self.num_envs,))
        return outer.nest_batch([column[ids] for column in columns])

    def _for_all(self, columns: Sequence[np.ndarray], ids: np.ndarray) -> list[np.ndarray]:
        rows = np.zeros(self.num_envs, np.intp)
        rows[ids] = np.arange(len(ids))
        return [column.take(rows, 0) for column in columns]
