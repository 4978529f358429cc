"""The info keys that a learner has asked for, and a warning for those that never come."""

from collections.abc import Collection, Sequence
from typing import Any

from loguru import logger


def are_info_keys(keys: Any) -> bool:
    return not isinstance(keys, str) and all(isinstance(key, str) for key in keys)


class WantedInfos:
    """A key that has not come is no error, since some come only when an episode ends."""

    def __init__(self, keys: Sequence[str]) -> None:
        self.keys = list(keys)
        self.missing = set(keys)  # that have neither come nor been reported
        self._others: set[str] = set()

    def note(self, infos: Collection[Any]) -> None:
        if self.missing:
            self.missing.difference_update(infos)
            self._others.update(str(key) for key in infos if f"_{key}" in infos)

    def report(self, steps: int) -> None:
        others = sorted(self._others.difference(self.keys))[:20]
        for key in sorted(self.missing):
            logger.warning(
                f"info_keys has {key!r}, which no env has given in {steps:,} steps. Unless it is "
                "rare, check its spelling. It must hold numbers, text or arrays."
                + (f" The envs have given: {', '.join(others)}." if others else "")
            )
        self.missing.clear()
