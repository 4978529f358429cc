"""The skipping vector env, whatever its source: masks, dummies, `step`, `send` and `recv`."""

import os
import time
import warnings
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError, ResetNeeded
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space, create_empty_array

from plugrl_async._base.spaces import Misfit
from plugrl_async.errors import (
    CallTimeout,
    ConfigError,
    EnvError,
    InvalidAction,
    NotReady,
    PlugRLAsyncError,
    WrongCount,
)
from plugrl_async.vector import checks
from plugrl_async.vector.auto_skip import AutoSkip
from plugrl_async.vector.catching import also, also_its_cause
from plugrl_async.vector.delivery import Delivery
from plugrl_async.vector.episodes import EpisodeLog, EpisodeRecord
from plugrl_async.vector.shared.rows import count, skip_count
from plugrl_async.vector.source import Source, Unreadable
from plugrl_async.vector.waiting import Quorum

StepResult = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]

# The states in which envs cannot be stepped, each as the end of the error that says so.
_NEW = "before reset(). Call reset() first."
CALLING = "while a call is pending. Call call_wait()."
_STEPPING = "while a step is pending. Call step_wait() or reset()."
_RESETTING = "while a reset is pending. Call reset_wait()."
_INTERRUPTED = "after a call that was interrupted, whose rows are lost. Call reset()."
_REFUSED = "after a reset that was refused. Call reset()."
_PENDING = {_STEPPING: "step", _RESETTING: "reset", CALLING: "call"}  # by Gymnasium's names


@dataclass(frozen=True)
class Batch:
    """Real rows only. Row `k` belongs to env `env_ids[k]`."""

    env_ids: np.ndarray
    observations: Any
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: dict[str, Any]
    steps: np.ndarray  # env steps behind each row: 0 for a reset or marker, more for a chunk

    def __len__(self) -> int:
        return len(self.env_ids)


