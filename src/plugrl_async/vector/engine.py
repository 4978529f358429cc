"""The local engine's constructor, and `make_vec`."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from inspect import signature
from queue import SimpleQueue
from typing import Any, Literal

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode
from gymnasium.vector.utils import batch_differing_spaces

from plugrl_async._base.system import usable_cores
from plugrl_async.envs import family_names
from plugrl_async.envs.building import Wrappers
from plugrl_async.errors import CallTimeout, ConfigError
from plugrl_async.vector.checks import (
    Skip,
    check_choice,
    check_counts,
    check_positive,
    check_skipping,
)
from plugrl_async.vector.env import CALLING, SkippingVectorEnv, nothing_pending
from plugrl_async.vector.parent.pool import Pool
from plugrl_async.vector.shared.generators import program_seed
from plugrl_async.vector.shared.settings import Settings
from plugrl_async.vector.stand_ins import EnvPipe, EnvProcess
from plugrl_async.vector.vec_plans import plan_family, plan_gymnasium


class AsyncVectorEnvWithSkipping(SkippingVectorEnv, AsyncVectorEnv):  # type: ignore[misc, override]
    """A Gymnasium `VectorEnv` whose `step` need not wait for the slowest envs.

    `infos["valid"][i]` false means "not yet": row `i` is a dummy, and the next action for it is
    ignored. docs/engine.md describes every argument. The positional ones are `AsyncVectorEnv`'s.
    It uses none of that class's code, and inherits from it for programs that test the type.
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
        backend: Literal["process", "thread", "inline"] = "process",
        on_error: Literal["raise", "restart"] = "raise",
        step_timeout: float | None = None,
        reset_timeout: float | None = None,
        start_timeout: float | None = None,
        max_restarts: int = 5,
        recycle_episodes: int | None = None,
        recycle_memory_mb: float | None = None,
        record_episodes: bool = False,
        progress: Callable[[int, int], None] | None = None,
        _cores: int | None = None,  # not public: this engine's share, where a machine has several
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
        check_choice("backend", backend, "process", "thread", "inline")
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
        check_counts(num_workers=num_workers, max_concurrency=max_concurrency)
        check_positive(**timeouts, **recycling)
        if any(recycling.values()) and backend != "process":
            raise ConfigError("Recycling replaces a process, so it needs backend='process'.")

        self.shared_memory, self.context, self.daemon = shared_memory, context, daemon
        self.worker, self.max_concurrency = worker, max_concurrency
        self.observation_mode: Any = observation_mode
        self.error_queue: Any = SimpleQueue()  # stays empty, as errors are raised
        cores, own_process, inline = (
            _cores or usable_cores(),
            backend == "process",
            backend == "inline",
        )
        most = 1 if inline else max_concurrency or len(factories)
        workers = min(num_workers or cores, most, len(factories))
        settings = Settings(
            mode=AutoresetMode(autoreset_mode),
            skips=skip != 0,
            share=0.0 if isinstance(skip, str) else skip,
            handover=False if max_concurrency or inline else handover,
            own_process=own_process,
            by_default=own_process and num_workers is None,
            build_seed=program_seed() if own_process else None,
            inline=inline,
            cores=usable_cores(),
            max_concurrency=max_concurrency if os.name == "posix" else None,
            same_spaces=observation_mode == "same",
            timeouts=timeouts,
            restarts=max_restarts if on_error == "restart" else None,
            **recycling,
        )
        pool = Pool(factories, workers, settings, context, progress)
        self.num_workers = pool.num_workers
        super().__init__(pool, skip, max_lag, dummy, copy, record_episodes)
        if isinstance(observation_mode, tuple):
            self.observation_space, self.single_observation_space = observation_mode
        elif not settings.same_spaces:
            self.observation_space = batch_differing_spaces(pool.observation_spaces)

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        self._check_call(name)
        self._check_none_pending("call_async")
        self._call = self.source.post_call("call", name, args, kwargs, range(self.num_envs))
        self._before_call, self._state = self._state, CALLING

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """After a `CallTimeout` the call is still pending: call this again."""
        source = self.source.check_open("call_wait")
        if self._state is not CALLING:
            raise nothing_pending("call")
        if not source.ready(self._call, timeout):
            raise CallTimeout(f"The call took more than {timeout} s. call_wait() goes on waiting.")
        self._state = self._before_call
        return tuple(source.answers())

    @property
    def observations(self) -> Any:  # type: ignore[override]
        """What each env last showed."""
        table = self.source.check_open("observations").table
        return table.tree.nest_batch(table.gather(table.rows.shown))

    @property
    def processes(self) -> list[Any]:  # type: ignore[override]
        return [EnvProcess(f"env {i}", helper) for i, helper in enumerate(self.source.helpers())]

    @cached_property
    def parent_pipes(self) -> list[Any]:  # type: ignore[override]
        call: Any = self.source.call  # not through `self`, which closes when it is dropped

        def pipe(i: int) -> EnvPipe:
            return EnvPipe(
                {
                    "_call": lambda data: (call("call", *data, [i])[0], True),
                    "_setattr": lambda data: (call("set", data[0], data[1:], {}, [i])[0], True),
                }
            )

        return [*map(pipe, range(self.num_envs))]

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[Any, ...]:  # type: ignore[override]
        return self.get_attr("np_random")


def make_vec(
    id: str | EnvSpec,
    num_envs: int = 1,
    vectorization_mode: Any = None,
    vector_kwargs: dict[str, Any] | None = None,
    wrappers: Wrappers | None = None,
    *,
    env_kwargs: dict[str, Any] | None = None,
    **options: Any,
) -> AsyncVectorEnvWithSkipping:
    """As `gymnasium.make_vec`. `id` may also name a family, such as "atari-v1".

    Those `options` that `AsyncVectorEnvWithSkipping` has, such as `skip`, go to it. The others go
    to the env, as `env_kwargs` always do. For a family they are its `--env.*` options.
    """
    kwargs = {name: options.pop(name) for name in options.keys() - _ENGINE_OPTIONS}
    kwargs |= env_kwargs or {}
    given = {"num_envs": num_envs, "vectorization_mode": vectorization_mode}
    given |= {"vector_kwargs": vector_kwargs, "wrappers": wrappers}
    if isinstance(id, str) and id not in gymnasium.registry and id in family_names():
        plan = plan_family(id, given, kwargs)
    else:
        plan = plan_gymnasium(id, given, kwargs)
    envs = AsyncVectorEnvWithSkipping(plan.factories, **plan.options | options)
    envs.spec = plan.spec
    return envs


_ENGINE_OPTIONS = signature(AsyncVectorEnvWithSkipping).parameters.keys()
