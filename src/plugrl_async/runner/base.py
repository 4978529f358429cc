"""`Runner`: the class that our commands and users' own jobs subclass.

This module and its imports stay light, so that `--help` is instant.
"""

from collections.abc import Callable
from dataclasses import field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from plugrl_async._base.flags import check_above
from plugrl_async._base.loading import require
from plugrl_async.errors import ConfigError
from plugrl_async.recording.options import RecorderOptions
from plugrl_async.recording.run_folder import check_run_name
from plugrl_async.runner.options import EnvOptions
from plugrl_async.runner.options import RunnerOptions as RunnerOptions

if TYPE_CHECKING:
    from contextlib import ExitStack

    from loguru import Logger

    from plugrl_async._base.spaces import Batched
    from plugrl_async.runner.messages import Attempt, Check
    from plugrl_async.vector.engine import AsyncVectorEnvWithSkipping


class Runner(EnvOptions):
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
    """Processes, each with its own envs and connection. A large machine needs no more than 1."""
    launcher: Literal["auto", "local", "ray", "mpi", "slurm"] = "auto"
    """Where the processes run. auto: as the ranks of srun or mpirun, else on this machine."""
    ray_address: str | None = None
    """The Ray cluster to join. Default: RAY_ADDRESS, or a new local one."""
    exp_name: str | None = None
    """The run folder's name, which no other run may have. Default: a new one."""
    runs_dir: Path = Path("runs")
    """Where run folders go."""
    dataset: Path | None = None
    """Store the episodes in this folder, or append to the dataset in it."""
    dataset_format: Literal["minari", "shards"] | None = None
    """Default: the folder's own, or shards for a new one. minari has a folder for each episode."""
    dataset_infos: bool = False
    """Also store each step's info."""
    dataset_max_gb: float | None = None
    """End the run when the dataset has this size."""
    dataset_min_free_gb: float = 0.0
    """End the run when its disk has less than this left."""
    exact_episodes: bool = False
    """Store exactly --num-episodes whole episodes, of all processes together, and no others."""
    metrics_port: int | None = None
    """Serve Prometheus metrics on this port. 0 picks a free one."""
    metrics_host: str = "127.0.0.1"
    """The address on which metrics are served."""
    tensorboard: bool = False
    """Write TensorBoard events into the run folder."""
    json: bool = False
    """Print the summary on stdout as one line of JSON."""

    def check(self) -> None:
        """Raise `ConfigError` for options that cannot work. Extend it for your own fields."""
        check_above(0, self, "", "num_episodes", "num_steps", "duration", "num_procs")
        check_run_name(self.exp_name, self._resumes())
        self.recorder.check()
        self._check_dataset()
        if self.tensorboard:
            require("tensorboard", "tensorboardX")
        super().check()

    def _check_dataset(self) -> None:
        check_above(0, self, "", "dataset_max_gb")
        if not self.dataset_min_free_gb >= 0:
            raise ConfigError("--dataset-min-free-gb must be 0 or more.")
        if self.exact_episodes and self.num_episodes is None:
            raise ConfigError("--exact-episodes needs --num-episodes N.")
        if self.dataset is not None:
            require("dataset", "minari", "pyarrow")
            return
        for option in fields(Runner):
            is_ours = option.name.startswith(("dataset_", "exact_"))
            is_ours &= self.__dataclass_fields__[option.name] is option  # not a subclass's own
            if is_ours and getattr(self, option.name) != option.default:
                raise ConfigError(f"--{option.name.replace('_', '-')} needs --dataset DIR.")

    def run(self) -> object:
        """The job of one process. What it returns appears in the summary, under "results"."""
        raise NotImplementedError

    def act(self, observations: "Batched") -> "Batched":
        """A batch of actions for a batch of observations. Define it to get `--eval`."""
        raise ConfigError(f"--eval needs {type(self).__name__} to define act(observations).")

    def make_envs(self, **overrides: Any) -> "AsyncVectorEnvWithSkipping":
        """Make the engine that the options describe. It is counted, recorded and closed for you.

        Its `step` raises `KeyboardInterrupt` once the run is to stop, which ends `run` cleanly.

        Args:
            overrides: Arguments of `AsyncVectorEnvWithSkipping`, in place of the options' values.
        """
        return self._collector.make_envs(**overrides)

    def evaluate(
        self, policy: "Callable[[Batched], Batched] | None" = None, num_episodes: int | None = None
    ) -> dict[str, Any]:
        """Score a policy on fresh envs, with a fixed seed for each episode.

        Args:
            policy: From a batch of observations to a batch of actions. Default: `act`.
            num_episodes: Default: the option of that name.

        Returns:
            The table of scores, as in `evaluation.json`.

        Raises:
            ConfigError: The number of episodes is not given.
        """
        return self._collector.evaluate(policy or self.act, num_episodes or self.num_episodes)

    @property
    def seed(self) -> int | None:
        """The seed for this process's `reset`. Processes have disjoint ranges."""
        return self._collector.seed

    @property
    def rank(self) -> int:
        """This process's number in the run, from 0."""
        return self._collector.place.rank

    @property
    def world_size(self) -> int:
        """The number of processes in the run."""
        return self._collector.place.world

    @property
    def run_dir(self) -> Path:
        """The run folder."""
        return self._collector.place.folder

    @property
    def stopping(self) -> bool:
        """Whether a signal or a limit has asked the run to end."""
        return self._collector.should_stop()

    @property
    def log(self) -> "Logger":
        """A loguru logger that writes to stderr and the run's log."""
        from loguru import logger

        return logger

    # The launcher and the collector use the members below. Their underscores keep them apart
    # from the names in users' subclasses.

    if TYPE_CHECKING:

        @property
        def _collector(self) -> Any: ...

        @property
        def _attempt(self) -> Attempt: ...

    def _resumes(self) -> bool:
        return False

    def _has_fixed_seeds(self) -> bool:
        """If not, a run that adds to a dataset moves on to seeds that it has not had."""
        return False

    def _policy(self) -> dict[str, Any]:
        """What a dataset is told of it."""
        return {"name": type(self).__name__}

    def _main(self) -> Any:
        return self.run()

    def _services(self, stack: "ExitStack", folder: Path) -> "Check":
        """Start what this machine's processes share. Returns a health check to call often."""
        return lambda: None

    def _notes(self) -> list[str]:
        """What to say at the start and in the summary."""
        if self.dataset is None:
            return ["No episodes are being saved. --dataset DIR stores them."]
        return [f"Episodes are saved in {self.dataset}."]
