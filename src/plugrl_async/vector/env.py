"""The skipping vector env, whatever its source: masks, dummies, `step`, `send` and `recv`."""

import os
import warnings
import weakref
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from enum import Enum
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from gymnasium import Space
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError, ResetNeeded
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space, create_empty_array

from plugrl_async._base.spaces import Batched, Misfit
from plugrl_async.errors import (
    CallTimeout,
    ConfigError,
    EnvError,
    InvalidAction,
    NotReady,
    PlugRLAsyncError,
    WrongCount,
)
from plugrl_async.transitions.infos import Infos
from plugrl_async.transitions.records import EpisodeRecord
from plugrl_async.transitions.steps import Steps
from plugrl_async.vector import checks
from plugrl_async.vector.auto_skip import AutoSkip
from plugrl_async.vector.batch import Batch
from plugrl_async.vector.delivery import Delivery
from plugrl_async.vector.drop_in.exceptions import also, also_its_cause
from plugrl_async.vector.episodes import EpisodeLog, OpenEpisodes
from plugrl_async.vector.options import Skip
from plugrl_async.vector.shared.env_state import EnvState
from plugrl_async.vector.shared.rows import count, skip_count
from plugrl_async.vector.snapshots import Snapshots
from plugrl_async.vector.source import Source, Unreadable
from plugrl_async.vector.waiting import Quorum

EnvIds = Sequence[int] | np.ndarray
StepResult = tuple[Batched, np.ndarray, np.ndarray, np.ndarray, Infos]


class State(Enum):
    """What the vector env is in the middle of. A value ends the message of a `NotReady`."""

    READY = ""  # only now can envs be stepped
    NEW = "before reset(). Call reset() first."
    CALLING = "while a call is pending. Call call_wait()."
    STEPPING = "while a step is pending. Call step_wait() or reset()."
    RESETTING = "while a reset is pending. Call reset_wait()."
    INTERRUPTED = "after a call that was interrupted, whose rows are lost. Call reset()."
    REFUSED = "after a reset that was refused. Call reset()."


# Every step passes through these three, and a member of an enum is slow to look up.
_READY, _STEPPING, _INTERRUPTED = State.READY, State.STEPPING, State.INTERRUPTED
_PENDING = {State.STEPPING: "step", State.RESETTING: "reset", State.CALLING: "call"}


