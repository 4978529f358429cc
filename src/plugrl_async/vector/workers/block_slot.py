"""Run a batched env as a block of rows: a Gymnasium `VectorEnv`, EnvPool, or an SB3-style `VecEnv`.

A block resets its own episodes, so its autoreset mode must be the engine's.
"""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plugrl_async._base.spaces import Leaf
from plugrl_async.transitions import infos as batching
from plugrl_async.vector.workers.inspection import is_sb3_style
from plugrl_async.vector.workers.slot import Slot


class BlockSlot(Slot):
    def step(self, action: Any) -> bool:
        if self._detour:
            return self._instead_of_step()
        if is_sb3_style(self.env):
            obs, reward, terminated, truncated, info = self._step_sb3(action)
        else:
            obs, reward, terminated, truncated, info = self.env.step(action)
            self._check_order(info)
            if self._same_step:
                info = self._keep_finals(info, np.logical_or(terminated, truncated))
        self._write(obs, info)
        reset_only = self._ended
        if not self._same_step:
            self._ended = np.logical_or(terminated, truncated)
        return self._record(reward, terminated, truncated, reset_only, False)

    def reset(self, request: bytes | None) -> bool:
        self._reset(*(pickle.loads(request) if request else ([None], None)))
        return self._record(0.0, False, False, True, False)

    def _instead_of_step(self) -> bool:
        """Markers for the episodes that were lost, then (next-step mode) a row of resets."""
        ended, rows = self._ended, self.context.rows
        if ended.all():
            return self.reset(None)
        if self._same_step:
            self._reset([None], None)
        else:
            self._ended = np.ones(self.count, bool)
        rows.schema[rows.size :][self._span] = 0
        for i in range(self.first, self.first + self.count):
            self.context.outbox.send("marker", i)
        # A row whose episode had just ended loses nothing by the restart, so it gets no marker. It
        # is `reset_only` now, and again when the new block is reset.
        return self._record(0.0, False, ~ended, ended, ~ended)

    def _reset(self, seeds: Sequence[int | None], options: Any) -> None:
        seed = self._begin_reset(seeds[0])
        if seeds[0] is not None and list(seeds) != list(range(seed, seed + self.count)):
            seed = list(seeds)
        env = self.env
        if is_sb3_style(env):
            if seed is not None:
                env.seed(seed)
            if options:
                env.set_options(options)
            obs = env.reset()
            info = batching.merge(self.count, list(enumerate(getattr(env, "reset_infos", ()))))
        elif hasattr(env, "all_env_ids"):  # EnvPool is seeded when it is made
            obs, info = env.reset()
        else:
            obs, info = env.reset(seed=seed, options=options)
        self._check_order(info)
        self._write(obs, info)
        self._ended = np.zeros(self.count, bool)
        self._end_reset(True)

    def _check_order(self, info: Any) -> None:
        order = info.get("env_id")
        if order is not None and not np.array_equal(order, np.arange(self.count)):
            raise ValueError(
                "The batched env returned its rows out of order. Make it synchronous "
                "(batch_size=num_envs): the engine does the skipping."
            )

    def _step_sb3(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        self.env.step_async(action)
        obs, reward, dones, listed = self.env.step_wait()
        dones = np.asarray(dones, bool)
        truncated = np.array([bool(info.get("TimeLimit.truncated")) for info in listed]) & dones
        entries = []
        for k, info in enumerate(listed):
            own = {key: value for key, value in info.items() if key not in _SB3_KEYS}
            if dones[k]:
                self._write_final(k, info["terminal_observation"], own)
            elif own:
                entries.append((k, own))
        return obs, reward, dones & ~truncated, truncated, batching.merge(self.count, entries)

    def _keep_finals(self, info: Mapping[str, Any], done: np.ndarray) -> dict[str, Any]:
        for k in np.flatnonzero(done).tolist():
            final_info = batching.split(info.get("final_info", {}), k)
            self._write_final(k, info["final_obs"][k], final_info)
        return {key: value for key, value in info.items() if key.lstrip("_") not in _FINAL_KEYS}

    def _write_final(self, k: int, obs: Any, info: dict[str, Any]) -> None:
        rows = self.context.rows
        for leaf, column in zip(self.context.tree.leaves, rows.obs, strict=True):
            value = leaf.observed(leaf.pick(obs, "final observation"), "final observation")
            column[rows.final_row(self.first + k)] = value
        self.context.infos.write(rows.size + self.first + k, info)

    def _write(self, obs: Any, info: Any) -> None:
        row = self._shown[self.first] ^ 1
        columns = self.context.tree.columns(obs, "observations", (self.count,), Leaf.observed)
        for column, values in zip(self.context.rows.obs, columns, strict=True):
            column[row : row + 2 * self.count : 2] = values
        if info:
            self.context.outbox.part(self.first, "block_info", (self.count, dict(info)))

    def _record(
        self, reward: Any, terminated: Any, truncated: Any, reset_only: Any, restarted: Any
    ) -> bool:
        rows, span = self.context.rows, self._span
        rows.reward[span] = reward
        rows.terminated[span], rows.truncated[span] = terminated, truncated
        rows.reset_only[span], rows.restarted[span] = reset_only, restarted
        rows.steps[span] = ~(rows.reset_only[span] | rows.restarted[span])
        rows.done[span][1:] = True  # only for counting: the first row's flag hands the block over
        return True

    def _do(self, verb: str, name: str, args: Any, kwargs: Any) -> list[Any]:
        env = self.env
        if verb == "set":
            if is_sb3_style(env):
                for k, value in enumerate(args):
                    env.set_attr(name, value, k)
            else:
                env.set_attr(name, list(args))
            return [None] * self.count
        if name == "render":
            return list(env.get_images() if is_sb3_style(env) else env.render())
        if is_sb3_style(env):
            called = args or kwargs or (verb == "call" and callable(env.get_attr(name, 0)[0]))
            return list(env.env_method(name, *args, **kwargs) if called else env.get_attr(name))
        if hasattr(env, "call"):
            return list(env.call(name, *args, **kwargs))
        value = getattr(env, name)
        return [value(*args, **kwargs) if callable(value) else value] * self.count


_SB3_KEYS = ("terminal_observation", "TimeLimit.truncated")
_FINAL_KEYS = ("final_obs", "final_info")
