"""The engine's inner interface, over local workers or remote hosts: `submit`, `ready` and `take`.

Everything that drives envs or records them uses this and nothing beneath it.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from gymnasium.error import ClosedEnvironmentError
from gymnasium.vector import AutoresetMode

from plugrl_async._base.bell import Bell
from plugrl_async._base.interrupts import uninterrupted
from plugrl_async._base.spaces import Tree
from plugrl_async.errors import CallTimeout, EnvError, InvalidAction, NotReady, WrongCount
from plugrl_async.vector.catching import also
from plugrl_async.vector.delivery import Delivery
from plugrl_async.vector.waiting import Quorum, Waiting

Columns = Sequence[np.ndarray]  # one for each leaf of the action space
_MAX_REWARD = np.array(3e38)  # what float32 holds


@dataclass(frozen=True)
class Fault:
    kind: str  # exception, death, hang, recycle or offline
    env_ids: tuple[int, ...]
    message: str


class PerEnv(list[Any]):
    """Reset options that differ from env to env."""

    @classmethod
    def of(cls, options: Any, size: int) -> "PerEnv":
        return options if isinstance(options, cls) else cls([options] * size)


class Unreadable(EnvError):
    """A result cannot be unpickled. Its env is unharmed, so resetting all envs ends the failure."""


def fresh_seed(base: int | None, life: int) -> int:
    """The seed of an env's `life`th rebuild. It has 30 bits, as native envs take a C int."""
    entropy = np.random.SeedSequence(None if base is None else [base, life])
    return int(entropy.generate_state(1)[0] >> 2)


def usable_rewards(rewards: Any) -> Any:
    """Which of them are finite, also as the float32 that is sent."""
    return abs(rewards) < _MAX_REWARD


class Tap:
    """Sees every action that is accepted and every result that is delivered."""

    def accepted(self, ids: np.ndarray, columns: Columns, horizon: int) -> None:
        """Called before the actions are posted. Each column has a row for each of `ids`."""

    def delivered(self, delivery: Delivery) -> None:
        """Called before the caller of `take` sees it."""

    def congested(self) -> bool:
        """Whether new steps should wait until this tap has caught up."""
        return False


