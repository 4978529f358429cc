"""The engine as a Stable-Baselines3 `VecEnv`. Its `step` always waits for every env."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from plugrl_async.errors import NotReady
from plugrl_async.learning.stream import Stream
from plugrl_async.vector.delivery import Delivery
from plugrl_async.vector.engine import AsyncVectorEnvWithSkipping
from plugrl_async.vector.source import PerEnv, Tap

Rows = tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]
"""SB3's observations, rewards, dones and infos, for some envs."""


class _Latest(Tap):
    """SB3 wants each env's info as the env returned it, not batched."""

    def delivered(self, delivery: Delivery) -> None:
        self.delivery = delivery


class AsyncVecEnv(VecEnv):
    def __init__(
        self, env_fns: Sequence[Callable[[], Any]], start_method: str | None = None, **options: Any
    ) -> None:
        """`options` are `AsyncVectorEnvWithSkipping`'s. Only `with_skipping` uses `skip`."""
        options.setdefault("context", start_method)
        self.engine = envs = AsyncVectorEnvWithSkipping(
            env_fns, autoreset_mode="SameStep", **options
        )
        self.skip, self.skip_is_used = envs.skip, False
        self.stream: Stream | None = None  # since the last reset. Like `engine`, it is not public
        self._latest = _Latest()
        envs.source.taps.append(self._latest)
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)
        self.metadata = {k: v for k, v in envs.metadata.items() if k != "autoreset_mode"}

    def reset(self) -> Any:
        options: Any = PerEnv(option or None for option in self._options)
        self.stream = Stream(self.engine, self._seeds, options)
        self.reset_infos = [self._latest.delivery.info(i) for i in range(self.num_envs)]
        self._reset_seeds()
        self._reset_options()
        return self.stream.ready().observations

    def step_async(self, actions: np.ndarray) -> None:
        if self.skip:
            self._keep_in_step()
        self.engine.step_async(actions)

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
        self.engine.skip = self.skip

    def step_wait(self) -> Any:
        obs = self.engine.step_wait()[0]
        return obs, *self._outcome(self._latest.delivery.table.everyone)

    def latest_rows(self, ids: np.ndarray) -> Rows:
        """Not public. These envs' rows of the latest results, before any of them acts again."""
        table = self._latest.delivery.table
        return table.tree.nest_batch(table.gather(table.rows.shown[ids])), *self._outcome(ids)

    def _outcome(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[dict[str, Any]]]:
        delivery, table = self._latest.delivery, self._latest.delivery.table
        dones, infos = delivery.ended()[ids], []
        timed_out = (delivery.truncated & ~delivery.terminated).tolist()
        for i, done in zip(ids.tolist(), dones.tolist()):
            info = delivery.info(i)
            if done:
                self.reset_infos[i], info = info, dict(delivery.last_info(i))
                info["terminal_observation"] = table.observation_at(table.final_rows[i])
                if delivery.restarted[i]:
                    info["restarted"] = True
            infos.append({**info, "TimeLimit.truncated": timed_out[i]})
        return delivery.rewards()[ids].astype(np.float32), dones, infos

    def _call(self, verb: str, name: str, args: Any, kwargs: Any, indices: Any) -> list[Any]:
        ids = [i % self.num_envs if i < 0 else i for i in self._get_indices(indices)]
        args = args * len(ids) if verb == "set" else args
        return self.engine.source.call(verb, name, args, kwargs, ids)

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        if attr_name == "render_mode":  # the base class asks, and a native env may lack it
            return [self.engine.render_mode for _ in self._get_indices(indices)]
        return self._call("get", attr_name, (), {}, indices)

    def has_attr(self, attr_name: str) -> bool:
        try:
            return all(self._call("has", attr_name, (), {}, None))
        except AttributeError:
            return False

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        self._call("set", attr_name, [value], {}, indices)

    def env_method(
        self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any
    ) -> list[Any]:
        return self._call("call", method_name, args, kwargs, indices)

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return self._call("wrapped", "env_is_wrapped", (wrapper_class,), {}, indices)

    def get_images(self) -> Sequence[np.ndarray | None]:
        return (
            list(self.engine.render())
            if self.render_mode == "rgb_array"
            else [None] * self.num_envs
        )

    def close(self) -> None:
        self.engine.close()
        self._latest, self.stream = _Latest(), None  # a delivery keeps the shared rows mapped
