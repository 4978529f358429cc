"""What every socket of ours has in common: addresses, TLS, keepalive and backoff."""

import ipaddress
import os
import random
import re
import socket
import ssl
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plugrl_async._base.forks import keep_from_forks
from plugrl_async.errors import ConfigError

if TYPE_CHECKING:
    from websockets.asyncio.connection import Connection

API_KEY_VARIABLE = "PLUGRL_API_KEY"
_SMALL = 1 << 16  # bytes
_OPEN = 1  # `websockets.State.OPEN`, without the import, which would slow `--help`


def read_secret(variable: str, given: str | None = None) -> str | None:
    """A key or token, from the environment unless it is given. No error shows it."""
    if not (secret := given or os.environ.get(variable)):
        return None
    if not ((secret := secret.strip()) and secret.isascii() and secret.isprintable()):
        name = "The token" if given else variable
        raise ConfigError(f"{name} must be one line of ASCII, and not blank.")
    return secret


def without_secrets(url: str) -> str:
    return re.sub(r"(?s)(?<=//).*@|\?.*", "", url)


def host_to_bind(host: str) -> str:
    """The system would take a blank one for every interface."""
    if not (host := host.strip().removeprefix("[").removesuffix("]").strip()):
        raise ConfigError("The host to listen on is blank. Use 127.0.0.1, or 0.0.0.0 for all.")
    return host


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        with suppress(OSError, UnicodeError, TypeError):
            return is_loopback(socket.gethostbyname(host))
        return False


def url_for(host: str, port: int | None) -> str:
    """`host` may be a whole ws:// or wss:// URL. `port` is used if it has none."""
    from urllib.parse import urlsplit

    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host.strip(), host.strip())
    if "://" not in host:
        host = f"ws://[{host}]" if host.count(":") > 1 and "[" not in host else f"ws://{host}"
    try:
        parts = urlsplit(host)
        if parts.scheme not in ("ws", "wss") or not parts.hostname:
            raise ValueError("it must be a host name, or start with ws:// or wss://")
        if parts.port is None and port is not None:
            parts = parts._replace(netloc=f"{parts.netloc}:{port}")
        if parts.port == 0:
            raise ValueError("the port must be from 1 to 65535")
    except ValueError as error:
        # The library's error may quote a part of the address, which here holds a password.
        why = "it is malformed" if "@" in host else error
        raise ConfigError(f"The address {without_secrets(host)!r} cannot be used: {why}.") from None
    return parts.geturl()


def connect_options(
    url: str, ca_file: Path | str | None, ping_timeout: float | None
) -> dict[str, Any]:
    """Arguments for `websockets.connect` that undo its deflate, size cap and system proxy."""
    options: dict[str, Any] = {"compression": None, "max_size": None, "proxy": None}
    options |= {"ping_interval": min(20.0, ping_timeout or 20.0), "ping_timeout": ping_timeout}
    if url.startswith("wss:"):
        try:
            options["ssl"] = ssl.create_default_context(cafile=ca_file)
        except OSError as error:
            raise ConfigError(f"The CA file {ca_file} cannot be read: {error}.") from None
    return options | {"close_timeout": 2.0}


def server_tls(cert: Path | str | None, key: Path | str | None) -> ssl.SSLContext | None:
    if cert is None:
        if key is not None:
            raise ConfigError("A TLS key needs its certificate too.")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key)
    except OSError as error:
        raise ConfigError(f"The TLS certificate {cert} cannot be loaded: {error}.") from None
    return context


def listen(host: str, port: int) -> socket.socket:
    host = host_to_bind(host)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        raise ConfigError(f"Cannot listen on {host}:{port}: {error}. Pick another port.") from None
    keep_from_forks(listener)
    return listener


def url_of(listener: socket.socket, tls: bool = False) -> str:
    host, port = listener.getsockname()[:2]
    return f"{'wss' if tls else 'ws'}://{f'[{host}]' if ':' in host else host}:{port}"


def prepare_connection(sock: Any) -> None:
    """Have the kernel notice, in about a minute, a peer whose host is gone."""
    keep_from_forks(sock)
    idle = "TCP_KEEPIDLE" if hasattr(socket, "TCP_KEEPIDLE") else "TCP_KEEPALIVE"  # on macOS
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in ((idle, 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3)):
        with suppress(OSError, AttributeError):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def send_now(connection: "Connection", frames: Sequence[bytes]) -> bool:
    """Send small messages in one write, which wakes the peer once. False if `send` must do it."""
    protocol, transport = connection.protocol, connection.transport
    blocked = transport.is_closing() or transport.get_write_buffer_size()
    if blocked or protocol.state != _OPEN or sum(map(len, frames)) > _SMALL:
        return False
    for frame in frames:
        protocol.send_binary(frame)
    transport.write(b"".join(protocol.data_to_send()))
    return True


async def close_or_abort(connection: "Connection", closing: Awaitable[None]) -> None:
    """A frozen peer reads nothing, so even a close may never be written."""
    import asyncio

    try:
        async with asyncio.timeout(3.0):
            await closing
    except TimeoutError:
        connection.transport.abort()


def close_reason(text: str) -> str:
    """Cut to the 123 bytes that a close frame can carry."""
    return text.encode(errors="replace")[:123].decode(errors="ignore")


def backoff(first: float = 0.1, last: float = 10.0) -> Iterator[float]:
    """Growing delays, with jitter so that many clients do not return at once."""
    jitter = random.SystemRandom()  # seeded runs must not share their delays
    while True:
        yield first * jitter.uniform(0.5, 1.0)
        first = min(last, 2 * first)
