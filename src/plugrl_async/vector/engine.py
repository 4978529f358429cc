"""The local engine's constructor, and `make_vec`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import gymnasium
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_differing_spaces

from plugrl_async._base.system import tuned, usable_cores
from plugrl_async.envs import Spot, configure_family, family_names
from plugrl_async.envs.building import Wrappers, build_env, wrap
from plugrl_async.errors import ConfigError
from plugrl_async.vector.checks import Skip, check_choice, check_skipping
from plugrl_async.vector.env import SkippingVectorEnv
from plugrl_async.vector.parent.pool import Pool
from plugrl_async.vector.shared.settings import Settings


class AsyncVectorEnvWithSkipping(SkippingVectorEnv):
    """A Gymnasium `VectorEnv` whose `step` need not wait for the slowest envs.

    `infos["valid"][i]` false means "not yet": row `i` is a dummy, and the next action for it is
    ignored. docs/engine.md describes every argument. The positional ones are `AsyncVectorEnv`'s.
    """

    source: Pool

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: str | tuple[Any, Any] = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        *,
        skip: Skip = 0.0,
        num_workers: int | None = None,
        max_lag: int | None = None,
        dummy: Literal["last", "zeros"] = "last",
        handover: bool | None = None,
        backend: Literal["process", "thread"] = "process",
        on_error: Literal["raise", "restart"] = "raise",
        step_timeout: float | None = None,
        reset_timeout: float | None = None,
        start_timeout: float | None = None,
        max_restarts: int = 5,
        recycle_episodes: int | None = None,
        recycle_memory_mb: float | None = None,
        record_episodes: bool = False,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        self.env_fns = factories = list(env_fns)
        check_skipping(skip, max_lag, dummy)
        if not factories:
            raise ConfigError("env_fns is empty. Give at least one env factory.")
        for k, factory in enumerate(factories):
            if not callable(factory):
                raise ConfigError(
                    f"env_fns[{k}] is a {type(factory).__name__}, not a function that makes an "
                    "env. Pass `lambda: gym.make(...)`."
                )
        if worker is not None:
            raise ConfigError("A custom worker cannot be used. Put its logic in an env wrapper.")
        check_choice("backend", backend, "process", "thread")
        check_choice("on_error", on_error, "raise", "restart")
        check_choice("context", context, None, "spawn", "fork", "forkserver")
        if not isinstance(observation_mode, tuple):
            check_choice("observation_mode", observation_mode, "same", "different")
        if not isinstance(autoreset_mode, AutoresetMode):
            check_choice("autoreset_mode", autoreset_mode, *(m.value for m in AutoresetMode))
        timeouts = {
            "step_timeout": step_timeout,
            "reset_timeout": reset_timeout,
            "start_timeout": start_timeout,
        }
        recycling: Any = {
            "recycle_episodes": recycle_episodes,
            "recycle_memory_mb": recycle_memory_mb,
        }
        _check_positive(num_workers=num_workers, max_concurrency=max_concurrency)
        _check_positive(**timeouts, **recycling)
        if any(recycling.values()) and backend == "thread":
            raise ConfigError("Recycling replaces a process, so it needs backend='process'.")

        cores, own_process = usable_cores(), backend == "process"
        self.num_workers = min(
            num_workers or cores, max_concurrency or len(factories), len(factories)
        )
        settings = Settings(
            mode=AutoresetMode(autoreset_mode),
            skips=skip != 0,
            share=0.0 if isinstance(skip, str) else skip,
            handover=False if max_concurrency else handover,
            own_process=own_process,
            core_each=own_process and tuned() and self.num_workers <= cores,
            same_spaces=observation_mode == "same",
            timeouts=timeouts,
            restarts=max_restarts if on_error == "restart" else None,
            **recycling,
        )
        pool = Pool(factories, self.num_workers, settings, context, progress)
        super().__init__(pool, skip, max_lag, dummy, copy, record_episodes)
        if isinstance(observation_mode, tuple):
            self.observation_space, self.single_observation_space = observation_mode
        elif not settings.same_spaces:
            self.observation_space = batch_differing_spaces(pool.observation_spaces)

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[Any, ...]:  # type: ignore[override]
        return self.get_attr("np_random")


def make_vec(
    id: str,
    num_envs: int = 1,
    *,
    wrappers: Wrappers = (),
    env_kwargs: dict[str, Any] | None = None,
    **options: Any,
) -> AsyncVectorEnvWithSkipping:
    """`num_envs` copies of `gym.make(id, **env_kwargs)`, each inside `wrappers`.

    `id` may instead name a family, such as "atari-v1". `env_kwargs` are then its `--env.*` options.
    `options`, such as `skip`, go to `AsyncVectorEnvWithSkipping`.
    """
    _check_positive(num_envs=num_envs)
    kwargs, wrappers = env_kwargs or {}, tuple(wrappers)
    if not isinstance(id, str) or id in gymnasium.registry or id not in family_names():
        factory = partial(_make, id, wrappers, kwargs)
        envs = AsyncVectorEnvWithSkipping([factory] * num_envs, **options)
        envs.spec = gymnasium.registry.get(id)
        return envs
    family = configure_family(id, kwargs)
    family.check_env_count(num_envs)
    factories = [
        partial(build_env, family, Spot(i, num_envs, i), family.max_episode_steps, None, wrappers)
        for i in range(num_envs)
    ]
    suited = family.engine_options(num_envs)
    if wrappers:
        suited.pop("handover", None)  # a wrapper may wait where the env never does
    return AsyncVectorEnvWithSkipping(factories, **suited | options)


def _make(id: str, wrappers: Wrappers, kwargs: dict[str, Any]) -> Any:
    return wrap(gymnasium.make(id, **kwargs), wrappers)


def _check_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not value > 0:
            raise ConfigError(f"{name} must be above 0, not {value}.")
