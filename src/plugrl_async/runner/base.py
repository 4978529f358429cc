"""`Runner`: the class that our commands and users' own jobs subclass.

This module and its imports stay light, so that `--help` is instant.
"""

from collections.abc import Callable
from dataclasses import MISSING, Field, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, dataclass_transform

from plugrl_async.envs.family import Family
from plugrl_async.errors import ConfigError
from plugrl_async.loading import require
from plugrl_async.recording.options import RecorderOptions

if TYPE_CHECKING:
    from plugrl_async.runner.shard import Shard
    from plugrl_async.vector.engine import AsyncVectorEnvWithSkipping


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
    skip: float = 0.0
    """The share of envs, from 0 to 1, that a batch does not wait for."""
    num_workers: int | None = None
    """Worker processes. Default: this process's share of the usable cores."""
    max_lag: int | None = None
    """No env is skipped in more than this many batches in a row."""
    handover: Literal["auto", "on", "off"] = "auto"
    """Let a spare thread pass a straggler. auto: when skipping, unless the env renders."""
    backend: Literal["process", "thread"] = "process"
    """thread suits native envs that release the GIL."""
    on_error: Literal["restart", "raise"] = "restart"
    """What an env's exception, crash or hang leads to."""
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
        if not 0 <= self.skip <= 1:
            hint = f" Did you mean {self.skip / 100:g}?" if 1 < self.skip <= 100 else ""
            raise ConfigError(f"--skip is a share from 0 to 1, not {self.skip:g}.{hint}")
        timeouts = ("step_timeout", "reset_timeout", "start_timeout")
        check_above(0, self, "", "num_envs", "num_workers", *timeouts)
        check_above(0, self, "", "recycle_episodes", "recycle_memory_mb")
        check_above(-1, self, "", "max_lag", "max_restarts")
        check_above(0, self.runner, "runner.", "replan_steps", "max_episode_steps")
        check_above(-1, self.runner, "runner.", "seed")
        check_above(0, self.env, "env.", "max_episode_steps")
        self.env.check()


class Runner(EngineOptions):
    """Add typed fields and a `run` method, and start it with `plugrl-async run FILE`."""

    family: ClassVar[str | None] = None
    """The family to use when the command line names none."""

    recorder: RecorderOptions = field(default_factory=RecorderOptions)
    num_episodes: int | None = None
    """Stop each process after this many episodes. In evaluation: the episodes of all together."""
    num_steps: int | None = None
    """Stop each process after this many env steps."""
    duration: float | None = None
    """Stop after this many seconds from the first step."""
    num_procs: int = 1
    """Processes, each with its own engine and connection."""
    launcher: Literal["auto", "local", "ray", "mpi"] = "auto"
    """Where the processes run. auto: MPI under mpirun, else this machine."""
    ray_address: str | None = None
    """The Ray cluster to join. Default: RAY_ADDRESS, or a new local one."""
    exp_name: str | None = None
    """The run folder's name. Default: family, envs, time and a random suffix."""
    runs_dir: Path = Path("runs")
    """Where run folders go."""
    dataset: Path | None = None
    """Store the episodes in this folder as a Minari dataset, or append to it."""
    metrics_port: int | None = None
    """Serve Prometheus metrics on this port. 0 picks a free one."""
    metrics_host: str = "127.0.0.1"
    tensorboard: bool = False
    """Write TensorBoard events into the run folder."""
    json: bool = False
    """Print the summary on stdout as one line of JSON."""

    def check(self) -> None:
        check_above(0, self, "", "num_episodes", "num_steps", "duration", "num_procs")
        name = self.exp_name
        if name is not None and (name in ("", ".", "..") or any(c in name for c in "/\\\0")):
            raise ConfigError(
                f"--exp-name {name!r} must be a folder's name. Use --runs-dir for a path."
            )
        self.recorder.check()
        if self.dataset is not None:
            require("dataset", "minari", "pyarrow")
        if self.tensorboard:
            require("tensorboard", "tensorboardX")
        super().check()

    def run(self) -> Any:
        """The job of one process. What it returns appears in the summary, under "results"."""
        raise NotImplementedError

    def act(self, observations: Any) -> Any:
        """A batch of actions for a batch of observations. Define it to get `--eval`."""
        raise ConfigError(f"--eval needs {type(self).__name__} to define act(observations).")

    def make_envs(self, **overrides: Any) -> "AsyncVectorEnvWithSkipping":
        """The engine that the options describe, counted, recorded and closed for you.

        Its `step` raises `KeyboardInterrupt` once the run is to stop. `overrides` are engine
        arguments.
        """
        return self._shard.make_envs(**overrides)

    def evaluate(
        self, policy: Callable[[Any], Any] | None = None, num_episodes: int | None = None
    ) -> dict[str, Any]:
        """Score `policy` (default: `act`) on fresh envs with quotas and fixed seeds."""
        from plugrl_async.runner.evaluation import evaluate_locally

        return evaluate_locally(self._shard, policy or self.act, num_episodes or self.num_episodes)

    @property
    def seed(self) -> int | None:
        """The seed for this process's `reset`. Processes have disjoint ranges."""
        return self._shard.seed

    @property
    def rank(self) -> int:
        return self._shard.place.rank

    @property
    def world_size(self) -> int:
        return self._shard.place.world

    @property
    def run_dir(self) -> Path:
        return self._shard.place.folder

    @property
    def stopping(self) -> bool:
        """Whether a signal or a limit has asked the run to end."""
        return self._shard.should_stop()

    @property
    def log(self) -> Any:
        """A loguru logger that writes to stderr and the run's log."""
        from loguru import logger

        return logger

    if TYPE_CHECKING:

        @property
        def _shard(self) -> Shard: ...

    def _main(self) -> Any:
        return self.run()

    def _services(self, stack: Any) -> Callable[[], None]:
        """Start what this machine's processes share. Returns a health check to call often."""
        return lambda: None

    def _notes(self) -> list[str]:
        """What to say at the start and in the summary."""
        if self.dataset is None:
            return ["No episodes are being saved. --dataset DIR stores them."]
        return [f"Episodes are saved in {self.dataset}."]


def check_above(floor: int, options: Any, prefix: str, *names: str) -> None:
    for name in names:
        value = getattr(options, name)
        if value is not None and not value > floor:
            bound = "above 0" if floor == 0 else "0 or more"
            raise ConfigError(f"--{prefix}{name.replace('_', '-')} must be {bound}, not {value}.")
