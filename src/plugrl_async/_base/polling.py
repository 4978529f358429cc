"""Wait for descriptors with the cheapest call that the system has."""

import select
import socket
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from plugrl_async._base.system import tuned

Poll = Callable[[float], Sequence[tuple[int, int]]]


def poller(fds: Iterable[int]) -> Poll:
    """A function from milliseconds to the (descriptor, event) pairs that are readable."""
    watched = list(fds)
    if not tuned():
        return lambda ms: [(fd, 0) for fd in select.select(watched, [], [], ms / 1000)[0]]
    # epoll's cost does not grow with the descriptors, but it takes one of its own.
    poll: Any = select.epoll() if len(watched) > 4 else select.poll()
    for fd in watched:
        poll.register(fd, select.POLLIN)
    return (lambda ms: poll.poll(ms / 1000, 8)) if len(watched) > 4 else poll.poll


def wait_writable(sock: socket.socket) -> None:
    if hasattr(select, "poll"):  # select() cannot take descriptors above 1023
        poll = select.poll()
        poll.register(sock, select.POLLOUT)
        poll.poll()
    else:
        select.select([], [sock], [])
