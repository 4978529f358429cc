"""What a tuned task is: Gymnasium's rewards and observations, as arithmetic on records.

The same code serves one record and a batch of them, so `now.T[k]` is one number or a column.
Costs of actions round in the action's dtype, as they do in Gymnasium.
"""

from typing import Any

import numpy as np
from numpy import float32, isfinite, maximum, minimum, square

Info = dict[str, Any]
Outcome = tuple[Any, Any, Info]  # reward, terminated, and the step's info


class TunedTask:
    """A subclass has the name of the task that it stands for.

    Args:
        model: MuJoCo's.
        settings: The arguments of Gymnasium's constructor, `init_qpos` and `init_qvel`.
        at: Where each array lies in a record.
    """

    module: str  # of Gymnasium's class, without the version
    fixed: dict[str, Any] = {}  # settings for which this version has no argument
    derived: tuple[str, ...] = ()  # the arrays of MjData that a record also keeps
    root_positions = 0  # how many of the first positions say only where the robot is
    normal_velocities = False  # at a reset; else they are uniform, like the positions

    def __init__(self, model: Any, settings: Any, at: dict[str, slice]) -> None:
        self.model, self.settings, self.at = model, settings, at
        self.dt = model.opt.timestep * settings.frame_skip
        self.x, self.v = at["qpos"].start, at["qvel"].start
        self.state = slice(self.x, at["qvel"].stop)
        hides = self.root_positions and settings.exclude_current_positions_from_observation
        self.seen = slice(self.x + (self.root_positions if hides else 0), at["qvel"].stop)

    def start(self, draw: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The positions and velocities with which an episode begins."""
        settings, scale = self.settings, self.settings.reset_noise_scale
        qpos = settings.init_qpos + draw.uniform(-scale, scale, self.model.nq)
        if self.normal_velocities:
            return qpos, settings.init_qvel + scale * draw.standard_normal(self.model.nv)
        return qpos, settings.init_qvel + draw.uniform(-scale, scale, self.model.nv)

    def observe(self, now: np.ndarray) -> np.ndarray:
        return now[..., self.seen].astype(float32)

    def reset_info(self, now: np.ndarray) -> Info:
        return {}

    def judge(self, before: np.ndarray, now: np.ndarray, action: np.ndarray) -> Outcome:
        raise NotImplementedError

    def is_finite(self, now: np.ndarray) -> Any:
        return every(isfinite(now[..., self.state]))

    def place_of(self, body: int | str) -> slice:
        """Where a record has this body's x, y and z. It needs "xpos" among the `derived`."""
        start = self.at["xpos"].start + 3 * self.model.body(body).id
        return slice(start, start + 3)


def never(now: np.ndarray) -> np.ndarray:
    return np.zeros(now.shape[:-1], bool)


def every(truths: np.ndarray) -> Any:
    return np.logical_and.reduce(truths, -1)


def sum_of_squares(values: np.ndarray) -> Any:
    return np.add.reduce(square(values), -1)


def length(vectors: np.ndarray) -> Any:
    return np.sqrt(sum_of_squares(vectors))


def clip(values: Any, bounds: tuple[Any, Any]) -> Any:
    """Like `np.clip`, in a third of its time."""
    return minimum(maximum(values, bounds[0]), bounds[1])


def between(value: Any, bounds: tuple[float, float]) -> Any:
    return (value > bounds[0]) & (value < bounds[1])


def joined(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate(parts, -1, dtype=float32)
