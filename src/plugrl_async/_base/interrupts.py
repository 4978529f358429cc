"""Keep Ctrl-C from leaving a change half made."""

from collections.abc import Callable
from typing import Any


def uninterrupted(change: Callable[..., Any], *arguments: Any) -> None:
    """Run `change` to its end, even if a signal handler raises in it, and only then raise.

    `change` must be safe to repeat. Blocking the signals instead would cost system calls, and
    would not stop a handler whose signal went to another thread.
    """
    try:
        change(*arguments)
    except BaseException:
        change(*arguments)
        raise
