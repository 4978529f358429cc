"""The engine's options, which its constructor, `make_vec`, env hosts and the command line share.

`--help` loads this module, so it imports nothing heavy.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, Literal

from plugrl_async.errors import ConfigError

Skip = float | Literal["auto"]


@dataclass(kw_only=True)
class EngineOptions:
    """The defaults are the library's. The command line changes some in `runner/options.py`."""

    skip: float | Literal["auto"] = 0.0
    """The share of envs, from 0 to 1, that a batch does not wait for. auto: the stragglers."""
    num_workers: int | None = None
    """Worker processes. Default: one per usable core, or one per env that cannot share."""
    max_lag: int | None = None
    """No env is skipped in more than this many batches in a row."""
    handover: bool | None = None
    """Let a spare thread pass a straggler. Default: when skipping, unless the env renders."""
    backend: Literal["process", "thread", "inline"] = "process"
    """thread suits native envs that release the GIL. inline runs them one by one, for debugging."""
    on_error: Literal["raise", "restart"] = "raise"
    """What an env's exception, crash or hang leads to."""
    max_restarts: int = 5
    """Failures in a row of one env before the run ends."""
    step_timeout: float | None = None
    """Seconds before a step counts as hung."""
    reset_timeout: float | None = None
    """Seconds before a reset counts as hung."""
    start_timeout: float | None = None
    """Seconds before building one env counts as hung."""
    recycle_episodes: int | None = None
    """Replace a worker after this many episodes, for simulators that leak."""
    recycle_memory_mb: float | None = None
    """Replace a worker whose resident memory exceeds this."""

    def check_engine(self, spell: Callable[[str], str] = str) -> None:
        """Raise `ConfigError` for values that cannot work. `spell` names an option for the user."""
        check_skip(self.skip, spell("skip"))
        check_choice(spell("backend"), self.backend, "process", "thread", "inline")
        check_counts(**{spell("num_workers"): self.num_workers})
        check_positive(**{spell(name): getattr(self, name) for name in (*TIMEOUTS, *_RECYCLING)})
        check_not_negative(**{spell(x): getattr(self, x) for x in ("max_lag", "max_restarts")})
        if any(getattr(self, name) for name in _RECYCLING) and self.backend != "process":
            raise ConfigError("Recycling replaces a process, so it needs backend='process'.")


OPTION_NAMES = tuple(option.name for option in fields(EngineOptions))
TIMEOUTS = ("step_timeout", "reset_timeout", "start_timeout")
_RECYCLING = ("recycle_episodes", "recycle_memory_mb")


def check_skip(skip: Any, name: str = "skip") -> None:
    is_number = isinstance(skip, Real)
    if (is_number and 0 <= float(skip) <= 1) or (isinstance(skip, str) and skip == "auto"):
        return
    hint = f" Did you mean {float(skip) / 100:g}?" if is_number and 1 < float(skip) <= 100 else ""
    shown = f"{float(skip):g}" if is_number else repr(skip)
    raise ConfigError(f"{name} is a share from 0 to 1, or auto, not {shown}.{hint}")


def check_not_negative(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not value >= 0:
            raise ConfigError(f"{name} must be 0 or more, not {value}.")


def check_choice(name: str, value: Any, *choices: Any) -> None:
    if value not in choices:
        raise ConfigError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not value > 0:
            raise ConfigError(f"{name} must be above 0, not {value}.")


def check_counts(**values: Any) -> None:
    for name, value in values.items():
        if value is not None and not (isinstance(value, Real) and not value % 1):
            raise ConfigError(f"{name} must be a whole number, not {value!r}.")
    check_positive(**values)
