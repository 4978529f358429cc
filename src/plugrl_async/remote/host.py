"""Expose an engine over WebSocket, to one driving client at a time."""

import asyncio
import io
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
from loguru import logger
from PIL import Image
from websockets.asyncio.server import ServerConnection
from websockets.exceptions import ConnectionClosed

from plugrl_async._base import network
from plugrl_async._base.serving import Access, run_server, serving
from plugrl_async.errors import (
    ConfigError,
    InvalidAction,
    NotReady,
    PlugRLAsyncError,
    ProtocolError,
    WrongCount,
)
from plugrl_async.protocol import codec, frames
from plugrl_async.protocol.messages import read_features
from plugrl_async.protocol.spaces import describe
from plugrl_async.recording.files import as_text
from plugrl_async.remote import states, wire
from plugrl_async.remote.results import ResultPacker
from plugrl_async.vector import checks
from plugrl_async.vector.engine import AsyncVectorEnvWithSkipping
from plugrl_async.vector.shared.env_state import EnvState, Kind, Refusal
from plugrl_async.vector.shared.rows import count
from plugrl_async.vector.snapshots import check_fit
from plugrl_async.vector.waiting import Quorum

MAX_CONNECTIONS = 8
SILENT_SECONDS = 60.0  # after which a client counts as frozen
_REQUESTS = ("reset", "step", "render", "kind", "save", "restore", "shutdown")
_HELLO_SECONDS = 10.0
_STALLED = 0.005
_LINGER = 0.002  # for more rows to join a message that is due


