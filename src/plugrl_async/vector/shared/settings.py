"""The settings of a run, which the parent tells every worker, and what it hears of each env."""

from dataclasses import dataclass, field
from typing import Any

from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector import AutoresetMode

from plugrl_async.vector.options import EngineOptions


@dataclass(frozen=True)
class Settings:
    options: EngineOptions  # the user's
    mode: AutoresetMode
    build_seed: int | None  # of the global generators, as each env is first built
    cores: int  # that the engine may use
    max_concurrency: int | None  # of envs that run at once
    same_spaces: bool  # False lets the bounds of the observation spaces differ
    forked: bool = False  # from the parent, with all that it has set up
    broken_by_fork: dict[str, str] = field(default_factory=dict)  # libraries, by their packages

    @property
    def own_process(self) -> bool:
        """Whether workers are processes."""
        return self.options.backend == "process"

    @property
    def inline(self) -> bool:
        """Whether the only worker runs in the parent's thread."""
        return self.options.backend == "inline"

    @property
    def by_default(self) -> bool:
        """Whether the user has left the number of worker processes to us."""
        return self.own_process and self.options.num_workers is None

    @property
    def skips(self) -> bool:
        return self.options.skip != 0

    @property
    def share(self) -> float:
        """The share of envs that every call skips. With "auto" that is none."""
        return 0.0 if isinstance(self.options.skip, str) else self.options.skip

    @property
    def restarts(self) -> int | None:
        """How often in a row an env may fail. None: a fault raises."""
        return self.options.max_restarts if self.options.on_error == "restart" else None


@dataclass
class Description:
    spaces: tuple[Any, Any]  # one env's observation and action space
    block: tuple[int, AutoresetMode] | None  # a batched env's size and autoreset mode
    metadata: dict[str, Any]
    render_mode: str | None
    doubt: str | None = None  # why it should not share its process
    imports: list[str] = field(default_factory=list)  # with a doubt: what further workers need

    def misfit(self, spaces: tuple[Any, Any], same: bool) -> str | None:
        """Why this env cannot use rows that were laid out for env 0's `spaces`."""
        (obs, action), (first_obs, first_action) = self.spaces, spaces
        if action != first_action:
            return (
                f"has the action space {action}, but env 0 began with {first_action}. All envs "
                "need the same one."
            )
        if obs != first_obs and (same or not is_space_dtype_shape_equiv(obs, first_obs)):
            return (
                f"has the observation space {obs}, but env 0 began with {first_obs}. If only the "
                "bounds differ, pass observation_mode='different'."
            )
        return None
