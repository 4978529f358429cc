"""Start helper processes that cannot outlive their parent.

Each helper leads a process group, so Ctrl-C reaches only the parent, and whatever the helper starts
ends with it. A lifeline socket, which only the parent holds open, ends the group when it closes.
This module imports little, because a helper runs it before its thread limits are set.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any

from plugrl_async._base import orphans
from plugrl_async._base.forks import ForkedProcess
from plugrl_async._base.streams import forgive_streams
from plugrl_async._base.surroundings import Surroundings, hidden_from_children, interpreter_flags
from plugrl_async._base.system import tuned

_BOOT = """import pickle, sys
sys.path[:], sys.argv[:] = pickle.load(sys.stdin.buffer)
from plugrl_async._base.processes import boot
boot(*pickle.load(sys.stdin.buffer))"""

_STOP_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
STOP_SIGNALS = [getattr(signal, name) for name in _STOP_NAMES if hasattr(signal, name)]
"""With which shells and schedulers ask a job to end."""
_KILL = getattr(signal, "SIGKILL", signal.SIGTERM)
_parent_ends: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_parent_ends() -> None:
    for sock in list(_parent_ends):
        sock.close()


if hasattr(os, "register_at_fork"):  # a forked child must not keep our helpers alive
    os.register_at_fork(after_in_child=_close_parent_ends)


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """The parent's end, and the helper's."""
    ours, theirs = socket.socketpair()
    for sock in (ours, theirs):
        sock.settimeout(None)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
    _parent_ends.add(ours)
    return ours, theirs


class Helper:
    """Runs `module:function(*sockets, *arguments)` in another process."""

    def __init__(
        self,
        target: str,
        sockets: Sequence[socket.socket],
        arguments: Sequence[Any] = (),
        *,
        context: str | None = None,
        temp_file: str | None = None,
        surroundings: Surroundings | None = None,
    ) -> None:
        """Takes `sockets` over. `temp_file` is a file to delete if the parent is killed.

        Without a `context` it is a fresh interpreter. Unlike spawn, that neither runs `__main__`
        again nor leaves a resource tracker behind.
        """
        self._mark = orphans.new_mark()
        surroundings = (surroundings or Surroundings.now()).plus(orphans.variable_of(self._mark))
        self._lifeline, theirs = socket_pair()
        ends = [theirs, *sockets]
        self._popen: subprocess.Popen[bytes] | None = None
        self._process: Any = None
        try:
            if context is None and os.name == "posix":
                fds = [end.fileno() for end in ends]
                with _signals_held():
                    self._popen = subprocess.Popen(
                        [sys.executable, *interpreter_flags(), "-P", "-c", _BOOT],
                        cwd=surroundings.existing_folder(),
                        env=surroundings.variables,
                        stdin=subprocess.PIPE,
                        stdout=2,  # stdout is for the parent's own results
                        pass_fds=fds,
                        process_group=0,
                    )
                assert self._popen.stdin is not None
                with suppress(BrokenPipeError), self._popen.stdin as pipe:
                    pickle.dump((sys.path, sys.argv), pipe)
                    pickle.dump((target, fds, arguments, temp_file), pipe)
            elif context == "fork":
                work = partial(_boot_in, surroundings, target, ends, arguments, temp_file)
                with _signals_held():
                    self._process = ForkedProcess(work)
            else:
                import multiprocess

                self._process = multiprocess.get_context(context or "spawn").Process(
                    target=_boot_in, args=(surroundings, target, ends, arguments, temp_file)
                )
                with hidden_from_children():
                    self._process.start()
                # At exit, `multiprocess` joins its children. It would wait for this one for ever,
                # because we tell it to stop only later.
                multiprocess.process._children.discard(self._process)
        finally:
            for end in ends:
                end.close()
        self.pid: int = (self._popen or self._process).pid
        self._code: int | None = None

    def exit_code(self, wait: float = 0.0) -> int | None:
        """None while it runs; negative for a signal."""
        if self._code is None and self._popen is not None:
            with suppress(subprocess.TimeoutExpired):
                self._code = self._popen.wait(wait) if wait else self._popen.poll()
        elif self._code is None and self._process is not None:
            self._process.join(wait)
            self._code = self._process.exitcode
        return self._code

    def signal(self, number: int) -> None:
        if self.exit_code() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def descendants(self) -> list[Any]:
        import psutil

        with suppress(psutil.Error):
            if self.exit_code() is None:
                return psutil.Process(self.pid).children(recursive=True)
        return []

    def begin_kill(self, known: Sequence[Any] = ()) -> None:
        """Signal it, its group, and descendants that have left the group. Does not wait."""
        for process in (*known, *self.descendants()):
            with suppress(Exception):
                process.kill()
        with suppress(OSError, AttributeError):
            os.killpg(self.pid, signal.SIGKILL)
        self.signal(_KILL)

    def kill(self, known: Sequence[Any] = (), wait: float = 5.0) -> None:
        """`known` are its descendants, as they were before it exited."""
        if self._lifeline.fileno() < 0:
            return
        died = self.exit_code() not in (None, 0)
        self.begin_kill(known)
        if died:
            orphans.kill_marked(self._mark)
        if self.exit_code(wait) is not None and self._process is not None:
            self._process.close()
        self._lifeline.close()


@contextmanager
def _signals_held() -> Iterator[None]:
    """A helper that starts in here gets them only once it knows what to do with them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def explain_exit(code: int | None) -> str:
    if code is None:
        return "closed its connection"
    if code >= 0:
        return f"exited with status {code}"
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name}"
    return f"was killed by signal {-code}"


def _boot_in(surroundings: Surroundings, *arguments: Any) -> None:
    surroundings.enter()
    boot(*arguments)


def boot(target: str, ends: Sequence[Any], arguments: Sequence[Any], temp_file: str | None) -> None:
    lifeline, *sockets = (socket.socket(fileno=e) if isinstance(e, int) else e for e in ends)
    for sock in (lifeline, *sockets):
        sock.set_inheritable(False)
    with suppress(OSError, AttributeError):
        os.setpgid(0, 0)
    forgive_streams()
    signal.set_wakeup_fd(-1)
    _leave_signals_to_parent()
    _die_with_parent(lifeline, temp_file)
    module, name = target.split(":")
    function: Callable[..., None] = getattr(import_module(module), name)
    function(*sockets, *arguments)


def _leave_signals_to_parent() -> None:
    """A scheduler signals every process of a job, but only the parent knows how to stop it."""
    me = os.getpid()

    def ignore(number: int, _: Any) -> None:
        if os.getpid() != me:  # a process that an env forked behaves as usual
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)

    for number in STOP_SIGNALS:
        signal.signal(number, ignore)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _die_with_parent(lifeline: socket.socket, temp_file: str | None) -> None:
    if tuned():
        import fcntl

        # The kernel sends the signal, so this works while native code holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
        with suppress(BlockingIOError):
            lifeline.recv(1)
            # The parent had gone before we asked for the signal, so none will come.
            os._exit(1)
        return

    def watch() -> None:
        with suppress(OSError):
            lifeline.recv(1)
        if temp_file is not None:
            with suppress(OSError):
                os.unlink(temp_file)
        with suppress(OSError, AttributeError):
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
