"""Gymnasium's v5 MuJoCo tasks, as arithmetic on views of the simulator's state.

A task reads its weights and ranges from the defaults of Gymnasium's own constructor. Costs of
actions use NumPy, so that they round in the action's dtype as Gymnasium's do.
"""

from math import hypot, isfinite
from typing import Any

import numpy as np
from mujoco import mj_rnePostConstraint, mj_step
from numpy import concatenate, float32, square

Outcome = tuple[np.ndarray, float, bool, dict[str, Any]]  # observation, reward, terminated, info
_sum = np.add.reduce
_MAX_SPEED = 10.0  # in the observations of Hopper and Walker2d


class Task:
    """One env's simulation. The model is shared, and is never changed."""

    entry_point: str
    hidden_positions = 0  # how many of the first are left out of the observation
    normal_velocities = False  # at a reset; else they are uniform, like the positions

    def __init__(self, model: Any, data: Any, settings: Any) -> None:
        self.model, self.data, self.settings = model, data, settings
        self.ctrl, self.qpos, self.qvel = data.ctrl, data.qpos, data.qvel
        self.frames = settings.frame_skip
        self.dt = model.opt.timestep * self.frames
        self.parts = [self.qpos[self.hidden_positions :], self.qvel]

    def observe(self) -> np.ndarray:
        return concatenate(self.parts, dtype=float32)

    def place(self) -> dict[str, Any]:
        """The info of a reset, with which that of a step begins."""
        return {}

    def step(self, action: np.ndarray) -> Outcome:
        """`ctrl` holds the action already."""
        raise NotImplementedError


class InvertedPendulum(Task):
    entry_point = "inverted_pendulum_v5:InvertedPendulumEnv"

    def step(self, action: np.ndarray) -> Outcome:
        mj_step(self.model, self.data, self.frames)
        state = self.qpos.tolist() + self.qvel.tolist()
        upright = int(isfinite(sum(state)) and abs(state[1]) <= 0.2)
        return np.array(state, float32), upright, not upright, {"reward_survive": upright}


class HalfCheetah(Task):
    entry_point = "half_cheetah_v5:HalfCheetahEnv"
    hidden_positions, normal_velocities = 1, True

    def place(self) -> dict[str, Any]:
        return {"x_position": self.qpos.item(0)}

    def step(self, action: np.ndarray) -> Outcome:
        settings, before = self.settings, self.qpos.item(0)
        mj_step(self.model, self.data, self.frames)
        x = self.qpos.item(0)
        speed = (x - before) / self.dt
        forward = settings.forward_reward_weight * speed
        effort = -settings.ctrl_cost_weight * _sum(square(action))
        info = {"x_position": x, "x_velocity": speed, "reward_forward": forward}
        info["reward_ctrl"] = effort
        return concatenate(self.parts, dtype=float32), forward + float(effort), False, info


class Walker2d(Task):
    entry_point = "walker2d_v5:Walker2dEnv"
    hidden_positions = 1

    def place(self) -> dict[str, Any]:
        height = self.qpos.item(1) - self.settings.init_qpos.item(1)
        return {"x_position": self.qpos.item(0), "z_distance_from_origin": height}

    def healthy(self, positions: list[float], velocities: list[float]) -> bool:
        (low, high), (left, right) = (
            self.settings.healthy_z_range,
            self.settings.healthy_angle_range,
        )
        return low < positions[1] < high and left < positions[2] < right

    def step(self, action: np.ndarray) -> Outcome:
        settings, before = self.settings, self.qpos.item(0)
        mj_step(self.model, self.data, self.frames)
        positions, velocities = self.qpos.tolist(), self.qvel.tolist()
        healthy, info = self.healthy(positions, velocities), self.place()
        info["x_velocity"] = speed = (positions[0] - before) / self.dt
        info["reward_forward"] = forward = settings.forward_reward_weight * speed
        info["reward_ctrl"] = effort = -settings.ctrl_cost_weight * _sum(square(action))
        info["reward_survive"] = alive = healthy * settings.healthy_reward
        top = _MAX_SPEED
        seen = positions[1:] + [top if v > top else -top if v < -top else v for v in velocities]
        return np.array(seen, float32), forward + alive + float(effort), not healthy, info


class Hopper(Walker2d):
    entry_point = "hopper_v5:HopperEnv"

    def healthy(self, positions: list[float], velocities: list[float]) -> bool:
        (low, high), state = self.settings.healthy_state_range, positions[2:] + velocities
        in_range = isfinite(sum(state)) and low < min(state) and max(state) < high
        return in_range and super().healthy(positions, velocities)