class SkippingVectorEnv(VectorEnv):
    """Not thread-safe: use one instance from one thread at a time."""

    def __init__(
        self,
        source: Source,
        skip: checks.Skip,
        max_lag: int | None,
        dummy: Literal["last", "zeros"],
        copy: bool,
        record_episodes: bool,
    ) -> None:
        self.source = source  # the inner interface; not public
        self._finalizer = weakref.finalize(self, _close_if_ours, source, os.getpid())
        self.num_envs = source.table.size
        self.single_observation_space = source.table.tree.space
        self.single_action_space = source.actions.space
        self.autoreset_mode = source.mode
        self.metadata = {**source.metadata, "autoreset_mode": source.mode}
        self.render_mode = source.render_mode
        self._auto: AutoSkip | None = None
        self.skip, self.max_lag, self.copy = skip, max_lag, copy
        self._zero_dummies = dummy == "zeros"
        self._buffers: list[np.ndarray] | None = None
        self._outputs: dict[str, np.ndarray] = {}
        self.uses_buffers = False  # of the caller's
        self._state: str | None = _NEW  # None while envs can be stepped
        self._was_reset = False
        self._resetting = source.table.all
        self._log = EpisodeLog(self.num_envs) if record_episodes else None

    @property
    def skip(self) -> checks.Skip:
        return self._skip

    @skip.setter
    def skip(self, skip: checks.Skip) -> None:
        checks.check_skipping(skip, None, "last")
        self._skip, self._leave = skip, skip_count(skip, self.num_envs)
        self._step_quorum = None if skip == "auto" else Quorum(None, self._leave, 1)
        if skip == "auto" and self._auto is None:
            self._auto = AutoSkip(self.source.table)
            self.source.taps.append(self._auto)

    def quorum(
        self, among: np.ndarray | None, leave: int, at_least: int, max_lag: int | None
    ) -> Quorum:
        """Not public. It leaves `leave` envs running, or with skip="auto" as many as suits."""
        if leave and self._skip == "auto" and self._auto is not None:
            return self._auto.quorum(among, at_least, max_lag)
        return Quorum(among, leave, at_least, max_lag)

    @property
    def counts_lag(self) -> bool:
        return self.max_lag is not None or self._skip == "auto"

    @cached_property
    def observation_space(self) -> Any:  # type: ignore[override]
        # On demand: the bounds of a batched image space are four more copies of the batch.
        return batch_space(self.single_observation_space, self.num_envs)

    @cached_property
    def action_space(self) -> Any:  # type: ignore[override]
        return batch_space(self.single_action_space, self.num_envs)

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
        timeout: float | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Reset all envs, or those in `options["reset_mask"]`. Pending results are dropped."""
        self.reset_async(seed, options, timeout)
        return self.reset_wait(timeout)

    def reset_async(
        self,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        source = self.source
        if not isinstance(source.failure, Unreadable):
            source.check_open("reset")
        seeds = checks.seed_list(seed, self.num_envs)
        mask = source.table.all
        if options is not None and "reset_mask" in options:
            options = dict(options)
            mask = self._reset_mask(options.pop("reset_mask"))
        source.check_options(options)
        while True:
            try:
                source.settle(mask, timeout)
                break
            except Unreadable:
                if not mask.all():
                    raise
                self._state, source.failure = _INTERRUPTED, None  # that result is dropped anyway
        self._state = _INTERRUPTED
        source.reset(mask, seeds, options)
        if self._log is not None:
            self._log.next_seeds |= {i: seeds[i] for i in np.flatnonzero(mask).tolist()}
        self._resetting, self._state = mask, _RESETTING

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        source = self.source.check_open("reset_wait")
        if self._state is not _RESETTING:
            raise nothing_pending("reset")
        # Even with every host away, a call has a valid row.
        source.settle(self._resetting, timeout, at_least=int(source.table.pending.all()))
        self._state = _INTERRUPTED
        delivery = source.take(self._resetting)
        if refusal := delivery.refusal():
            self._state = _REFUSED
            raise refusal
        valid, infos = ~source.table.pending, delivery.infos()
        self._add_flags(infos, delivery, None, valid, delivery.reset_only, delivery.restarted)
        observations = self._observations(valid)
        self._was_reset, self._state = True, None
        return observations, infos

    def step(self, actions: Any, timeout: float | None = None) -> StepResult:
        """Send each idle env its row of `actions`, and return once at most `skip` still run."""
        self.step_async(actions)
        return self.step_wait(timeout)

    def step_async(self, actions: Any) -> None:
        source = self._steppable("step")
        try:
            if not source.submit_as_is(None, actions):
                columns = checks.action_columns(source.actions, actions, (self.num_envs,))
                source.submit(None, columns, 0, self._leave)
            self._state = _STEPPING
        except BaseException as error:
            if not isinstance(error, PlugRLAsyncError) and source.table.pending.all():
                self._state = _STEPPING  # a Ctrl-C came after the actions went out
            raise

    def step_wait(self, timeout: float | None = None) -> StepResult:
        """After a `CallTimeout` the step is still pending: call this again."""
        source = self.source
        if self._state is not _STEPPING or source.failure is not None:
            source.check_open("step_wait")
            raise nothing_pending("step")
        if (quorum := self._step_quorum) is None or self.max_lag is not None:
            quorum = self.quorum(None, self._leave, 1, self.max_lag)
        if not source.ready(quorum, timeout):
            raise CallTimeout(
                f"The step was not complete after {timeout} s. It is still pending: call "
                "step_wait() to go on waiting, or reset()."
            )
        self._state = _INTERRUPTED
        delivery = source.take(None, quorum is not self._step_quorum)
        infos = delivery.infos()
        self._add_flags(
            infos, delivery, None, delivery.mask, delivery.reset_only, delivery.restarted
        )
        rewards, terminated, truncated = delivery.rewards, delivery.terminated, delivery.truncated
        if self._outputs:
            results = {"rewards": rewards, "terminated": terminated, "truncated": truncated}
            for name, buffer in self._outputs.items():
                buffer[...] = results[name]
            rewards, terminated, truncated = (results | self._outputs).values()
        observations = self._observations(delivery.mask)
        self._state = None
        return observations, rewards, terminated, truncated, infos

    def send(self, actions: Any, env_ids: Any = None, *, chunk: bool = False) -> None:
        """Start the idle envs `env_ids` (default: all) on `actions`, a row for each.

        With `chunk`, actions are [steps, rows, ...]. Each env runs them in order inside its
        worker, stops at its episode's end, and gives one row with the summed reward.
        """
        source = self._steppable("send")
        if env_ids is not None and not chunk and source.submit_as_is(env_ids, actions):
            return
        ids, horizon = checks.env_id_array(env_ids, self.num_envs), 0
        if chunk:
            with suppress(Misfit, TypeError):
                horizon = len(source.actions.leaves[0].pick(actions, "actions"))
            if not horizon:
                raise InvalidAction("A chunk is [steps, rows, ...], with at least one step.")
        lead = (horizon, len(ids)) if chunk else (len(ids),)
        source.submit(ids, checks.action_columns(source.actions, actions, lead), horizon)

    def recv(
        self,
        min_ready: int | None = None,
        timeout: float | None = None,
        *,
        env_ids: Any = None,
        by_id: bool = False,
    ) -> Batch:
        """Return every finished row, once there are `min_ready` or the timeout has passed.

        The default is all pending envs but the share `skip`. `env_ids` looks at those envs only.
        Rows are in the order they finished, or with `by_id` in the order of their envs.
        """
        quorum = self._recv_quorum(min_ready, timeout, env_ids)
        self.source.ready(quorum, timeout)
        return self._batch(quorum, by_id)

    async def recv_async(
        self, min_ready: int | None = None, timeout: float | None = None, *, env_ids: Any = None
    ) -> Batch:
        """`recv` for an asyncio loop. Cancelling it loses nothing."""
        quorum = self._recv_quorum(min_ready, timeout, env_ids)
        try:
            await self.source.ready_async(quorum, timeout)
        except EnvError as error:
            raise also_its_cause(error) from error.__cause__
        return self._batch(quorum, False)

    def _recv_quorum(self, min_ready: int | None, timeout: float | None, env_ids: Any) -> Quorum:
        source, among = self._steppable("recv"), None
        if env_ids is not None:
            among = source.mask_of(checks.env_id_array(env_ids, self.num_envs))
        pending = count(source.table.pending if among is None else source.table.pending & among)
        if timeout is None and (min_ready or 1) > pending and min_ready != 0:
            raise NotReady(
                f"recv() would wait for ever for {min_ready or 1} rows: {pending} envs are "
                "pending. send() first, or pass a timeout."
            )
        if min_ready is not None:
            return Quorum(among, None, min_ready)
        return self.quorum(among, skip_count(self._skip, pending), min(1, pending), self.max_lag)

    def _batch(self, quorum: Quorum, by_id: bool) -> Batch:
        table, rows = self.source.table, self.source.table.rows
        self._state = _INTERRUPTED
        delivery = self.source.take(quorum.among, quorum.leave is not None and self.counts_lag)
        ids = delivery.mask.nonzero()[0] if by_id else table.tracker.in_order(delivery.mask)
        as_is = by_id and delivery.whole
        flags = delivery.flags if as_is else delivery.flags.take(ids, 1)
        some = None if as_is else ids
        self._add_flags(infos := delivery.infos(some), delivery, some, flags[4], flags[2], flags[3])
        obs = table.tree.nest_batch(table.gather(rows.shown.take(ids)))
        rewards, steps = rows.reward.take(ids), rows.steps.take(ids)
        batch = Batch(ids, obs, rewards, flags[0], flags[1], infos, steps)
        self._state = None
        return batch

    def use_buffers(
        self, observations: Any, rewards: Any = None, terminated: Any = None, truncated: Any = None
    ) -> None:
        """Have `reset`, `step` and a `Stream` write into your NumPy arrays or torch CPU tensors.

        They return NumPy views of them, which the next `reset` or `step` overwrites. Call this
        again at any time to aim at other buffers, such as the next slice of a rollout.
        """
        tree = self.source.check_open("use_buffers").table.tree
        try:
            buffers = [
                checks.buffer_view(
                    x.pick(observations, "observations"), x.name("observations"), size, x.dtype
                )
                for x in tree.leaves
                for size in [(self.num_envs, *x.shape)]
            ]
        except Misfit as error:
            raise ConfigError(f"{error}.") from None
        given = {"rewards": rewards, "terminated": terminated, "truncated": truncated}
        self._outputs = {
            name: checks.buffer_view(buffer, name, (self.num_envs,), None)
            for name, buffer in given.items()
            if buffer is not None
        }
        self._buffers, self.uses_buffers = buffers, True

    def fill_buffers(self, valid: np.ndarray, ids: np.ndarray, outcome: list[np.ndarray]) -> None:
        """Not public. For a `Stream`, whose transitions of `ids` had these rewards and ends."""
        self._observations(valid)
        for name, values in zip(("rewards", "terminated", "truncated"), outcome):
            if (buffer := self._outputs.get(name)) is not None:
                buffer[...] = 0
                buffer[ids] = values

    def _observations(self, valid: np.ndarray) -> Any:
        table = self.source.table
        columns = self._buffers
        if columns is None:
            if table.tree.plain and self.copy and not self._zero_dummies:
                return table.rows.obs[0].take(table.rows.shown, 0)
            columns = table.gather(table.rows.shown)
            if not self.copy:
                self._buffers = columns
        else:
            for column, buffer in zip(table.rows.obs, columns, strict=True):
                column.take(table.rows.shown, 0, buffer, "clip")  # "raise" would copy twice
        if self._zero_dummies:
            for leaf, column in zip(table.tree.leaves, columns, strict=True):
                if leaf.opaque:
                    for i in np.flatnonzero(~valid):
                        column[i] = create_empty_array(leaf.space, 1)[0]  # type: ignore[index]
                else:
                    column[~valid] = 0
        return table.tree.nest_batch(columns)

    def _add_flags(
        self, infos: dict[str, Any], delivery: Delivery, ids: np.ndarray | None, *flags: np.ndarray
    ) -> None:
        """The engine's own infos, with a row for every env or for each of `ids`."""
        table = delivery.table
        everywhere = (table.all if ids is None else table.all[: len(ids)]).copy
        ours = {
            "valid": flags[0],
            "_valid": everywhere(),
            "reset_only": flags[1],
            "_reset_only": everywhere(),
            "restarted": flags[2],
            "_restarted": everywhere(),
        }
        if table.offline is not None:
            ours["offline"] = table.offline.copy() if ids is None else table.offline[ids]
            ours["_offline"] = everywhere()
        if self._log is not None:
            episode_ids = self._log.advance(delivery, time.time())
            ours["episode_id"] = episode_ids if ids is None else episode_ids[ids]
            ours["_episode_id"] = everywhere()
        if table.schemas or delivery.extras:
            for key in filter(infos.__contains__, [*ours][::2]):
                warnings.warn(f"The envs' info[{key!r}] appears as 'env_{key}'.", stacklevel=4)
                infos[f"env_{key}"], infos[f"_env_{key}"] = infos[key], infos[f"_{key}"]
        infos |= ours

    def finished_episodes(self) -> list[EpisodeRecord]:
        """The episodes that have ended since the last call. Needs `record_episodes=True`."""
        if self._log is None:
            raise NotReady("Episodes are not being recorded. Pass record_episodes=True.")
        return self._log.drain()

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env, or read an attribute. Waits for steps in flight first."""
        self._check_call(name)
        return tuple(self.source.call("call", name, args, kwargs, range(self.num_envs)))

    def _check_call(self, name: str) -> None:
        if name in ("reset", "step", "close"):
            raise ConfigError(f"Use the vector env's own {name}(), which keeps the rows in order.")
        if self._state is CALLING:
            self._steppable("call")

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        if not isinstance(values, (list, tuple)):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise WrongCount(f"Got {len(values)} values for {self.num_envs} envs.")
        self._check_call("set_attr")
        self.source.call("set", name, values, {}, range(self.num_envs))

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def close(self, **kwargs: Any) -> list[EpisodeRecord]:  # type: ignore[override]
        """End everything. With `record_episodes`, returns the episodes that were still open."""
        if self.closed:
            return []
        try:
            self.close_extras(**kwargs)
        finally:
            self.closed = True
        return self._log.close(time.time()) if self._log is not None else []

    def close_extras(self, timeout: float | None = None, terminate: bool = False, **_: Any) -> None:
        self._finalizer.detach()
        self.source.close(0.0 if terminate else timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        """The finalizer closes. Some Gymnasium versions would, too, in a forked child."""

    def _steppable(self, what: str) -> Source:
        source = self.source
        if self._state is not None or source.failure is not None:
            source.check_open(what)
            error = NotReady(f"{what}() came {self._state}")
            if self._state in _PENDING:
                raise also(error, AlreadyPendingCallError, {"name": _PENDING[self._state]})
            raise also(error, ResetNeeded)
        return source

    def _check_none_pending(self, what: str) -> None:
        if self._state in _PENDING:
            self._steppable(what)

    def _reset_mask(self, mask: Any) -> np.ndarray:
        mask = np.array(mask)
        if mask.dtype != bool or mask.shape != (self.num_envs,) or not mask.any():
            error = ConfigError(
                f"reset_mask must be {self.num_envs} bools with at least one true, not {mask!r}."
            )
            raise error if mask.dtype == bool else also(error, TypeError)
        if not mask.all() and (self._state in (_INTERRUPTED, _REFUSED) or not self._was_reset):
            raise NotReady("The first reset(), and one after an interrupt, must cover every env.")
        if self._state is _STEPPING:
            self._steppable("reset")
        return self.source.mask_of(np.flatnonzero(mask))


def nothing_pending(name: str) -> NotReady:
    error = NotReady(f"{name}_wait() came without {name}_async().")
    return also(error, NoAsyncCallError, {"name": name})


def _close_if_ours(source: Source, pid: int) -> None:
    if os.getpid() == pid:
        source.close()
