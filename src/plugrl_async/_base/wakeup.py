"""Let any number of threads or processes wake one that waits, by a byte on a socket."""

import socket

from plugrl_async._base.processes import socket_pair


class WakeUp:
    def __init__(self) -> None:
        self.listener, self.waker = socket_pair()  # the end to wait on, and the one for `wake`
        self.waker.setblocking(False)

    def wait(self, seconds: float) -> None:
        """Returns at once if `wake` was called since the last wait."""
        if self.listener.gettimeout() != seconds:
            self.listener.settimeout(seconds)
        try:  # noqa: SIM105 (`suppress` would double the cost)
            self.listener.recv(4096)
        except (BlockingIOError, TimeoutError):
            pass

    def close(self) -> None:
        self.listener.close()
        self.waker.close()


def wake(waker: socket.socket) -> None:
    try:  # noqa: SIM105
        waker.send(b"\0")
    except OSError:  # it is full, so a wake-up is pending already, or nobody is left to wake
        pass