class _OnAPlane(Task):
    hidden_positions = 2

    def place(self) -> dict[str, Any]:
        x, y = self.qpos.item(0), self.qpos.item(1)
        return {"x_position": x, "y_position": y, "distance_from_origin": hypot(x, y)}

    def centre(self) -> list[float]:
        """The point whose speed is paid."""
        return self.qpos.tolist()

    def move(self) -> dict[str, Any]:
        """Simulate. Returns the start of the info."""
        before = self.centre()
        mj_step(self.model, self.data, self.frames)
        after, info = self.centre(), self.place()
        info["x_velocity"] = (after[0] - before[0]) / self.dt
        info["y_velocity"] = (after[1] - before[1]) / self.dt
        info["reward_forward"] = self.settings.forward_reward_weight * info["x_velocity"]
        return info


class Swimmer(_OnAPlane):
    entry_point = "swimmer_v5:SwimmerEnv"

    def step(self, action: np.ndarray) -> Outcome:
        info = self.move()
        info["reward_ctrl"] = effort = -self.settings.ctrl_cost_weight * _sum(square(action))
        return self.observe(), info["reward_forward"] + float(effort), False, info


class _Legged(_OnAPlane):
    def outcome(self, info: dict[str, Any], effort: Any, impact: float, healthy: bool) -> Outcome:
        alive = healthy * self.settings.healthy_reward
        info["reward_ctrl"], info["reward_contact"] = -effort, -impact
        info["reward_survive"] = alive
        reward = info["reward_forward"] + alive - (float(effort) + impact)
        return self.observe(), reward, not healthy, info


class Ant(_Legged):
    entry_point = "ant_v5:AntEnv"
    normal_velocities = True

    def __init__(self, model: Any, data: Any, settings: Any) -> None:
        super().__init__(model, data, settings)
        self._torso, self._forces = data.xpos[settings.main_body], data.cfrc_ext.reshape(-1)
        self._clipped = np.zeros_like(self._forces)
        self.parts.append(self._clipped[6:])  # without the world's

    def centre(self) -> list[float]:
        return self._torso.tolist()

    def observe(self) -> np.ndarray:
        self._clip()
        return super().observe()

    def _clip(self) -> np.ndarray:
        low, high = self.settings.contact_force_range
        return np.minimum(np.maximum(self._forces, low), high, out=self._clipped)

    def step(self, action: np.ndarray) -> Outcome:
        settings, info = self.settings, self.move()
        mj_rnePostConstraint(self.model, self.data)
        forces, positions, (low, high) = self._clip(), self.qpos.tolist(), settings.healthy_z_range
        healthy = isfinite(sum(positions + self.qvel.tolist())) and low <= positions[2] <= high
        effort = settings.ctrl_cost_weight * _sum(square(action))
        impact = settings.contact_cost_weight * float(forces.dot(forces))
        return self.outcome(info, effort, impact, healthy)


class Humanoid(_Legged):
    entry_point = "humanoid_v5:HumanoidEnv"

    def __init__(self, model: Any, data: Any, settings: Any) -> None:
        super().__init__(model, data, settings)
        self._shares, self._centres = model.body_mass / model.body_mass.sum(), data.xipos
        self._forces = data.cfrc_ext.reshape(-1)
        self._tendons = data.ten_length, data.ten_velocity
        seen = data.cinert[1:], data.cvel[1:], data.qfrc_actuator[6:], data.cfrc_ext[1:]
        self.parts += [part.reshape(-1) for part in seen]

    def place(self) -> dict[str, Any]:
        length, velocity = self._tendons
        return super().place() | {
            "tendon_length": length.copy(),
            "tendon_velocity": velocity.copy(),
        }

    def centre(self) -> list[float]:
        return self._shares.dot(self._centres).tolist()

    def step(self, action: np.ndarray) -> Outcome:
        settings, info = self.settings, self.move()
        mj_rnePostConstraint(self.model, self.data)
        (low, high), (least, most) = settings.healthy_z_range, settings.contact_cost_range
        effort = settings.ctrl_cost_weight * float(self.ctrl.dot(self.ctrl))
        impact = settings.contact_cost_weight * float(self._forces.dot(self._forces))
        healthy = low < self.qpos.item(2) < high
        return self.outcome(info, effort, min(max(impact, least), most), healthy)


TASKS: dict[str, type[Task]] = {
    f"{task.__name__}-v5": task
    for task in (HalfCheetah, Hopper, Walker2d, Ant, Humanoid, Swimmer, InvertedPendulum)
}
