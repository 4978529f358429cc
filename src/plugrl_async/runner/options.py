"""The options that every command with envs takes. Its imports stay light, for `--help`."""

from dataclasses import MISSING, Field, dataclass, field
from typing import Literal, dataclass_transform

from plugrl_async._base.flags import check_above, flag_of
from plugrl_async._base.limits import check_fits
from plugrl_async.envs.family import Family, wrappers_of
from plugrl_async.vector.options import EngineOptions


@dataclass(kw_only=True)
class RunnerOptions:
    seed: int | None = None
    """Env i of process p starts from seed + p * num_envs + i."""
    replan_steps: int | None = None
    """Steps used of each action chunk. Default: all."""
    max_episode_steps: int | None = None
    """Overrides --env.max-episode-steps."""
    pass_proc_id: bool = False
    """Tell each env its process's id and the number of processes."""
    use_env_lock: bool = False
    """Build envs one process at a time."""
    start_method: Literal["spawn", "fork", "forkserver"] | None = None
    """How workers start. Default: on Linux a fork, and elsewhere a fresh interpreter."""


@dataclass_transform(kw_only_default=True)
class _Options:
    """Makes every subclass a dataclass, whose fields become command-line options."""

    def __init_subclass__(cls) -> None:
        own = {name: value for name, value in vars(cls).items() if isinstance(value, Field)}
        dataclass(cls, kw_only=True)
        for name, value in own.items():
            # `dataclass` removes such a field from the class. We put it back, because a user's
            # subclass may have its own @dataclass, which would otherwise lose the default.
            if value.default is MISSING:
                setattr(cls, name, value)


class EnvOptions(EngineOptions, _Options):
    """The engine's options as the command line has them, and which envs it runs."""

    env: Family
    runner: RunnerOptions = field(default_factory=RunnerOptions)
    num_envs: int = 1
    """Envs in each process."""
    handover: Literal["auto", "on", "off"] = "auto"  # type: ignore[assignment]
    """Let a spare thread pass a straggler. auto: when skipping, unless the env renders."""
    on_error: Literal["auto", "restart", "raise"] = "auto"  # type: ignore[assignment]
    """What an env's exception, crash or hang leads to. auto restarts it, but not in lockstep."""
    step_timeout: float = 30.0
    """Seconds before a step counts as hung."""
    reset_timeout: float = 120.0
    """Seconds before a reset counts as hung."""
    start_timeout: float = 600.0
    """Seconds before building one env counts as hung."""

    def check(self) -> None:
        """Raise `ConfigError` for options that cannot work. Runs once, before anything starts."""
        self.check_engine(flag_of)
        check_above(0, self, "", "num_envs")
        check_above(0, self.runner, "runner.", "replan_steps", "max_episode_steps")
        check_above(-1, self.runner, "runner.", "seed")
        check_above(0, self.env, "env.", "max_episode_steps")
        check_fits(self.num_envs)
        self.env.check()
        wrappers_of(self.env)
