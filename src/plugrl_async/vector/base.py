"""The skipping vector env, whatever its source: masks, dummies, `step`, `send` and `recv`."""

import math
import os
import time
import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, create_empty_array

from plugrl_async._base.spaces import Misfit
from plugrl_async.errors import CallTimeout, ConfigError, InvalidAction, NotReady, WrongCount
from plugrl_async.vector import checks
from plugrl_async.vector.episodes import EpisodeLog, EpisodeRecord
from plugrl_async.vector.source import Missing, Source
from plugrl_async.vector.table import Extras

StepResult = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]
_MASKS = ("valid", "reset_only", "restarted")


@dataclass(frozen=True)
class Batch:
    """Real rows only, in the order they finished. Row `k` belongs to env `env_ids[k]`."""

    env_ids: np.ndarray
    observations: Any
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: dict[str, Any]
    steps: np.ndarray  # env steps behind each row: 0 for a reset or marker, more for a chunk

    def __len__(self) -> int:
        return len(self.env_ids)


def skip_count(skip: float, size: int) -> int:
    """floor(skip * size), without the float error that makes 0.29 * 100 come to 28."""
    return math.floor(skip * size + 1e-9)


class SkippingVectorEnv(VectorEnv):
    """Not thread-safe: use one instance from one thread at a time."""

    def __init__(
        self,
        source: Source,
        skip: float,
        max_lag: int | None,
        dummy: Literal["last", "zeros"],
        copy: bool,
        record_episodes: bool,
    ) -> None:
        self._source = source
        self._finalizer = weakref.finalize(self, _close_if_ours, source, os.getpid())
        table = source.table
        self.num_envs = table.size
        self.single_observation_space = table.tree.space
        self.single_action_space = source.actions.space
        self.autoreset_mode = source.mode
        self.metadata = {**source.metadata, "autoreset_mode": source.mode}
        self.render_mode = source.render_mode
        self.max_lag, self.copy = max_lag, copy
        self._set_skip(skip)
        self._zero_dummies = dummy == "zeros"
        self._lag = np.zeros(self.num_envs, np.int64)
        self._all = np.ones(self.num_envs, bool)
        self._buffers: list[np.ndarray] | None = None
        self._outputs: dict[str, np.ndarray] = {}
        self._turn: np.ndarray | None = None  # the idle envs, in the order they finished
        self._was_reset = False
        self._stepping = False
        self._resetting: np.ndarray | None = None
        self._log = EpisodeLog(self.num_envs, source.mode) if record_episodes else None

    @property
    def skip(self) -> float:
        return self._skip

    def _set_skip(self, skip: float) -> None:
        self._skip, self._allowed = skip, skip_count(skip, self.num_envs)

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
        source = self._open("reset")
        seeds = checks.seed_list(seed, self.num_envs)
        mask = self._all
        if options is not None and "reset_mask" in options:
            options = dict(options)
            mask = self._reset_mask(options.pop("reset_mask"))
        source.settle(mask, timeout)
        source.take(mask)
        ids = np.flatnonzero(mask & ~source.table.pending)
        source.reset(ids, seeds, options)
        if self._log is not None:
            self._log.seeded(ids, seeds)
        self._stepping, self._resetting, self._turn = False, mask, None

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        source, mask = self._open("reset_wait"), self._resetting
        if mask is None:
            raise NotReady("reset_wait() came without reset_async().")
        source.settle(mask, timeout)
        ids, extras = source.take(mask)
        self._resetting, self._was_reset = None, True
        self._lag[ids] = 0
        valid = ~source.table.pending
        fresh = np.zeros(self.num_envs, bool)
        fresh[ids] = True
        infos = self._infos(ids, ids, extras, valid, fresh, np.zeros(self.num_envs, bool))
        return self._observations(valid), infos

    def step(self, actions: Any, timeout: float | None = None) -> StepResult:
        """Send each idle env its row of `actions`, and return once at most `skip` still run."""
        self.step_async(actions)
        return self.step_wait(timeout)

    def step_async(self, actions: Any) -> None:
        source = self._steppable("step")
        table = source.table
        columns = checks.action_columns(self._source.actions, actions, (self.num_envs,))
        ids = self._turn if self._turn is not None else np.flatnonzero(~table.pending)
        self._check_ended(ids)
        source.tolerance = self._allowed
        if len(ids) == self.num_envs and not self._allowed:
            source.submit(table.everyone, columns, 0, barrier=True)
        elif len(ids):
            source.submit(ids, [column[ids] for column in columns], 0)
        self._stepping, self._turn = True, None

    def step_wait(self, timeout: float | None = None) -> StepResult:
        """After a `CallTimeout` the step is still pending: call this again."""
        source = self._open("step_wait")
        if not self._stepping:
            raise NotReady("step_wait() came without step_async().")
        if not source.wait(self._step_missing(), timeout):
            raise CallTimeout(
                f"The step was not complete after {timeout} s. It is still pending: call "
                "step_wait() to go on waiting, or reset()."
            )
        ids, extras = source.take()
        self._stepping, self._turn = False, ids
        rows, valid = source.table.rows, ~source.table.pending
        if len(ids) == self.num_envs:
            rewards, flags = rows.reward.copy(), rows.flags.copy()
        else:
            rewards, flags = np.where(valid, rows.reward, 0.0), rows.flags & valid
        terminated, truncated = flags[0], flags[1]
        if self.max_lag is not None:
            self._lag = np.where(valid, 0, self._lag + 1)
        infos = self._infos(ids, ids, extras, valid, flags[2], flags[3])
        if self._outputs:
            results = {"rewards": rewards, "terminated": terminated, "truncated": truncated}
            for name, buffer in self._outputs.items():
                buffer[...] = results[name]
            rewards, terminated, truncated = (results | self._outputs).values()
        return self._observations(valid), rewards, terminated, truncated, infos

    def _step_missing(self) -> Missing:
        source, size = self._source, self.num_envs
        finished = source.table.finished
        overdue = None if self.max_lag is None else self._lag >= self.max_lag
        if source.offline is None and (overdue is None or not overdue.any()):
            needed = max(1, size - self._allowed)
            return lambda: needed - len(finished)

        def missing() -> int:
            running = source.awaitable(self._all)
            late = 0 if overdue is None else np.count_nonzero(running & overdue)
            surplus = np.count_nonzero(running) - self._allowed
            return int(max(surplus, late, 1 - len(finished)))

        return missing

    def send(self, actions: Any, env_ids: Any = None, *, chunk: bool = False) -> None:
        """Start the idle envs `env_ids` (default: all) on `actions`, a row for each.

        With `chunk`, actions are [steps, rows, ...]. Each env runs them in order inside its
        worker, stops at its episode's end, and gives one row with the summed reward.
        """
        source = self._steppable("send")
        ids = checks.env_id_array(env_ids, self.num_envs)
        if (busy := ids[source.table.pending[ids]]).size:
            raise NotReady(f"Envs {busy.tolist()} have a result pending. recv() it first.")
        horizon = 0
        if chunk:
            try:
                horizon = len(source.actions.leaves[0].pick(actions, "actions"))
            except (Misfit, TypeError):
                horizon = 0
            if not horizon:
                raise InvalidAction("A chunk is [steps, rows, ...], with at least one step.")
        columns = checks.action_columns(
            self._source.actions, actions, (horizon, len(ids)) if chunk else (len(ids),)
        )
        self._check_ended(ids)
        checks.whole_blocks(self._source.heads, ids)
        source.tolerance = None
        if len(ids):
            source.submit(ids, columns, horizon)
        self._turn = None

    def recv(
        self, min_ready: int | None = None, timeout: float | None = None, *, env_ids: Any = None
    ) -> Batch:
        """Return every finished row, once there are `min_ready` or the timeout has passed.

        The default is all pending envs but the share `skip`. `env_ids` looks at those envs only.
        """
        missing, among = self._recv_missing(min_ready, timeout, env_ids)
        self._source.wait(missing, timeout)
        return self._batch(among)

    async def recv_async(
        self, min_ready: int | None = None, timeout: float | None = None, *, env_ids: Any = None
    ) -> Batch:
        """`recv` for an asyncio loop. Cancelling it loses nothing."""
        missing, among = self._recv_missing(min_ready, timeout, env_ids)
        await self._source.wait_async(missing, timeout)
        return self._batch(among)

    def _recv_missing(
        self, min_ready: int | None, timeout: float | None, env_ids: Any
    ) -> tuple[Missing, np.ndarray]:
        source = self._steppable("recv")
        among = self._all
        if env_ids is not None:
            among = np.zeros(self.num_envs, bool)
            among[ids := checks.env_id_array(env_ids, self.num_envs)] = True
            checks.whole_blocks(self._source.heads, ids)
        table = source.table
        pending = int(np.count_nonzero(table.pending & among))
        if timeout is None and (min_ready or 1) > pending and min_ready != 0:
            raise NotReady(
                f"recv() would wait for ever for {min_ready or 1} rows: {pending} envs are "
                "pending. send() first, or pass a timeout."
            )
        if min_ready is not None:
            return lambda: min_ready - table.count(among), among
        allowed = skip_count(self.skip, pending)
        return lambda: max(
            int(np.count_nonzero(source.awaitable(among))) - allowed,
            min(1, pending) - table.count(among),
        ), among

    def _batch(self, among: np.ndarray) -> Batch:
        table = self._source.table
        ids, extras = self._source.take(among)
        self._turn = None
        self._lag[ids] = 0
        rows, count = table.rows, len(ids)
        flags = rows.flags[:, ids]
        infos = self._infos(ids, np.arange(count), extras, np.ones(count, bool), flags[2], flags[3])
        observations = table.tree.nest_batch(table.gather(table.shown[ids]))
        return Batch(
            ids, observations, rows.reward[ids], flags[0], flags[1], infos, rows.steps[ids]
        )

    def use_buffers(
        self, observations: Any, rewards: Any = None, terminated: Any = None, truncated: Any = None
    ) -> None:
        """Have `reset` and `step` write into your NumPy arrays or torch CPU tensors.

        They return NumPy views of them, which the next `reset` or `step` overwrites. Call this
        again at any time to aim at other buffers, such as the next slice of a rollout.
        """
        tree = self._open("use_buffers").table.tree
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
        self._buffers = buffers

    def _observations(self, valid: np.ndarray) -> Any:
        table = self._source.table
        columns = self._buffers
        if columns is None:
            columns = table.gather(table.shown)
            if not self.copy:
                self._buffers = columns
        else:
            for column, buffer in zip(table.rows.obs, columns, strict=True):
                column.take(table.shown, axis=0, out=buffer, mode="clip")  # "raise" copies twice
        if self._zero_dummies:
            for leaf, column in zip(table.tree.leaves, columns, strict=True):
                if leaf.opaque:
                    for i in np.flatnonzero(~valid):
                        column[i] = create_empty_array(leaf.space, 1)[0]  # type: ignore[index]
                else:
                    column[~valid] = 0
        return table.tree.nest_batch(columns)

    def _infos(
        self, ids: np.ndarray, positions: np.ndarray, extras: Extras, *masks: np.ndarray
    ) -> dict[str, Any]:
        source, size = self._source, len(masks[0])
        infos = source.table.batch_infos(ids, positions, size, extras)
        ours = dict(zip(_MASKS, masks, strict=True))
        whole = ids is positions
        if source.offline is not None:
            ours["offline"] = source.offline.copy() if whole else source.offline[ids]
        if self._log is not None:
            episode_ids = self._log.advance(source.table, ids, extras, time.time())
            ours["episode_id"] = episode_ids if whole else episode_ids[ids]
        everywhere = self._all[:size]
        for key, values in ours.items():
            if key in infos:
                warnings.warn(f"The envs' info[{key!r}] appears as 'env_{key}'.", stacklevel=4)
                infos[f"env_{key}"], infos[f"_env_{key}"] = infos[key], infos[f"_{key}"]
            infos[key], infos["_" + key] = values, everywhere.copy()
        return infos

    def finished_episodes(self) -> list[EpisodeRecord]:
        """The episodes that have ended since the last call. Needs `record_episodes=True`."""
        if self._log is None:
            raise NotReady("Episodes are not being recorded. Pass record_episodes=True.")
        return self._log.drain()

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env, or read an attribute. Waits for steps in flight first."""
        if name in ("reset", "step", "close"):
            raise ConfigError(f"Use the vector env's own {name}(), which keeps the rows in order.")
        return tuple(self._call("call", name, args, kwargs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        if not isinstance(values, (list, tuple)):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise WrongCount(f"Got {len(values)} values for {self.num_envs} envs.")
        self._call("set", name, values, {})

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def _call(
        self, verb: str, name: str, args: Any, kwargs: Any, ids: Sequence[int] | None = None
    ) -> list[Any]:
        source = self._open(name)
        ids = range(self.num_envs) if ids is None else ids
        among = np.zeros(self.num_envs, bool)
        among[list(ids)] = True
        source.settle(among)
        return source.call(verb, name, args, kwargs, ids)

    def close(self, **kwargs: Any) -> list[EpisodeRecord]:  # type: ignore[override]
        """End everything. With `record_episodes`, returns the episodes that were still open."""
        if self.closed:
            return []
        self.closed = True
        self._finalizer.detach()
        timeout = 0.0 if kwargs.get("terminate") else kwargs.get("timeout")
        self._source.close(3.0 if timeout is None else timeout)
        return self._log.close(time.time()) if self._log is not None else []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        """The finalizer closes. Some Gymnasium versions would, too, in a forked child."""

    def _open(self, what: str) -> Source:
        if self.closed:
            raise NotReady(f"{what}() came after close(). Make a new vector env.")
        if self._source.failure is not None:
            raise self._source.failure
        return self._source

    def _steppable(self, what: str) -> Source:
        source = self._open(what)
        if self._stepping:
            raise NotReady(f"{what}() came while a step is pending. Call step_wait() or reset().")
        if self._resetting is not None:
            raise NotReady(f"{what}() came while a reset is pending. Call reset_wait().")
        if not self._was_reset:
            raise NotReady(f"{what}() came before reset(). Call reset() first.")
        return source

    def _check_ended(self, ids: np.ndarray) -> None:
        if self.autoreset_mode is AutoresetMode.DISABLED:
            ended = ids[self._source.table.ended[ids]]
            if ended.size:
                raise NotReady(
                    f"Envs {sorted(ended.tolist())} have ended, and autoreset is disabled. "
                    "Call reset(options={'reset_mask': mask}) first."
                )

    def _reset_mask(self, mask: Any) -> np.ndarray:
        mask = np.array(mask)
        if mask.dtype != bool or mask.shape != (self.num_envs,) or not mask.any():
            raise ConfigError(
                f"reset_mask must be {self.num_envs} bools with at least one true, not {mask!r}."
            )
        if not self._was_reset and not mask.all():
            raise NotReady("The first reset() must cover every env.")
        if self._stepping:
            raise NotReady("A partial reset came while a step is pending. Call step_wait().")
        checks.whole_blocks(self._source.heads, np.flatnonzero(mask))
        return mask


def _close_if_ours(source: Source, pid: int) -> None:
    if os.getpid() == pid:
        source.close()
