"""How a launcher and a server answer signals, and how a change is kept safe from Ctrl-C."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from plugrl_async._base.processes import STOP_SIGNALS

_ECHO = 0.05  # seconds in which `timeout` sends the same signal to the process and to its group


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def stopping_on_signals(
    say: Callable[[str], None], *events: threading.Event
) -> AbstractContextManager[None]:
    """The first signal sets the events. Then a Ctrl-C exits at once."""
    told = False

    def handle(number: int, _: Any) -> None:
        nonlocal told
        if told and number == signal.SIGINT:
            os._exit(130)  # every helper ends when its lifeline closes
        if not events[-1].is_set():
            for event in events:
                event.set()
            time.sleep(_ECHO)
            told = True
            say("\nStopping. Ctrl-C again exits at once.\n")

    hang_up = getattr(signal, "SIGHUP", None)
    under_nohup = hang_up is not None and signal.getsignal(hang_up) is signal.SIG_IGN
    return handling([n for n in STOP_SIGNALS if not (n == hang_up and under_nohup)], handle)


def stopping_a_server(signalled: list[int]) -> AbstractContextManager[None]:
    """For a call in the user's program, whose own handlers of the rarer signals stay.

    The first signal is put into `signalled`. Then a Ctrl-C raises `KeyboardInterrupt`.
    """

    def handle(number: int, _: Any) -> None:
        if not signalled:
            signalled.append(number)
            first.append(time.monotonic())
        elif number == signal.SIGINT and not (first and time.monotonic() < first[0] + _ECHO):
            raise KeyboardInterrupt

    if threading.current_thread() is not threading.main_thread():
        return nullcontext()
    first: list[float] = []
    unclaimed = [number for number in STOP_SIGNALS if signal.getsignal(number) is signal.SIG_DFL]
    return handling({signal.SIGINT, signal.SIGTERM, *unclaimed}, handle)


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
