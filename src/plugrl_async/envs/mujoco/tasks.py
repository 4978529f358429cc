"""Gymnasium's v5 MuJoCo tasks, as arithmetic on the records before and after a step.

The same code serves one record and a batch of them. A task reads its weights and ranges from the
defaults of Gymnasium's own constructor. Costs of actions round in the action's dtype, as there.
"""

from typing import Any

import numpy as np
from numpy import float32, isfinite, maximum, minimum, square

Info = dict[str, Any]
Outcome = tuple[Any, Any, Info]  # reward, terminated, and what a step adds to the info
_sum, _all = np.add.reduce, np.logical_and.reduce
_MAX_SPEED = float32(10)  # in the observations of Hopper and Walker2d


class TunedTask:
    entry_point: str
    derived: tuple[str, ...] = ()  # the arrays of MjData that a record also keeps
    hidden_positions = 0  # how many of the first are left out of the observation
    normal_velocities = False  # at a reset; else they are uniform, like the positions

    def __init__(self, model: Any, settings: Any, at: dict[str, slice]) -> None:
        """`at` says where each array lies in a record."""
        self.model, self.settings, self.at = model, settings, at
        self.dt = model.opt.timestep * settings.frame_skip
        self.x = at["qpos"].start
        self.state = slice(self.x, at["qvel"].stop)
        self.seen = slice(self.x + self.hidden_positions, at["qvel"].stop)

    def observe(self, now: np.ndarray) -> np.ndarray:
        return now[..., self.seen].astype(float32)

    def place(self, now: np.ndarray) -> Info:
        """The info of a reset, with which that of a step begins."""
        return {}

    def judge(self, before: np.ndarray, now: np.ndarray, action: np.ndarray) -> Outcome:
        raise NotImplementedError


class InvertedPendulum(TunedTask):
    entry_point = "inverted_pendulum_v5:InvertedPendulumEnv"

    def judge(self, before: np.ndarray, now: np.ndarray, action: np.ndarray) -> Outcome:
        upright = _all(isfinite(now[..., self.state]), -1) & (abs(now.T[self.x + 1]) <= 0.2)
        return upright * 1.0, ~upright, {"reward_survive": upright * 1}


class _Runner(TunedTask):
    """Is paid for its speed along x, and pays for its actions."""

    hidden_positions = 1

    def place(self, now: np.ndarray) -> Info:
        return {"x_position": now.T[self.x]}

    def velocities(self, before: np.ndarray, now: np.ndarray) -> Info:
        return {"x_velocity": (now.T[self.x] - before.T[self.x]) / self.dt}

    def judge(self, before: np.ndarray, now: np.ndarray, action: np.ndarray) -> Outcome:
        settings, info = self.settings, self.velocities(before, now)
        info["reward_forward"] = forward = settings.forward_reward_weight * info["x_velocity"]
        info["reward_ctrl"] = effort = -settings.ctrl_cost_weight * _sum(square(action), -1)
        return forward + effort, np.zeros(now.shape[:-1], bool), info


class _Mortal(_Runner):
    def healthy(self, now: np.ndarray) -> Any:
        raise NotImplementedError

    def judge(self, before: np.ndarray, now: np.ndarray, action: np.ndarray) -> Outcome:
        (reward, _, info), healthy = super().judge(before, now, action), self.healthy(now)
        info["reward_survive"] = alive = healthy * self.settings.healthy_reward
        return reward + alive, ~healthy, info


def _between(value: Any, bounds: tuple[float, float]) -> Any:
    return (value > bounds[0]) & (value < bounds[1])


class HalfCheetah(_Runner):
    entry_point = "half_cheetah_v5:HalfCheetahEnv"
    normal_velocities = True


class Walker2d(_Mortal):
    entry_point = "walker2d_v5:Walker2dEnv"

    def observe(self, now: np.ndarray) -> np.ndarray:
        speeds = (obs := super().observe(now))[..., -self.model.nv :]
        minimum(maximum(speeds, -_MAX_SPEED), _MAX_SPEED, out=speeds)
        return obs

    def place(self, now: np.ndarray) -> Info:
        height = now.T[self.x + 1] - self.settings.init_qpos[1]
        return {"x_position": now.T[self.x], "z_distance_from_origin": height}

    def healthy(self, now: np.ndarray) -> Any:
        high_enough = _between(now.T[self.x + 1], self.settings.healthy_z_range)
        return high_enough & _between(now.T[self.x + 2], self.settings.healthy_angle_range)


