"""Talk to a server on one connection: groups of envs take turns, each with an infer and a feedback.

While the server works on one group's infer, the other groups simulate.
"""

import asyncio
import time
from collections import deque
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from plugrl_async.client.feedback import prepare_feedback
from plugrl_async.client.framing import Framer, Slots
from plugrl_async.client.gathering import Gatherer
from plugrl_async.client.link import Disconnected, Link
from plugrl_async.client.plan import Group, Plan
from plugrl_async.client.run import Run, RunSettings
from plugrl_async.client.stopping import GRACE, Stopper
from plugrl_async.errors import ConfigError, ProtocolError
from plugrl_async.protocol import codec, messages
from plugrl_async.protocol.actions import STOPPING, ActionReader
from plugrl_async.vector.waiting import Quorum

_LAST_STEP_SECONDS = 8.0  # that envs get when the server stops, which waits a little longer
_SLOW = 0.002  # a round trip of this length leaves time to ask for another group


class _Asked(NamedTuple):
    group: Group
    asking: np.ndarray  # a mask of its envs that want an action
    slots: Slots
    times: tuple[float, float]  # when sending began, and ended


class _ServerStopping(Exception):
    """It gives no more actions, and waits for our last feedback."""


def check_horizon(settings: RunSettings, horizon: int | None) -> None:
    if settings.replan_steps and horizon and settings.replan_steps > horizon:
        raise ConfigError(
            f"--runner.replan-steps is {settings.replan_steps}, but the server's chunks have only "
            f"{horizon} steps. Lower it, or raise the server's horizon."
        )


