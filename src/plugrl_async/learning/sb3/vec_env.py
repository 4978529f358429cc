"""The engine as a Stable-Baselines3 `VecEnv`. Its `step` always waits for every env."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from plugrl_async._base.spaces import Misfit
from plugrl_async.errors import ConfigError, InvalidAction, NotReady
from plugrl_async.learning.old_gym import make_converted
from plugrl_async.learning.stream import Stream
from plugrl_async.vector.delivery import Delivery
from plugrl_async.vector.drop_in.exceptions import also
from plugrl_async.vector.drop_in.stand_ins import EnvPipe
from plugrl_async.vector.engine import AsyncVectorEnvWithSkipping
from plugrl_async.vector.env import SkippingVectorEnv
from plugrl_async.vector.source import PerEnv, Tap

Rows = tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]
"""SB3's observations, rewards, dones and infos, for some envs."""


class _Latest(Tap):
    """SB3 wants each env's info as the env returned it, not batched."""

    def delivered(self, delivery: Delivery) -> None:
        self.delivery = delivery


def _engine(envs: Any, start_method: str | None, options: dict[str, Any]) -> SkippingVectorEnv:
    if isinstance(envs, gymnasium.vector.VectorEnv):
        if not isinstance(envs, SkippingVectorEnv) or options or start_method:
            raise ConfigError(
                "AsyncVecEnv takes env factories with options, or an unwrapped "
                "AsyncVectorEnvWithSkipping or RemoteVectorEnv without any."
            )
        if envs.source.may_go_offline:
            raise ConfigError(
                "SB3 would learn from the dummies of a lost host. Pass on_error='raise'."
            )
        return envs
    factories = [partial(make_converted, fn) if callable(fn) else fn for fn in envs]
    options.setdefault("context", start_method)
    return AsyncVectorEnvWithSkipping(factories, autoreset_mode="SameStep", **options)


