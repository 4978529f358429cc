"""`Stream`: drive a vector env, and get each of its real transitions with its own action."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from plugrl_async._base.spaces import Batched, Misfit, Tree
from plugrl_async.errors import ConfigError, InvalidAction, NotReady
from plugrl_async.learning.ended_episodes import EndedEpisodes
from plugrl_async.learning.row_wrappers import only_steps
from plugrl_async.learning.transport import (
    BySend,
    ByStep,
    check_counts_no_dummies,
    reset_rows,
)
from plugrl_async.transitions import infos as batching
from plugrl_async.transitions.infos import Infos
from plugrl_async.transitions.ledger import Ledger
from plugrl_async.transitions.needs import Needs
from plugrl_async.transitions.steps import NO_ENVS, Results, Steps, join_steps
from plugrl_async.vector.batch import Batch
from plugrl_async.vector.checks import Seed, action_columns, env_id_array, seed_list
from plugrl_async.vector.env import EnvIds, SkippingVectorEnv
from plugrl_async.vector.shared.env_state import EnvState
from plugrl_async.vector.source import ActionColumns


@dataclass(slots=True)
class Ready:
    """The envs that need an action.

    Attributes:
        env_ids: Those envs, in ascending order.
        observations: What each of them shows.
        infos: The infos that came with these observations.
        first: Whether the observation begins an episode.
        tasks: Each row's game or task. None unless the envs are a family's.
    """

    env_ids: np.ndarray
    observations: Batched
    infos: Infos
    first: np.ndarray
    tasks: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.env_ids)


class Stream:
    """Resets `envs`, and drives them from then on: call `ready`, then `act`, and again.

    Args:
        envs: A vector env of this package, local or remote, which may have vector wrappers.
        seed: For the first reset.
        options: For the first reset.

    Raises:
        ConfigError: The envs or their wrappers cannot give real transitions.
    """

    def __init__(
        self, envs: VectorEnv, seed: Seed = None, options: dict[str, Any] | None = None
    ) -> None:
        if not isinstance(envs, VectorEnv):
            raise ConfigError(f"Stream needs a vector env, not a {type(envs).__name__}.")
        size = self.num_envs = envs.num_envs
        innermost = envs.unwrapped
        engine = self._engine = innermost if isinstance(innermost, SkippingVectorEnv) else None
        self._source = None if engine is None else engine.source
        block_starts = None if engine is None else engine.source.table.block_starts
        self._mode = AutoresetMode(envs.metadata.get("autoreset_mode", "NextStep"))
        self._has_blocks = block_starts is not None
        if self._has_blocks and self._mode is AutoresetMode.DISABLED:
            raise ConfigError("A batched env is reset whole, so it must have autoreset turned on.")
        if engine is not None and engine.skip != 0:
            check_counts_no_dummies(envs)
        self._obs_tree = tree = Tree(envs.single_observation_space)
        self._action_tree = Tree(envs.single_action_space)
        self._only_steps = only_steps(envs)
        self._transport = (
            ByStep(envs, tree, self._action_tree)
            if self._only_steps
            else BySend(envs, self._action_tree)
        )
        self._ledger, self._needs = Ledger(size), Needs(size, self._mode, block_starts)
        self._infos = batching.LatestInfos(size)
        self._offered: np.ndarray | None = None  # the envs that `ready` last showed
        self._ended_by: str | None = None
        # What `reset` and `set_state` have taken from envs in flight: their steps, and then the
        # rows that follow. The next exchange treats these as if they had only just arrived.
        self._early: list[Batch] = []
        self._is_early, self._is_cut = np.zeros((2, size), bool)
        self._settle(reset_rows(tree, *envs.reset(seed=seed, options=options)))  # type: ignore[arg-type]
        if self._source is not None:
            self._source.count_moving_calls()
            self._source.moving_call = None
        self._episodes = None if engine is None else EndedEpisodes(engine, seed)
        self._tasks = None if engine is None else engine.source.table.tasks
        self._moves = self._engine_moves()

    def ready(self, among: np.ndarray | None = None) -> Ready:
        """Return the envs that need an action. Without `among`, there is always at least one.

        Args:
            among: A mask over all envs. The others are held back. If none of these needs an action
                yet, the result is empty: call `wait`.

        Raises:
            NotReady: An error has ended the stream, or something else has moved its envs.
        """
        self._check_intact()
        needs = self._needs
        idle = needs.idle if among is None else needs.idle & self._checked_mask(among)
        self._offered = ids = idle.nonzero()[0]
        observations = self._obs_tree.nest_batch(self._ledger.shown(ids))
        tasks = None if self._tasks is None else self._tasks.take(ids)
        return Ready(ids, observations, self._infos.take(ids), needs.first.take(ids), tasks)

    def act(self, actions: Batched, **extras: Batched) -> Steps:
        """Start the envs that `ready` showed, and return the transitions that have completed.

        Args:
            actions: A row for each of those envs.
            extras: Values that come back with the transitions of these actions, such as their
                log-probabilities. Each is an array or a tensor with a row for each env, or a dict
                or tuple of those. Every call must give the same ones.

        Raises:
            InvalidAction: The actions or extras do not fit. No env was stepped.
            NotReady: There was no `ready` before this, or the stream has ended.
            EnvError: An env has failed, and restarts are off. That ends the stream.
        """
        self._check_intact()
        if (ids := self._offered) is None:
            raise NotReady("act() came without ready(), which says which envs need an action.")
        if not len(ids):
            return self.wait()
        columns = action_columns(self._action_tree, actions, (len(ids),))
        try:
            self._ledger.act(ids, tuple(columns), extras)
        except Misfit as error:
            raise InvalidAction(f"{error}. No env was stepped.") from None
        return self._exchange(ids, columns)

    def wait(self) -> Steps:
        """Return the next transitions of the envs in flight, without starting any.

        Raises:
            ConfigError: These envs can only be stepped all together.
        """
        self._check_intact()
        self.check_can_hold_back()
        return self._exchange(NO_ENVS, ())

    def reset(
        self,
        env_ids: EnvIds | None = None,
        *,
        seed: Seed = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Batched, Infos]:
        """Begin a new episode in some envs, while the others go on. Call `ready` again after it.

        An env in flight is waited for. The next `act` returns its transition, and only then does
        `ready` show it. No transition spans the reset, and `Steps.reset_env_ids` tells of it.

        Args:
            env_ids: Default: all envs.
            seed: One for each of them, or an int, with which env `i` gets `seed + i`.
            options: For each env's `reset`.

        Returns:
            The observations and the infos, with a row for each of `env_ids`.

        Raises:
            ConfigError: These envs can only be stepped all together.
        """
        engine, ids = self._engine_for_some(), env_id_array(env_ids, self.num_envs)
        if isinstance(seed, (Sequence, np.ndarray)):
            by_env = dict(zip(ids.tolist(), seed_list(seed, len(ids))))
            seed = [*map(by_env.get, range(self.num_envs))]
        seeds, mask = seed_list(seed, self.num_envs), engine.source.mask_of(ids)
        engine.source.check_options(options)

        def start() -> None:
            engine.start_resets(mask, seeds, options)
            assert self._episodes is not None
            self._episodes.open.note_seeds(mask, seeds)

        return self._cut(ids, start)

    def get_state(self, env_ids: EnvIds | None = None) -> list[EnvState]:
        """As the vector env's. The state of an env in flight is that after its step."""
        self._check_intact()
        return (self._engine or self._engine_for_some()).get_state(env_ids)

    def set_state(
        self, states: Sequence[EnvState] | EnvState, env_ids: EnvIds | None = None
    ) -> tuple[Batched, Infos]:
        """As `reset`, but the envs go on from saved states.

        A state from an episode's end goes on to the start of the next episode at once.

        Args:
            states: One for each of `env_ids`, or a single one for them all.
            env_ids: Default: all envs.

        Raises:
            ConfigError: A state does not fit its env. Nothing changed.
        """
        engine = self._engine_for_some()
        by_env = engine.fit_states(states, env_ids)

        def start() -> None:
            engine.start_restores(by_env)
            if ended := [i for i, state in by_env.items() if state.has_ended]:
                self._reset_restored(np.array(ended))

        return self._cut(np.array([*by_env], np.intp), start)

    def _reset_restored(self, ids: np.ndarray) -> None:
        """In same-step mode, the workers have done so."""
        if self._mode is not AutoresetMode.SAME_STEP and self._source is not None:
            self._source.settle(mask := self._source.mask_of(ids))
            self._transport.reset(mask)

    def _engine_for_some(self) -> SkippingVectorEnv:
        self._check_intact()
        self.check_can_hold_back()
        assert self._engine is not None
        return self._engine

    def _cut(self, ids: np.ndarray, start: Callable[[], None]) -> tuple[Batched, Infos]:
        """`start` sets these envs off on whatever ends their episodes."""
        source, transport = self._source, self._transport
        assert source is not None and isinstance(transport, BySend)
        try:
            if len(flying := ids[source.table.pending[ids]]):
                self._early.append(transport.results_of(flying))
                self._is_early[flying] = True
            start()
            batch = transport.results_of(ids)
        except BaseException as error:
            self._ended_by = type(error).__name__
            raise
        is_early = self._is_early[batch.env_ids]
        if is_early.any():
            self._early.append(batch.rows(is_early.nonzero()[0]))
        self._settle(now := batch.rows((~is_early).nonzero()[0]))
        self._is_cut[now.env_ids] = True
        self._offered, self._moves = None, self._engine_moves()
        return batch.shown_by(ids)

    @property
    def in_flight(self) -> np.ndarray:
        """A mask of the envs whose last action has had no result yet."""
        return self._needs.acting.copy()

    def check_can_hold_back(self) -> None:
        """Not public. Raises unless some envs can wait while others step."""
        if self._only_steps:
            raise ConfigError(
                f"{self._only_steps} has only step(), which moves every env, so no env can be "
                "held back. Wrap each env instead, or use the wrappers in plugrl_async.wrappers."
            )
        if self._has_blocks and self._mode is not AutoresetMode.SAME_STEP:
            raise ConfigError(
                "The rows of a batched env move together, so they keep in step only with "
                "autoreset_mode='SameStep'."
            )

    @property
    def intact(self) -> bool:
        """Not public. Whether nothing but this stream has moved the envs, and it can go on."""
        return self._ended_by is None and self._moves == self._engine_moves()

    def _engine_moves(self) -> int:
        return 0 if self._source is None else self._source.moves

    def _check_intact(self) -> None:
        if not self.intact:
            why = self._ended_by or "a step or reset of its envs from elsewhere"
            if not self._ended_by and self._source and (name := self._source.moving_call):
                why = f"a call that moved an env to another state ({name})"
            raise NotReady(f"This stream was ended by {why}. Make a new one, which resets them.")

    def _checked_mask(self, among: Any) -> np.ndarray:
        self.check_can_hold_back()
        mask = np.asarray(among)
        if mask.dtype != bool or mask.shape != (self.num_envs,):
            raise ConfigError(f"among must be {self.num_envs} bools, not {among!r}.")
        return mask

    def _exchange(self, ids: np.ndarray, columns: ActionColumns) -> Steps:
        """Start these envs, and take results until some env needs an action."""
        idle = self._needs.idle
        try:
            self._start(ids, columns)
            parts = [*map(self._settle, self._early)] or [
                self._settle(self._transport.results() if 0 in idle.tobytes() else None)
            ]
            while 1 not in idle.tobytes() or self._resets_come_first():
                self._start(NO_ENVS, ())
                parts.append(self._settle(self._transport.results()))
        except BaseException as error:
            # Actions that were refused leave the envs as they were, so the stream can go on.
            if not isinstance(error, InvalidAction) or self._offered is None:
                self._ended_by = type(error).__name__
            raise
        self._moves = self._engine_moves()
        steps, nest = join_steps(parts), self._obs_tree.nest_batch
        if self._early or 1 in self._is_cut.tobytes():
            steps.reset_env_ids = self._is_cut.nonzero()[0]
            self._early, self._is_cut = [], self._is_early
            self._is_early = np.zeros_like(self._is_cut)
        steps.env_ids = steps.env_ids.copy()  # `LatestInfos` holds on to the batch's own
        steps.observations = nest(steps.observations)
        steps.next_observations = nest(steps.next_observations)
        steps.actions = steps.actions and self._action_tree.nest_batch(steps.actions)
        if self._tasks is not None:
            steps.tasks = self._tasks.take(steps.env_ids)
        if self._episodes is not None:
            steps.episodes = self._episodes.drain()
        if self._engine is not None and self._engine.uses_buffers:
            self._engine.fill_buffers(idle, steps)
        return steps

    def _resets_come_first(self) -> bool:
        """Without autoreset, `step` is refused as long as some env has not been reset."""
        disabled = self._mode is AutoresetMode.DISABLED
        return bool(self._only_steps and disabled and self._needs.due.any())

    def _start(self, ids: np.ndarray, columns: ActionColumns) -> None:
        """Start these envs on their actions, and the resets that are due."""
        started, due = ids, self._needs.due
        any_due, autoresets = 1 in due.tobytes(), self._mode is not AutoresetMode.DISABLED
        if any_due and autoresets:  # they answer any action with a reset, so they get their last
            started = np.concatenate([ids, due.nonzero()[0]])
        if self._only_steps:
            started = np.arange(self.num_envs)
        if started is not ids:
            columns = self._ledger.last_actions(started)
        if len(started):
            self._transport.start(None if self._ledger.index(started) is ... else started, columns)
        if any_due and not autoresets:
            self._transport.reset(due.copy())
        self._needs.acted(self._ledger.index(ids))
        self._offered = None

    def _settle(self, batch: Batch | None) -> Steps:
        """Note what each env of the batch needs next, and return the batch's transitions."""
        if not batch:
            return self._ledger.settle(Results.none(self._ledger.shown(NO_ENVS)))
        ids, infos = batch.env_ids, batch.infos
        shown = tuple(self._obs_tree.columns(batch.observations, "observations", (len(ids),)))
        self._infos.put(ids, own_infos := batching.own(infos))
        results = batch.results()
        results.observations, results.infos = shown, dict(own_infos)
        if "final_obs" in infos and self._mode is AutoresetMode.SAME_STEP:
            self._use_finals(results, infos)
        if "episode_id" in infos:  # it is the step's, also where the next episode has begun
            results.infos |= {key: infos[key] for key in ("episode_id", "_episode_id")}
        steps = self._ledger.settle(results)
        self._ledger.show(ids, shown)
        offline = None
        if self._source is not None and len(steps.restarted_env_ids):
            offline = self._source.owes_reset(ids)
        self._needs.received(self._ledger.index(ids), results, offline)
        return steps

    def _use_finals(self, results: Results, infos: Infos) -> None:
        """In same-step mode, the row of an episode's end shows the next episode's start.

        What the step itself returned is in `final_obs` and `final_info`.
        """
        ended = (results.terminated | results.truncated) & ~results.restarted
        if not (rows := ended.nonzero()[0].tolist()):
            return
        results.observations = tuple(column.copy() for column in results.observations)
        for leaf, column in zip(self._obs_tree.leaves, results.observations):
            for row in rows:
                column[row] = leaf.pick(infos["final_obs"][row], "final_obs")
        if results.infos or infos["final_info"]:
            results.infos = batching.of_steps(results.infos, infos["final_info"], ended)
