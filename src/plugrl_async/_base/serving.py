"""What both of our WebSocket servers do for their own protection.

They ask for a secret, cap their connections, and never wait without limit for a peer that has
stopped reading.
"""

import asyncio
import hmac
import math
import socket
import ssl
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from loguru import logger
from websockets.asyncio.server import ServerConnection, serve
from websockets.frames import Opcode

from plugrl_async._base import network
from plugrl_async._base.signals import stopping_a_server
from plugrl_async._base.system import run_loop

_MIN_HANDSHAKES = 128  # that may be under way at once
_TRY_LATER = 1013
_MOST_UNREAD_PONGS, _MOST_FRAGMENTS = 1000, 100_000


@dataclass(frozen=True)
class Access:
    authorization: str | None  # the header that a client must send
    max_connections: int
    max_message_mb: float
    ping_timeout: float  # also how long a peer may leave what we send unread
    tls: ssl.SSLContext | None


class _Peer(ServerConnection):
    _watch: asyncio.TimerHandle | None = None
    _unread_pongs = _fragments = 0

    def process_event(self, event: Any) -> None:
        """The limits on a message's size cover neither of these, and each takes memory."""
        opcode = getattr(event, "opcode", None)
        if opcode is Opcode.PING:
            self._unread_pongs = self._unread_pongs + 1 if self.paused else 0
        elif opcode is Opcode.CONT:
            self._fragments = 0 if event.fin else self._fragments + 1
        if self._unread_pongs > _MOST_UNREAD_PONGS or self._fragments > _MOST_FRAGMENTS:
            self.transport.abort()
        super().process_event(event)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_progress(math.inf)

    def resume_writing(self) -> None:
        self._stop_watching()
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_watching()
        super().connection_lost(exc)

    def _check_progress(self, before: float) -> None:
        """A ping cannot find such a peer out, as it waits behind what is unsent."""
        if (unsent := self.transport.get_write_buffer_size()) >= before:
            self.transport.abort()
        else:
            self._watch = self.loop.call_later(self.ping_timeout or 0, self._check_progress, unsent)

    def _stop_watching(self) -> None:
        if self._watch is not None:
            self._watch.cancel()

    async def close(self, code: int = 1000, reason: str = "") -> None:
        await network.close_or_abort(self, super().close(code, reason))


@asynccontextmanager
async def serving(
    handler: Callable[[ServerConnection], Awaitable[None]], sock: socket.socket, access: Access
) -> AsyncIterator[set[ServerConnection]]:
    """Gives the connections that `handler` has."""
    admitted: set[ServerConnection] = set()
    arriving: dict[ServerConnection, None] = {}  # the oldest first
    full = f"This server takes at most {access.max_connections} connections."

    class Arrival(_Peer):
        def connection_made(self, transport: asyncio.BaseTransport) -> None:
            super().connection_made(transport)
            network.prepare_connection(transport.get_extra_info("socket"))
            if len(arriving) >= max(_MIN_HANDSHAKES, access.max_connections):
                arriving.pop(oldest := next(iter(arriving)))  # so that silent ones keep no one out
                oldest.transport.abort()
            arriving[self] = None

        def connection_lost(self, exc: Exception | None) -> None:
            arriving.pop(self, None)
            super().connection_lost(exc)

    def admit(client: ServerConnection, request: Any) -> Any:
        offered = "".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if access.authorization and not hmac.compare_digest(offered, access.authorization.encode()):
            return client.respond(401, "A valid key or token is needed.\n")
        return client.respond(503, f"{full}\n") if len(admitted) >= access.max_connections else None

    async def handle(client: ServerConnection) -> None:
        arriving.pop(client, None)
        if len(admitted) >= access.max_connections:  # others were admitted at the same moment
            await client.close(_TRY_LATER, full)
            return
        admitted.add(client)
        try:
            await handler(client)
        finally:
            admitted.discard(client)

    async with serve(
        handle,
        sock=sock,
        backlog=1024,
        ssl=access.tls,
        create_connection=Arrival,
        origins=[None],  # no web page may drive it: browsers always send an origin
        process_request=admit,
        compression=None,
        max_size=int(access.max_message_mb * 2**20),
        max_queue=4,
        ping_interval=min(20.0, access.ping_timeout),
        ping_timeout=access.ping_timeout,
        close_timeout=2.0,
    ):
        try:
            yield admitted
        finally:
            for client in list(arriving):
                client.transport.abort()


def run_server(
    server: Coroutine[Any, Any, None],
    end: Callable[[int | None], None],
    stop: threading.Event | None = None,
) -> None:
    """Run a server to its end. A signal, or the event `stop`, calls `end` in its loop.

    That gets the signal's number, if there was one.
    """
    signalled: list[int] = []

    async def watch() -> None:
        while not (signalled or (stop and stop.is_set())):
            await asyncio.sleep(0.1)
        if signalled:
            logger.info("Stopping. Ctrl-C again exits at once.")
        end(signalled[0] if signalled else None)

    async def main() -> None:
        watcher = asyncio.create_task(watch())
        try:
            await server
        finally:
            watcher.cancel()

    with stopping_a_server(signalled):
        run_loop(main())