class Conversation:
    def __init__(self, run: Run, plan: Plan, link: Link, stopper: Stopper) -> None:
        self._run, self._plan, self._link, self._stopper = run, plan, link, stopper
        self._source, self._table = run.envs.source, run.envs.source.table
        self._options, self._stats, self._wanted = run.options, run.stats, run.settings.wanted
        self._gatherer = Gatherer(run, plan, link, stopper)
        self._framer = Framer(self._table, run.wire, run.reports, plan, run.infos)
        self._reader = ActionReader(run.envs.single_action_space)
        self._unsent: list[bytes] = []  # a feedback that will leave with the next infer
        self._asked: deque[_Asked] = deque()  # the infers that have had no answer
        self._waited = 0.0  # for the last answer
        self.answered = False  # whether the server has sent any action

    async def run(self) -> None:
        """Until the run stops. Raises `Disconnected` or `ServerStopped` if that comes first."""
        try:
            await self._take_turns()
        except _ServerStopping:
            await self._leave(_LAST_STEP_SECONDS)
            # The server now closes the connection. Its reason says whether the training is over.
            if not self._stopper.is_stopping:
                await self._next_message("the server to close the connection.")
                raise ProtocolError("The server sent a message after its receipt.") from None
            return
        await (self._leave(GRACE) if self._plan.receipts else self._wind_down())
        await self._flush()
        if not self._stopper.is_stopping:
            raise Disconnected("restarts and stalls have used up its env indices")

    async def _take_turns(self) -> None:
        """Until the run stops, or the connection has no env indices left."""
        plan, stats = self._plan, self._stats
        order = cycle(plan.groups)
        group = next(order)
        # The protocol wants a feedback between two infers, and at the start there is nothing to
        # feed back. So compact batching asks for all groups in one first infer.
        if not plan.padded:
            slots = self._table.everyone
            group = Group(self._table.all, slots, 0 if plan.lockstep else len(slots))
        await self._gatherer.wait_for_batch(group)
        self._run.take(group.members)
        await self._ask(group)
        await self._start_oldest()
        order = order if plan.padded else cycle(plan.groups)
        while not (self._stopper.is_stopping or self._framer.used_up):
            group = next(order)
            while self._asked and not (plan.overlaps and self._may_overlap(group)):
                await self._start_oldest()
            if self._stopper.is_stopping:
                break
            while self._wanted is not None and not (
                self._gatherer.has_work(group) or self._stopper.check()
            ):
                group = next(order)
            began = time.perf_counter()
            in_time = await self._gatherer.gather(group)
            stats.env_wait += time.perf_counter() - began
            if not in_time and not plan.padded:
                group = Group(self._table.all, self._table.everyone, self._table.size)
            self._feed_back(group)
            if not plan.padded and self._gatherer.idle(group) < self._options.min_batch:
                await self._outlast_stall(group)
            await self._ask(group)
        while self._asked:
            await self._start_oldest()

    def _groups_that_owe(self) -> list[Group]:
        everyone = Group(self._table.all, self._table.everyone, self._table.size)
        groups = self._plan.groups if self._plan.padded else [everyone]
        return [group for group in groups if (self._run.owed & group.members).any()]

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
        receipt = await self._next_message(
            "the last steps to be learned.", self._run.settings.learner_seconds
        )
        messages.expect_type(receipt, "receipt")
        self._run.receipts.confirmed(settled := messages.read_count(receipt, "settled"))
        if settled >= self._run.receipts.sent:
            self._run.receipts.confirm_everything()

    async def _next_message(self, awaited: str, grace: float | None = GRACE) -> dict[str, Any]:
        return codec.decode(
            await self._stopper.wait_for(self._link.receive(lambda: awaited), grace)
        )

    async def _wind_down(self) -> None:
        """`_leave`, for a server without receipts. The answer to an infer stands for one."""
        plan = self._plan
        await self._source.ready_async(Quorum(), GRACE)
        for group in self._groups_that_owe():
            # Ask only for the envs that were just fed back. Other idle ones got an action after the
            # stop and never ran it, so the server would refuse a second.
            idle = self._feed_back(group)
            if plan.lockstep or (not plan.padded and idle.sum() < self._options.min_batch):
                return
            await self._take_turn(self._framer.slots(group, idle))
        if not self._run.owed.any():
            self._run.receipts.confirm_everything()

    async def _outlast_stall(self, group: Group) -> None:
        """The protocol wants an infer, but the envs still owe feedback for their last actions.

        So once they have finished, an infer under spare indices takes the turn. They are then fed
        back as usual, and the server can link their steps.
        """
        rows = self._options.min_batch
        if not self._stopper.is_stopping:
            self._run.warn_once(
                "Too few envs finished within --stuck-timeout, which costs an unused inference "
                "each time. Shorten the chunks, or raise it with the server's feedback timeout."
            )
        await self._flush()
        await self._gatherer.wait_for_batch(group)
        await self._take_turn(self._framer.spare_slots(group.envs[:rows]))
        self._feed_back(group)

    def _feed_back(self, group: Group) -> np.ndarray:
        """Queue a feedback. Returns the mask of the envs that were delivered."""
        message, delivered = prepare_feedback(self._run, self._plan, self._framer, group)
        self._unsent.append(message)
        return delivered

    async def _flush(self) -> None:
        frames, self._unsent = self._unsent, []
        if frames and not self._link.send_now(frames):
            await self._stopper.wait_for(self._link.send(frames))
        self._stats.sent_bytes += sum(map(len, frames))

    async def _send(self, slots: Slots) -> tuple[float, float]:
        began = time.perf_counter()
        self._unsent.append(self._framer.infer(slots))
        await self._flush()
        return began, time.perf_counter()

    async def _receive(self, slots: Slots, times: tuple[float, float]) -> list[np.ndarray]:
        """The chunks of an infer's real rows, for each leaf of the action."""
        link, (began, sent) = self._link, times
        reply = await self._stopper.wait_for(link.receive(lambda: self._explain_wait(slots)))
        if self._plan.receipts and reply == STOPPING:
            raise _ServerStopping
        chunks, seconds, settled, version = self._reader.read(reply, slots.indices, slots.real)
        self._stats.actor = None if version is None else (self._plan.policy, version)
        # A plain server's answer confirms every feedback that was sent before its infer.
        if not self._plan.receipts:
            settled = self._run.receipts.sent - len(self._asked)
        self._run.receipts.confirmed(settled or 0)
        self.answered, self._waited = True, time.perf_counter() - sent
        self._stats.exchanged(sent - began, self._waited, seconds, link.latency)
        return chunks

    async def _take_turn(self, slots: Slots) -> None:
        """An infer whose answer is not used."""
        await self._receive(slots, await self._send(slots))

    async def _ask(self, group: Group) -> None:
        while self._source.congested() and not self._stopper.check():
            # The disk is behind. We wait between a feedback and the next infer, because that is
            # when the server runs no timer.
            await self._flush()
            await asyncio.sleep(0.01)
            self._stats.disk_wait += 0.01
        slots = self._framer.slots(group, asking := self._gatherer.askable(group))
        if self._plan.lockstep and self._run.settings.game and not asking.all():
            raise ConfigError(
                "A lockstep server needs a row of every agent in every step, and in this game some "
                "wait for their turn, or have died. Use a server that is not in lockstep."
            )
        self._asked.append(_Asked(group, asking, slots, await self._send(slots)))

    def _may_overlap(self, group: Group) -> bool:
        """Whether the group can ask before a slow server has answered the one before it."""
        if len(self._asked) > 1 or self._waited < _SLOW or self._wanted is not None:
            return False
        # After a stall, one infer is for all envs, and so for this group's too.
        if self._asked[0].group.members is self._table.all:
            return False
        return self._gatherer.is_ready_within(group, self._waited / 2)

    async def _start_oldest(self) -> None:
        """Wait for the next answer, and start the envs on it."""
        group, asking, slots, times = self._asked.popleft()
        chunks = await self._receive(slots, times)
        if self._run.settings.replan_steps:
            check_horizon(self._run.settings, len(chunks[0]))
            chunks = [chunk[: self._run.settings.replan_steps] for chunk in chunks]
        if self._stopper.check() or not len(ids := asking.nonzero()[0]):
            return
        self._run.owed |= asking
        if group.members is not self._table.all:
            self._start(group, ids, chunks)
            return
        # This infer was for all groups. We start them one by one, so that they finish in the order
        # of their turns.
        for part in self._plan.groups:
            own = part.members[ids]
            self._start(part, ids[own], [chunk[:, own] for chunk in chunks])

    def _start(self, group: Group, ids: np.ndarray, chunks: list[np.ndarray]) -> None:
        if (horizon := len(chunks[0])) == 1:
            chunks, horizon = [chunk[0] for chunk in chunks], 0
        self._source.submit(ids, chunks, horizon, group.may_skip)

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
