"""Decide which envs of a group go into its next message, and wait until enough have finished."""

import time
from collections.abc import Awaitable

import numpy as np

from plugrl_async.client.link import Link
from plugrl_async.client.plan import Group, Plan
from plugrl_async.client.run import Run
from plugrl_async.client.stopping import GaveUp, Stopper
from plugrl_async.vector.shared.rows import count
from plugrl_async.vector.waiting import Quorum

_BRIEF = 0.1  # a wait this short blocks the event loop, which costs less than a turn of it


class Gatherer:
    def __init__(self, run: Run, plan: Plan, link: Link, stopper: Stopper) -> None:
        self._run, self._plan, self._link, self._stopper = run, plan, link, stopper
        self._envs, self._source, self._table = run.envs, run.envs.source, run.envs.source.table
        self._options, self._wanted = run.options, run.settings.wanted

    def idle(self, group: Group) -> int:
        return count(group.members > self._table.pending)

    def has_work(self, group: Group) -> bool:
        return bool((group.members & (self._run.owed | self._live())).any())

    def askable(self, group: Group) -> np.ndarray:
        """A mask of the group's envs that need an action."""
        idle = group.members > self._table.pending
        if self._wanted is None:
            return idle
        live = idle & self._live()
        return live if live.any() or self._plan.padded else idle

    def gather(self, group: Group) -> Awaitable[bool]:
        """Wait until the group may be sent. False if the server's feedback timer comes first."""
        live = group.members if self._wanted is None else group.members & self._live()
        idle, rows = count(live > self._table.pending), self._options.min_batch
        timeout = None if self._plan.lockstep else self._options.stuck_timeout
        return self._wait(self._quorum(group, idle, rows, self._envs.max_lag), timeout)

    def wait_for_batch(self, group: Group) -> Awaitable[bool]:
        """Wait, for however long it takes, until the group has enough idle envs for an infer."""
        return self._wait(self._quorum(group, self.idle(group), self._options.min_batch), None)

    def is_ready_within(self, group: Group, seconds: float) -> bool:
        """Whether the group may be sent after a wait that is too brief to leave the event loop."""
        quorum = self._quorum(group, self.idle(group), self._options.min_batch, self._envs.max_lag)
        return self._source.ready(quorum, min(_BRIEF, seconds))

    def _live(self) -> np.ndarray:
        """The envs that get actions. Where a server needs rows, finished ones play on."""
        retiring = not self._plan.lockstep and self._options.min_batch == 1
        return self._wanted if self._wanted is not None and retiring else self._table.all

    def _quorum(self, group: Group, idle: int, rows: int, max_lag: int | None = None) -> Quorum:
        """All but those that the group may skip, and with its `idle` envs at least `rows`."""
        pending = count(group.members & self._table.pending)
        # A game may have agents that no wait brings back, because they have died.
        needs_all = self._plan.lockstep and self._run.settings.game is None
        at_least = pending if needs_all else min(pending, rows - idle)
        return self._envs.quorum(group.members, group.may_skip, at_least, max_lag)

    async def _wait(self, quorum: Quorum, timeout: float | None) -> bool:
        """Wait for envs, but look up now and then for a stop or a lost connection."""
        if self._source.ready(quorum, _BRIEF):
            return True
        deadline = time.monotonic() + (timeout or np.inf)
        while not await self._source.ready_async(quorum, min(0.25, deadline - time.monotonic())):
            self._link.check()
            if self._stopper.check() and timeout is None:
                raise GaveUp
            if self._stopper.is_stopping or time.monotonic() >= deadline:
                return False
        return True
