"""A timer that one thread keeps pushing back while another sleeps on it."""

import ctypes
import os
import struct
import threading
import time
import weakref

from plugrl_async._base.system import tuned


class ConditionAlarm:
    """Portable. The sleeper wakes at each old deadline to read the new one."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._deadline: float | None = None

    def arm(self, seconds: float) -> None:
        with self._changed:
            old, self._deadline = self._deadline, time.monotonic() + seconds
            if old is None or self._deadline < old:
                self._changed.notify()

    def wait(self) -> None:
        with self._changed:
            while self._deadline is None or self._deadline > time.monotonic():
                self._changed.wait(self._deadline and self._deadline - time.monotonic())
            self._deadline = None


class KernelAlarm:
    """A Linux timerfd. The sleeper never competes for the GIL unless the time really runs out."""

    _SPEC = struct.Struct("llll")

    def __init__(self) -> None:
        libc = ctypes.PyDLL(None, use_errno=True)  # PyDLL: arming keeps the GIL
        self._set = libc.timerfd_settime
        self._fd = libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC)
        if self._fd < 0:
            raise OSError(ctypes.get_errno(), "timerfd_create failed")
        weakref.finalize(self, os.close, self._fd)  # not sooner: a straggler may yet arm it

    def arm(self, seconds: float) -> None:
        whole, nanos = divmod(int(seconds * 1e9) + 1, 1_000_000_000)
        self._set(self._fd, 0, self._SPEC.pack(0, 0, whole, nanos), None)

    def wait(self) -> None:
        os.read(self._fd, 8)


def make_alarm() -> KernelAlarm | ConditionAlarm:
    return KernelAlarm() if tuned() else ConditionAlarm()
