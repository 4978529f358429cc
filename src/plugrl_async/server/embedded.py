"""Run the policy server in a process of its own, on a free loopback port."""

import pickle
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from loguru import logger

from plugrl_async._base import network, pickling
from plugrl_async._base.processes import Helper, explain_exit, socket_pair
from plugrl_async._base.system import keep_large_buffers, run_loop
from plugrl_async.errors import PlugRLAsyncError, ServerError
from plugrl_async.server.options import ServerOptions

_MAX_RESTARTS = 5  # within a minute of one another


class EmbeddedServer:
    """A server that is killed is started again. One that fails by itself ends the run."""

    def __init__(
        self,
        options: ServerOptions,
        policy: Callable[..., Any] | None = None,
        hook: Callable[..., None] | None = None,
    ) -> None:
        self._payload = pickling.dumps((options, policy, hook))
        # We keep the port, so clients can queue on it before the server is up, or up again.
        self._listener = network.listen("127.0.0.1", 0)
        self.url = f"ws://127.0.0.1:{self._listener.getsockname()[1]}"
        self._lock = threading.Lock()
        self._deaths: list[float] = []
        self._closed = False
        self._start()

    def _start(self) -> None:
        self._control, theirs = socket_pair()
        self._control.setblocking(False)
        self._helper = Helper(f"{__name__}:_main", [theirs, self._listener.dup()], [self._payload])

    @property
    def pid(self) -> int:
        return self._helper.pid

    def check(self) -> None:
        """Call this now and then."""
        with self._lock:
            code = self._helper.exit_code()
            if self._closed or code in (None, 0):
                return
            said = b""
            with suppress(OSError):
                said = self._control.recv(1 << 16)
            now = time.monotonic()
            self._deaths = [at for at in self._deaths if now - at < 60] + [now]
            if code is not None and (code > 0 or len(self._deaths) > _MAX_RESTARTS):
                why = said.decode(errors="replace") or f"It {explain_exit(code)}."
                raise ServerError(f"The embedded server failed. {why}")
            logger.warning(f"The embedded server {explain_exit(code)}. Starting it again.")
            self._helper.kill()
            self._control.close()
            self._start()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._control.close()
            self._listener.close()
            self._helper.exit_code(10.0)  # its hook may still be saving
            self._helper.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _main(control: socket.socket, listener: socket.socket, payload: bytes) -> None:
    import asyncio

    from plugrl_async._base.logs import log_to_stderr
    from plugrl_async.server.server import PolicyServer

    async def serve() -> None:
        server = PolicyServer(*pickle.loads(payload))
        loop = asyncio.get_running_loop()

        def told_to_stop() -> None:
            loop.remove_reader(control.fileno())
            server.stop()

        loop.add_reader(control.fileno(), told_to_stop)
        await server.serve(listener)

    log_to_stderr()
    keep_large_buffers()
    try:
        run_loop(serve())
    except PlugRLAsyncError as error:
        with suppress(OSError):
            control.sendall(str(error).encode())
        raise SystemExit(1) from None
