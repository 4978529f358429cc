"""Pair each result with the action that caused it.

Invariant: an env is in one of three states. It is `idle` and needs an action; it is `due` for a
reset, which the stream asks for; or it is in flight. What was given with an action is kept in the
env's own row until its result arrives.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from plugrl_async._base.spaces import Misfit, Tree
from plugrl_async.errors import ConfigError, InvalidAction, NotReady
from plugrl_async.learning import infos as info_rows
from plugrl_async.learning.steps import Results, Steps
from plugrl_async.learning.store import Store
from plugrl_async.learning.transport import (
    BySend,
    ByStep,
    check_counts_no_dummies,
    only_steps,
    reset_rows,
)
from plugrl_async.vector.checks import action_columns
from plugrl_async.vector.env import Batch, SkippingVectorEnv
from plugrl_async.vector.source import Columns

_NOBODY = np.zeros(0, np.intp)


@dataclass(slots=True)
class Ready:
    """The envs that need an action, in the order of their ids."""

    env_ids: np.ndarray
    observations: Any
    infos: dict[str, Any]  # that came with these observations
    first: np.ndarray  # whether the observation begins an episode

    def __len__(self) -> int:
        return len(self.env_ids)


class Stream:
    """Resets `envs`, and drives them from then on: call `ready`, then `act`, and again."""

    def __init__(
        self,
        envs: VectorEnv,
        seed: Any = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        if not isinstance(envs, VectorEnv):
            raise ConfigError(f"Stream needs a vector env, not a {type(envs).__name__}.")
        size = self.num_envs = envs.num_envs
        engine = envs.unwrapped
        self._source: Any = engine.source if isinstance(engine, SkippingVectorEnv) else None
        self._mode = AutoresetMode(envs.metadata.get("autoreset_mode", "NextStep"))
        self._blocks = self._source is not None and self._source.table.heads is not None
        if self._blocks and self._mode is AutoresetMode.DISABLED:
            raise ConfigError("A batched env is reset whole, so it must have autoreset turned on.")
        if getattr(engine, "skip", 0) != 0:
            check_counts_no_dummies(envs)
        self._obs_tree = tree = Tree(envs.single_observation_space)
        self._action_tree = Tree(envs.single_action_space)
        self._only_steps = only_steps(envs)
        self._transport = (
            ByStep(envs, tree, self._action_tree) if self._only_steps else BySend(envs)
        )
        self._observations = Store("observations", size)
        self._actions, self._extras = Store("actions", size), Store("extras", size)
        self._idle, self._due, self._first, self._acting = np.zeros((4, size), bool)
        self._infos, self._everyone = info_rows.LatestInfos(size), np.arange(size).tobytes()
        self._offered: np.ndarray | None = None  # the envs that `ready` last showed
        self._ended_by: str | None = None
        self._engine = engine if isinstance(engine, SkippingVectorEnv) and self._source else None
        self._file(reset_rows(tree, *envs.reset(seed=seed, options=options)))
        if self._source is not None:
            self._source.count_moving_calls()
            self._source.moving_call = None
        self._moves = self._engine_moves()

    def ready(self, among: np.ndarray | None = None) -> Ready:
        """The envs that need an action. There is always at least one.

        With the mask `among`, the others are held back, and then there may be none: use `wait`.
        """
        self._check_intact()
        idle = self._idle if among is None else self._idle & self._checked_mask(among)
        self._offered = ids = idle.nonzero()[0]
        observations = self._obs_tree.nest_batch(self._observations.take(ids))
        return Ready(ids, observations, self._infos.take(ids), self._first.take(ids))

    def act(self, actions: Any, **extras: Any) -> Steps:
        """Start the envs that `ready` showed, and return the transitions that have completed.

        `actions` and each extra have a row for each of those envs. Extras may be arrays, tensors,
        or dicts and tuples of them, and every call must give the same ones.
        """
        self._check_intact()
        if (ids := self._offered) is None:
            raise NotReady("act() came without ready(), which says which envs need an action.")
        if not len(ids):
            return self.wait()
        columns = action_columns(self._action_tree, actions, (len(ids),))
        try:
            self._extras.put(at := self._index(ids), len(ids), extras)
        except Misfit as error:
            raise InvalidAction(f"{error}. No env was stepped.") from None
        self._actions.put(at, len(ids), tuple(columns))
        return self._exchange(ids, columns)

    def wait(self) -> Steps:
        """Return the next transitions of the envs in flight, without starting any."""
        self._check_intact()
        self.check_can_hold_back()
        return self._exchange(_NOBODY, ())

    @property
    def in_flight(self) -> np.ndarray:
        """A mask of the envs whose last action has had no result yet."""
        return self._acting.copy()

    def check_can_hold_back(self) -> None:
        """Not public. Raises unless some envs can wait while others step."""
        if self._only_steps:
            raise ConfigError(
                f"{self._only_steps} has only step(), which moves every env, so no env can be "
                "held back. Wrap each env instead, or use the wrappers in plugrl_async.wrappers."
            )
        if self._blocks and self._mode is not AutoresetMode.SAME_STEP:
            raise ConfigError(
                "The rows of a batched env move together, so they keep in step only with "
                "autoreset_mode='SameStep'."
            )

    @property
    def intact(self) -> bool:
        """Not public. Whether nothing but this stream has moved the envs, and it can go on."""
        return self._ended_by is None and self._moves == self._engine_moves()

    def _index(self, ids: np.ndarray) -> Any:
        """`...` for all envs in order, which is much cheaper to assign to."""
        return ... if ids.tobytes() == self._everyone else ids

    def _engine_moves(self) -> int:
        return 0 if self._source is None else self._source.moves

    def _check_intact(self) -> None:
        if not self.intact:
            why = self._ended_by or "a step or reset of its envs from elsewhere"
            if not self._ended_by and (name := self._source.moving_call):
                why = f"a call that moved an env to another state ({name})"
            raise NotReady(f"This stream was ended by {why}. Make a new one, which resets them.")

    def _checked_mask(self, among: Any) -> np.ndarray:
        self.check_can_hold_back()
        mask = np.asarray(among)
        if mask.dtype != bool or mask.shape != (self.num_envs,):
            raise ConfigError(f"among must be {self.num_envs} bools, not {among!r}.")
        return mask

    def _exchange(self, ids: np.ndarray, columns: Columns) -> Steps:
        """Start these envs, and take results until some env needs an action."""
        try:
            self._start(ids, columns)
            results = self._file(self._transport.results() if 0 in self._idle.tobytes() else None)
            while 1 not in self._idle.tobytes() or self._resets_come_first():
                self._start(_NOBODY, ())
                results.extend(self._file(self._transport.results()))
        except BaseException as error:
            if not isinstance(error, InvalidAction) or self._offered is None:  # else nothing began
                self._ended_by = type(error).__name__
            raise
        self._moves = self._engine_moves()
        ids, nest = results.env_ids, self._obs_tree.nest_batch
        actions, (rewards, terminated, truncated) = self._actions.take(ids), results.outcome
        if self._engine is not None and self._engine.uses_buffers:
            self._engine.fill_buffers(self._idle, ids, results.outcome)
        return Steps(
            ids.copy(),
            nest(results.before),
            actions and self._action_tree.nest_batch(actions),
            rewards,
            nest(results.after),
            terminated,
            truncated,
            results.infos,
            self._extras.take(ids) or {},
            np.unique(results.restarted) if results.restarted else _NOBODY,
        )

    def _resets_come_first(self) -> bool:
        """`step` is refused while an env awaits a reset that it must be asked for."""
        return bool(self._only_steps and self._mode is AutoresetMode.DISABLED and self._due.any())

    def _start(self, ids: np.ndarray, columns: Columns) -> None:
        """Start these envs on their actions, and the resets that are due."""
        started, due = ids, self._due
        any_due, autoresets = 1 in due.tobytes(), self._mode is not AutoresetMode.DISABLED
        if any_due and autoresets:  # they answer any action with a reset, so repeat their last
            started = np.concatenate([ids, due.nonzero()[0]])
        if self._only_steps:
            started = np.arange(self.num_envs)
        if started is not ids:
            columns = self._actions.take(started)
        if len(started):
            self._transport.start(None if self._index(started) is ... else started, columns)
        if any_due:
            if not autoresets:
                self._transport.reset(due.copy())
            due.fill(False)
        at = self._index(ids)
        self._idle[at], self._acting[at], self._offered = False, True, None

    def _file(self, batch: Batch | None) -> Results:
        """Note what each env needs next, and return the transitions."""
        if not batch:
            nothing, flags = self._observations.take(_NOBODY), np.zeros(0, bool)
            return Results(_NOBODY, [*nothing], [*nothing], [np.zeros(0), flags, flags], {})
        ids, infos, tree = batch.env_ids, batch.infos, self._obs_tree
        shown = tree.columns(batch.observations, "observations", (len(ids),))
        before = [*(self._observations.take(ids) or shown)]
        self._observations.put(at := self._index(ids), len(ids), tuple(shown))
        self._infos.put(ids, own := info_rows.own(infos))
        outcome = [batch.rewards, batch.terminated, batch.truncated]
        results = Results(ids, before, shown, outcome, dict(own))
        ended, reset, restarted = outcome[1] | outcome[2], infos["reset_only"], infos["restarted"]
        self._acting[at], self._first[at] = False, (boundary := ended | reset)
        if any_boundary := 1 in boundary.tobytes():
            due = self._owes_reset(ids, ended, restarted)
            self._due[ids], self._idle[ids] = due, ~due
            if self._mode is AutoresetMode.SAME_STEP:
                results.use_finals(tree, infos, ended & ~restarted)
        else:
            self._idle[at] = True
        if "episode_id" in infos:  # it is the step's, also where the next episode has begun
            results.infos |= {key: infos[key] for key in ("episode_id", "_episode_id")}
        if any_boundary:
            results.restarted = ids[restarted].tolist()
            results.keep(~(reset | restarted))
        return results

    def _owes_reset(self, ids: np.ndarray, ended: np.ndarray, restarted: np.ndarray) -> np.ndarray:
        """Which of these envs have yet to show the start of their next episode."""
        if self._mode is AutoresetMode.SAME_STEP:
            return restarted & (self._source is not None and self._source.owes_reset(ids))
        if self._blocks and restarted.any():  # the whole block is reset next
            heads = self._source.table.heads[ids]
            return ended | np.isin(heads, heads[restarted])
        return ended
