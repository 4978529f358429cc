"""The local engine's constructor, and the members that it has only for `AsyncVectorEnv`'s sake."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from queue import SimpleQueue
from typing import Any, Literal

from gymnasium.vector import AsyncVectorEnv, AutoresetMode
from gymnasium.vector.utils import batch_differing_spaces

from plugrl_async._base.spaces import Batched
from plugrl_async._base.system import usable_cores
from plugrl_async.envs.building import task_of
from plugrl_async.errors import CallTimeout, ConfigError
from plugrl_async.vector.drop_in.stand_ins import EnvPipe, EnvProcess
from plugrl_async.vector.env import SkippingVectorEnv, State, nothing_pending
from plugrl_async.vector.options import (
    EngineOptions,
    check_choice,
    check_counts,
)
from plugrl_async.vector.parent.pool import Pool
from plugrl_async.vector.shared.generators import program_seed
from plugrl_async.vector.shared.settings import Settings


class AsyncVectorEnvWithSkipping(SkippingVectorEnv, AsyncVectorEnv):  # type: ignore[misc, override]
    """A Gymnasium `VectorEnv` whose `step` need not wait for the slowest envs.

    Where `infos["valid"]` is false, the row is a dummy: its env is still running, and ignores its
    next action. The positional arguments are `AsyncVectorEnv`'s. This class uses none of that one's
    code, and inherits from it only for programs that test the type.

    Args:
        env_fns: Functions that each make an env, or a batched env. They run in the workers.
        shared_memory: Ignored, like `daemon`. Rows are always shared, and envs may start processes.
        copy: With False, each `reset` or `step` overwrites the observations that it last returned.
        context: How workers start: "fork", "spawn" or "forkserver". Default: on Linux a fork.
        worker: Must be None.
        observation_mode: "different" lets the bounds of the envs' observation spaces differ.
        autoreset_mode: "NextStep", "SameStep" or "Disabled", as in Gymnasium.
        max_concurrency: The most envs that run at once.
        dummy: Whether a skipped row repeats its env's last observation, or is zero.
        record_episodes: Keep the records that `finished_episodes` returns.
        progress: Called with the number of envs that are built, and their total.
        options: Those of `EngineOptions`, which describes each: `skip`, `num_workers`, `max_lag`,
            `handover`, `backend`, `on_error`, `max_restarts`, `step_timeout`, `reset_timeout`,
            `start_timeout`, `recycle_episodes` and `recycle_memory_mb`.

    Raises:
        ConfigError: An argument cannot work, the envs' spaces differ, or the workers cannot fit.
        EnvError: An env could not be built.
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
        dummy: Literal["last", "zeros"] = "last",
        record_episodes: bool = False,
        progress: Callable[[int, int], None] | None = None,
        _cores: int | None = None,  # not public: this engine's share, where a machine has several
        **options: Any,
    ) -> None:
        self.env_fns = factories = list(env_fns)
        (chosen := EngineOptions(**options)).check_engine()
        check_choice("dummy", dummy, "last", "zeros")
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
        check_choice("on_error", chosen.on_error, "raise", "restart")
        check_choice("context", context, None, "spawn", "fork", "forkserver")
        if not isinstance(observation_mode, tuple):
            check_choice("observation_mode", observation_mode, "same", "different")
        if not isinstance(autoreset_mode, AutoresetMode):
            check_choice("autoreset_mode", autoreset_mode, *(m.value for m in AutoresetMode))
        check_counts(max_concurrency=max_concurrency)

        self.shared_memory, self.context, self.daemon = shared_memory, context, daemon
        self.worker, self.max_concurrency = worker, max_concurrency
        self.observation_mode: Any = observation_mode
        self.error_queue: Any = SimpleQueue()  # stays empty, as errors are raised
        most_at_once = 1 if chosen.backend == "inline" else max_concurrency
        if most_at_once:
            chosen.handover = False  # a spare thread would run one env more
        wanted = chosen.num_workers or _cores or usable_cores()
        workers = min(wanted, most_at_once or wanted, len(factories))
        settings = Settings(
            options=chosen,
            mode=AutoresetMode(autoreset_mode),
            build_seed=program_seed() if chosen.backend == "process" else None,
            cores=usable_cores(),
            max_concurrency=max_concurrency if os.name == "posix" else None,
            same_spaces=observation_mode == "same",
        )
        pool = Pool(factories, workers, settings, context, progress)
        pool.table.set_tasks([*map(task_of, factories)])
        self.num_workers = pool.num_workers
        super().__init__(pool, chosen.skip, chosen.max_lag, dummy, copy, record_episodes)
        if isinstance(observation_mode, tuple):
            self.observation_space, self.single_observation_space = observation_mode
        elif not settings.same_spaces:
            self.observation_space = batch_differing_spaces(pool.observation_spaces)

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """The first half of `call`, with the same arguments."""
        self._check_call(name)
        self._check_none_pending("call_async")
        self._call = self.source.post_call("call", name, args, kwargs, range(self.num_envs))
        self._before_call, self._state = self._state, State.CALLING

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """The second half of `call`. After a `CallTimeout`, call this again."""
        source = self.source.check_open("call_wait")
        if self._state is not State.CALLING:
            raise nothing_pending("call")
        if not source.ready(self._call, timeout):
            raise CallTimeout(f"The call took more than {timeout} s. call_wait() goes on waiting.")
        self._state = self._before_call
        return tuple(source.answers())

    @property
    def observations(self) -> Batched:  # type: ignore[override]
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
