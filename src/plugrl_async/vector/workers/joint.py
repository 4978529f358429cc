"""Step many envs in one job, and write their rows by column.

An env takes part if its class has a `joint_stepper`, whose `step(envs, actions)` returns what a
step does, with a row for each env. Whatever is not a plain step stays a job of the env's own.
"""

import math
from collections import deque
from collections.abc import Sequence
from time import monotonic
from typing import Any

import numpy as np

from plugrl_async.vector.shared.rows import skip_count
from plugrl_async.vector.workers.env_slot import EnvSlot
from plugrl_async.vector.workers.job_loop import Job
from plugrl_async.vector.workers.slot import Context

_MOST = 128  # envs in one job
_WORTH_A_JOB = 0.001  # seconds of steps. A job itself costs about a fifth of that


class JointSteps:
    def __init__(self, context: Context, queue: deque[Job], slots: dict[int, EnvSlot]) -> None:
        self._context, self._queue, self._slots = context, queue, slots
        self._start, self._step_seconds = min(slots), math.inf

    def split(self, ids: Sequence[int], chunk: np.ndarray) -> tuple[list[Job], list[int]]:
        """Joint jobs, and the envs that they leave out. `chunk` has a row for each of our envs."""
        slots, stepper = self._slots, self._context.joint_stepper
        joined = [i for i in ids if slots[i].joins(stepper)]
        alone = [] if len(joined) == len(ids) else sorted(set(ids).difference(joined))
        # The envs that the parent need not wait for come last, and run while it works.
        spare = skip_count(self._context.settings.share, len(ids))
        ahead = len(joined) - (spare if spare * self._step_seconds >= _WORTH_A_JOB else 0)
        parts = [joined[k : min(k + _MOST, ahead)] for k in range(0, ahead, _MOST)]
        jobs: list[Job] = []
        for part in filter(None, [*parts, joined[max(0, ahead) :]]):
            rows = np.array(part)
            jobs.append((part[0], self._run, (rows, chunk.take(rows - self._start, 1))))
        return jobs, alone

    def _run(self, work: tuple[np.ndarray, np.ndarray]) -> bool:
        (ids, chunk), rows, began = work, self._context.rows, monotonic()
        stepper, first, count = self._context.joint_stepper, ids[0], len(ids)
        endings: list[Job] = []
        total: Any = 0.0
        try:
            for steps in range(1, len(chunk) + 1):
                rows.since[first] = monotonic()  # the time limit is per step
                envs = [self._slots[i].env for i in ids.tolist()]
                obs, reward, terminated, truncated, infos = stepper.step(envs, chunk[steps - 1])
                rows.reward[ids], rows.steps[ids] = (total := total + reward), steps
                rows.episode_return[ids] += reward
                rows.episode_length[ids] += 1
                if steps == len(chunk):
                    rows.obs[0][rows.shown[ids] ^ 1] = obs
                    self._context.infos.write_columns(ids, infos)
                if 1 in (ended := terminated | truncated).tobytes():
                    outcome = obs, terminated, truncated, infos
                    endings += [self._ending(ids[k], k, *outcome) for k in ended.nonzero()[0]]
                    ids, total, chunk = ids[~ended], total[~ended], chunk[:, ~ended]
                    if not len(ids):
                        break
        except Exception as error:  # it is the fault of each env that was still going
            endings += [(i, _raise, error) for i in ids.tolist()]
            ids = ids[:0]
        rows.since[first] = 0.0
        self._queue.extendleft(endings)
        self._step_seconds = (monotonic() - began) / count
        self._context.loop.finish(ids, self._step_seconds)
        return False

    def _ending(
        self, env_id: int, k: int, obs: Any, terminated: Any, truncated: Any, infos: Any
    ) -> Job:
        slot, info = self._slots[env_id], {key: column[k] for key, column in infos.items()}
        return slot.first, slot.end_episode, (obs[k], terminated[k], truncated[k], info)


def _raise(error: Exception) -> bool:
    raise error
