"""Where log lines go."""

import logging
import sys
from collections.abc import Callable
from typing import Any

from loguru import logger

FORMAT = "{time:HH:mm:ss} {level: <7} {message}"


def progress_pause(age: float) -> float:
    """Seconds between the progress lines of a run that is `age` seconds old."""
    return min(60.0, max(5.0, age / 20))


def log_to_stderr(write: Callable[[str], Any] | None = None) -> None:
    logger.remove()
    sink = write or (lambda line: print(line, end="", file=sys.stderr, flush=True))
    logger.add(sink, format=FORMAT, level="INFO", backtrace=False, diagnose=False)
    # We report lost connections ourselves, without a traceback each.
    logging.getLogger("websockets").setLevel(logging.CRITICAL)
