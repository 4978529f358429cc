"""The conversation with one client. Whatever that client does wrong ends only this."""

import asyncio
import time
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces
from loguru import logger
from websockets.asyncio.server import ServerConnection
from websockets.exceptions import ConnectionClosed

from plugrl_async import __version__
from plugrl_async._base import network
from plugrl_async.errors import ProtocolError
from plugrl_async.policies.agent import Mismatch
from plugrl_async.protocol import codec, frames, messages
from plugrl_async.protocol.actions import STOPPING, write_action
from plugrl_async.protocol.forms import FormDecoder
from plugrl_async.protocol.games import GamePolicy, read_game_policy
from plugrl_async.protocol.spaces import actions_from_header, from_header
from plugrl_async.protocol.turns import Turns, check_size
from plugrl_async.server.actions import Actions, unknown_space
from plugrl_async.server.agent_envs import AgentEnvs
from plugrl_async.server.client_envs import ClientEnvs, results_of
from plugrl_async.server.deadline import Deadline
from plugrl_async.server.info_keys import InfoColumns
from plugrl_async.server.policy_envs import PolicyEnvs
from plugrl_async.server.service import Service
from plugrl_async.server.structure import Structure
from plugrl_async.server.user_code import Stopping
from plugrl_async.transitions.episodes import EpisodeCounter

_FEATURES = [
    *(messages.MASKED_SLOTS, messages.REUSE, messages.STEP_INFO),
    *(messages.NESTED_ACTIONS, messages.GAMES),
]
_LAST_FEEDBACK_SECONDS = 10.0  # that a server which is stopping waits for the steps under way
_NUMBER_BYTES = 8  # that an element of an action or a bound takes while it is worked out


