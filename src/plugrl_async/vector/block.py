"""Run a batched env as a block of rows: a Gymnasium `VectorEnv`, EnvPool, or an SB3-style `VecEnv`.

A block resets its own episodes, so its autoreset mode must be the engine's.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from plugrl_async.vector import infos, layout
from plugrl_async.vector.slot import Bench, Slot


def is_sb3_style(env: Any) -> bool:
    return hasattr(env, "step_wait") and not hasattr(env, "single_action_space")


def block_size(env: Any) -> int | None:
    """The number of rows of a batched env; None for a single env."""
    if hasattr(env, "num_envs") and (hasattr(env, "single_action_space") or is_sb3_style(env)):
        return int(env.num_envs)
    return len(env) if hasattr(env, "all_env_ids") else None  # EnvPool


def block_mode(env: Any) -> AutoresetMode:
    if is_sb3_style(env):
        return AutoresetMode.SAME_STEP
    stated = (getattr(env, "metadata", None) or {}).get("autoreset_mode")
    return AutoresetMode(stated or getattr(env, "autoreset_mode", AutoresetMode.NEXT_STEP))


class BlockSlot(Slot):
    def __init__(self, bench: Bench, first: int, count: int, factory: Callable[[], Any]) -> None:
        super().__init__(bench, first, count, factory)
        self._span = slice(first, first + count)
        self._ended = np.zeros(count, bool)
        self._next_step = bench.settings.mode is AutoresetMode.NEXT_STEP

    def adopt(self, seed: int, ended: Any) -> None:
        super().adopt(seed, ended)
        self._ended = np.array(ended, bool)

    def step(self, row: int, action: Any) -> bytes:
        if self._detour:
            return self._instead_of_step(row)
        if is_sb3_style(self.env):
            obs, reward, terminated, truncated, info = self._step_sb3(action)
        else:
            obs, reward, terminated, truncated, info = self.env.step(action)
            self._check_order(info)
            if self._same_step:
                info = self._keep_finals(info, np.logical_or(terminated, truncated))
        self._write(row, obs, info)
        self._record(reward, terminated, truncated, self._ended, False)
        if self._next_step:
            self._ended = np.logical_or(terminated, truncated)
        return self.token

    def reset(self, row: int, request: tuple[Any, Any]) -> bytes:
        seeds, options = request
        self._reset(row, seeds, options)
        self._record(0.0, False, False, True, False)
        return self.token

    def _instead_of_step(self, row: int) -> bytes:
        """Markers for the episodes that were lost, then (next-step mode) a row of resets."""
        if self._ended.all():
            return self.reset(row, ([None], None))
        lost = ~self._ended
        # A row whose episode had ended lost nothing. It is reset-only twice in a row.
        self._record(0.0, False, lost, self._ended, lost)
        if self._same_step:
            self._reset(row, [None], None)
        else:
            self._ended = np.ones(self.count, bool)
        for i in range(self.first, self.first + self.count):
            self.bench.outbox.event("marker", i)
        return self.token

    def _reset(self, row: int, seeds: Sequence[int | None], options: Any) -> None:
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
            info = infos.merge(self.count, list(enumerate(getattr(env, "reset_infos", ()))))
        elif hasattr(env, "all_env_ids"):  # EnvPool is seeded when it is made
            obs, info = env.reset()
        else:
            obs, info = env.reset(seed=seed, options=options)
        self._check_order(info)
        self._write(row, obs, info)
        self._ended = np.zeros(self.count, bool)
        self._detour = False
        self._enter(layout.STEPPING)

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
        return obs, reward, dones & ~truncated, truncated, infos.merge(self.count, entries)

    def _keep_finals(self, info: Mapping[str, Any], done: np.ndarray) -> dict[str, Any]:
        for k in np.flatnonzero(done).tolist():
            final_info = infos.split(info.get("final_info", {}), k)
            self._write_final(k, info["final_obs"][k], final_info)
        return {key: value for key, value in info.items() if key.lstrip("_") not in _FINAL_KEYS}

    def _write_final(self, k: int, obs: Any, info: dict[str, Any]) -> None:
        rows = self.bench.rows
        for leaf, column in zip(self.bench.tree.leaves, rows.obs, strict=True):
            value = leaf.convert(leaf.pick(obs, "final observation"), "final observation")
            column[2 * rows.num_envs + self.first + k] = value
        self.bench.outbox.event("extra", self.first + k, "final_info", info)

    def _write(self, row: int, obs: Any, info: Any) -> None:
        columns = self.bench.tree.columns(obs, "observations", (self.count,))
        for column, values in zip(self.bench.rows.obs, columns, strict=True):
            column[row : row + 2 * self.count : 2] = values
        if info:
            self.bench.outbox.event("extra", self.first, "block_info", (self.count, dict(info)))

    def _record(
        self, reward: Any, terminated: Any, truncated: Any, reset_only: Any, restarted: Any
    ) -> None:
        rows, span = self.bench.rows, self._span
        rows.reward[span] = reward
        rows.terminated[span], rows.truncated[span] = terminated, truncated
        rows.reset_only[span], rows.restarted[span] = reset_only, restarted
        rows.steps[span] = ~(rows.reset_only[span] | rows.restarted[span])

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
