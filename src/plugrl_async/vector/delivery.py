"""The results that one `take` delivers, and the one place that says what their flags mean."""

from typing import Any

import numpy as np

from plugrl_async.errors import EnvError
from plugrl_async.transitions import infos as batching
from plugrl_async.transitions.steps import Restored, Results
from plugrl_async.vector.shared.info_layouts import read_batch, read_one
from plugrl_async.vector.table import Extras, Table


class Delivery:
    """Arrays have an entry for every env, which is zero for those outside `mask`.

    The flags and rewards are private copies. `flags` holds the five masks from `terminated` to
    `mask` as the rows of one array. The rest reads the shared rows, and so holds only until the
    env's next job is posted.
    """

    _steps: np.ndarray | None = None
    restored: Restored | None = None

    def __init__(self, table: Table, among: np.ndarray | None) -> None:
        """Takes the finished envs, or those of them in `among`, out of the table."""
        self.table, self.rows, extras = table, table.rows, table.extras
        try:
            (
                self.flags,
                self.terminated,
                self.truncated,
                self.reset_only,
                self.restarted,
                self.mask,
                self.ended,  # whose episode this result ends, by a real step or a restart marker
                self.rewards,
                self.whole,
                self.any_ended,
            ) = table.tracker.take(among)
            if extras:
                table.drop_taken_extras()
        except BaseException:
            # Ctrl-C may have come after the rows were taken. Their extras must go too, or they
            # would be delivered with these envs' next results.
            table.drop_taken_extras()
            raise
        self.extras: Extras = {i: e for i, e in extras.items() if self.mask[i]} if extras else {}

    def put_back(self) -> None:
        """Undo the taking, so that the same results can be taken again."""
        table, ids = self.table, self.mask.nonzero()[0]
        self.rows.shown[ids] ^= 1
        self.rows.flags[:, ids] = self.flags[:, ids]
        table.pending[ids] = table.finished[ids] = True
        table.extras |= self.extras

    def ids(self) -> np.ndarray:
        """The delivered envs, in the order they finished."""
        return self.table.tracker.in_order(self.mask)

    def steps(self) -> np.ndarray:
        """The env steps behind each result: 0 for a reset or marker, more for a chunk."""
        if self._steps is None:
            self._steps = self.rows.steps * self.mask
        return self._steps

    def results(self) -> Results:
        """Without observations and infos. There is a row for every env, so some are all zero."""
        return Results(
            self.table.everyone,
            self.rewards,
            self.steps(),
            self.terminated,
            self.truncated,
            self.reset_only,
            self.restarted,
            restored=self.restored,
        )

    def results_of(self, ids: np.ndarray) -> Results:
        """The same for some envs, in which a restore counts as a plain reset."""
        terminated, truncated, reset_only, restarted, _ = self.flags.take(ids, 1)
        rewards, steps = self.rewards.take(ids), self.steps().take(ids)
        return Results(ids, rewards, steps, terminated, truncated, reset_only, restarted)

    def begun(self) -> np.ndarray:
        """Whose shown observation is the first of an episode."""
        if not self.table.same_step:
            return self.reset_only
        begun, without = self.reset_only | self.ended, self.table.without_next_episode
        return begun if without is None else begun > without

    def last_rows(self) -> np.ndarray:
        """The row of what each env observed after its last step, before any reset."""
        if not self.table.same_step:
            return self.rows.shown
        return np.where(self.ended, self.table.final_rows, self.rows.shown)

    def last_info(self, env_id: int) -> dict[str, Any]:
        """The info of the step that ended an env's episode."""
        return self.info(env_id, final=self.table.same_step)

    def info(self, env_id: int, final: bool = False) -> dict[str, Any]:
        """One env's info, as it returned it."""
        table, record = self.table, env_id + final * self.table.size
        if used := self.rows.schema[record]:
            layout = list(table.schemas)[used - 1]
            return read_one(layout, iter(table.schemas[layout][1]), record)
        first = table.env_key_of(env_id)
        if not final and (block := self.extras.get(first, {}).get("block_info")):
            return batching.split(block[1], env_id - first)
        return self.extras.get(env_id, {}).get("final_info" if final else "info", {})

    def refusal(self) -> EnvError | None:
        """The error of envs that failed on a reset's seed or options, and reset without them."""
        said = {i: extra["refused"] for i, extra in self.extras.items() if "refused" in extra}
        if not said:
            return None
        return EnvError(f"The reset was refused. Reset again. {said[min(said)]}", (*sorted(said),))

    def earlier_steps(self, env_id: int) -> list[tuple[list[Any], float, Any]]:
        """The (observation leaves, reward, info) of a traced chunk's steps before its last."""
        return [step for key, step in self.extras.get(env_id, {}).items() if key[0] == "trace"]

    def last_reward(self, env_id: int) -> float:
        """The reward of a traced chunk's last step alone."""
        return self.extras.get(env_id, {}).get("last_reward", float(self.rows.reward[env_id]))

    def infos(self, ids: np.ndarray | None = None) -> dict[str, Any]:
        """Gymnasium's batched infos, with a row for every env or for each of `ids`."""
        table = self.table
        infos = self._batched(self.mask, ids, False) if table.schemas or self.extras else {}
        if table.has_several_tasks:
            self._add_tasks(infos, table.all, ids)
        if self.any_ended and table.same_step:
            mask = self.ended if ids is None else self.ended.take(ids)
            envs = table.everyone if ids is None else ids
            if ids is not None and 1 not in mask.tobytes():
                return infos
            if table.tree.plain:
                finals = table.tracker.finals(mask, envs)
            else:
                finals = np.empty(len(mask), object)
                for k in mask.nonzero()[0].tolist():
                    finals[k] = table.observation_at(self.rows.final_row(envs[k]))
            infos["final_obs"], infos["_final_obs"], infos["_final_info"] = (
                finals,
                mask,
                mask.copy(),
            )
            any_infos = table.schemas or self.extras
            infos["final_info"] = self._batched(self.ended, ids, True) if any_infos else {}
            if table.has_several_tasks:
                self._add_tasks(infos["final_info"], self.ended, ids)
        return infos

    def _add_tasks(self, infos: dict[str, Any], having: np.ndarray, ids: np.ndarray | None) -> None:
        """Envs that say their own "task" keep it."""
        if "task" not in infos and (tasks := self.table.tasks) is not None:
            ids = self.table.everyone if ids is None else ids
            infos["task"], infos["_task"] = tasks.take(ids), having.take(ids)

    def _batched(self, having: np.ndarray, ids: np.ndarray | None, final: bool) -> dict[str, Any]:
        table, parts = self.table, []
        envs, having = (table.everyone, having) if ids is None else (ids, having.take(ids))
        records, size = envs + table.size if final else envs, len(envs)
        if self.extras:
            place = dict(zip(envs.tolist(), range(size)))
            key, extras = "final_info" if final else "info", sorted(self.extras.items())
            parts.append(batching.merge(size, [(place[i], e[key]) for i, e in extras if key in e]))
            for i, extra in () if final else extras:
                if block := extra.get("block_info"):
                    parts.append(
                        batching.widen(block[1], slice(place[i], place[i] + block[0]), size)
                    )
        used = (numbers := self.rows.schema.take(records)).tobytes()
        for layout, (number, columns) in table.schemas.items():
            if number in used:
                mask = having if used.count(number) == size else having & (numbers == number)
                if 1 in mask.tobytes():
                    np.putmask(picked := table.blank_records[:size].copy(), mask, records)
                    parts.append(read_batch(layout, iter(columns), picked, mask))
        if len(parts) < 2 or all(batching.overlay(parts[0], part) for part in parts[1:]):
            return parts[0] if parts else {}
        places = having.nonzero()[0].tolist()  # a key has several types, so look at every value
        return batching.merge(size, [(k, self.info(envs[k], final)) for k in places])
