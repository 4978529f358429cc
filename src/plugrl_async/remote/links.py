"""Keep a connection to each host, on a thread of its own, so that pings are always answered."""

import asyncio
import secrets
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from plugrl_async._base import network
from plugrl_async._base.connecting import Connect
from plugrl_async._base.system import run_loop
from plugrl_async._base.wakeup import WakeUp, wake
from plugrl_async.errors import PlugRLAsyncError, ServerError
from plugrl_async.protocol import codec, frames
from plugrl_async.remote import wire


class SendQueue(asyncio.Queue[bytes]):
    _ticket = 0

    def put_once(self, frames: list[bytes], ticket: int) -> None:
        if not ticket or ticket != self._ticket:
            self._ticket = ticket or self._ticket
            for frame in frames:
                self.put_nowait(frame)


class Links:
    """Puts (host, message) into `inbox`, and signals `wake_up`. A lost link has the type "lost".

    Frames are tied to the connection they were made for, so none crosses a reconnect.
    """

    def __init__(
        self,
        locators: Sequence[Callable[[], str]],
        token: str | None,
        ca_file: Any,
        host_timeout: float,
    ) -> None:
        self.inbox: deque[tuple[int, Any]] = deque()
        self.wake_up = WakeUp()
        self.excuses = ["no answer"] * len(locators)
        self._locators, self._ca_file, self._host_timeout = locators, ca_file, host_timeout
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._name = secrets.token_hex(16)
        self._started = threading.Event()
        self._thread = threading.Thread(target=run_loop, args=(self._main(),), daemon=True)
        self._thread.start()
        self._started.wait()

    def send(self, outbox: SendQueue, *messages: dict[str, Any], ticket: int = 0) -> None:
        """`outbox` came with the connection's hello. A repeat of the last ticket is dropped."""
        self._loop.call_soon_threadsafe(outbox.put_once, [*map(codec.encode, messages)], ticket)

    def close(self, timeout: float) -> None:
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(timeout + 0.5)
        self.wake_up.close()

    def _post(self, host: int, message: Any) -> None:
        self.inbox.append((host, message))
        wake(self.wake_up.waker)

    async def _main(self) -> None:
        self._loop, self._closing = asyncio.get_running_loop(), asyncio.Event()
        self._started.set()
        tasks = [asyncio.create_task(self._keep(host)) for host in range(len(self._locators))]
        await self._closing.wait()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    async def _keep(self, host: int) -> None:
        delays = network.backoff(0.05, 2.0)
        while True:
            began = time.monotonic()
            try:
                await self._attach(host, await asyncio.to_thread(self._locators[host]))
            except ssl.SSLCertVerificationError as error:
                why = f"Its certificate is not trusted ({error.verify_message}). Pass tls_ca."
                self._post(host, ServerError(f"Host {host}: {why}"))
            except (OSError, EOFError, WebSocketException) as error:
                if isinstance(error, InvalidStatus) and error.response.status_code == 401:
                    why = f"Pass its token, or set {wire.TOKEN_VARIABLE}."
                    self._post(host, ServerError(f"Host {host} refused us. {why}"))
                self.excuses[host] = str(error) or type(error).__name__
            except PlugRLAsyncError as error:
                self._post(host, error)
            if time.monotonic() - began > 10:
                delays = network.backoff(0.05, 2.0)
            await asyncio.sleep(next(delays))

    async def _attach(self, host: int, url: str) -> None:
        options = network.connect_options(url, self._ca_file, self._host_timeout / 2)
        options |= {
            "close_timeout": min(1.0, self._host_timeout / 10),
            "open_timeout": self._host_timeout,
        }
        link = await Connect(url, additional_headers=self._headers, **options)
        network.prepare_connection(link.transport.get_extra_info("socket"))
        outbox, shown = SendQueue(), network.without_secrets(url)
        hello = {"type": "hello", "version": wire.VERSION, "client": self._name}
        outbox.put_nowait(codec.encode({**hello, "features": [frames.FEATURE, wire.REFUSALS]}))
        unpacker = frames.FrameUnpacker(0)  # whoever accepts the host's hello sets the limit

        async def write() -> None:
            with suppress(ConnectionClosed):
                while True:
                    await link.send(await outbox.get())

        writer = asyncio.create_task(write())
        try:
            while True:
                message = codec.decode(await link.recv(decode=False))
                if frames.KEY in message:
                    message[frames.KEY] = unpacker.unpack(message[frames.KEY])
                self._post(host, {**message, "outbox": outbox, "unpacker": unpacker, "url": shown})
        except ConnectionClosed as closed:
            too_large = closed.rcvd is not None and closed.rcvd.code == 1009
            why = f"{closed}. Raise its --max-message-mb"
            self._post(
                host,
                ServerError(f"{shown}: {why}")
                if too_large
                else {"type": "lost", "why": str(closed)},
            )
        finally:
            writer.cancel()
            await network.close_or_abort(link, link.close())
