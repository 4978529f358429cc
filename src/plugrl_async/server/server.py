"""Serve a policy to any number of PlugRL clients."""

import asyncio
import itertools
import signal
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces
from loguru import logger
from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed

from plugrl_async import __version__
from plugrl_async._base import network
from plugrl_async._base.keywords import read_keywords
from plugrl_async._base.loading import load_callable
from plugrl_async.errors import ProtocolError, ServerError
from plugrl_async.protocol import codec, frames, messages
from plugrl_async.protocol.actions import write_action
from plugrl_async.protocol.spaces import from_header, structure_from_header
from plugrl_async.protocol.turns import Turns
from plugrl_async.server.deadline import Deadline
from plugrl_async.server.memory import EnvMemory, Transitions
from plugrl_async.server.models.loading import load_model
from plugrl_async.server.models.model import Mismatch
from plugrl_async.server.options import ServerOptions
from plugrl_async.server.policy import PolicyRequest, RandomPolicy, load_code


class StopServing(Exception):
    """A policy or hook raises this to end the run: clients are told to stop, and exit 0."""


class PolicyServer:
    def __init__(
        self,
        options: ServerOptions,
        policy: Callable[[PolicyRequest], Any] | None = None,
        hook: Callable[[Transitions], None] | None = None,
    ) -> None:
        options.check_policy()
        self._options = options
        self._rng = np.random.default_rng(options.seed)
        self._policy, self._model = policy, None
        if policy is None and (path := options.model_file()):
            self._model = load_model(path, options, self._rng)
        elif policy is None and options.policy:
            keywords = read_keywords(options.policy_kwargs, "--policy-kwargs")
            self._policy = load_code(options.policy, keywords)
        self._hook = hook or (load_callable(options.hook) if options.hook else None)
        self._tls = network.server_tls(options.tls_cert, options.tls_key)
        self._numbers = itertools.count()
        # One thread for the user's code: it needs no locks, and pings are answered meanwhile.
        self._thread = ThreadPoolExecutor(1, "policy")
        self._stop = asyncio.Event()
        self._failure: BaseException | None = None

    def stop(self) -> None:
        self._stop.set()

    async def serve(self, sock: socket.socket) -> None:
        """Until `stop`. If the policy or hook raised, this then raises."""
        options = self._options
        async with serve(
            self._handle,
            sock=sock,
            ssl=self._tls,
            origins=[None],  # no web page may drive it
            compression=None,
            max_size=int(options.max_message_mb * 2**20),
            max_queue=4,
            ping_interval=min(20.0, options.ping_timeout),
            ping_timeout=options.ping_timeout,
            close_timeout=2.0,
        ) as server:
            await self._stop.wait()
            how = (1011, messages.INTERNAL_ERROR) if self._failure else (1001, messages.STOP)
            await asyncio.gather(*(client.close(*how) for client in list(server.connections)))
        self._thread.shutdown()
        if self._failure is not None:
            raise ServerError(f"The policy or hook raised {self._failure!r}.") from self._failure

    async def serve_until_signal(self, sock: socket.socket, *numbers: signal.Signals) -> None:
        loop = asyncio.get_running_loop()
        for number in numbers:
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(self.stop))
        await self.serve(sock)

    async def _handle(self, client: ServerConnection) -> None:
        number = next(self._numbers)
        keeps = any(part is not None for part in (self._policy, self._model, self._hook))
        memory = EnvMemory(number, self._hook is not None) if keeps else None
        network.keep_alive(client.transport.get_extra_info("socket"))
        try:
            async with Deadline(self._options.feedback_timeout) as deadline:
                await self._converse(client, number, memory, deadline)
        except ProtocolError as error:
            logger.warning(f"Closing client {number}: {error}")
            with suppress(ConnectionClosed):
                if isinstance(error, Mismatch):
                    await client.send(str(error))  # a close has no room for it
                await client.close(1008, network.close_reason(str(error)))
        except TimeoutError:
            logger.warning(f"Closing client {number}: it sent no feedback in time.")
            await client.close(1001, messages.FEEDBACK_TIMEOUT)
        except _Stopping:
            await client.wait_closed()
        except ConnectionClosed as closed:
            if closed.sent is not None and closed.sent.code == 1009:
                logger.warning(f"Closed client {number}: {closed.sent.reason} (--max-message-mb).")
        finally:
            if memory is not None and self._failure is None:
                with suppress(_Stopping):
                    await self._users(self._deliver, memory.disconnected(), always=True)

    async def _converse(
        self, client: ServerConnection, number: int, memory: Any, deadline: Deadline
    ) -> None:
        options, turns = self._options, Turns()
        space = self._action_space(client)
        policy = await self._policy_for(client, space)
        metadata = {
            "protocol_version": 1,
            "server": "plugrl-async",
            "server_version": __version__,
            "policy": options.policy or ("random" if self._policy is None else "custom"),
            "action_horizon": options.action_horizon,
            "features": [messages.MASKED_SLOTS, messages.REUSE, messages.STEP_INFO, frames.FEATURE],
        }
        if space is not None:
            metadata["action_dim"] = int(np.prod(space.shape))
        await client.send(codec.encode({"message_type": "metadata", "data": metadata}))
        unpacker = frames.FrameUnpacker(int(options.max_message_mb * 2**20))
        random = RandomPolicy(space, self._rng)
        while True:
            infer = messages.read_infer(_decode(await client.recv(), unpacker))
            began = time.perf_counter()
            slots = turns.accept_infer(infer)
            lead = (options.action_horizon, len(slots))
            if memory is None:
                actions = random.draw(lead)
            else:
                actions = await self._users(self._act, policy, memory, infer, slots, number, random)
            if pause := options.inference_ms + options.inference_ms_per_row * len(slots):
                await asyncio.to_thread(time.sleep, pause / 1000)  # finer than the loop's timers
            await client.send(write_action(infer.env_indices, actions, time.perf_counter() - began))
            deadline.start()
            frame = await client.recv()
            deadline.stop()
            feedback = messages.read_feedback(_decode(frame, unpacker))
            slots = turns.accept_feedback(feedback)
            if memory is not None and (complete := memory.fed_back(feedback, slots)):
                await self._users(self._deliver, complete, always=True)

    def _action_space(self, client: ServerConnection) -> Any:
        assert client.request is not None
        options = self._options
        if stated := client.request.headers.get_all(messages.ACTION_SPACE_HEADER):
            return from_header(stated[0])
        if options.discrete_actions:
            return spaces.Discrete(options.discrete_actions)
        if options.action_dim:
            return spaces.Box(-1, 1, (options.action_dim,))
        if self._model is not None and self._model.action_space is not None:
            return self._model.action_space
        if self._policy is None or options.epsilon or options.action_noise:
            raise ProtocolError(
                "The action space is unknown. Start the server with --action-dim or "
                "--discrete-actions."
            )
        return None

    async def _policy_for(self, client: ServerConnection, action_space: Any) -> Any:
        floats = isinstance(action_space, spaces.Box) and np.dtype(action_space.dtype).kind == "f"
        if self._options.action_noise and not floats:
            raise Mismatch(
                f"--action-noise needs float actions, not {action_space}. Use --epsilon."
            )
        if self._model is None:
            return self._policy
        assert client.request is not None
        stated = client.request.headers.get_all(messages.OBSERVATION_HEADER)
        observation_space = structure_from_header(stated[0]) if stated else None
        return await self._users(self._model.policy_for, observation_space, action_space)

    def _act(
        self,
        policy: Any,
        memory: EnvMemory,
        infer: messages.Infer,
        slots: np.ndarray,
        number: int,
        random: RandomPolicy,
    ) -> np.ndarray:
        horizon, rows, space = self._options.action_horizon, len(slots), random.space
        obs = memory.observation(infer, slots)
        if policy is None or (space is not None and not infer.mask.any()):
            actions = random.draw((horizon, rows))
        else:
            request = PolicyRequest(obs, infer.mask, infer.env_indices, number, horizon, space)
            actions = np.asarray(policy(request))
            one_step = actions.shape[:2] != (horizon, rows)
            if space is not None:
                one_step = actions.ndim == len(space.shape) + 1
            if one_step:
                actions = np.repeat(actions[None], horizon, axis=0)
            if actions.shape[:2] != (horizon, rows) or actions.dtype.kind not in "biuf":
                raise ValueError(
                    f"The policy returned {codec.brief(actions)} for {rows} rows. It must return "
                    f"numbers of shape [{rows}, ...] or [{horizon}, {rows}, ...]."
                )
            actions = random.add_noise(actions, self._options.epsilon, self._options.action_noise)
        memory.acted(infer, slots, actions)
        return actions

    def _deliver(self, complete: list[Transitions]) -> None:
        for transitions in complete:
            assert self._hook is not None
            self._hook(transitions)

    async def _users(self, function: Callable[..., Any], *args: Any, always: bool = False) -> Any:
        """Run what calls the user's code. An exception there ends the whole server."""
        if always or not self._stop.is_set():
            try:
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(self._thread, function, *args)
            except Mismatch:
                raise
            except StopServing:
                self.stop()
            except Exception as error:
                logger.opt(exception=error).error("The policy or hook raised.")
                self._failure = error
                self.stop()
        raise _Stopping


class _Stopping(Exception):
    pass


def _decode(frame: str | bytes, unpacker: frames.FrameUnpacker) -> dict[str, Any]:
    if isinstance(frame, str):
        raise ProtocolError("Messages must be binary frames.")
    return messages.unpack_frames(codec.decode(frame), unpacker)
