"""Stream an engine to a server: groups of envs take turns on one connection.

Invariant: an env is in one of three states. Idle, it holds an observation and needs an infer.
Running and `owed`, it has this connection's action and owes its feedback. Running and not owed, it
acts on an earlier connection's action, and its result is recorded but never fed back.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple, TypeVar

import numpy as np
from gymnasium.vector import AutoresetMode
from loguru import logger

from plugrl_async._base import network
from plugrl_async.client.framing import Framer, Slots
from plugrl_async.client.infos import ShownInfos
from plugrl_async.client.link import Disconnected, Link, ServerStopped
from plugrl_async.client.options import ClientOptions
from plugrl_async.client.plan import Group, Plan, check_fit, make_plan
from plugrl_async.client.receipts import Receipts
from plugrl_async.errors import ConfigError, EnvError, ProtocolError, ServerError
from plugrl_async.protocol import codec, messages
from plugrl_async.protocol.actions import STOPPING, ActionReader
from plugrl_async.protocol.observation import WireFormat
from plugrl_async.protocol.spaces import check_action_space
from plugrl_async.recording.stats import Stats
from plugrl_async.vector.delivery import Delivery
from plugrl_async.vector.env import SkippingVectorEnv
from plugrl_async.vector.shared.rows import count
from plugrl_async.vector.source import usable_rewards
from plugrl_async.vector.waiting import Quorum

T = TypeVar("T")
GRACE = 3.0  # seconds that a stopping run waits for each of: the envs, an action
LEARNER_SECONDS = 20.0  # that a stopping run waits to hear that its last steps have been learned
_LAST_STEP_SECONDS = 8.0  # that envs get when the server stops, which waits a little longer
_POLL = 0.1
_SLOW = 0.002  # a round trip of this length leaves time to ask for another group
_BRIEF = 0.01  # a wait this short blocks the event loop, which costs less than a turn of it


class _Asked(NamedTuple):
    group: Group
    asking: np.ndarray  # a mask of its envs that want an action
    slots: Slots
    times: tuple[float, float]  # when sending began, and ended


class Pipeline:
    def __init__(
        self,
        envs: SkippingVectorEnv,
        url: str,
        options: ClientOptions,
        stats: Stats,
        should_stop: Callable[[], bool],
        *,
        infos: Mapping[str, Any] | None = None,
        text: str | Sequence[str] = "",
        replan_steps: int | None = None,
        wanted: np.ndarray | None = None,
        check_server: Callable[[messages.Metadata], None] = lambda metadata: None,
        restarts_in_lockstep: bool = True,
        learner_seconds: float | None = LEARNER_SECONDS,
    ) -> None:
        """`envs` has been reset, which gave `infos`. `wanted` masks the envs that need actions.

        `check_server` may raise for a server's metadata. `restarts_in_lockstep` says that the user
        has asked for restarts, if the envs have any.
        """
        if envs.autoreset_mode is not AutoresetMode.SAME_STEP:
            raise ConfigError("Streaming needs envs with autoreset_mode='SameStep'.")
        options.check_client(envs.num_envs)
        check_action_space(envs.single_action_space)
        self._envs, self._source, self._table = envs, envs.source, envs.source.table
        self._url, self._options, self._stats = url, options, stats
        self._check_server, self._restarts_in_lockstep = check_server, restarts_in_lockstep
        self._learner_seconds = learner_seconds
        self._should_stop, self._replan, self._wanted = should_stop, replan_steps, wanted
        self._source.refuse_wild_rewards(if_restarting=True)
        self._wire = WireFormat(self._table.tree, text)
        self._reader, self._receipts = ActionReader(envs.single_action_space), Receipts(stats)
        self._all = np.ones(envs.num_envs, bool)
        self._owed = np.zeros(envs.num_envs, bool)
        self._link: Link | None = None
        self._winding_down = False
        self._timeout: asyncio.Timeout  # ends the run, once it is stopping and a wait overruns
        self._grace: float | None = None  # of the wait that is under way
        self._unsent: list[bytes] = []  # a feedback that will leave with the next infer
        self._infos = ShownInfos(envs.num_envs, infos or {})
        self._asked: deque[_Asked] = deque()  # the infers that have had no answer
        self._answered = False  # on this connection
        self._waited = 0.0  # for the last answer
        self._said: set[str] = set()
        self._plan: Plan
        self._framer: Framer

    async def run(self) -> str:
        """Until told to stop ("finished") or until the server stops ("server stopped")."""
        with self._source.watched() as failed:
            tasks = [asyncio.create_task(job()) for job in (self._connections, self._watch_stop)]
            try:
                endings: list[Any] = [*tasks, failed]
                await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
                self._source.absorb()
                reason = next(task for task in tasks if task.done()).result()
                await self._source.ready_async(Quorum(), GRACE)
                self._take(self._all)
                return reason
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
                self._receipts.connection_ended("the run ended first")

    async def _watch_stop(self) -> str:
        while not self._stopping():
            if self._link is not None:
                self._link.warn_if_late()
            await asyncio.sleep(_POLL)
        await asyncio.Future()
        return "finished"

    def _stopping(self) -> bool:
        if not self._winding_down and self._should_stop():
            self._winding_down = True
            self._set_timeout()
        return self._winding_down

    def _set_timeout(self) -> None:
        if self._grace is not None:
            self._timeout.reschedule(asyncio.get_running_loop().time() + self._grace)

    async def _until_stopped(self, work: Awaitable[T], grace: float | None = GRACE) -> T:
        """Await without limit while the run goes on, and for `grace` once it is stopping."""
        self._grace = grace
        if self._winding_down:
            self._set_timeout()
        try:
            return await work
        finally:
            self._grace = None
            if self._winding_down and not self._timeout.expired():
                self._timeout.reschedule(None)

    async def _connections(self) -> str:
        try:
            async with asyncio.timeout(None) as self._timeout:
                return await self._reconnecting()
        except (TimeoutError, _GaveUp):
            if not self._winding_down:
                raise
            return "finished"

    async def _reconnecting(self) -> str:
        options = self._options
        limit: float | None = options.connect_timeout
        delays = network.backoff()
        while True:
            self._answered = False
            ending = await self._connection(delays, limit)
            limit = None
            if ending is None:
                return "finished"
            self._owed[:], self._unsent = False, []
            self._asked.clear()
            self._receipts.connection_ended(str(ending) or "the server stopped")
            if isinstance(ending, Disconnected):
                logger.warning(f"Lost the server: {ending}. Reconnecting.")
                self._stats.reconnects += 1
                self._stats.event("reconnect", str(ending))
            elif options.reconnect_on_server_stop:
                logger.info("The server's run has ended. Waiting for another.")
            else:
                return "server stopped"
            if self._answered:
                delays = network.backoff()
            await self._until_stopped(asyncio.sleep(next(delays)), 0)

    async def _connection(self, delays: Iterator[float], limit: float | None) -> Exception | None:
        spaces = self._envs.single_observation_space, self._envs.single_action_space
        opening = Link.open(self._url, self._options, *spaces, delays, limit)
        link = self._link = await self._until_stopped(opening, 0)
        doubt, lockstep = None, False
        try:
            greeting = await self._until_stopped(link.receive(lambda: "the server's metadata."), 0)
            metadata = messages.read_metadata(codec.decode(greeting))
            self._check_horizon(metadata.action_horizon)
            self._check_server(metadata)
            if doubt := check_fit(metadata, self._table.size, self._source.actions):
                self._warn_once(doubt)
            plan = make_plan(metadata, self._options, self._table.size, self._envs.skip)
            shown = network.without_secrets(self._url)
            logger.info(f"Connected to {shown} ({metadata.description}): {plan.describe()}.")
            if lockstep := plan.lockstep:
                link.never_give_up()  # reconnecting would end its run
            self._infos.want(plan.info_keys)
            self._plan = plan
            self._framer = Framer(self._table, self._wire, self._stats, plan, self._infos)
            self._stats.lockstep = plan.lockstep
            # As a task of its own, each wake-up resumes it without passing through its callers.
            await asyncio.create_task(self._converse())
            return None
        except (Disconnected, ServerStopped) as ending:
            if doubt and not self._answered:
                raise ServerError(f"The server closed before its first action. {doubt}") from None
            unserved = isinstance(ending, ServerStopped) and self._stats.first_step is None
            if lockstep and unserved and not self._options.reconnect_on_server_stop:
                raise ServerError(
                    "The server stopped before its first action. It may have too few env slots "
                    "free: the envs of all clients must add up to its num_envs."
                ) from None
            return ending
        finally:
            await link.close()

    async def _converse(self) -> None:
        try:
            await self._take_turns()
        except _ServerStopping:
            await self._leave(_LAST_STEP_SECONDS)
            if not self._winding_down:  # how it closes says whether it will be back
                await self._next_message("the server to close the connection.")
                raise ProtocolError("The server sent a message after its receipt.") from None
            return
        await (self._leave(GRACE) if self._plan.receipts else self._wind_down())
        await self._flush()
        if not self._winding_down:
            raise Disconnected("restarts and stalls have used up its env indices")

    async def _take_turns(self) -> None:
        """Until the run stops, or the connection has no env indices left."""
        plan, stats = self._plan, self._stats
        order = cycle(plan.groups)
        group = next(order)
        if not plan.padded:  # one infer for all needs no empty feedback after it
            slots = self._table.everyone
            group = Group(self._all, slots, 0 if plan.lockstep else len(slots))
        await self._wait(self._quorum(group, self._idle(group), self._options.min_batch), None)
        self._take(group.members)
        await self._ask(group)
        await self._start_oldest()
        order = order if plan.padded else cycle(plan.groups)
        while not (self._winding_down or self._framer.used_up):
            group = next(order)
            while self._asked and not (plan.overlaps and self._may_overlap(group)):
                await self._start_oldest()
            if self._winding_down:
                break
            while self._wanted is not None and not (self._has_work(group) or self._stopping()):
                group = next(order)
            began = time.perf_counter()
            in_time = await self._gather(group)
            stats.env_wait += time.perf_counter() - began
            if not in_time and not plan.padded:
                group = Group(self._all, self._table.everyone, self._table.size)
            self._feed_back(group)
            if not plan.padded and self._idle(group) < self._options.min_batch:
                await self._outlast_stall(group)
            await self._ask(group)
        while self._asked:
            await self._start_oldest()

    def _groups_that_owe(self) -> list[Group]:
        everyone = Group(self._all, self._table.everyone, self._table.size)
        groups = self._plan.groups if self._plan.padded else [everyone]
        return [group for group in groups if (self._owed & group.members).any()]

    async def _leave(self, seconds: float) -> None:
        """Feed back what is still running, if it ends in `seconds`, and wait for the receipt."""
        while self._asked:
            self._asked.popleft()
            await self._next_message("the server's last answers.")
        await self._source.ready_async(Quorum(), seconds)
        for group in self._groups_that_owe():
            self._feed_back(group)
        leaving = {"message_type": "leaving", "feedbacks": len(self._unsent)}
        self._unsent.insert(0, codec.encode(leaving))
        await self._flush()
        receipt = await self._next_message("the last steps to be learned.", self._learner_seconds)
        messages.expect_type(receipt, "receipt")
        self._receipts.confirmed(settled := messages.read_count(receipt, "settled"))
        if settled >= self._receipts.sent:
            self._receipts.confirm_everything()

    async def _next_message(self, awaited: str, grace: float | None = GRACE) -> dict[str, Any]:
        assert self._link is not None
        return codec.decode(await self._until_stopped(self._link.receive(lambda: awaited), grace))

    async def _wind_down(self) -> None:
        """`_leave`, for a server without receipts. The answer to an infer stands for one."""
        plan = self._plan
        await self._source.ready_async(Quorum(), GRACE)
        for group in self._groups_that_owe():
            # Not all the idle ones: some hold an action that came after the stop.
            idle = self._feed_back(group)
            if plan.lockstep or (not plan.padded and idle.sum() < self._options.min_batch):
                return
            await self._take_turn(self._framer.slots(group, idle))
        if not self._owed.any():
            self._receipts.confirm_everything()

    def _live(self) -> np.ndarray:
        retiring = not self._plan.lockstep and self._options.min_batch == 1
        return self._wanted if self._wanted is not None and retiring else self._all

    def _has_work(self, group: Group) -> bool:
        return bool((group.members & (self._owed | self._live())).any())

    def _askable(self, group: Group) -> np.ndarray:
        idle = group.members > self._table.pending
        if self._wanted is None:
            return idle
        live = idle & self._live()
        return live if live.any() or self._plan.padded else idle

    def _quorum(self, group: Group, idle: int, rows: int, max_lag: int | None = None) -> Quorum:
        """All but those that the group may skip, and with its `idle` envs at least `rows`."""
        pending = count(group.members & self._table.pending)
        at_least = pending if self._plan.lockstep else min(pending, rows - idle)
        return self._envs.quorum(group.members, group.may_skip, at_least, max_lag)

    def _gather(self, group: Group) -> Awaitable[bool]:
        """Wait until the group may ship. False if the server's feedback timer comes first."""
        live = group.members if self._wanted is None else group.members & self._live()
        idle, rows = count(live > self._table.pending), self._options.min_batch
        timeout = None if self._plan.lockstep else self._options.stuck_timeout
        return self._wait(self._quorum(group, idle, rows, self._envs.max_lag), timeout)

    async def _wait(self, quorum: Quorum, timeout: float | None) -> bool:
        """Wait for envs, but look up now and then for a stop or a lost connection."""
        assert self._link is not None
        if self._source.ready(quorum, _BRIEF):
            return True
        deadline = time.monotonic() + (timeout or np.inf)
        while not await self._source.ready_async(quorum, min(0.25, deadline - time.monotonic())):
            self._link.check()
            if self._stopping() and timeout is None:
                raise _GaveUp
            if self._winding_down or time.monotonic() >= deadline:
                return False
        return True

    def _idle(self, group: Group) -> int:
        return count(group.members > self._table.pending)

    async def _outlast_stall(self, group: Group) -> None:
        """The protocol wants an infer, but the envs still owe feedback for their last actions.

        So once they have finished, an infer under spare indices takes the turn. They are then fed
        back as usual, and the server can link their steps.
        """
        rows = self._options.min_batch
        if not self._winding_down:
            self._warn_once(
                "Too few envs finished within --stuck-timeout, which costs an unused inference "
                "each time. Shorten the chunks, or raise it with the server's feedback timeout."
            )
        await self._flush()
        await self._wait(self._quorum(group, self._idle(group), rows), None)
        await self._take_turn(self._framer.spare_slots(group.envs[:rows]))
        self._feed_back(group)

    def _take(self, among: np.ndarray, counts_lag: bool = False) -> tuple[Delivery, np.ndarray]:
        """Deliver what has finished. Also returns the mask of the envs that owe feedback for it."""
        delivery = self._source.take(among, counts_lag)
        self._infos.note(delivery)
        fed = delivery.mask & self._owed
        self._owed ^= fed
        if fed.tobytes() != delivery.mask.tobytes():
            self._receipts.lost(np.flatnonzero(delivery.mask ^ fed), "their connection was lost")
        for i in delivery.extras:
            if delivery.restarted[i] and delivery.earlier_steps(i):
                self._receipts.lost(np.array([i]), "their env failed during the chunk")
        return delivery, fed

    def _feed_back(self, group: Group) -> np.ndarray:
        """Prepare a feedback. Returns the mask of the envs that were delivered."""
        stats, began = self._stats, time.perf_counter()
        delivery, fed = self._take(group.members, self._envs.counts_lag)
        stats.rows += count(delivery.mask)
        stats.skipped += count(group.members & self._table.pending)
        if not self._source.refuses_wild_rewards:
            _check_rewards(delivery.rewards)
        told = fed if self._plan.step_info else self._without_markers(delivery, fed)
        self._unsent.append(self._framer.feedback(delivery, group, told))
        held = delivery.steps() if self._plan.step_info else 0
        if self._plan.step_info and delivery.any_ended:
            held = held * ~delivery.ended
        self._receipts.fed_back(fed, held)
        stats.network += time.perf_counter() - began
        return delivery.mask

    def _without_markers(self, delivery: Delivery, fed: np.ndarray) -> np.ndarray:
        """A plain server would train on them."""
        if 1 not in (markers := fed & (delivery.restarted | delivery.reset_only)).tobytes():
            return fed
        if self._plan.lockstep:
            why = (
                "A lockstep server needs a row of every env in every step. So it would get a "
                "restart as a truncated step with reward 0, which never happened."
            )
            if not self._restarts_in_lockstep:
                ids = tuple(markers.nonzero()[0].tolist())
                cure = "Mend the env, or accept such steps with --on-error restart."
                raise EnvError(f"Env {ids[0]} has failed, as the log tells. {why} {cure}", ids)
            self._warn_once(why.replace("would get a", "gets each"))
            return fed
        self._framer.give_up(markers.nonzero()[0])
        return fed ^ markers

    def _warn_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            logger.warning(text)

    async def _flush(self) -> None:
        assert self._link is not None
        frames, self._unsent = self._unsent, []
        if frames and not self._link.send_now(frames):
            await self._until_stopped(self._link.send(frames))
        self._stats.sent_bytes += sum(map(len, frames))

    async def _send(self, slots: Slots) -> tuple[float, float]:
        began = time.perf_counter()
        self._unsent.append(self._framer.infer(slots))
        await self._flush()
        return began, time.perf_counter()

    async def _receive(self, slots: Slots, times: tuple[float, float]) -> list[np.ndarray]:
        """The chunks of an infer's real rows, for each leaf of the action."""
        link, (began, sent) = self._link, times
        assert link is not None
        reply = await self._until_stopped(link.receive(lambda: self._explain_wait(slots)))
        if self._plan.receipts and reply == STOPPING:
            raise _ServerStopping
        chunks, seconds, settled = self._reader.read(reply, slots.indices, slots.real)
        if not self._plan.receipts:  # but for those that were sent after this infer
            settled = self._receipts.sent - len(self._asked)
        self._receipts.confirmed(settled or 0)
        self._answered, self._waited = True, time.perf_counter() - sent
        self._stats.exchanged(sent - began, self._waited, seconds, link.latency)
        return chunks

    async def _take_turn(self, slots: Slots) -> None:
        """An infer whose answer is not used."""
        await self._receive(slots, await self._send(slots))

    async def _ask(self, group: Group) -> None:
        while self._source.congested() and not self._stopping():
            await self._flush()  # and wait here, because owing an infer runs no timer on the server
            await asyncio.sleep(0.01)
            self._stats.disk_wait += 0.01
        slots = self._framer.slots(group, asking := self._askable(group))
        self._asked.append(_Asked(group, asking, slots, await self._send(slots)))

    def _may_overlap(self, group: Group) -> bool:
        """Whether the group can ask before a slow server has answered the one before it."""
        if len(self._asked) > 1 or self._waited < _SLOW or self._wanted is not None:
            return False
        if self._asked[0].group.members is self._all:  # after a stall, it has this group's envs too
            return False
        quorum = self._quorum(group, self._idle(group), self._options.min_batch, self._envs.max_lag)
        return self._source.ready(quorum, min(_BRIEF, self._waited / 2))

    async def _start_oldest(self) -> None:
        """Wait for the next answer, and start the envs on it."""
        group, asking, slots, times = self._asked.popleft()
        chunks = await self._receive(slots, times)
        if self._replan:
            self._check_horizon(len(chunks[0]))
            chunks = [chunk[: self._replan] for chunk in chunks]
        if self._stopping() or not len(ids := asking.nonzero()[0]):
            return
        self._owed |= asking
        if group.members is not self._all:
            self._start(group, ids, chunks)
            return
        # The first infer is for all groups. Started apart, they finish in their order.
        for part in self._plan.groups:
            own = part.members[ids]
            self._start(part, ids[own], [chunk[:, own] for chunk in chunks])

    def _start(self, group: Group, ids: np.ndarray, chunks: list[np.ndarray]) -> None:
        if (horizon := len(chunks[0])) == 1:
            chunks, horizon = [chunk[0] for chunk in chunks], 0
        self._source.submit(ids, chunks, horizon, group.may_skip)

    def _check_horizon(self, horizon: int | None) -> None:
        if self._replan and horizon and self._replan > horizon:
            raise ConfigError(
                f"--runner.replan-steps is {self._replan}, but the server's chunks have only "
                f"{horizon} steps. Lower it, or raise the server's horizon."
            )

    def _explain_wait(self, slots: Slots) -> str:
        rows = len(slots.envs)
        if self._plan.lockstep:
            return "an action. A lockstep server answers once all its env slots are filled."
        return (
            f"an action for {rows} rows. The server may be learning, or waiting for another "
            f"client that is idle, or started with a --mini-infer-batch-size above {rows}. It "
            "counts the rows of all connections, so pass --min-batch with that number divided by "
            "the number of processes, rounded up."
        )


def _check_rewards(rewards: np.ndarray) -> None:
    if 0 in (usable := usable_rewards(rewards)).tobytes():
        raise ProtocolError(
            f"Env {usable.argmin()} returned a reward that is NaN or infinite, which would ruin "
            "the server's run. Mend the env."
        )


class _GaveUp(Exception):
    """The run is stopping, and what it waited for did not come."""


class _ServerStopping(Exception):
    """It gives no more actions, and waits for our last feedback."""
