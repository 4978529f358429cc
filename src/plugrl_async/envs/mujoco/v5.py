"""Gymnasium's v5 MuJoCo tasks."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy import float32, maximum, minimum

from plugrl_async.envs.mujoco.task import (
    Info,
    Outcome,
    TunedTask,
    between,
    clip,
    every,
    joined,
    length,
    never,
    sum_of_squares,
)

_MAX_SPEED = float32(10)  # in the observations of Hopper and Walker2d


class InvertedPendulum(TunedTask):
    module = "inverted_pendulum"

    def judge(self, before: np.ndarray, now: np.ndarray, action: np.ndarray) -> Outcome:
        upright = self.is_finite(now) & (abs(now.T[self.x + 1]) <= 0.2)
        return upright * 1.0, ~upright, {"reward_survive": upright * 1}


class InvertedDoublePendulum(TunedTask):
    module = "inverted_double_pendulum"
    derived, normal_velocities = ("site_xpos", "qfrc_constraint"), True
    seen_forces = slice(1)

    def observe(self, now: np.ndarray) -> np.ndarray:
        cart, angles = now[..., self.x : self.x + 1], now[..., self.x + 1 : self.v]
        speeds = clip(now[..., self.at["qvel"]], (-10, 10))
        forces = clip(now[..., self.at["qfrc_constraint"]][..., self.seen_forces], (-10, 10))
        return joined(cart, np.sin(angles), np.cos(angles), speeds, forces)

    def judge(self, before: np.ndarray, now: np.ndarray, action: np.ndarray) -> Outcome:
        tip = self.at["site_xpos"].start
        x, height = now.T[tip], now.T[tip + 2]
        fallen = height <= 1
        info = {
            "reward_survive": self.settings.healthy_reward * ~fallen,
            "distance_penalty": -(0.01 * x**2 + (height - 2) ** 2),
            "velocity_penalty": -(1e-3 * now.T[self.v + 1] ** 2 + 5e-3 * now.T[self.v + 2] ** 2),
        }
        return sum(info.values()), fallen, info


class Reacher(TunedTask):
    module, derived = "reacher", ("xpos",)

    @cached_property
    def _bodies(self) -> tuple[slice, slice]:
        return self.place_of("fingertip"), self.place_of("target")

    def start(self, draw: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        qpos = draw.uniform(-0.1, 0.1, self.model.nq) + self.settings.init_qpos
        while np.linalg.norm(goal := draw.uniform(-0.2, 0.2, 2)) >= 0.2:
            pass
        qvel = self.settings.init_qvel + draw.uniform(-0.005, 0.005, self.model.nv)
        qpos[-2:], qvel[-2:] = goal, 0
        return qpos, qvel

    def gap(self, now: np.ndarray) -> np.ndarray:
        """From the target to the fingertip."""
        return now[..., self._bodies[0]] - now[..., self._bodies[1]]

    def arm_and_target(self, now: np.ndarray) -> tuple[np.ndarray, ...]:
        angles, target = now[..., self.x : self.x + 2], now[..., self.x + 2 : self.v]
        return np.cos(angles), np.sin(angles), target, now[..., self.v : self.v + 2]

    def observe(self, now: np.ndarray) -> np.ndarray:
        return joined(*self.arm_and_target(now), self.gap(now)[..., :2])

    def judge(self, before: np.ndarray, now: np.ndarray, action: np.ndarray) -> Outcome:
        info = {
            "reward_dist": -length(self.gap(now)) * self.settings.reward_dist_weight,
            "reward_ctrl": -sum_of_squares(action) * self.settings.reward_control_weight,
        }
        return sum(info.values()), never(now), info


class Pusher(TunedTask):
    module, derived = "pusher", ("xpos",)

    def start(self, draw: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        while np.linalg.norm(cylinder := draw.uniform((-0.3, -0.2), (0, 0.2))) <= 0.17:
            pass
        qpos = self.settings.init_qpos.copy()
        qvel = self.settings.init_qvel + draw.uniform(-0.005, 0.005, self.model.nv)
        qpos[-4:-2], qpos[-2:], qvel[-4:] = cylinder, 0, 0
        return qpos, qvel

    @cached_property
    def _bodies(self) -> list[slice]:
        return [self.place_of(body) for body in ("tips_arm", "object", "goal")]

    def observe(self, now: np.ndarray) -> np.ndarray:
        arm = now[..., self.x : self.x + 7], now[..., self.v : self.v + 7]
        return joined(*arm, *[now[..., body] for body in self._bodies])

    def judge(self, before: np.ndarray, now: np.ndarray, action: np.ndarray) -> Outcome:
        settings, (hand, cylinder, goal) = self.settings, [now[..., x] for x in self._bodies]
        info = {
            "reward_dist": -length(cylinder - goal) * settings.reward_dist_weight,
            "reward_ctrl": -sum_of_squares(action) * settings.reward_control_weight,
            "reward_near": -length(cylinder - hand) * settings.reward_near_weight,
        }
        return sum(info.values()), never(now), info


class Runner(TunedTask):
    """Is paid for its speed along x, and pays for its actions."""

    root_positions = 1

    def reset_info(self, now: np.ndarray) -> Info:
        return self.whereabouts(now)

    def whereabouts(self, now: np.ndarray) -> Info:
        return {"x_position": now.T[self.x]}

    def velocities(self, before: np.ndarray, now: np.ndarray) -> Info:
        return {"x_velocity": (now.T[self.x] - before.T[self.x]) / self.dt}

    def judge(self, before: np.ndarray, now: np.ndarray, action: np.ndarray) -> Outcome:
        settings, info = self.settings, self.whereabouts(now) | self.velocities(before, now)
        info["reward_forward"] = forward = settings.forward_reward_weight * info["x_velocity"]
        info["reward_ctrl"] = effort = -settings.ctrl_cost_weight * sum_of_squares(action)
        return forward + effort, never(now), info


class Mortal(Runner):
    """Is also paid for staying healthy."""

    def healthy(self, now: np.ndarray) -> Any:
        raise NotImplementedError

    def survival_reward(self, healthy: Any) -> Any:
        return healthy * self.settings.healthy_reward

    def judge(self, before: np.ndarray, now: np.ndarray, action: np.ndarray) -> Outcome:
        (reward, terminated, info), healthy = super().judge(before, now, action), self.healthy(now)
        info["reward_survive"] = survival = self.survival_reward(healthy)
        if self.settings.terminate_when_unhealthy:
            terminated = ~healthy
        return reward + survival, terminated, info


class HalfCheetah(Runner):
    module, normal_velocities = "half_cheetah", True


class Walker2d(Mortal):
    module = "walker2d"

    def observe(self, now: np.ndarray) -> np.ndarray:
        speeds = (obs := super().observe(now))[..., -self.model.nv :]
        minimum(maximum(speeds, -_MAX_SPEED), _MAX_SPEED, out=speeds)
        return obs

    def whereabouts(self, now: np.ndarray) -> Info:
        height = now.T[self.x + 1] - self.settings.init_qpos[1]
        return {"x_position": now.T[self.x], "z_distance_from_origin": height}

    def healthy(self, now: np.ndarray) -> Any:
        high_enough = between(now.T[self.x + 1], self.settings.healthy_z_range)
        return high_enough & between(now.T[self.x + 2], self.settings.healthy_angle_range)


class Hopper(Walker2d):
    module = "hopper"

    def healthy(self, now: np.ndarray) -> Any:
        state = now[..., self.x + 2 : self.state.stop]
        return super().healthy(now) & every(between(state, self.settings.healthy_state_range))


class OnAPlane(Runner):
    root_positions = 2

    def whereabouts(self, now: np.ndarray) -> Info:
        return position_info(now[..., self.x : self.x + 2])

    def centre(self, now: np.ndarray) -> np.ndarray:
        """The x and y of the point whose speed is paid."""
        return now[..., self.x : self.x + 2]

    def velocities(self, before: np.ndarray, now: np.ndarray) -> Info:
        speeds = ((self.centre(now) - self.centre(before)) / self.dt).T
        return {"x_velocity": speeds[0], "y_velocity": speeds[1]}


def position_info(place: np.ndarray) -> Info:
    x, y = place.T
    return {"x_position": x, "y_position": y, "distance_from_origin": np.hypot(x, y)}


class Swimmer(OnAPlane):
    module = "swimmer"


class Legged(Mortal, OnAPlane):
    """Also pays for the forces of its contacts."""

    def contact_cost(self, now: np.ndarray) -> Any:
        raise NotImplementedError

    def judge(self, before: np.ndarray, now: np.ndarray, action: np.ndarray) -> Outcome:
        reward, terminated, info = super().judge(before, now, action)
        info["reward_contact"] = -self.contact_cost(now)
        return reward + info["reward_contact"], terminated, info


class Ant(Legged):
    module = "ant"
    derived, normal_velocities = ("xpos", "cfrc_ext"), True

    def forces(self, now: np.ndarray) -> np.ndarray:
        return clip(now[..., self.at["cfrc_ext"]], self.settings.contact_force_range)

    def observe(self, now: np.ndarray) -> np.ndarray:
        if not self.settings.include_cfrc_ext_in_observation:
            return super().observe(now)
        return joined(now[..., self.seen], self.forces(now)[..., 6:])  # without the world's

    @cached_property
    def _main_body(self) -> slice:
        return self.place_of(self.settings.main_body)

    def centre(self, now: np.ndarray) -> np.ndarray:
        return now[..., self._main_body][..., :2]

    def healthy(self, now: np.ndarray) -> Any:
        (low, high), z = self.settings.healthy_z_range, now.T[self.x + 2]
        return self.is_finite(now) & (z >= low) & (z <= high)

    def contact_cost(self, now: np.ndarray) -> Any:
        return self.settings.contact_cost_weight * sum_of_squares(self.forces(now))


class HumanoidBody(TunedTask):
    """What both tasks of the humanoid observe."""

    root_positions = 2
    # The arrays that follow the state, and how many of their first values are the world's or the
    # root joint's, and so left out.
    left_out = {"cinert": 10, "cvel": 6, "qfrc_actuator": 6, "cfrc_ext": 6}
    derived = (*left_out, "xipos", "ten_length", "ten_velocity")

    def includes(self, name: str) -> bool:
        return getattr(self.settings, f"include_{name}_in_observation") is True

    def observe(self, now: np.ndarray) -> np.ndarray:
        parts = [
            now[..., self.at[name]][..., skip:]
            for name, skip in self.left_out.items()
            if self.includes(name)
        ]
        return joined(now[..., self.seen], *parts)

    def tendons(self, now: np.ndarray) -> Info:
        return {
            "tendon_length": now[..., self.at["ten_length"]].copy(),
            "tendon_velocity": now[..., self.at["ten_velocity"]].copy(),
        }

    def squared_forces(self, now: np.ndarray) -> Any:
        return sum_of_squares(now[..., self.at["cfrc_ext"]])


class Humanoid(HumanoidBody, Legged):
    module = "humanoid"

    def whereabouts(self, now: np.ndarray) -> Info:
        return super().whereabouts(now) | self.tendons(now)

    def centre(self, now: np.ndarray) -> np.ndarray:
        is_randomized = "body_mass" in self.at
        masses = now[..., self.at["body_mass"]] if is_randomized else self.model.body_mass
        places = now[..., self.at["xipos"]].reshape(*now.shape[:-1], -1, 3)[..., :2]
        return np.add.reduce(places * masses[..., None], -2) / masses.sum(-1, keepdims=True)

    def healthy(self, now: np.ndarray) -> Any:
        return between(now.T[self.x + 2], self.settings.healthy_z_range)

    def contact_cost(self, now: np.ndarray) -> Any:
        cost = self.settings.contact_cost_weight * self.squared_forces(now)
        return clip(cost, self.settings.contact_cost_range)

    def judge(self, before: np.ndarray, now: np.ndarray, action: np.ndarray) -> Outcome:
        return super().judge(before, now, now[..., self.at["ctrl"]])  # which is float64


class HumanoidStandup(HumanoidBody):
    module = "humanoidstandup"

    def reset_info(self, now: np.ndarray) -> Info:
        x, y, z = now.T[self.x : self.x + 3]
        height = z - self.settings.init_qpos[2]
        place = {"x_position": x, "y_position": y, "z_distance_from_origin": height}
        return place | self.tendons(now)

    def judge(self, before: np.ndarray, now: np.ndarray, action: np.ndarray) -> Outcome:
        settings = self.settings
        impact = settings.impact_cost_weight * self.squared_forces(now)
        parts = {
            # Gymnasium takes `uph_cost_weight` as an argument, but does not use it.
            "reward_linup": now.T[self.x + 2] / self.model.opt.timestep,
            "reward_quadctrl": -settings.ctrl_cost_weight
            * sum_of_squares(now[..., self.at["ctrl"]]),
            "reward_impact": -clip(impact, settings.impact_cost_range),
        }
        return sum(parts.values()) + 1, never(now), self.reset_info(now) | parts


TASKS = (
    *(InvertedPendulum, InvertedDoublePendulum, Reacher, Pusher, HalfCheetah, Walker2d, Hopper),
    *(Swimmer, Ant, Humanoid, HumanoidStandup),
)
