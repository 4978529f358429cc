"""Fork many helpers from one process, the template. For Linux.

The template is a fork of the program, or a fresh interpreter. It does nothing but fork, so a helper
that is started days later is just like the first. Forks share most of their memory, and have their
code at the same addresses, so those that take turns on a core share what it has learned of it.
"""

import gc
import os
import pickle
import select
import signal
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

from plugrl_async._base import orphans
from plugrl_async._base.forks import ignoring_threads, run_to_exit
from plugrl_async._base.processes import Helper, boot, socket_pair
from plugrl_async._base.surroundings import Surroundings
from plugrl_async.errors import ConfigError

_NUMBER = struct.Struct("=i")  # a pid, an exit code, or the negative errno of a fork that failed


_IMPORT = "import"  # in place of a target
_IMPORT_SECONDS = 120  # that an answer may take if it follows imports


class Template:
    def __init__(self, preload: str, surroundings: Surroundings, inherited: object = None) -> None:
        """`preload` is a `module:function` that prepares what every helper needs.

        With `inherited`, the template is a fork of this process. That object is the argument of
        `preload`, and the last one of each helper.
        """
        self._preload, self._surroundings, self._inherited = preload, surroundings, inherited
        self._processes: list[Helper] = []
        self._launch()

    def _launch(self) -> None:
        self._requests, theirs = socket_pair()
        self._requests.settimeout(_IMPORT_SECONDS)
        process = Helper(
            f"{__name__}:_serve",
            [theirs],
            [self._preload, self._inherited],
            context=None if self._inherited is None else "fork",
            surroundings=self._surroundings,
        )
        self._processes.append(process)

    def import_modules(self, names: list[str]) -> None:
        self._requests.settimeout(_IMPORT_SECONDS)
        with suppress(OSError):  # the next `start` replaces a template that has been killed
            _send(self._requests, (_IMPORT, names, None), [])

    def start(self, target: str, sockets: Sequence[socket.socket], arguments: Any) -> Helper:
        """As `Helper`."""
        try:
            try:
                return self._fork(target, sockets, arguments)
            except (OSError, struct.error):  # somebody has killed the template
                self._requests.close()
                self._launch()
                return self._fork(target, sockets, arguments)
        finally:
            for end in sockets:
                end.close()

    def _fork(self, target: str, sockets: Sequence[socket.socket], arguments: Any) -> Helper:
        (lifeline, theirs), mark = socket_pair(), orphans.new_mark()
        try:
            with theirs:
                fds = [end.fileno() for end in (theirs, *sockets)]
                _send(self._requests, (target, arguments, mark), fds)
            (pid,) = _NUMBER.unpack(self._requests.recv(_NUMBER.size))
            if pid < 0:
                raise ConfigError(
                    f"The system refuses another process: {os.strerror(-pid)}. Use fewer envs or "
                    "workers, or raise its limit on processes."
                )
        except BaseException:
            lifeline.close()
            raise
        self._requests.settimeout(5)
        return _Fork(pid, lifeline, mark)

    def close(self) -> None:
        self._requests.close()
        for process in self._processes:
            process.kill()


class _Fork(Helper):
    """It is not our child, so the template sends its exit code along its lifeline."""

    def __init__(self, pid: int, lifeline: socket.socket, mark: str) -> None:
        self._mark = mark
        self.pid, self._lifeline, self._code, self._process = pid, lifeline, None, None

    def exit_code(self, wait: float = 0.0) -> int | None:
        if self._code is None and self._lifeline.fileno() >= 0:
            if self._lifeline.gettimeout() != wait:  # setting it takes a system call
                self._lifeline.settimeout(wait)
            with suppress(OSError):
                told = self._lifeline.recv(_NUMBER.size)
                self._code = _NUMBER.unpack(told)[0] if told else -signal.SIGKILL
        return self._code


def _send(requests: socket.socket, request: Any, fds: list[int]) -> None:
    data = pickle.dumps(request)
    socket.send_fds(requests, [_NUMBER.pack(len(data))], fds)
    requests.sendall(data)


def _import(names: list[str]) -> None:
    for name in names:
        # If the import fails, a helper that needs the module will fail too, and report why.
        with suppress(Exception):
            import_module(name)
    gc.freeze()


def _serve(requests: socket.socket, preload: str, inherited: Any) -> None:
    module, name = preload.split(":")
    getattr(import_module(module), name)(inherited)
    gc.freeze()  # or each fork's collections would write to, and so copy, every shared page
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
        size, fds, *_ = socket.recv_fds(requests, _NUMBER.size, 8)
        if not size:
            return
        request = pickle.loads(requests.recv(_NUMBER.unpack(size)[0], socket.MSG_WAITALL))
        if request[0] == _IMPORT:
            _import(request[1])
            continue
        try:
            with ignoring_threads():
                pid = os.fork()
        except OSError as error:
            pid = -(error.errno or 1)
        if not pid:
            not_ours = [requests.detach(), woken, waker, *lifelines.values()]
            run_to_exit(partial(_become, request, fds, not_ours, inherited))
        if pid > 0:
            lifelines[pid] = fds.pop(0)
        for fd in fds:
            os.close(fd)
        requests.send(_NUMBER.pack(pid))


def _become(request: Any, fds: list[int], not_ours: list[int], inherited: Any) -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for fd in not_ours:
        os.close(fd)
    target, arguments, mark = request
    orphans.mark_fork(mark)
    boot(target, fds, [*arguments, inherited], None)
