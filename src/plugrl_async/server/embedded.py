"""Run the policy server in a process of its own, on a free loopback port."""

import json
import pickle
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from loguru import logger

from plugrl_async._base import network, pickling
from plugrl_async._base.processes import Helper, explain_exit, socket_pair
from plugrl_async._base.system import keep_large_buffers, run_loop
from plugrl_async.errors import PlugRLAsyncError, ServerError
from plugrl_async.recording.files import plain
from plugrl_async.server.options import ServerOptions

Figures = dict[str, Any]  # `ServerStats.latest`
_MAX_RESTARTS = 5  # within a minute of one another


class _Figures:
    """The server answers each byte with a line. So nothing piles up while we are suspended."""

    def __init__(self) -> None:
        self.ours, self.theirs = socket_pair()
        self.ours.sendall(b"?")
        self.ours.setblocking(False)
        self._line = b""
        self._latest: Figures | None = None

    def latest(self) -> Figures | None:
        with suppress(OSError):
            self._line += self.ours.recv(1 << 16)
            if self._line.endswith(b"\n"):
                self._latest, self._line = json.loads(self._line), b""
                self.ours.send(b"?")
        return self._latest


class EmbeddedServer:
    """A server that is killed is started again, unless it has an agent or a hook.

    Those would start anew, without what they had learned, so that ends the run. So does a server
    that exits by itself.
    """

    def __init__(
        self,
        options: ServerOptions,
        policy: Callable[..., Any] | None = None,
        hook: Callable[..., None] | None = None,
        cores: int | None = None,
        run_dir: Path | None = None,
    ) -> None:
        self._payload = pickling.dumps((options, policy, hook, None, cores, run_dir))
        # We keep the port, so clients can queue on it before the server is up, or up again.
        self._listener = network.listen("127.0.0.1", 0)
        self.url = f"ws://127.0.0.1:{self._listener.getsockname()[1]}"
        self._lock = threading.Lock()
        self._learns = bool((options.agent and options.learn) or options.hook or hook)
        self._has_failed = False
        self._deaths: list[float] = []
        self._closed = False
        self._start()

    def _start(self) -> None:
        self._control, theirs = socket_pair()
        self._control.setblocking(False)
        self._figures = _Figures()
        sockets = [theirs, self._listener.dup(), self._figures.theirs]
        self._helper = Helper(f"{__name__}:_main", sockets, [self._payload])

    @property
    def pid(self) -> int:
        return self._helper.pid

    def check(self) -> Figures | None:
        """Call this now and then. Returns the server's figures, as of about the call before."""
        with self._lock:
            code = self._helper.exit_code()
            if self._closed or code is None:
                return self._figures.latest()
            now = time.monotonic()
            self._deaths = [at for at in self._deaths if now - at < 60] + [now]
            if code >= 0 or self._learns or len(self._deaths) > _MAX_RESTARTS:
                raise self._failure(code)
            logger.warning(f"The embedded server {explain_exit(code)}. Starting it again.")
            self._helper.kill()
            self._control.close()
            self._figures.ours.close()
            self._start()
            return None

    def _failure(self, code: int) -> ServerError:
        said, self._has_failed = b"", True
        with suppress(OSError):
            said = self._control.recv(1 << 16)
        why = said.decode(errors="replace") or f"It {explain_exit(code)}."
        return ServerError(f"The embedded server failed. {why}")

    def close(self) -> None:
        """Waits for a learner to take what is left and to save, and raises if that fails."""
        with self._lock, self._control, self._listener, self._figures.ours:
            self._closed = True
            try:
                with suppress(OSError):
                    self._control.shutdown(socket.SHUT_WR)
                code = self._helper.exit_code(10.0)
                while code is None and self._learns:
                    logger.info("Waiting for the learner to finish. Ctrl-C twice exits at once.")
                    code = self._helper.exit_code(60.0)
                if code and self._learns and not self._has_failed:
                    raise self._failure(code)
            finally:
                self._helper.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _main(
    control: socket.socket, listener: socket.socket, figures: socket.socket, payload: bytes
) -> None:
    import asyncio

    from plugrl_async._base.logs import log_to_stderr
    from plugrl_async.server.server import PolicyServer

    async def serve() -> None:
        options, *others = pickle.loads(payload)
        server, over = PolicyServer(options, *others), asyncio.Event()
        loop = asyncio.get_running_loop()

        def told_to_stop() -> None:
            loop.remove_reader(control.fileno())
            server.stop()
            over.set()

        def asked_for_figures() -> None:
            with suppress(OSError):
                if figures.recv(1):
                    return figures.sendall(json.dumps(plain(server.stats.latest)).encode() + b"\n")
            loop.remove_reader(figures.fileno())

        loop.add_reader(control.fileno(), told_to_stop)
        loop.add_reader(figures.fileno(), asked_for_figures)
        await server.serve(listener.dup(), logs=bool(options.agent))
        await server.turn_away(listener, over)  # a collector may have been late, or reconnecting

    log_to_stderr()
    keep_large_buffers()
    try:
        run_loop(serve())
    except Exception as error:
        if not (expected := isinstance(error, PlugRLAsyncError)):
            logger.exception("The embedded server raised.")
        with suppress(OSError):
            control.sendall((str(error) if expected else repr(error)).encode(errors="replace"))
        raise SystemExit(1) from None
