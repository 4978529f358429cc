"""Run one env inside a worker, and write its results into its rows."""

import math
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from plugrl_async.errors import ConfigError
from plugrl_async.transitions.episodes import UNSCALED_RETURN
from plugrl_async.transitions.steps import Progress
from plugrl_async.vector.shared.env_state import EnvState, Refusal
from plugrl_async.vector.shared.rows import RESETTING, STEPPING
from plugrl_async.vector.workers.saving import Saver
from plugrl_async.vector.workers.slot import Context, Slot
from plugrl_async.vector.workers.unscaled import RewardSum, sum_beneath_scaling


class EnvSlot(Slot):
    def __init__(self, context: Context, first: int, count: int, build: Callable[[], Any]) -> None:
        super().__init__(context, first, count, build)
        rows, tree = context.rows, context.tree
        self._final = rows.final_row(first)
        self._views = {
            row: [column[row, ...] for column in rows.obs]
            for row in (2 * first, 2 * first + 1, self._final)
        }
        self._nested = {row: tree.nest(views) for row, views in self._views.items()}
        vector = tree.plain and len(tree.leaves[0].shape) == 1
        self._vectors = {row: views[0].data for row, views in self._views.items() if vector}
        cells: Any = [a.data for a in (rows.reward, rows.steps, rows.schema, rows.flags)]
        self._reward, self._steps, self._schema, self._flags = cells
        cells = rows.episode_return.data, rows.episode_length.data
        self._episode_return, self._episode_length = cells
        self._earlier_length = 0  # the steps of a game's earlier lives
        self._saver: Saver | None = None  # made when it is first needed
        self._aim: Callable[[Any], None] | None = None
        self._kernel, self._infos = context.loop.kernel, context.infos
        self._may_join = self._scores_games = False
        self._unscaled: RewardSum | None = None

    def install(self, env: Any) -> None:
        super().install(env)
        # Looked up on the class: a wrapper that forwards attributes must not opt in by accident.
        opted_in = hasattr(type(env), "set_observation_buffer") and not self.context.tree.opaque
        self._aim = env.set_observation_buffer if opted_in else None
        self._saver, self._may_join = None, hasattr(type(env), "joint_stepper")
        self._scores_games = "scores_games" in (getattr(env, "metadata", None) or ())
        if self._may_join:
            self.context.joint_stepper = env.joint_stepper or self.context.joint_stepper
        self.follow_switches()

    def follow_switches(self) -> None:
        if self.context.tells_unscaled_returns:
            self._unscaled = sum_beneath_scaling(self.env)

    def joins(self, stepper: Any) -> bool:
        return self._may_join and not self._detour and self.env.joint_stepper is stepper

    def step(self, action: Any) -> bool:
        if self._detour:
            return self._instead_of_step()
        i = self.first
        if self._aim is not None:
            self._aimed_row()
        result = self.env.step(action)
        if self._kernel and self._kernel.write_step(i, result, self._infos):
            return True
        obs, reward, terminated, truncated, info = result
        try:
            self._reward[i] = reward
        except Exception:
            self._reward[i] = _number(reward)
        self._steps[i] = 1
        self._episode_return[i] += self._reward[i]
        self._episode_length[i] += 1
        if terminated or truncated:
            return self.end_episode((obs, terminated, truncated, info))
        self._write(self._shown[i] ^ 1, obs, i, info)
        return True

    def chunk(self, actions: Sequence[Any]) -> bool:
        if self._detour:
            return self._instead_of_step()
        i, total, context = self.first, 0.0, self.context
        for steps, action in enumerate(actions, 1):
            row = self._aimed_row()
            obs, reward, terminated, truncated, info = self.env.step(action)
            total += _number(reward)
            if terminated or truncated or steps == len(actions):
                break
            if context.tracing:
                self._write(row, obs, i, None)
                leaves = [view[()] for view in self._views[row]]
                traced = leaves, _number(reward), info if context.tracing_infos else None
                context.outbox.part(i, ("trace", steps), traced)
            self.enter(STEPPING)  # the time limit is per env step
        if context.tracing and steps > 1:
            context.outbox.part(i, "last_reward", _number(reward))
        self._reward[i], self._steps[i] = total, steps
        self._episode_return[i] += total
        self._episode_length[i] += steps
        if terminated or truncated:
            return self.end_episode((obs, terminated, truncated, info))
        self._write(row, obs, i, info)
        return True

    def pickled_chunk(self, actions: bytes) -> bool:
        return self.chunk(pickle.loads(actions))

    def reset(self, request: bytes | EnvState | None) -> bool:
        if self.context.draining and self._leaves():
            return False
        if isinstance(request, EnvState):
            self._restore(request)
        else:
            seeds, options = pickle.loads(request) if request else ([None], None)
            self.reopen(seeds[0], options)
        self._reward[self.first] = self._steps[self.first] = 0
        self.context.rows.reset_only[self.first] = True
        return True

    def reopen(self, seed: int | None = None, options: Any = None) -> bool:
        """Begin an episode. As a job, it follows a last step that another instance recorded."""
        seed, row = self._begin_reset(seed), self._aimed_row()
        # Only what was given, for native envs whose reset lacks one keyword or the other.
        given: dict[str, Any] = {} if seed is None else {"seed": seed}
        if options is not None:
            given["options"] = options
        result = self.env.reset(**given)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(f"reset() must return (observation, info), not {type(result)}.")
        self._write(row, result[0], self.first, result[1])
        if self._episode_length[self.first]:  # this reset cuts an episode short
            self._set_progress(0.0, 0, 0)
        self._ended = False
        if self._unscaled is not None:
            self._unscaled.total = 0.0
        self._end_reset(bool(given))
        return True

    def end_episode(self, outcome: tuple[Any, Any, Any, Any]) -> bool:
        """File an episode's last step, whose reward is in the rows already."""
        (obs, terminated, truncated, info), i, context = outcome, self.first, self.context
        if self._unscaled is not None and not math.isnan(self._unscaled.total):
            info = {**info, UNSCALED_RETURN: self._unscaled.total}
        goes_on = self._scores_games and "game_score" not in info
        self._set_progress(0.0, 0, goes_on * (self._earlier_length + self._episode_length[i]))
        if self._same_step:
            self._write(self._final, obs, context.rows.size + i, info)
        else:
            self._write(self._shown[i] ^ 1, obs, i, info)
            self._ended = self._detour = True
        # With these set, the parent keeps this step even if the reset after it fails.
        self._flags[0, i], self._flags[1, i] = terminated, truncated
        if not self._same_step:
            return True
        return not (context.draining and self._leaves()) and self.reopen()

    def _set_progress(self, episode_return: float, length: int, earlier_length: int) -> None:
        self._episode_return[self.first], self._episode_length[self.first] = episode_return, length
        self._earlier_length = earlier_length

    def _for_snapshot(self, verb: str) -> list[Any]:
        try:
            return [self._save() if verb == "save" else self._saver_of_env().kind()]
        except ConfigError as error:
            return [Refusal(str(error))]

    def is_known_to_save(self) -> bool:
        return self._saver is not None and self._saver.is_known and not self._stale

    def _saver_of_env(self) -> Saver:
        if self._saver is None or self._saver.is_outdated(self.env):
            self._saver = Saver(self.env, self.context.has_own_process)
        return self._saver

    def _save(self) -> EnvState:
        if self._seed is not None:
            raise ConfigError("a fault has ended its episode. Step it until the next has begun.")
        i, saver = self.first, self._saver_of_env()
        kind = saver.kind().text
        # A result that the parent has not taken yet is in the row that is not shown.
        views = self._views[self._shown[i] ^ self._flags[-1, i]]
        leaves = [view[()] if view.dtype.hasobject else view.tobytes() for view in views]
        unscaled = math.nan if self._unscaled is None else self._unscaled.total
        data = saver.save((leaves, self._infos.read(i), unscaled))
        progress = Progress(self._episode_return[i], self._episode_length[i], self._earlier_length)
        return EnvState(kind, data, bool(self._ended), progress)

    def _restore(self, state: EnvState) -> None:
        self._build()
        self.enter(RESETTING)
        i, saver, tree = self.first, self._saver_of_env(), self.context.tree
        if saver.kind().text != state.kind:  # which the parent has checked, unless it was rebuilt
            raise ConfigError("The state is of another kind of env.")
        saved, info, unscaled = saver.restore(state.data)
        leaves = [
            x if leaf.opaque else np.frombuffer(x, leaf.dtype).reshape(leaf.shape)
            for leaf, x in zip(tree.leaves, saved, strict=True)
        ]
        self._write(self._shown[i] ^ 1, tree.nest(leaves), i, info)
        self._set_progress(*state.progress)
        if self._unscaled is not None:
            self._unscaled.total = unscaled
        self._seed = None
        self._end_reset(False)
        self._ended = self._detour = state.has_ended
        if state.has_ended and self._same_step:
            self.reopen()

    def _instead_of_step(self) -> bool:
        if self._ended:
            return self.reset(None)
        i, rows = self.first, self.context.rows
        if self._same_step:
            self.reopen()
            self._schema[rows.size + i] = 0
        else:
            self._build()
            self.enter(STEPPING)
            self._schema[i], self._ended = 0, True
        self._reward[i] = self._steps[i] = 0
        rows.restarted[i] = rows.truncated[i] = True
        self.context.outbox.send("marker", i)
        return True

    def _aimed_row(self) -> int:
        """The row for the next observation. An env that can write into it is told where it is."""
        row = self._shown[self.first] ^ 1
        if self._aim is not None:
            self._aim(self._nested[row])
        return row

    def _leaves(self) -> bool:
        """Give the env up to the successor, unless this thread is not the one to close it."""
        if threading.get_ident() != self.context.main_thread:
            return False
        self.close()
        self.hosted = False
        self.give_up("left")
        return True

    def _write(self, row: int, obs: Any, record: int, info: Any) -> None:
        if self._vectors:
            try:
                self._vectors[row][:] = obs  # which checks the dtype and shape as it copies
            except Exception:
                self._write_leaves(row, obs)
        elif obs is not self._nested[row]:  # else the env wrote straight into its row
            self._write_leaves(row, obs)
        if info or record in self._infos.unshared:
            self._infos.write(record, info)
        else:
            self._schema[record] = 0

    def _write_leaves(self, row: int, obs: Any) -> None:
        for k, (leaf, view) in enumerate(zip(self.context.tree.leaves, self._views[row])):
            value = leaf.pick(obs, "observation")
            if type(value) is ndarray and value.dtype is leaf.dtype and value.shape == leaf.shape:
                view[...] = value
            elif leaf.opaque:
                view[()] = value
                self.context.outbox.part(self.first, ("object", k, row), value)
            else:
                view[...] = leaf.observed(value, "observation")

    def _do(self, verb: str, name: str, args: Any, kwargs: Any) -> list[Any]:
        env = self.env
        if verb == "wrapped":
            while not isinstance(env, args[0]) and hasattr(env, "env"):
                env = env.env
            return [isinstance(env, args[0])]
        if verb == "set":
            getattr(env, "set_wrapper_attr", env.__setattr__)(name, args[0])
            self._saver = None  # the env may now hold something else
            return [None]
        value = (
            env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name)
        )
        if verb == "has":
            return [True]
        return [value(*args, **kwargs) if verb == "call" and callable(value) else value]


def _number(reward: Any) -> float:
    if type(reward) is float:
        return reward
    cell = np.empty(())  # which takes what Gymnasium's array of rewards takes
    try:
        cell[...] = reward.item() if hasattr(reward, "item") else reward
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"The reward must be one number, not {reward!r}.") from None
    return float(cell)
