"""`with_skipping`: subclasses of SB3's algorithms that collect from a `Stream`."""

import sys
from functools import cache
from typing import Any, TypeVar

from loguru import logger
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common import buffers
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from plugrl_async.errors import ConfigError
from plugrl_async.learning.sb3.callbacks import check_callbacks, reader_of_envs
from plugrl_async.learning.sb3.driver import Driver
from plugrl_async.learning.sb3.layers import Layers
from plugrl_async.learning.sb3.off_policy import Arrivals
from plugrl_async.learning.sb3.on_policy import Collection

Algorithm = TypeVar("Algorithm", bound=type)
_Base: Any = object  # the mixins below use the members of the algorithm that follows them


def with_skipping(algorithm: Algorithm) -> Algorithm:
    """Return a subclass of `algorithm` that does not wait for the stragglers of its `AsyncVecEnv`.

    Args:
        algorithm: PPO, A2C, MaskablePPO, DQN, SAC, TD3, or a class that collects as they do.

    Raises:
        ConfigError: The algorithm collects in a way of its own.
    """
    if not isinstance(algorithm, type):
        raise ConfigError(f"with_skipping takes a class such as PPO, not {algorithm!r}.")
    return algorithm if issubclass(algorithm, _Skipping) else _subclass(algorithm)  # type: ignore[arg-type]


@cache
def _subclass(algorithm: type) -> Any:
    loop, mixin = getattr(algorithm, "collect_rollouts", None), None
    maskable = getattr(sys.modules.get("sb3_contrib"), "MaskablePPO", None)
    if loop is OnPolicyAlgorithm.collect_rollouts:
        mixin = _OnPolicy
    elif loop is OffPolicyAlgorithm.collect_rollouts:
        mixin = _OffPolicy
    elif maskable is not None and loop is maskable.collect_rollouts:
        mixin = _Maskable
    if mixin is None:
        raise ConfigError(
            f"with_skipping cannot take {algorithm.__name__}, which collects in a way of its own. "
            "It takes PPO, A2C, MaskablePPO, DQN, SAC, TD3 and others that collect as they do. For "
            "a recurrent policy, see plugrl_async.rollout.EvenCollector."
        )
    return type(algorithm.__name__, (mixin, algorithm), {"__doc__": algorithm.__doc__})


class _Skipping(_Base):
    _driver: Any = None
    _arrivals: Any = None

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_driver", "_arrivals"]

    def _setup_model(self) -> None:
        if self.env is not None:
            Layers(self.env)  # so that what it refuses is known at once
        super()._setup_model()

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, Any]:
        if self.env is None:
            raise ConfigError("learn() needs envs. Pass env= to load(), or call set_env().")
        layers, driver = Layers(self.env), self._driver
        if driver is None or driver.base is not layers.base or not driver.intact:
            self._last_obs = None  # which makes SB3 reset the envs
        total, callback = super()._setup_learn(*args, **kwargs)
        check_callbacks(callback, layers.base)
        reader = reader_of_envs(callback, between_rollouts=isinstance(self, _OffPolicy))
        if reader and layers.base.skip:
            logger.info(
                f"{reader} reads from the envs, which must then be at its step. So none is "
                "skipped. To skip, have the envs put the values into their infos."
            )
        layers.base.in_lockstep = bool(reader)
        if driver is None or driver.stream is not layers.base.stream:
            self._driver = Driver(layers, self._vec_normalize_env, self._last_obs)
            self._arrivals = None
        return total, callback


class _OnPolicy(_Skipping):
    def collect_rollouts(
        self, env: Any, callback: Any, rollout_buffer: Any, n_rollout_steps: int
    ) -> bool:
        collection = Collection(self, self._driver, env, rollout_buffer, masked=False)
        return collection.run(callback, n_rollout_steps)


class _Maskable(_Skipping):
    def collect_rollouts(
        self,
        env: Any,
        callback: Any,
        rollout_buffer: Any,
        n_rollout_steps: int,
        use_masking: bool = True,
    ) -> bool:
        collection = Collection(self, self._driver, env, rollout_buffer, use_masking)
        return collection.run(callback, n_rollout_steps)


class _OffPolicy(_Skipping):
    def _setup_model(self) -> None:
        super()._setup_model()
        if self.env is not None:
            _check_buffer(self.replay_buffer)

    def collect_rollouts(
        self,
        env: Any,
        callback: Any,
        train_freq: Any,
        replay_buffer: Any,
        action_noise: Any = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> Any:
        """The loop gets no noise, since it would reset the noise by column and not by env."""
        _check_buffer(replay_buffer)
        self._arrivals = self._arrivals or Arrivals(env, self._driver)
        arguments = callback, train_freq, replay_buffer, None, learning_starts, log_interval
        with self._driver.base.ahead_of_callbacks():
            return super().collect_rollouts(self._arrivals, *arguments)

    def _sample_action(self, learning_starts: int, *_: Any, **__: Any) -> Any:
        sample = super()._sample_action
        return self._arrivals.next_actions(self, sample, learning_starts, self.action_noise)

    def _store_transition(
        self, replay_buffer: Any, action: Any, new_obs: Any, reward: Any, dones: Any, infos: Any
    ) -> None:
        infos = self._arrivals.infos_to_store(infos)
        super()._store_transition(replay_buffer, action, new_obs, reward, dones, infos)


def _check_buffer(buffer: Any) -> None:
    followers = {
        "HerReplayBuffer": isinstance(buffer, HerReplayBuffer),
        "n_steps > 1": isinstance(buffer, getattr(buffers, "NStepReplayBuffer", ())),
        "optimize_memory_usage": buffer.optimize_memory_usage,
    }
    if found := [name for name, used in followers.items() if used]:
        raise ConfigError(
            f"with_skipping cannot be used with {found[0]}, which takes a column of the replay "
            "buffer for one env's trajectory. Do without it, or use the stock algorithm."
        )
