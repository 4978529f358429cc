"""One WebSocket connection to a PlugRL server, and what each way of losing it means."""

import asyncio
import ssl
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gymnasium import Space
from loguru import logger
from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.protocol import State

from plugrl_async._base import network
from plugrl_async._base.connecting import Connect
from plugrl_async.client.options import ClientOptions
from plugrl_async.errors import ServerError
from plugrl_async.protocol import messages
from plugrl_async.protocol.games import GamePolicy
from plugrl_async.protocol.spaces import to_header

WARN_AFTER = 30.0


class Disconnected(Exception):
    """The connection is gone, and a new one may work."""


class ServerStopped(Exception):
    """The server's run is over."""


class Link:
    def __init__(self, socket: ClientConnection) -> None:
        self._socket = socket
        self._awaited: Callable[[], str] | None = None
        self._since = self._warn_after = 0.0

    @classmethod
    async def open(
        cls,
        url: str,
        options: ClientOptions,
        observation_space: Space[Any],
        action_space: Space[Any],
        game: GamePolicy | None,
        delays: Iterator[float],
        limit: float | None,
    ) -> "Link":
        """Keep trying, for `limit` seconds or for ever."""
        headers = [(messages.OBSERVATION_HEADER, x) for x in to_header(observation_space, True)]
        headers += [(messages.ACTION_SPACE_HEADER, x) for x in to_header(action_space)]
        headers.append((messages.FEATURES_HEADER, messages.RECEIPTS))
        headers += game.headers() if game else []
        if key := network.read_secret(network.API_KEY_VARIABLE):
            headers.append(("Authorization", f"Api-Key {key}"))
        shown = network.without_secrets(url)
        settings = network.connect_options(url, options.tls_ca, options.ping_timeout)
        began = time.monotonic()
        report_at = began
        while True:
            left = 30.0 if limit is None else max(0.1, began + limit - time.monotonic())
            try:
                socket = await Connect(
                    url, additional_headers=headers, open_timeout=left, **settings
                )
            except ssl.SSLCertVerificationError as error:
                raise ServerError(
                    f"{shown} has a certificate that is not trusted ({error.verify_message}). "
                    "Name its authority with --tls-ca."
                ) from None
            except (OSError, EOFError, WebSocketException) as error:
                if isinstance(error, InvalidStatus) and error.response.status_code in (401, 403):
                    raise ServerError(
                        f"{shown} refused us with HTTP {error.response.status_code}. Check the key "
                        f"in {network.API_KEY_VARIABLE}."
                    ) from None
                why, delay, now = str(error) or type(error).__name__, next(delays), time.monotonic()
                if isinstance(error, InvalidStatus) and error.response.status_code == 503:
                    why += ". It may have reached its --max-connections"
                if limit is not None and now >= began + limit:
                    raise ServerError(
                        f"No server answered at {shown} within {limit:g} s ({why}). Start it, "
                        "check --server-host and --server-port, or raise --connect-timeout."
                    ) from None
                if now >= report_at + 5:
                    report_at = now + 55
                    logger.info(f"Waiting for {shown}: {why}")
                await asyncio.sleep(delay if limit is None else min(delay, began + limit - now, 1))
            else:
                network.prepare_connection(socket.transport.get_extra_info("socket"))
                return cls(socket)

    def never_give_up(self) -> None:
        self._socket.ping_timeout = None

    def send_now(self, frames: Sequence[bytes]) -> bool:
        return network.send_now(self._socket, frames)

    async def send(self, frames: Sequence[bytes]) -> None:
        try:
            for frame in frames:
                await self._socket.send(frame)
        except ConnectionClosed as closed:
            await self.receive(lambda: "")  # a text frame may say why
            raise _meaning(closed) from None

    def warn_if_late(self) -> None:
        """Call this now and then."""
        waited = time.monotonic() - self._since
        if self._awaited is not None and waited >= self._warn_after:
            logger.warning(f"Waited {waited:.0f} s for {self._awaited()}")
            self._warn_after = waited + min(waited, 600)

    async def receive(self, awaited: Callable[[], str]) -> bytes:
        """The next message, however long it takes. `awaited` explains a long wait."""
        self._awaited, self._since, self._warn_after = awaited, time.monotonic(), WARN_AFTER
        try:
            frame = await self._socket.recv()
        except ConnectionClosed as closed:
            raise _meaning(closed) from None
        finally:
            self._awaited = None
        if isinstance(frame, str):
            raise ServerError(f"The server reported an error: {frame[:2000]!r}")
        return frame

    def check(self) -> None:
        if self._socket.state is State.CLOSED:
            raise _meaning(self._socket.protocol.close_exc)

    @property
    def latency(self) -> float:
        return self._socket.latency

    async def close(self) -> None:
        await network.close_or_abort(self._socket, self._socket.close())


def _meaning(closed: ConnectionClosed) -> Exception:
    close = closed.rcvd
    if close is None:
        return Disconnected(closed.sent.reason if closed.sent else "the connection dropped")
    if close.reason == messages.STOP:
        return ServerStopped()
    if close.reason == messages.PREEMPTED:
        return Disconnected("a signal has stopped it, and it may be started again")
    if close.code == 1009:
        return ServerError(
            f"A message was too large for the server ({close.reason!r}). Raise its limit, raise "
            "--pipeline, or use fewer envs."
        )
    if close.code == 1008:
        return ServerError(f"The server refused a message: {close.reason!r}")
    return Disconnected(f"the server closed it with code {close.code}, {close.reason!r}")
