"""Check options, and name them by their flags."""

from typing import Any

from plugrl_async.errors import ConfigError


def check_above(floor: int, options: Any, prefix: str, *names: str) -> None:
    for name in names:
        value = getattr(options, name)
        if value is not None and not value > floor:
            bound = "above 0" if floor == 0 else "0 or more"
            raise ConfigError(f"--{prefix}{name.replace('_', '-')} must be {bound}, not {value}.")
