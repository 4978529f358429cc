"""The engine as a Stable-Baselines3 `VecEnv`: `make_vec_env(..., vec_env_cls=AsyncVecEnv)`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plugrl_async._base.loading import require
from plugrl_async.errors import ConfigError
from plugrl_async.vector.delivery import Delivery
from plugrl_async.vector.engine import AsyncVectorEnvWithSkipping
from plugrl_async.vector.parent.pool import PerEnv
from plugrl_async.vector.source import Tap

require("sb3", "stable_baselines3")

from stable_baselines3.common.vec_env import VecEnv  # noqa: E402

__all__ = ["AsyncVecEnv"]


class _Latest(Tap):
    """SB3 wants each env's info as the env returned it, not batched."""

    def delivered(self, delivery: Delivery) -> None:
        self.delivery = delivery


class AsyncVecEnv(VecEnv):
    def __init__(
        self, env_fns: Sequence[Callable[[], Any]], start_method: str | None = None, **options: Any
    ) -> None:
        """`options` are `AsyncVectorEnvWithSkipping`'s."""
        if options.get("skip"):
            raise ConfigError(
                "SB3's buffers have no mask, so with skip > 0 it would learn from dummy rows as "
                "if they were real. Use skip=0 here, or plugrl_async.rollout.RolloutCollector."
            )
        options.setdefault("context", start_method)
        self._envs = envs = AsyncVectorEnvWithSkipping(
            env_fns, autoreset_mode="SameStep", **options
        )
        self._latest = _Latest()
        envs.source.taps.append(self._latest)
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)
        self.metadata = {k: v for k, v in envs.metadata.items() if k != "autoreset_mode"}

    def reset(self) -> Any:
        options: Any = PerEnv(option or None for option in self._options)
        obs, _ = self._envs.reset(seed=self._seeds, options=options)
        self.reset_infos = [self._latest.delivery.info(i) for i in range(self.num_envs)]
        self._reset_seeds()
        self._reset_options()
        return obs

    def step_async(self, actions: np.ndarray) -> None:
        self._envs.step_async(actions)

    def step_wait(self) -> Any:
        obs, rewards, terminated, truncated, batched = self._envs.step_wait()
        dones, infos = terminated | truncated, []
        for i, timed_out in enumerate((truncated & ~terminated).tolist()):
            info = self._latest.delivery.info(i)
            if dones[i]:
                self.reset_infos[i], info = info, self._latest.delivery.last_info(i)
                info["terminal_observation"] = batched["final_obs"][i]
                if batched["restarted"][i]:
                    info["restarted"] = True
            infos.append({**info, "TimeLimit.truncated": timed_out})
        return obs, rewards.astype(np.float32), dones, infos

    def _call(self, verb: str, name: str, args: Any, kwargs: Any, indices: Any) -> list[Any]:
        ids = [i % self.num_envs if i < 0 else i for i in self._get_indices(indices)]
        args = args * len(ids) if verb == "set" else args
        return self._envs.source.call(verb, name, args, kwargs, ids)

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        if attr_name == "render_mode":  # the base class asks, and a native env may lack it
            return [self._envs.render_mode for _ in self._get_indices(indices)]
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
            list(self._envs.render()) if self.render_mode == "rgb_array" else [None] * self.num_envs
        )

    def close(self) -> None:
        self._envs.close()
        self._latest = _Latest()  # a delivery keeps the shared rows mapped