class Hopper(Walker2d):
    entry_point = "hopper_v5:HopperEnv"

    def healthy(self, now: np.ndarray) -> Any:
        state = now[..., self.x + 2 : self.state.stop]
        return super().healthy(now) & _all(_between(state, self.settings.healthy_state_range), -1)


class _OnAPlane(_Runner):
    hidden_positions = 2

    def place(self, now: np.ndarray) -> Info:
        x, y = now.T[self.x], now.T[self.x + 1]
        return {"x_position": x, "y_position": y, "distance_from_origin": np.hypot(x, y)}

    def centre(self, now: np.ndarray) -> np.ndarray:
        """The x and y of the point whose speed is paid."""
        return now[..., self.x : self.x + 2]

    def velocities(self, before: np.ndarray, now: np.ndarray) -> Info:
        speeds = ((self.centre(now) - self.centre(before)) / self.dt).T
        return {"x_velocity": speeds[0], "y_velocity": speeds[1]}


class Swimmer(_OnAPlane):
    entry_point = "swimmer_v5:SwimmerEnv"


class _Legged(_Mortal, _OnAPlane):
    def impact(self, now: np.ndarray) -> Any:
        raise NotImplementedError

    def judge(self, before: np.ndarray, now: np.ndarray, action: np.ndarray) -> Outcome:
        reward, terminated, info = super().judge(before, now, action)
        info["reward_contact"] = -self.impact(now)
        return reward + info["reward_contact"], terminated, info


class Ant(_Legged):
    entry_point = "ant_v5:AntEnv"
    derived, normal_velocities = ("xpos", "cfrc_ext"), True

    def _forces(self, now: np.ndarray) -> np.ndarray:
        low, high = self.settings.contact_force_range
        return minimum(maximum(now[..., self.at["cfrc_ext"]], low), high)

    def observe(self, now: np.ndarray) -> np.ndarray:
        parts = now[..., self.seen], self._forces(now)[..., 6:]  # without the world's
        return np.concatenate(parts, -1, dtype=float32)

    def centre(self, now: np.ndarray) -> np.ndarray:
        start = self.at["xpos"].start + 3 * self.settings.main_body
        return now[..., start : start + 2]

    def healthy(self, now: np.ndarray) -> Any:
        (low, high), z = self.settings.healthy_z_range, now.T[self.x + 2]
        return _all(isfinite(now[..., self.state]), -1) & (z >= low) & (z <= high)

    def impact(self, now: np.ndarray) -> Any:
        return self.settings.contact_cost_weight * _sum(square(self._forces(now)), -1)


class Humanoid(_Legged):
    entry_point = "humanoid_v5:HumanoidEnv"
    _left_out = {"cinert": 10, "cvel": 6, "qfrc_actuator": 6, "cfrc_ext": 6}  # the world, the root
    derived = (*_left_out, "xipos", "ten_length", "ten_velocity")

    def observe(self, now: np.ndarray) -> np.ndarray:
        parts = [now[..., self.at[name]][..., skip:] for name, skip in self._left_out.items()]
        return np.concatenate([now[..., self.seen], *parts], -1, dtype=float32)

    def place(self, now: np.ndarray) -> Info:
        return super().place(now) | {
            "tendon_length": now[..., self.at["ten_length"]].copy(),
            "tendon_velocity": now[..., self.at["ten_velocity"]].copy(),
        }

    def centre(self, now: np.ndarray) -> np.ndarray:
        masses, places = self.model.body_mass, now[..., self.at["xipos"]]
        moments = places.reshape(*now.shape[:-1], -1, 3)[..., :2] * masses[:, None]
        return _sum(moments, -2) / _sum(masses)

    def healthy(self, now: np.ndarray) -> Any:
        return _between(now.T[self.x + 2], self.settings.healthy_z_range)

    def impact(self, now: np.ndarray) -> Any:
        forces, (least, most) = now[..., self.at["cfrc_ext"]], self.settings.contact_cost_range
        cost = self.settings.contact_cost_weight * _sum(square(forces), -1)
        return minimum(maximum(cost, least), most)

    def judge(self, before: np.ndarray, now: np.ndarray, action: np.ndarray) -> Outcome:
        return super().judge(before, now, now[..., self.at["ctrl"]])  # which is float64


TASKS: dict[str, type[TunedTask]] = {
    f"{task.__name__}-v5": task
    for task in (HalfCheetah, Hopper, Walker2d, Ant, Humanoid, Swimmer, InvertedPendulum)
}
