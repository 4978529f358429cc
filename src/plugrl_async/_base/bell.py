"""A bell that any number of threads or processes can ring, to wake one that waits."""

import socket

from plugrl_async._base.processes import socket_pair


class Bell:
    def __init__(self) -> None:
        self.listener, self.ringer = socket_pair()  # the end to wait on, and the one for `ring`
        self.ringer.setblocking(False)

    def wait(self, seconds: float) -> None:
        """Returns at once if it has rung since the last wait."""
        if self.listener.gettimeout() != seconds:
            self.listener.settimeout(seconds)
        try:  # noqa: SIM105 (`suppress` would double the cost)
            self.listener.recv(4096)
        except (BlockingIOError, TimeoutError):
            pass

    def close(self) -> None:
        self.listener.close()
        self.ringer.close()


def ring(ringer: socket.socket) -> None:
    try:  # noqa: SIM105
        ringer.send(b"\0")
    except OSError:  # it is full of rings already, or nobody is left to hear
        pass