class AsyncVecEnv(SubprocVecEnv):
    """The engine as a Stable-Baselines3 `VecEnv`, with the methods of `SubprocVecEnv`.

    It inherits from that class only for programs that test the type.

    Args:
        env_fns: Functions that each make an env. Or a vector env of this package, with no options.
        start_method: As `context` of `AsyncVectorEnvWithSkipping`.
        options: For `AsyncVectorEnvWithSkipping`. Only `with_skipping` makes use of `skip`.

    Raises:
        ConfigError: An argument cannot work.
        EnvError: An env could not be built.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]] | SkippingVectorEnv,
        start_method: str | None = None,
        **options: Any,
    ) -> None:
        self.engine = envs = _engine(env_fns, start_method, options)
        self._is_local = isinstance(envs, AsyncVectorEnvWithSkipping)
        self.waiting = self.closed = False
        self.skip, self.skip_is_used = envs.skip, False
        self.in_lockstep = False  # whether `with_skipping` has to do without skipping
        self._is_ahead = False
        self.stream: Stream | None = None  # since the last reset. Like `engine`, it is not public
        self._latest = _Latest()
        envs.source.taps.append(self._latest)
        VecEnv.__init__(
            self, envs.num_envs, envs.single_observation_space, envs.single_action_space
        )
        self.metadata = {k: v for k, v in envs.metadata.items() if k != "autoreset_mode"}

    def reset(self) -> VecEnvObs:
        options: Any = PerEnv(option or None for option in self._options)
        self.stream = Stream(self.engine, self._seeds, options)
        self.waiting = False
        self.reset_infos = [self._latest.delivery.info(i) for i in range(self.num_envs)]
        self._reset_seeds()
        self._reset_options()
        return self.stream.ready().observations

    def step_async(self, actions: np.ndarray) -> None:
        if self.skip:
            self._keep_in_step()
        self.engine.step_async(self._by_leaf(actions))
        self.waiting = True

    def _by_leaf(self, actions: Any) -> Any:
        """SB3 has a whole action for each env. Gymnasium has a column for each part."""
        tree = self.engine.source.actions
        if tree.bare or isinstance(actions, Mapping) or len(actions) != self.num_envs:
            return actions
        try:
            return tree.nest([[leaf.pick(x, "action") for x in actions] for leaf in tree.leaves])
        except Misfit as error:
            raise InvalidAction(
                f"{error}. Give each env a whole one. No env was stepped."
            ) from None

    def _keep_in_step(self) -> None:
        if self.stream is not None and self.stream.in_flight.any():
            raise NotReady("step() came while steps of learn() are in flight. Call reset() first.")
        if not self.skip_is_used:
            self.skip_is_used = True
            warnings.warn(
                f"skip={self.skip} has no effect here: SB3's own algorithms would learn from "
                "dummy rows, so step() waits for every env. Use with_skipping(Algorithm) from "
                "plugrl_async.sb3.",
                stacklevel=3,
            )
        self.engine.skip = 0

    def resume_skipping(self) -> None:
        """Not public. For `with_skipping`, since `step` turns the engine's skipping off."""
        self.engine.skip = 0 if self.in_lockstep else self.skip

    @contextmanager
    def ahead_of_callbacks(self) -> Iterator[None]:
        """Not public. In here, callbacks are told of steps that the envs may have left behind."""
        self._is_ahead = bool(self.skip) and not self.in_lockstep
        try:
            yield
        finally:
            self._is_ahead = False

    def _check_not_ahead(self, name: str) -> None:
        if self._is_ahead:
            raise NotReady(
                f"A callback has read {name!r}, but with skipping the envs may be at later steps "
                "than the callback. Have them put the value into their infos. Or read it in the "
                "callback's own class, and with_skipping then waits for every env."
            )

    def step_wait(self) -> VecEnvStepReturn:
        obs, table = self.engine.step_wait()[0], self.engine.source.table
        self.waiting = False
        rewards, dones, infos = self._outcome(table.everyone)
        if not table.same_step and dones.any():
            obs = self.engine.reset(options={"reset_mask": dones})[0]
            for i in np.flatnonzero(dones).tolist():
                self.reset_infos[i] = self._latest.delivery.info(i)
        return obs, rewards, dones, infos

    def latest_rows(self, ids: np.ndarray) -> Rows:
        """Not public. These envs' rows of the latest results, before any of them acts again."""
        table = self._latest.delivery.table
        return table.tree.nest_batch(table.gather(table.rows.shown[ids])), *self._outcome(ids)

    def _outcome(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[dict[str, Any]]]:
        delivery, table = self._latest.delivery, self._latest.delivery.table
        dones, infos = delivery.ended[ids], []
        timed_out = (delivery.truncated & ~delivery.terminated).tolist()
        last_rows = delivery.last_rows()
        for i, done in zip(ids.tolist(), dones.tolist()):
            info = delivery.info(i)
            if done:
                self.reset_infos[i], info = info, dict(delivery.last_info(i))
                info["terminal_observation"] = table.observation_at(last_rows[i])
                if delivery.restarted[i]:
                    info["restarted"] = True
            infos.append({**info, "TimeLimit.truncated": timed_out[i]})
        return delivery.rewards[ids].astype(np.float32), dones, infos

    def _call(self, verb: str, name: str, args: Any, kwargs: Any, indices: Any) -> list[Any]:
        try:
            ids = [range(self.num_envs)[i] for i in self._get_indices(indices)]
        except IndexError:
            error = ConfigError(f"There are {self.num_envs} envs, so {indices} is out of range.")
            raise also(error, IndexError) from None
        if not self._is_local and verb in ("has", "wrapped"):  # a host shows no attributes
            return [False] * len(ids)
        args = args * len(ids) if verb == "set" else args
        values = self.engine.source.call(verb, name, args, kwargs, ids)
        if verb in ("get", "call") and any(value is not None for value in values):
            self._check_not_ahead(name)
        return values

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name == "render_mode":  # the base class asks, and a native env may lack it
            return [self.engine.render_mode for _ in self._get_indices(indices)]
        return self._call("get", attr_name, (), {}, indices)

    def has_attr(self, attr_name: str) -> bool:
        try:
            return all(self._call("has", attr_name, (), {}, None))
        except AttributeError:
            return False

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        self._call("set", attr_name, [value], {}, indices)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        return self._call("call", method_name, args, kwargs, indices)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return self._call("wrapped", "env_is_wrapped", (wrapper_class,), {}, indices)

    def get_images(self) -> Sequence[np.ndarray | None]:
        if self.render_mode == "rgb_array":
            self._check_not_ahead("render")
            return list(self.engine.render())
        warnings.warn(f"The render mode is {self.render_mode}, not rgb_array.", stacklevel=2)
        return [None] * self.num_envs

    @property
    def processes(self) -> list[Any]:  # type: ignore[override]
        return getattr(self.engine, "processes", [])

    @cached_property
    def remotes(self) -> tuple[Any, ...]:  # type: ignore[override]
        call: Any = self.engine.source.call

        def pipe(i: int) -> EnvPipe:
            return EnvPipe(
                {
                    "get_attr": lambda name: call("get", name, (), {}, [i])[0],
                    "set_attr": lambda data: call("set", data[0], data[1:], {}, [i])[0],
                    "env_method": lambda data: call("call", *data, [i])[0],
                    "render": lambda _: call("call", "render", (), {}, [i])[0],
                    "is_wrapped": lambda kind: call("wrapped", "is_wrapped", [kind], {}, [i])[0],
                }
            )

        return tuple(map(pipe, range(self.num_envs)))

    def close(self) -> None:
        self.engine.close()
        self.waiting, self.closed = False, True
        self._latest, self.stream = _Latest(), None  # a delivery keeps the shared rows mapped