class SkippingVectorEnv(VectorEnv):
    """What the local and the remote vector env have in common. Use it from one thread at a time.

    Any call that waits raises `EnvError`, `WorkerDied` or `EnvHung` if an env fails and restarts
    are off. A call that comes at the wrong time raises `NotReady`, and has changed nothing.
    """

    def __init__(
        self,
        source: Source,
        skip: Skip,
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
        self._state = State.NEW
        self._was_reset = False
        self._snapshots = Snapshots(source)
        self._resetting = source.table.all
        self._log = EpisodeLog(self.num_envs, source.table.tasks) if record_episodes else None

    @property
    def skip(self) -> Skip:
        return self._skip

    @skip.setter
    def skip(self, skip: Skip) -> None:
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
    def observation_space(self) -> Space[Any]:  # type: ignore[override]
        # On demand: the bounds of a batched image space are four more copies of the batch.
        return batch_space(self.single_observation_space, self.num_envs)

    @cached_property
    def action_space(self) -> Space[Any]:  # type: ignore[override]
        return batch_space(self.single_action_space, self.num_envs)

    def reset(
        self,
        *,
        seed: checks.Seed = None,
        options: dict[str, Any] | None = None,
        timeout: float | None = None,
    ) -> tuple[Batched, Infos]:
        """Reset the envs. Steps in flight are waited for, and their results are dropped.

        Args:
            seed: One for each env, or an int, with which env `i` gets `seed + i`.
            options: For every env's `reset`. Its key "reset_mask" chooses which envs to reset.
            timeout: The most seconds to wait.

        Returns:
            The observations and the infos, with a row for every env.

        Raises:
            CallTimeout: The time ran out. `reset_wait` goes on waiting.
        """
        self.reset_async(seed, options, timeout)
        return self.reset_wait(timeout)

    def reset_async(
        self,
        seed: checks.Seed = None,
        options: dict[str, Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        """The first half of `reset`, with the same arguments."""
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
        self.start_resets(mask, seeds, options)
        self._resetting, self._state = mask, State.RESETTING

    def start_resets(
        self, mask: np.ndarray, seeds: list[int | None], options: dict[str, Any] | None
    ) -> None:
        """Not public. For envs that are settled. `recv` can then take their rows."""
        self._state = _INTERRUPTED
        self.source.reset(mask, seeds, options)
        if self._log is not None:
            self._log.open.note_seeds(mask, seeds)
        self._state = _READY

    def reset_wait(self, timeout: float | None = None) -> tuple[Batched, Infos]:
        """The second half of `reset`, with the same result."""
        source = self.source.check_open("reset_wait")
        if self._state is not State.RESETTING:
            raise nothing_pending("reset")
        # Even with every host away, a call has a valid row.
        source.settle(self._resetting, timeout, at_least=int(source.table.pending.all()))
        self._state = _INTERRUPTED
        delivery = source.take(self._resetting)
        if refusal := delivery.refusal():
            self._state = State.REFUSED
            raise refusal
        valid, infos = ~source.table.pending, delivery.infos()
        self._add_flags(infos, delivery, None, valid, delivery.reset_only, delivery.restarted)
        observations = self._observations(valid)
        self._was_reset, self._state = True, _READY
        return observations, infos

    def step(self, actions: Batched, timeout: float | None = None) -> StepResult:
        """Give each idle env its action, and return once at most the share `skip` still runs.

        Args:
            actions: A row for every env. The rows of envs that are still running are ignored.
            timeout: The most seconds to wait.

        Returns:
            Observations, rewards, terminated, truncated and infos, with a row for every env. Where
            `infos["valid"]` is false, the row is a dummy, and the real one comes in a later call.

        Raises:
            InvalidAction: The actions do not fit the space. No env was stepped.
            CallTimeout: The time ran out. `step_wait` goes on waiting.
        """
        self.step_async(actions)
        return self.step_wait(timeout)

    def step_async(self, actions: Batched) -> None:
        """The first half of `step`: start the idle envs."""
        source = self._steppable("step")
        try:
            source.submit(None, actions, 0, self._leave, True)
            self._state = _STEPPING
        except BaseException as error:
            if not isinstance(error, PlugRLAsyncError) and source.table.pending.all():
                self._state = _STEPPING  # a Ctrl-C came after the actions went out
            raise

    def step_wait(self, timeout: float | None = None) -> StepResult:
        """The second half of `step`. After a `CallTimeout`, call this again."""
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
        self._state = _READY
        return observations, rewards, terminated, truncated, infos

    def send(self, actions: Batched, env_ids: EnvIds | None = None, *, chunk: bool = False) -> None:
        """Start idle envs on actions, and return at once. `recv` has their results.

        Args:
            actions: A row for each of `env_ids`.
            env_ids: Default: all envs.
            chunk: The actions are [steps, rows, ...]. Each env runs its own in order, stops at its
                episode's end, and gives one row with the summed reward.

        Raises:
            InvalidAction: The actions or ids do not fit. No env was stepped.
            NotReady: One of the envs has a result pending. No env was stepped.
        """
        source = self._steppable("send")
        # Envs that are named start in the order in which they last finished, as `recv` needs.
        ids, horizon = np.arange(self.num_envs) if env_ids is None else env_ids, 0
        if chunk:
            with suppress(Misfit, TypeError):
                horizon = len(source.actions.leaves[0].pick(actions, "actions"))
            if not horizon:
                raise InvalidAction("A chunk is [steps, rows, ...], with at least one step.")
        source.submit(ids, actions, horizon, None, True)

    def recv(
        self,
        min_ready: int | None = None,
        timeout: float | None = None,
        *,
        env_ids: EnvIds | None = None,
        by_id: bool = False,
    ) -> Batch:
        """Wait for results, and return every row that has finished.

        Args:
            min_ready: How many rows to wait for. Default: all pending ones but the share `skip`.
            timeout: The most seconds to wait. The batch is then smaller, or empty.
            env_ids: Look only at these envs.
            by_id: Sort the rows by env. Otherwise they are in the order they finished.

        Raises:
            NotReady: Too few envs are pending, so that it would wait for ever.
        """
        quorum = self._recv_quorum(min_ready, timeout, env_ids)
        self.source.ready(quorum, timeout)
        return self._batch(quorum, by_id)

    async def recv_async(
        self,
        min_ready: int | None = None,
        timeout: float | None = None,
        *,
        env_ids: EnvIds | None = None,
    ) -> Batch:
        """`recv` for an asyncio loop. Cancelling it loses nothing."""
        quorum = self._recv_quorum(min_ready, timeout, env_ids)
        try:
            await self.source.ready_async(quorum, timeout)
        except EnvError as error:
            raise also_its_cause(error) from error.__cause__
        return self._batch(quorum, False)

    def _recv_quorum(
        self, min_ready: int | None, timeout: float | None, env_ids: EnvIds | None
    ) -> Quorum:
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
        if delivery.extras and (refusal := delivery.refusal()):
            self._state = State.REFUSED
            raise refusal
        ids = delivery.mask.nonzero()[0] if by_id else table.tracker.in_order(delivery.mask)
        as_is = by_id and delivery.whole
        flags = delivery.flags if as_is else delivery.flags.take(ids, 1)
        terminated, truncated, reset_only, restarted, valid = flags
        some = None if as_is else ids
        infos = delivery.infos(some)
        self._add_flags(infos, delivery, some, valid, reset_only, restarted)
        obs = table.tree.nest_batch(table.gather(rows.shown.take(ids)))
        rewards, steps = rows.reward.take(ids), rows.steps.take(ids)
        batch = Batch(ids, obs, rewards, terminated, truncated, infos, steps, delivery.restored)
        self._state = _READY
        return batch

    def use_buffers(
        self,
        observations: Batched,
        rewards: Batched = None,
        terminated: Batched = None,
        truncated: Batched = None,
    ) -> None:
        """Have `reset`, `step` and a `Stream` write into your NumPy arrays or torch CPU tensors.

        `reset` and `step` then return NumPy views of them, which the next call overwrites. Call
        this again at any time to aim at other buffers, such as the next slice of a rollout.

        Args:
            observations: Nested like the space, in its dtypes, with a row for every env.
            rewards: Floats, one for each env.
            terminated: A flag for each env.
            truncated: The same.

        Raises:
            ConfigError: A buffer has the wrong shape or dtype, or cannot be written.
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

    def fill_buffers(self, valid: np.ndarray, steps: Steps) -> None:
        """Not public. For a `Stream`, which has just completed these steps."""
        self._observations(valid)
        for name, buffer in self._outputs.items():
            buffer[...] = 0
            buffer[steps.env_ids] = getattr(steps, name)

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
        self,
        infos: Infos,
        delivery: Delivery,
        ids: np.ndarray | None,
        valid: np.ndarray,
        reset_only: np.ndarray,
        restarted: np.ndarray,
    ) -> None:
        """The engine's own infos, with a row for every env or for each of `ids`."""
        table = delivery.table
        everywhere = (table.all if ids is None else table.all[: len(ids)]).copy
        ours = {
            "valid": valid,
            "_valid": everywhere(),
            "reset_only": reset_only,
            "_reset_only": everywhere(),
            "restarted": restarted,
            "_restarted": everywhere(),
        }
        if table.offline is not None:
            ours["offline"] = table.offline.copy() if ids is None else table.offline[ids]
            ours["_offline"] = everywhere()
        if self._log is not None:
            episode_ids = self._log.advance(delivery)
            ours["episode_id"] = episode_ids if ids is None else episode_ids[ids]
            ours["_episode_id"] = everywhere()
        if table.schemas or delivery.extras:
            for key in filter(infos.__contains__, [*ours][::2]):
                warnings.warn(f"The envs' info[{key!r}] appears as 'env_{key}'.", stacklevel=4)
                infos[f"env_{key}"], infos[f"_env_{key}"] = infos[key], infos[f"_{key}"]
        infos |= ours

    def finished_episodes(self) -> list[EpisodeRecord]:
        """Return the episodes that have ended since the last call, up to the newest 100,000.

        Raises:
            NotReady: The vector env was made without `record_episodes=True`.
        """
        if self._log is None:
            raise NotReady("Episodes are not being recorded. Pass record_episodes=True.")
        return self._log.drain()

    def episodes_after_reset(self, seed: checks.Seed) -> OpenEpisodes:
        """Not public. For a `Stream` to count on its own, with the same numbers as ours."""
        if self._log is not None:
            return deepcopy(self._log.open)
        episodes = OpenEpisodes(self.num_envs, self.source.table.tasks)
        episodes.next_seeds = dict(enumerate(checks.seed_list(seed, self.num_envs)))
        episodes.begin(list(range(self.num_envs)))
        return episodes

    def get_state(self, env_ids: EnvIds | None = None) -> list[EnvState]:
        """Save envs so that `set_state` can continue them exactly, here or in another process.

        Args:
            env_ids: The envs to save, or all. One that is stepping is waited for. Its state is
                that after the step, whose result still arrives as usual.

        Returns:
            A state for each of them, which can be pickled.

        Raises:
            ConfigError: An env holds something that cannot be saved. The message names it.
        """
        self._steppable("get_state")
        return self._snapshots.save(checks.env_id_array(env_ids, self.num_envs).tolist())

    def set_state(
        self, states: Sequence[EnvState] | EnvState, env_ids: EnvIds | None = None
    ) -> tuple[Batched, Infos]:
        """Have envs go on from saved states. This cuts their episodes, as a reset would.

        Args:
            states: One for each of `env_ids`, or a single one for them all.
            env_ids: Default: all envs. One that is stepping is waited for, and its result is
                dropped. The others go on undisturbed.

        Returns:
            The observations and the infos that these envs showed when they were saved, with a row
            for each of `env_ids`.

        Raises:
            ConfigError: A state is of another kind of env, or of other versions. Nothing changed.
        """
        return self.set_state_under(self, states, env_ids)

    def set_state_under(
        self, top: Any, states: Any, env_ids: EnvIds | None
    ) -> tuple[Batched, Infos]:
        """Not public. `set_state`, whose rows pass through the `recv` of the wrapper `top`."""
        by_env = self.fit_states(states, env_ids)
        self.start_restores(by_env)
        ids = np.array([*by_env], np.intp)
        return top.recv(len(ids), env_ids=ids, by_id=True).shown_by(ids)

    def fit_states(self, states: Any, env_ids: EnvIds | None) -> dict[int, EnvState]:
        """Not public. Check the arguments of `set_state`, and wait for those envs."""
        source = self.source.check_open("set_state")
        ids = checks.env_id_array(env_ids, self.num_envs)
        if len(ids) < self.num_envs or self._state in _PENDING:
            self._steppable("set_state")
        by_env = self._snapshots.pair(ids, states)
        source.check_states(by_env)
        source.settle(source.mask_of(ids))
        return by_env

    def start_restores(self, by_env: dict[int, EnvState]) -> None:
        """Not public. As `start_resets`, for what `fit_states` returned."""
        if by_env:
            self._state = _INTERRUPTED
            self.source.restore(by_env)
            self._was_reset, self._state = True, _READY

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env, or read an attribute. Steps in flight are waited for first.

        Args:
            name: Of the method or attribute, on the env or any of its wrappers.
            args: For the method, like `kwargs`.

        Returns:
            Each env's answer.
        """
        self._check_call(name)
        return tuple(self.source.call("call", name, args, kwargs, range(self.num_envs)))

    def call_on(self, env_ids: EnvIds, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """As `call`, for some envs. Only their steps are waited for.

        Args:
            env_ids: The envs, in the order of their answers.
            name: As for `call`, like `args` and `kwargs`.
        """
        self._check_call(name)
        ids = checks.env_id_array(env_ids, self.num_envs)
        self.source.check_open(name).mask_of(ids)  # which refuses a part of a batched env
        return tuple(self.source.call("call", name, args, kwargs, ids.tolist()))

    def _check_call(self, name: str) -> None:
        if name in ("reset", "step", "close"):
            raise ConfigError(f"Use the vector env's own {name}(), which keeps the rows in order.")
        if self._state is State.CALLING:
            self._steppable("call")

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return each env's value of the attribute `name`."""
        return self.call(name)

    def set_attr(self, name: str, values: object) -> None:
        """Set the attribute `name` on the env or wrapper that has it.

        Args:
            values: A list or tuple with one for each env. Anything else goes to all envs.

        Raises:
            WrongCount: The list has another length than `num_envs`.
        """
        if not isinstance(values, (list, tuple)):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise WrongCount(f"Got {len(values)} values for {self.num_envs} envs.")
        self._check_call("set_attr")
        self.source.call("set", name, values, {}, range(self.num_envs))

    def render(self) -> tuple[Any, ...]:
        """Return what each env's `render` returns."""
        return self.call("render")

    def close(self, **kwargs: Any) -> list[EpisodeRecord]:  # type: ignore[override]
        """Close the envs and end their workers. Steps that have not begun are dropped.

        Args:
            kwargs: `timeout` bounds the whole in seconds, and `terminate=True` waits for nothing.

        Returns:
            With `record_episodes`, the episodes that were still open.
        """
        if self.closed:
            return []
        try:
            self.close_extras(**kwargs)
        finally:
            self.closed = True
        return self._log.open.close() if self._log is not None else []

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
        if self._state is not _READY or source.failure is not None:
            source.check_open(what)
            error = NotReady(f"{what}() came {self._state.value}")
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
        if not mask.all() and (self._state in (_INTERRUPTED, State.REFUSED) or not self._was_reset):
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
