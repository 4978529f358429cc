"""`select.poll`, or its few used methods on top of `select` where it is missing."""

import select
import socket
from collections.abc import Callable, Iterable, Sequence

from plugrl_async._base.system import tuned

Poll = Callable[[float], Sequence[tuple[int, int]]]


def poller(fds: Iterable[int]) -> Poll:
    """A function from milliseconds to the (descriptor, event) pairs that are readable."""
    watched = list(fds)
    if tuned():
        poll = select.poll()
        for fd in watched:
            poll.register(fd, select.POLLIN)
        return poll.poll
    return lambda ms: [(fd, 0) for fd in select.select(watched, [], [], ms / 1000)[0]]


def wait_writable(sock: socket.socket) -> None:
    if hasattr(select, "poll"):  # select() cannot take descriptors above 1023
        poll = select.poll()
        poll.register(sock, select.POLLOUT)
        poll.poll()
    else:
        select.select([], [sock], [])
