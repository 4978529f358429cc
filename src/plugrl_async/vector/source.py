"""The engine's inner interface, over local workers or remote hosts: `submit`, `ready` and `take`.

Everything that drives envs or records them uses this and nothing beneath it.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

import numpy as np
from gymnasium.error import ClosedEnvironmentError
from gymnasium.vector import AutoresetMode

from plugrl_async._base.signals import uninterrupted
from plugrl_async._base.spaces import Batched, Tree
from plugrl_async._base.wakeup import WakeUp
from plugrl_async.errors import CallTimeout, EnvError, InvalidAction, NotReady, WrongCount
from plugrl_async.vector import checks
from plugrl_async.vector.delivery import Delivery
from plugrl_async.vector.drop_in.exceptions import also
from plugrl_async.vector.shared.env_state import EnvState
from plugrl_async.vector.waiting import Quorum, Waiting

ActionColumns = Sequence[np.ndarray]  # one for each leaf of the action space
_MAX_REWARD = np.array(3e38)  # what float32 holds


class FaultKind(StrEnum):
    EXCEPTION = "exception"
    DEATH = "death"
    HANG = "hang"
    RECYCLE = "recycle"  # no fault of an env's, but it is replaced all the same
    OFFLINE = "offline"


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    env_ids: tuple[int, ...]
    message: str


class PerEnv(list[Any]):
    """Reset options that differ from env to env. An env with an `EnvState` is restored to that."""

    @classmethod
    def of(cls, options: "ResetOptions", size: int) -> "PerEnv":
        return options if isinstance(options, cls) else cls([options] * size)


ResetOptions = dict[str, Any] | PerEnv | None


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
    """Sees every action that is accepted and every result that is delivered.

    Attributes:
        keeps_records: It may be shown a result before that is taken, and then sees it only once.
    """

    keeps_records = False

    def accepted(self, ids: np.ndarray, columns: ActionColumns, horizon: int) -> None:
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

    def __init__(self, wake_up: WakeUp) -> None:
        super().__init__(wake_up)
        self.on_fault: Callable[[Fault], None] = lambda fault: None
        self.taps: list[Tap] = []
        self._recorded: np.ndarray | None = None  # the envs with a result that was recorded early
        self._restoring: dict[int, EnvState] = {}  # by env, until its result is taken
        self.closed = False
        # Ctrl-C can land after a command was sent and before we noted that, so we may send it
        # again. Workers and hosts skip a command whose ticket they have already seen.
        self.ticket = 0
        self.moves = 0  # grows with every submit, take and reset, and each call that moves an env
        self.moving_call: str | None = None  # the name of the latest such call

    def submit(
        self,
        ids: Any,
        actions: Batched,
        horizon: int = 0,
        leave: int | None = None,
        from_user: bool = False,
    ) -> None:
        """Start idle envs on actions, or raise and start none. Nothing else starts a step.

        Args:
            ids: The envs. With None, `actions` has a row for every env, and the rows of envs that
                have a result pending are ignored.
            actions: A column for each leaf of the action space, of shape [ids, ...].
            horizon: For chunks, their length. Columns are then [horizon, ids, ...].
            leave: That of the quorum which will follow, if it is known. A remote host batches its
                rows by it.
            from_user: Nobody has checked `ids` and `actions`, which are nested like their space.
        """
        self.ticket += 1
        as_one_array = actions
        if not from_user:
            as_one_array = actions[0] if len(actions) == 1 else None
        if not horizon and self._submit_by_kernel(ids, as_one_array):
            self.moves += 1
            return
        table, columns = self.table, actions
        if from_user:
            ids = None if ids is None else checks.env_id_array(ids, table.size)
            rows = table.size if ids is None else len(ids)
            lead = (horizon, rows) if horizon else (rows,)
            columns = checks.action_columns(self.actions, actions, lead)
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
        if horizon and table.block_starts is not None:
            raise InvalidAction("A batched env cannot stop a chunk at one row's episode end.")
        if len(ids):
            self._check_actions(columns, horizon)
            for tap in self.taps:
                tap.accepted(ids, columns, horizon)
            self._post(self._post_steps, mask, ids, columns, horizon, leave)

    def _submit_by_kernel(self, ids: Any, actions: Any) -> bool:
        """Do all of `submit` in one compiled call, if the arguments need no conversion.

        It may always answer False, and has then done nothing.
        """
        return False

    def reset(self, mask: np.ndarray, seeds: Sequence[int | None], options: ResetOptions) -> None:
        """Reset envs that are settled, and drop their results. `seeds` is by env id."""
        self.take(mask)
        self.ticket += 1
        self._post(self._post_resets, mask, seeds, options)

    def restore(self, states: dict[int, EnvState]) -> None:
        """As `reset`, but the envs go on from these states, which fit them."""
        size = self.table.size
        self.reset(
            self.mask_of(np.array([*states])), [None] * size, PerEnv(map(states.get, range(size)))
        )
        self._restoring |= states

    def take(self, among: np.ndarray | None = None, counts_lag: bool = False) -> Delivery:
        """Deliver what `ready` found finished. With `counts_lag`, the rest count as skipped."""
        table, taps = self.table, self.taps
        self.moves += 1
        if self._recorded is not None:
            taps = self._finish_recording(table.finished if among is None else among)
        delivery = Delivery(table, among)
        if table.tracks_ends:
            np.copyto(table.ended, delivery.ended, where=delivery.mask)
        if self._restoring:
            self._note_restored(delivery)
        if delivery.whole:
            table.lag = None
        elif counts_lag or table.lag is not None:
            waiting = table.pending if among is None else table.pending & among
            lag_before = 0 if table.lag is None else table.lag
            table.lag = (lag_before + (waiting & counts_lag)) * ~delivery.mask
        for tap in taps:
            tap.delivered(delivery)
        if self._waiters:
            self.look_again()
        return delivery

    def _note_restored(self, delivery: Delivery) -> None:
        taken = {i: self._restoring.pop(i) for i in [*self._restoring] if delivery.mask[i]}
        states = {i: x for i, x in taken.items() if "refused" not in delivery.extras.get(i, ())}
        delivery.restored = {i: state.progress for i, state in states.items()}
        if not self.table.same_step:
            self.table.ended[[i for i, state in states.items() if state.has_ended]] = True

    def record_early(self, among: np.ndarray) -> None:
        """Show these envs' finished results to the taps that keep records, and take none.

        This is for results that nobody can use yet, and that a kill should not lose.
        """
        recorded = self.table.none if self._recorded is None else self._recorded
        delivery = Delivery(self.table, among > recorded)
        self._recorded = recorded | delivery.mask
        try:
            for tap in self.taps:
                if tap.keeps_records:
                    tap.delivered(delivery)
        finally:
            delivery.put_back()

    def _finish_recording(self, among: np.ndarray) -> list[Tap]:
        """Record the rest of what is about to be taken. Returns the taps that have not seen it."""
        self.record_early(among)
        assert self._recorded is not None
        left = self._recorded > among
        self._recorded = left if left.any() else None
        return [tap for tap in self.taps if not tap.keeps_records]

    def settle(self, among: np.ndarray, timeout: float | None = None, at_least: int = 0) -> None:
        """Wait until none of these envs is running, but for those that are offline."""
        if not self.ready(Quorum(among, 0, at_least), timeout):
            late = np.flatnonzero(self.table.running() & among).tolist()
            raise CallTimeout(f"Envs {late} were still running after {timeout} s. They go on.")

    def mask_of(self, ids: np.ndarray) -> np.ndarray:
        mask, block_starts = self.table.mask_of(ids), self.table.block_starts
        if block_starts is not None and (mask != mask[block_starts]).any():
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

    def trace(self, infos: bool = False) -> None:
        """From now on, results carry the earlier steps of their chunks, where that can be done."""

    def count_moving_calls(self) -> None:
        """From now on, a call that changes an env's state counts among the `moves`."""

    def tell_unscaled_returns(self) -> None:
        """From now on, envs with wrappers that scale rewards end episodes with that info."""

    def check_options(self, options: ResetOptions) -> None:
        """Raise for reset options that this kind of source cannot carry."""

    def check_states(self, by_env: dict[int, EnvState]) -> None:
        """Raise for states that this kind of source cannot carry."""

    def _check_actions(self, columns: ActionColumns, horizon: int) -> None:
        """Raise for actions that this kind of source cannot carry."""

    @abstractmethod
    def _post_steps(
        self,
        mask: np.ndarray,
        ids: np.ndarray,
        columns: ActionColumns,
        horizon: int,
        leave: int | None,
    ) -> None:
        """Like `_post_resets`, it may run twice with one ticket, and raises before it sends."""

    @abstractmethod
    def _post_resets(self, mask: np.ndarray, seeds: Sequence[int | None], options: Any) -> None: ...

    @abstractmethod
    def call(
        self, verb: str, name: str, args: Sequence[Any], kwargs: dict[str, Any], ids: Sequence[int]
    ) -> list[Any]:
        """Use an attribute of envs, once they are settled. For "set", `args` has a value per id.

        "save" gives each env's `EnvState`, and "kind" its `Kind`. Either may give a `Refusal`.
        """

    @abstractmethod
    def _close(self, timeout: float | None) -> None: ...