class _Driver:
    """One attached client's claim on the envs."""

    def __init__(
        self, envs: AsyncVectorEnvWithSkipping, client: ServerConnection, hello: Mapping[str, Any]
    ) -> None:
        self.client, self.name = client, hello.get("client")
        self._source, self._table = envs.source, envs.source.table
        self._ours = ~self._table.pending  # the others run on an earlier client's actions
        self._ready = np.zeros(envs.num_envs, bool)  # reset by this client
        # What the client's step can use, once it has said what that needs.
        self._usable = Quorum(self._ours, None, 1)
        self._packer = ResultPacker(self._table.tree, frames.FEATURE in read_features(hello))

    async def send(self, message: Mapping[str, Any]) -> None:
        await self.client.send(codec.encode(message))

    async def deliver(self) -> None:
        source, table = self._source, self._table
        while True:
            await source.ready_async(self._usable)
            if self._usable.leave == table.size:
                # The client could skip this whole host, so it sets no size for a message. Row by
                # row would cost more than the envs do, so wait while results keep coming.
                seen = 0
                while seen < count(table.finished):
                    seen = count(table.finished)
                    await source.ready_async(Quorum(), _STALLED)
            elif count(table.finished) <= 2:
                await source.ready_async(Quorum(), _LINGER)
            if (delivery := source.take(self._ours)).mask.any():
                await self.send(self._packer.pack(delivery))

    def _idle(self, request: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        ids = wire.check_ids(request["ids"], self._table.size)
        return ids, self._source.idle_mask(ids, self._ours)

    async def on_reset(self, request: Mapping[str, Any]) -> None:
        ids, mask = self._idle(request)
        given, options = wire.from_data(request["seeds"]), wire.from_data(request["options"])
        if len(given) != len(ids):
            raise WrongCount(f"Got {len(given)} seeds for {len(ids)} envs.")
        if not (options is None or isinstance(options, dict)):
            raise ProtocolError("options must be a map.")
        by_env = dict(zip(ids.tolist(), given, strict=True))
        seeds = checks.seed_list([by_env.get(i) for i in range(self._table.size)], self._table.size)
        await self._source.ready_async(Quorum(mask))
        self._source.reset(mask, seeds, options)
        self._claim(ids)

    async def on_restore(self, request: Mapping[str, Any]) -> None:
        (ids, _), state = self._idle(request), states.unpack(request["state"])
        if not isinstance(state, EnvState):
            raise ProtocolError("state must be one that a host has saved.")
        for env_id, kind in zip(ids.tolist(), await self._kinds_of(ids)):
            check_fit(state, env_id, kind)
        self._source.restore(dict.fromkeys(ids.tolist(), state))
        self._claim(ids)

    async def on_kind(self, request: Mapping[str, Any]) -> None:
        await self._answer(request, await self._kinds_of(self._idle(request)[0]))

    async def on_save(self, request: Mapping[str, Any]) -> None:
        ids = self._idle(request)[0]
        if not self._ready[ids].all() or len(ids) > states.PER_MESSAGE:
            raise NotReady(f"Saving is for up to {states.PER_MESSAGE} envs that have been reset.")
        answers = await self._kinds_of(ids)
        if all(type(kind) is Kind for kind in answers):
            answers = await self._source.call_async("save", "get_state", ids.tolist())
        await self._answer(request, answers)

    async def _kinds_of(self, ids: np.ndarray) -> list[Any]:
        """A client must not get to set the attributes of code that we do not know."""
        kinds = await self._source.call_async("kind", "set_state", ids.tolist())
        return [x if type(x) is Refusal or x.is_known else states.NOT_CARRIED for x in kinds]

    async def _answer(self, request: Mapping[str, Any], answers: list[Any]) -> None:
        if refusals := [answer for answer in answers if type(answer) is Refusal]:
            answers = [x if type(x) is Refusal else refusals[0] for x in answers]
        packed = [*map(states.pack, answers)]
        await self.send({"type": "reply", "request": request["request"], "answers": packed})

    def _claim(self, ids: np.ndarray) -> None:
        self._ours[ids], self._ready[ids], self._usable.leave = True, True, None
        self._source.look_again()

    async def on_step(self, request: Mapping[str, Any]) -> None:
        ids, horizon, tolerance = self._idle(request)[0], request["horizon"], request["tolerance"]
        if not self._ready[ids].all():
            raise NotReady(f"Envs {ids[~self._ready[ids]].tolist()} need a reset first.")
        if type(horizon) is not int or not 0 <= horizon <= wire.MAX_CHUNK:
            raise InvalidAction(f"A chunk has at most {wire.MAX_CHUNK} steps.")
        tolerance = None if tolerance is None else min(max(0, int(tolerance)), self._table.size)
        tree = self._source.actions
        if len(request["actions"]) != len(tree.leaves):
            raise InvalidAction(f"The action space has {len(tree.leaves)} parts.")
        actions = tree.nest([wire.from_data(column) for column in request["actions"]])
        columns = checks.action_columns(
            self._source.actions, actions, (horizon, len(ids)) if horizon else (len(ids),)
        )
        wire.check_action_values(tree, columns)
        self._source.submit(ids, columns, horizon)
        self._usable.leave = tolerance
        self._source.look_again()

    async def on_render(self, request: Mapping[str, Any]) -> None:
        (env_id,) = wire.check_ids(request["ids"], self._table.size).tolist()
        if self._source.render_mode != "rgb_array" or not self._ready[env_id]:
            raise NotReady("Rendering needs a reset env, served with --render (mode rgb_array).")
        (frame,) = await self._source.call_async("call", "render", [env_id])
        Image.fromarray(np.asarray(frame, np.uint8)).save(png := io.BytesIO(), "PNG")
        await self.send({"type": "reply", "request": request["request"], "png": png.getvalue()})


class EnvHost:
    def __init__(
        self, envs: AsyncVectorEnvWithSkipping, token: str | None, allow_shutdown: bool = False
    ) -> None:
        self._envs, self._token, self._allow_shutdown = envs, token, allow_shutdown
        self._driver: _Driver | None = None
        self._wheel = asyncio.Lock()  # held by the driver's handler until it has let go
        envs.source.forgive_resets()
        self.stop = asyncio.Event()
        tasks = envs.source.table.tasks
        envs.source.tell_unscaled_returns()
        self._hello = {
            "type": "hello",
            "version": wire.VERSION,
            "num_envs": envs.num_envs,
            "observation_space": describe(envs.single_observation_space),
            "action_space": describe(envs.single_action_space),
            "autoreset_mode": envs.autoreset_mode.value,
            "metadata": wire.to_data(envs.metadata),
            "tasks": None if tasks is None else [*map(as_text, tasks)],
            "render_mode": envs.render_mode,
            "heads": envs.source.table.block_starts,
        }

    async def serve(
        self, sock: socket.socket, tls: Any = None, max_message_mb: float = 64.0
    ) -> None:
        source = self._envs.source
        authorization = self._token and f"Bearer {self._token}"
        access = Access(authorization, MAX_CONNECTIONS, max_message_mb, SILENT_SECONDS, tls)
        async with AsyncExitStack() as stack, serving(self._handle, sock, access):
            failed = stack.enter_context(source.watched())
            stopped = asyncio.ensure_future(self.stop.wait())
            endings: list[Any] = [stopped, failed]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            stopped.cancel()
            if isinstance(source.failure, Exception) and self._driver is not None:
                last_words = self._driver.send(wire.error_message(source.failure, fatal=True))
                with suppress(ConnectionClosed):
                    await network.close_or_abort(self._driver.client, last_words)
        source.absorb()

    async def _handle(self, client: ServerConnection) -> None:
        try:
            async with asyncio.timeout(_HELLO_SECONDS):
                hello = _read(await client.recv(), "hello")
            name = hello.get("client")
            if (old := self._driver) is not None and isinstance(name, str) and old.name == name:
                old.client.transport.abort()  # the same client again: its old link is half open
            elif old is not None:
                # The other client may be just about to leave, so we wait a moment before we refuse
                # this one.
                with suppress(TimeoutError):
                    async with asyncio.timeout(0.2):
                        await old.client.wait_closed()
                if self._driver is not None and self._driver.client.close_code is None:
                    raise NotReady("Another client is driving these envs. Wait until it closes.")
            async with self._wheel:
                await self._drive(_Driver(self._envs, client, hello))
        except PlugRLAsyncError as error:
            with suppress(ConnectionClosed):
                await client.send(codec.encode(wire.error_message(error, fatal=True)))
        except (ConnectionClosed, TimeoutError):
            pass

    async def _drive(self, driver: _Driver) -> None:
        self._driver = driver
        logger.info(f"A client has attached from {driver.client.remote_address[0]}.")
        tasks = []
        try:
            await driver.send(self._hello)
            jobs = driver.deliver(), self._obey(driver), driver.client.wait_closed()
            tasks = [asyncio.ensure_future(job) for job in jobs]
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            self._driver = None
            logger.info("The client has detached.")

    async def _obey(self, driver: _Driver) -> None:
        async for frame in driver.client:
            request = _read(frame, None)
            number = request.get("request")
            request["request"] = number = number if type(number) is int else None
            try:
                if request["type"] == "shutdown":
                    if not self._allow_shutdown:
                        raise ConfigError("This server was not started with --allow-shutdown.")
                    await driver.send({"type": "reply", "request": number})
                    self.stop.set()
                else:
                    await getattr(driver, f"on_{request['type']}")(request)
            except PlugRLAsyncError as error:
                await driver.send(wire.error_message(error, request=number))
            except (*wire.MALFORMED, OverflowError) as error:
                malformed = ProtocolError(f"The request is malformed: {error!r:.200}")
                await driver.send(wire.error_message(malformed, request=number))


def _read(frame: str | bytes, expected: str | None) -> dict[str, Any]:
    if isinstance(frame, str):
        raise ProtocolError("Messages must be binary frames.")
    message = codec.decode(frame)
    kind, version = message.get("type"), message.get("version")
    allowed = (expected,) if expected else _REQUESTS
    if not isinstance(kind, str) or kind not in allowed:
        raise ProtocolError(f"Expected {' or '.join(allowed)}, but got {codec.brief(kind)}.")
    if expected and (type(version) is not int or version != wire.VERSION):
        raise ProtocolError(
            f"The client speaks version {codec.brief(version)}, and this server {wire.VERSION}. "
            "Install the same plugrl-async on both."
        )
    return message


def serve_envs(
    env_fns: Sequence[Callable[[], Any]],
    host: str = "127.0.0.1",
    port: int = 8100,
    *,
    token: str | None = None,
    allow_no_token: bool = False,
    allow_shutdown: bool = False,
    max_message_mb: float = 64.0,
    tls_cert: Path | str | None = None,
    tls_key: Path | str | None = None,
    **engine_options: Any,
) -> None:
    """Serve envs to `RemoteVectorEnv` clients, until a signal or an allowed shutdown.

    Args:
        env_fns: Functions that each make an env.
        host: The address to listen on. Beyond loopback, a token is required.
        port: 0 picks a free one, which is logged.
        token: What clients must send. Default: PLUGRL_ENV_TOKEN.
        allow_no_token: Let anyone who can reach the port drive the envs.
        allow_shutdown: Let a client end this host.
        max_message_mb: The largest request, in MiB.
        tls_cert: A PEM certificate chain, to serve wss://.
        tls_key: Its private key, unless that file holds it.
        engine_options: For `AsyncVectorEnvWithSkipping`.

    Raises:
        ConfigError: An argument cannot work, or the port is taken.
        EnvError: An env has failed, and restarts are off.
    """
    host, token = network.host_to_bind(host), network.read_secret(wire.TOKEN_VARIABLE, token)
    if not (token or allow_no_token or network.is_loopback(host)):
        raise ConfigError(
            f"Anyone who can reach {host} could drive these envs. Set {wire.TOKEN_VARIABLE} on "
            "both sides, or pass --allow-no-token."
        )
    tls = network.server_tls(tls_cert, tls_key)
    # Each client chooses its own `skip`. Here any share above 0 just turns hand-over on.
    engine_options.setdefault("skip", 0.5)
    with (
        network.listen(host, port) as sock,
        AsyncVectorEnvWithSkipping(env_fns, **engine_options) as envs,
    ):
        server = EnvHost(envs, token, allow_shutdown)
        logger.info(f"Serving {envs.num_envs} envs on {network.url_of(sock, bool(tls))}.")
        run_server(server.serve(sock, tls, max_message_mb), lambda _: server.stop.set())
