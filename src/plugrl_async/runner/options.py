"""The options that every command with envs takes. Its imports stay light, for `--help`."""

from dataclasses import MISSING, Field, dataclass, field
from typing import Literal, dataclass_transform

from plugrl_async._base.flags import check_above
from plugrl_async._base.limits import check_fits
from plugrl_async.envs.family import Family, wrappers_of
from plugrl_async.errors import ConfigError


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
    """How workers start. Default: a fresh interpreter."""


@dataclass_transform(kw_only_default=True)
class _Options:
    """Makes every subclass a dataclass, whose fields become command-line options."""

    def __init_subclass__(cls) -> None:
        own = {name: value for name, value in vars(cls).items() if isinstance(value, Field)}
        dataclass(cls, kw_only=True)
        for name, value in own.items():
            if value.default is MISSING:  # put back, for a subclass that says @dataclass itself
                setattr(cls, name, value)


class EngineOptions(_Options):
    env: Family
    runner: RunnerOptions = field(default_factory=RunnerOptions)
    num_envs: int = 1
    """Envs in each process."""
    skip: float | Literal["auto"] = 0.0
    """The share of envs, from 0 to 1, that a batch does not wait for. auto: the stragglers."""
    num_workers: int | None = None
    """Worker processes. Default: this process's share of the usable cores."""
    max_lag: int | None = None
    """No env is skipped in more than this many batches in a row."""
    handover: Literal["auto", "on", "off"] = "auto"
    """Let a spare thread pass a straggler. auto: when skipping, unless the env renders."""
    backend: Literal["process", "thread", "inline"] = "process"
    """thread suits native envs that release the GIL. inline runs them one by one, for debugging."""
    on_error: Literal["auto", "restart", "raise"] = "auto"
    """What an env's exception, crash or hang leads to. auto restarts it, but not in lockstep."""
    max_restarts: int = 5
    """Failures in a row of one env before the run ends."""
    step_timeout: float = 30.0
    """Seconds before a step counts as hung."""
    reset_timeout: float = 120.0
    """Seconds before a reset counts as hung."""
    start_timeout: float = 600.0
    """Seconds before building one env counts as hung."""
    recycle_episodes: int | None = None
    """Replace a worker after this many episodes, for simulators that leak."""
    recycle_memory_mb: float | None = None
    """Replace a worker whose resident memory exceeds this."""

    def check(self) -> None:
        """Raise `ConfigError` for options that cannot work. Runs once, before anything starts."""
        if self.skip != "auto" and not 0 <= self.skip <= 1:
            hint = f" Did you mean {self.skip / 100:g}?" if 1 < self.skip <= 100 else ""
            raise ConfigError(f"--skip is a share from 0 to 1, or auto, not {self.skip:g}.{hint}")
        timeouts = ("step_timeout", "reset_timeout", "start_timeout")
        check_above(0, self, "", "num_envs", "num_workers", *timeouts)
        check_above(0, self, "", "recycle_episodes", "recycle_memory_mb")
        check_above(-1, self, "", "max_lag", "max_restarts")
        check_above(0, self.runner, "runner.", "replan_steps", "max_episode_steps")
        check_above(-1, self.runner, "runner.", "seed")
        check_above(0, self.env, "env.", "max_episode_steps")
        check_fits(self.num_envs)
        self.env.check()
        wrappers_of(self.env)