class Source(Waiting):
    actions: Tree
    mode: AutoresetMode
    metadata: dict[str, Any]
    render_mode: str | None = None
    refuses_wild_rewards = False
    may_go_offline = False  # whether even a call that skips nothing can have dummies

    def __init__(self, bell: Bell) -> None:
        super().__init__(bell)
        self.on_fault: Callable[[Fault], None] = lambda fault: None
        self.taps: list[Tap] = []
        self.closed = False
        self.ticket = 0  # numbers each posting, so that its repeat after a Ctrl-C is ignored
        self.moves = 0  # grows with every submit, take and reset, and each call that moves an env
        self.moving_call: str | None = None  # the name of the latest such call

    def submit(
        self, ids: np.ndarray | None, columns: Columns, horizon: int = 0, leave: int | None = None
    ) -> None:
        """Start idle envs on actions, or raise and start none.

        Columns are [ids, ...], or [horizon, ids, ...] for chunks. With `ids` None they have a row
        for every env, and those of pending envs are ignored. `leave` is that of the quorum that
        will follow, if it is known: a remote host batches its rows by it.
        """
        if not horizon and self.submit_as_is(ids, columns[0] if len(columns) == 1 else None):
            return
        table = self.table
        if ids is not None:
            mask = self.idle_mask(ids)
        elif 1 not in table.pending.tobytes():
            ids, mask = table.everyone, table.all
        else:
            mask = table.pending ^ table.all
            ids = mask.nonzero()[0]
            columns = [column.take(ids, 0) for column in columns]
        if not table.autoresets and (ended := mask & table.ended).any():
            raise NotReady(
                f"Envs {np.flatnonzero(ended).tolist()} have ended, and autoreset is disabled. "
                "Call reset(options={'reset_mask': mask}) first."
            )
        if horizon and table.heads is not None:
            raise InvalidAction("A batched env cannot stop a chunk at one row's episode end.")
        if len(ids):
            self._check_actions(columns, horizon)
            for tap in self.taps:
                tap.accepted(ids, columns, horizon)
            self._post(self._post_steps, mask, ids, columns, horizon, leave)

    def submit_as_is(self, ids: Any, actions: Any) -> bool:
        """A shortcut for `submit`, with arguments that nobody has checked.

        It may always answer False, and has then done nothing.
        """
        return False

    def reset(self, mask: np.ndarray, seeds: Sequence[int | None], options: Any) -> None:
        """Reset envs that are settled, and drop their results. `seeds` is by env id."""
        self.take(mask)
        self._post(self._post_resets, mask, seeds, options)

    def take(self, among: np.ndarray | None = None, counts_lag: bool = False) -> Delivery:
        """Deliver what `ready` found finished. With `counts_lag`, the rest count as skipped."""
        table = self.table
        self.moves += 1
        delivery = Delivery(table, among)
        if table.tracks_ends:
            np.copyto(table.ended, delivery.ended, where=delivery.mask)
        if delivery.whole:
            table.lag = None
        elif counts_lag or table.lag is not None:
            skipped = counts_lag & (table.pending if among is None else table.pending & among)
            table.lag = (skipped + (0 if table.lag is None else table.lag)) * ~delivery.mask
        for tap in self.taps:
            tap.delivered(delivery)
        if self._waiters:
            self.look_again()
        return delivery

    def settle(self, among: np.ndarray, timeout: float | None = None, at_least: int = 0) -> None:
        """Wait until none of these envs is running, but for those that are offline."""
        if not self.ready(Quorum(among, 0, at_least), timeout):
            late = np.flatnonzero(self.table.running() & among).tolist()
            raise CallTimeout(f"Envs {late} were still running after {timeout} s. They go on.")

    def mask_of(self, ids: np.ndarray) -> np.ndarray:
        mask, heads = self.table.mask_of(ids), self.table.heads
        if heads is not None and (mask != mask[heads]).any():
            raise WrongCount("The rows of a batched env go together. Name whole blocks.")
        return mask

    def idle_mask(self, ids: np.ndarray, among: np.ndarray | None = None) -> np.ndarray:
        """Raises if one of the envs has a result pending, unless it is outside `among`."""
        mask, pending = self.mask_of(ids), self.table.pending
        if 1 in (busy := mask & (pending if among is None else pending & among)).tobytes():
            raise NotReady(
                f"Envs {np.flatnonzero(busy).tolist()} have a result pending. recv() it first."
            )
        return mask

    def check_open(self, what: str) -> Self:
        if self.closed:
            error = NotReady(f"{what}() came after close(). Make a new vector env.")
            raise also(error, ClosedEnvironmentError)
        if self.failure is not None:
            raise self.failure
        return self

    def close(self, timeout: float | None = None) -> None:
        if not self.closed:
            self.closed, self.failure = True, NotReady("The vector env was closed meanwhile.")
            self._stop_watching()
            self._close(timeout)

    def congested(self) -> bool:
        return any(tap.congested() for tap in self.taps)

    def _post(self, post: Callable[..., None], mask: np.ndarray, *arguments: Any) -> None:
        self.ticket += 1
        self.moves += 1

        def start() -> None:
            post(mask, *arguments)
            self.table.pending |= mask

        uninterrupted(start)
        self.look_again()

    def owes_reset(self, ids: np.ndarray) -> np.ndarray:
        """In same-step mode: whose restart marker came without the next episode's start."""
        return np.zeros(len(ids), bool)

    def refuse_wild_rewards(self, if_restarting: bool = False) -> None:
        """From now on, a reward that is not usable is its env's fault, where that can be done."""

    def count_moving_calls(self) -> None:
        """From now on, a call that changes an env's state counts among the `moves`."""

    def check_options(self, options: Any) -> None:
        """Raise for reset options that this kind of source cannot carry."""

    def _check_actions(self, columns: Columns, horizon: int) -> None:
        """Raise for actions that this kind of source cannot carry."""

    @abstractmethod
    def _post_steps(
        self, mask: np.ndarray, ids: np.ndarray, columns: Columns, horizon: int, leave: int | None
    ) -> None:
        """Like `_post_resets`, it may run twice with one ticket, and raises before it sends."""

    @abstractmethod
    def _post_resets(self, mask: np.ndarray, seeds: Sequence[int | None], options: Any) -> None: ...

    @abstractmethod
    def call(self, verb: str, name: str, args: Any, kwargs: Any, ids: Sequence[int]) -> list[Any]:
        """Use an attribute of envs, once they are settled. For "set", `args` has a value per id."""

    @abstractmethod
    def _close(self, timeout: float | None) -> None: ...
