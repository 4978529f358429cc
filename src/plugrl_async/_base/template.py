"""Fork many helpers from one fresh interpreter, the template. For Linux.

Forks have their code at the same addresses, so those that take turns on a core share what its
branch predictor has learned. Interpreters that were started apart each unlearn the others'.
"""

import os
import pickle
import select
import signal
import socket
import struct
import traceback
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, NoReturn

from plugrl_async._base import strays
from plugrl_async._base.processes import Helper, boot, socket_pair
from plugrl_async._base.surroundings import Surroundings

_NUMBER = struct.Struct("=i")  # a pid, or an exit code


class Template:
    def __init__(self, preload: str, surroundings: Surroundings) -> None:
        """`preload` is a `module:function` that imports what every fork needs."""
        self._requests, theirs = socket_pair()
        self._requests.settimeout(120)  # the first answer waits for the imports
        with_room = surroundings.plus({strays.FORK_VARIABLE: strays.new_mark()})
        self._helper = Helper(f"{__name__}:_serve", [theirs], [preload], surroundings=with_room)
        self._surroundings = surroundings

    def start(self, target: str, sockets: Sequence[socket.socket], arguments: Any) -> Helper:
        """As `Helper`, which it falls back on if the template has been killed."""
        (lifeline, theirs), mark = socket_pair(), strays.new_mark()
        try:
            with theirs:
                fds = [end.fileno() for end in (theirs, *sockets)]
                socket.send_fds(self._requests, [pickle.dumps((target, arguments, mark))], fds)
                (pid,) = _NUMBER.unpack(self._requests.recv(_NUMBER.size))
        except (OSError, struct.error):
            lifeline.close()
            self._requests.close()
            return Helper(target, sockets, arguments, surroundings=self._surroundings)
        self._requests.settimeout(5)
        for end in sockets:
            end.close()
        return _Fork(pid, lifeline, mark)

    def close(self) -> None:
        self._requests.close()
        self._helper.kill()


class _Fork(Helper):
    """It is not our child, so the template sends its exit code along its lifeline."""

    def __init__(self, pid: int, lifeline: socket.socket, mark: str) -> None:
        self._mark = mark
        self.pid, self._lifeline, self._code, self._process = pid, lifeline, None, None

    def exit_code(self, wait: float = 0.0) -> int | None:
        if self._code is None and self._lifeline.fileno() >= 0:
            self._lifeline.settimeout(wait)
            with suppress(OSError):
                told = self._lifeline.recv(_NUMBER.size)
                self._code = _NUMBER.unpack(told)[0] if told else -signal.SIGKILL
        return self._code


def _serve(requests: socket.socket, preload: str) -> None:
    module, name = preload.split(":")
    getattr(import_module(module), name)()
    woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(waker)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    poll, lifelines = select.poll(), dict[int, int]()
    for fd in (requests.fileno(), woken):
        poll.register(fd, select.POLLIN)
    while True:
        if woken in dict(poll.poll()):
            os.read(woken, 4096)
            for pid in list(lifelines):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    with suppress(OSError):
                        os.write(lifelines[pid], _NUMBER.pack(os.waitstatus_to_exitcode(status)))
                    os.close(lifelines.pop(pid))
            continue
        request, fds, *_ = socket.recv_fds(requests, 1 << 16, 8)
        if not request:
            return
        if not (pid := os.fork()):
            _become(request, fds, [requests.detach(), woken, waker, *lifelines.values()])
        lifelines[pid] = fds[0]
        for fd in fds[1:]:
            os.close(fd)
        requests.send(_NUMBER.pack(pid))


def _become(request: bytes, fds: list[int], not_ours: list[int]) -> NoReturn:
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for fd in not_ours:
            os.close(fd)
        target, arguments, mark = pickle.loads(request)
        strays.mark_fork(mark)
        boot(target, fds, arguments, None)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    os._exit(1)