class Connection:
    _actions: Actions
    _game: GamePolicy | None

    def __init__(self, service: Service, client: ServerConnection, number: int) -> None:
        assert client.request is not None
        self._service, self._client, self._number = service, client, number
        self._stated_actions = client.request.headers.get_all(messages.ACTION_SPACE_HEADER)
        self._stated_observations = client.request.headers.get_all(messages.OBSERVATION_HEADER)
        self._headers = client.request.headers
        self._ours = bool(self._stated_actions or self._stated_observations)  # else it is plain
        self._limit = int(service.options.max_message_mb * 2**20)
        self._turns, self._unpacker = Turns(self._limit), frames.FrameUnpacker(self._limit)
        self._decoder = FormDecoder()
        self._envs: ClientEnvs | None = None  # under an agent, once that has accepted the client
        self._episodes = EpisodeCounter(0)  # for a client that tells no returns
        self._overlaps = self._ours and service.agents is not None
        # With overlap: the answers that are being worked on, each with the indices that it is for.
        self._answering: deque[tuple[asyncio.Task[None], set[int]]] = deque()
        self._deadline, self._awaits_feedback = Deadline(service.options.feedback_timeout), False
        features = ",".join(client.request.headers.get_all(messages.FEATURES_HEADER))
        self._takes_receipts = messages.RECEIPTS in map(str.strip, features.split(","))
        has_users_agent = service.agents is not None and service.agents.model is None
        self._tells_versions = self._takes_receipts and has_users_agent
        self._feedbacks = 0  # that have been passed on
        self._is_leaving = False  # it has sent its last feedback
        self._told_of_unasked = False

    async def run(self) -> None:
        client, number, stats = self._client, self._number, self._service.stats
        stats.connections += 1
        try:
            async with self._deadline:
                await self._converse()
        except TimeoutError:
            logger.warning(f"Closing client {number}: it sent no feedback in time.")
            await client.close(1001, messages.FEEDBACK_TIMEOUT)
        except Stopping:
            await self._say_goodbye()
        except ConnectionClosed as closed:
            if closed.sent is not None and closed.sent.code == 1009:
                logger.warning(f"Closed client {number}: {closed.sent.reason} (--max-message-mb).")
        except Exception as error:
            await self._refuse(error)
        finally:
            stats.connections -= 1
            await asyncio.gather(*(task for task, _ in self._answering), return_exceptions=True)
            if self._envs is not None:
                await self._envs.close()

    async def end(self, running: "asyncio.Task[None]") -> None:
        """The server is ending. Unless it has failed, the steps under way may still come in."""
        if self._service.ending.failure is None and self._turns.form:
            await asyncio.wait([running], timeout=self._patience_at_end())
        if not self._is_leaving:
            await self._say_goodbye()
        await asyncio.wait([running])

    def _patience_at_end(self) -> float:
        """A plain client that owes nothing may never send again."""
        will_send = self._takes_receipts or self._turns.awaits_feedback()
        return _LAST_FEEDBACK_SECONDS if will_send else 0.0

    async def _say_goodbye(self) -> None:
        await self._client.close(*self._service.ending.close_frame())

    async def _refuse(self, error: Exception) -> None:
        """PlugRL has a client that broke a rule try again. Ours is told why, and gives up."""
        expected = isinstance(error, ProtocolError)
        why = str(error) if expected else f"The server raised {error!r:.500} on this client."
        logger.opt(exception=None if expected else error).warning(
            f"Closing client {self._number}: {why}"
        )
        self._service.stats.refused_clients += 1
        if isinstance(error, Mismatch) or not expected:
            with suppress(ConnectionClosed):
                # The reason of a close has at most 123 bytes, so the whole text goes ahead as a
                # message.
                await self._client.send(why)
        elif not self._ours:
            return await self._client.close(1001, messages.RESYNC)
        await self._client.close(1008, network.close_reason(why))

    async def _converse(self) -> None:
        client, answering = self._client, self._answering
        await self._greet()
        while True:
            if self._says_leaving(message := self._decode(await client.recv())):
                break
            infer = messages.read_infer(message)
            # The client has been waiting since it sent its feedback, which a hook may have had.
            began = time.perf_counter() - (self._envs.busy_seconds if self._envs else 0.0)
            slots, self._awaits_feedback = self._turns.accept_infer(infer), True
            size = _NUMBER_BYTES * self._actions.horizon * len(slots) * self._actions.width
            check_size("The actions for this infer", size, self._limit)
            if self._service.agents is not None and self._envs is None:
                await self._admit(infer.obs)
            if self._overlaps:
                before = answering[-1][0] if answering else None
                task = asyncio.create_task(self._answer_aside(infer, slots, began, before))
                answering.append((task, {*infer.env_indices.tolist()}))
            else:
                await self._answer(infer, slots, began, None)
            frame = await client.recv()
            self._awaits_feedback = False
            self._deadline.stop()
            if self._says_leaving(message := self._decode(frame)):
                break
            feedback = messages.read_feedback(message, self._ours)
            while answering and self._must_wait(feedback):
                await asyncio.shield(answering[0][0])
                answering.popleft()
            await self._fed_back(feedback)
        await self._see_off(messages.read_count(message, "feedbacks"))

    def _says_leaving(self, message: dict[str, Any]) -> bool:
        return self._takes_receipts and messages.is_type(message, "leaving")

    async def _see_off(self, feedbacks: int) -> None:
        """Take the client's last feedbacks, and say when the user's code has had them."""
        client = self._client
        await asyncio.gather(*(asyncio.shield(task) for task, _ in self._answering))
        for _ in range(feedbacks):
            self._deadline.start()
            message = self._decode(await client.recv())
            self._deadline.stop()
            await self._fed_back(messages.read_feedback(message, self._ours))
        self._is_leaving = True
        if self._envs is not None:
            await self._envs.wait_for_learner()
        await client.send(codec.encode({"message_type": "receipt", "settled": self._settled()}))
        await (self._say_goodbye() if self._service.ending.event.is_set() else client.close())

    def _settled(self) -> int:
        """How many of this connection's feedbacks the server is done with."""
        first = None if self._envs is None else self._envs.first_unlearned()
        return self._feedbacks if first is None else first

    def _must_wait(self, feedback: messages.Feedback) -> bool:
        """At most one answer may be open as a feedback is read, and not for the same envs."""
        task, indices = self._answering[0]
        shared = not indices.isdisjoint(feedback.env_indices.tolist())
        return len(self._answering) > 1 or task.done() or shared

    async def _answer(
        self, infer: messages.Infer, slots: np.ndarray, began: float, before: Any
    ) -> None:
        try:
            actions = self._actions.on_the_wire(await self._act(infer, slots))
            version = self._envs.version if self._tells_versions and self._envs else None
        except Stopping:
            await self._answer_with_stop(before)
            return
        if before is not None:
            await before
        settled = self._settled() if self._takes_receipts else None
        seconds = time.perf_counter() - began
        answer = write_action(infer.env_indices, actions, seconds, settled, version)
        if not network.send_now(self._client, [answer]):
            await self._client.send(answer)
        is_last = not self._answering or self._answering[-1][0] is asyncio.current_task()
        if self._awaits_feedback and is_last:
            self._deadline.start()

    async def _answer_with_stop(self, before: Any) -> None:
        if not self._takes_receipts or self._service.ending.failure is not None:
            await self._say_goodbye()
            raise Stopping
        if before is not None:
            await before
        await self._client.send(STOPPING)

    async def _answer_aside(self, *request: Any) -> None:
        """While the next messages are read. Whoever awaits this learns that it has failed."""
        try:
            await self._answer(*request)
        except (Stopping, ConnectionClosed):
            raise
        except Exception as error:
            await self._refuse(error)
            raise Stopping from None

    async def _greet(self) -> None:
        service, options, agents = self._service, self._service.options, self._service.agents
        space = self._action_space()
        self._game = read_game_policy(self._headers.get_all, self._limit // (2 * _NUMBER_BYTES))
        self._actions = Actions(space, options, service.rng)
        if agents is None:
            self._envs = self._policy_envs(None)
        metadata: dict[str, Any] = {
            "protocol_version": 1,
            "server": "plugrl-async",
            "server_version": __version__,
            "policy": service.name,
            "action_horizon": options.action_horizon,
            "features": [*_FEATURES, frames.FEATURE],
        }
        if self._overlaps:
            metadata["features"].append(messages.OVERLAP)
        if self._takes_receipts:
            metadata["features"].append(messages.RECEIPTS)
        if options.is_sb3_model():
            metadata["policy_library"] = messages.SB3
        if space is not None:
            metadata["action_dim"] = self._actions.width
        if agents is not None or self._game is not None:
            asked = () if agents is None else agents.agent.info_keys
            metadata["info_keys"] = InfoColumns(asked, with_masks=self._game is not None).keys
        if agents is not None:
            metadata["features"].append(messages.TASKS)
            if self._stated_observations or agents.started:
                await self._admit(None)
        await self._client.send(codec.encode({"message_type": "metadata", "data": metadata}))

    def _action_space(self) -> Any:
        options, agents = self._service.options, self._service.agents
        if self._stated_actions:
            return actions_from_header(self._stated_actions)
        space: Any
        if agents is not None and agents.agent.action_space is not None:
            space = agents.agent.action_space
        elif options.discrete_actions:
            space = spaces.Discrete(options.discrete_actions)
        elif options.action_dim:
            space = spaces.Box(-1, 1, (options.action_dim,))
        elif agents is None and self._service.policy is None:
            raise unknown_space()
        else:
            space = agents and agents.model and agents.model.own_action_space
        if isinstance(space, (spaces.Dict, spaces.Tuple)):
            raise Mismatch(f"Plain PlugRL cannot carry the actions {space}. Use plugrl-async.")
        return space

    async def _admit(self, obs: Any) -> None:
        """`obs` is needed only of a first client that does not state its observation space."""
        agents, stated, structure = self._service.agents, None, None
        assert agents is not None
        if self._stated_observations:
            stated = from_header(self._stated_observations, self._limit // (2 * _NUMBER_BYTES))
        if not agents.started:
            own = agents.model and agents.model.own_observation_space
            structure = Structure.of_client(own if stated is None else stated, obs)
        format = await agents.admission.admit(structure, stated, self._actions.space, self._game)
        envs = AgentEnvs(agents, format, self._number, self._limit)
        self._envs = envs if self._service.hook is None else self._policy_envs(envs)

    def _policy_envs(self, under_agent: AgentEnvs | None) -> PolicyEnvs:
        actions = self._actions, self._stated_actions
        policy = None if self._game is None else self._game.name
        return PolicyEnvs(self._service, self._number, self._turns, *actions, policy, under_agent)

    async def _act(self, infer: messages.Infer, slots: np.ndarray) -> list[np.ndarray]:
        self._service.check_going()
        assert self._envs is not None
        return await self._envs.act(infer, slots)

    async def _fed_back(self, feedback: messages.Feedback) -> None:
        if not self._ours:
            feedback = self._without_unasked(feedback)
        slots = self._turns.accept_feedback(feedback)
        self._count_returns(feedback, slots)
        if self._envs is not None:
            await self._envs.fed_back(feedback, slots, self._feedbacks)
        self._feedbacks += 1

    def _without_unasked(self, feedback: messages.Feedback) -> messages.Feedback:
        """PlugRL's server drops such rows too, and goes on."""
        asked = self._turns.without_unasked(feedback)
        if asked is not feedback and not self._told_of_unasked:
            self._told_of_unasked = True
            logger.warning(
                f"Client {self._number} sends feedback for env "
                f"{feedback.env_indices[feedback.mask > asked.mask][0]}, which has no action. Such "
                "rows are no transitions, and are dropped."
            )
        return asked

    def _count_returns(self, feedback: messages.Feedback, slots: np.ndarray) -> None:
        """If the client tells no totals, the feedback gets those of our own count."""
        if not self._ours:
            self._episodes.grow(max(slots.tolist(), default=-1) + 1)
            totals = self._episodes.count(results_of(feedback, slots, unsaid_steps=1))
            if totals and feedback.returns is None:
                ended = (feedback.terminated | feedback.truncated) & feedback.mask
                feedback.returns, feedback.lengths = np.zeros(len(slots)), np.zeros(len(slots), int)
                feedback.returns[ended] = [total.episode_return for total in totals]
                feedback.lengths[ended] = [total.length for total in totals]
        if feedback.returns is not None:
            self._service.stats.ended(feedback.returns[feedback.scored()])

    def _decode(self, frame: str | bytes) -> dict[str, Any]:
        if isinstance(frame, str):
            raise ProtocolError("Messages must be binary frames.")
        return messages.unpack_frames(self._decoder.decode(frame), self._unpacker)
