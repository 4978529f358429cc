"""Gymnasium's v4 MuJoCo tasks, by how they differ from v5.

Pusher-v4 is missing, because Gymnasium refuses to make it with MuJoCo 3 or later.
"""

from typing import Any

import numpy as np

from plugrl_async.envs.mujoco import v5
from plugrl_async.envs.mujoco.task import Info, Outcome, TunedTask, joined


class _V4(TunedTask):
    """A reset has no info, and a step's has other keys."""

    info_keys: dict[str, str] = {}  # each with its name in v5

    def reset_info(self, now: np.ndarray) -> Info:
        return {}

    def judge(self, before: np.ndarray, now: np.ndarray, action: np.ndarray) -> Outcome:
        reward, terminated, info = super().judge(before, now, action)
        return reward, terminated, {key: info[name] for key, name in self.info_keys.items()}


def _same(*keys: str) -> dict[str, str]:
    return {key: key for key in keys}


_ON_A_LINE = _same("x_position", "x_velocity")
_ON_A_PLANE = _ON_A_LINE | _same("y_position", "y_velocity", "distance_from_origin")
_ON_A_PLANE |= {"forward_reward": "reward_forward"}


class _Mortal(_V4, v5.Mortal):
    def survival_reward(self, healthy: Any) -> Any:
        """The step that ends an episode is paid too."""
        is_paid = healthy | bool(self.settings.terminate_when_unhealthy)
        return is_paid * float(self.settings.healthy_reward)


class InvertedPendulum(_V4, v5.InvertedPendulum):
    fixed = {"reset_noise_scale": 0.01}

    def judge(self, before: np.ndarray, now: np.ndarray, action: np.ndarray) -> Outcome:
        reward, terminated, info = super().judge(before, now, action)
        return reward + terminated, terminated, info  # the last step is paid too


class InvertedDoublePendulum(_V4, v5.InvertedDoublePendulum):
    fixed = {"reset_noise_scale": 0.1, "healthy_reward": 0.0}
    seen_forces = slice(None)

    def judge(self, before: np.ndarray, now: np.ndarray, action: np.ndarray) -> Outcome:
        penalties, terminated, info = super().judge(before, now, action)
        return 10 + penalties, terminated, info


class Reacher(_V4, v5.Reacher):
    fixed = {"reward_dist_weight": 1, "reward_control_weight": 1}
    info_keys = _same("reward_dist", "reward_ctrl")

    def observe(self, now: np.ndarray) -> np.ndarray:
        return joined(*self.arm_and_target(now), self.gap(now))

    def judge(self, before: np.ndarray, now: np.ndarray, action: np.ndarray) -> Outcome:
        return super().judge(before, before, action)  # it pays for the distance before the step


class HalfCheetah(_V4, v5.HalfCheetah):
    info_keys = _ON_A_LINE | _same("reward_ctrl") | {"reward_run": "reward_forward"}


class Walker2d(_Mortal, v5.Walker2d):
    info_keys = _ON_A_LINE


class Hopper(_Mortal, v5.Hopper):
    info_keys = _ON_A_LINE


class Swimmer(_V4, v5.Swimmer):
    info_keys = _ON_A_PLANE | _same("reward_ctrl") | {"reward_fwd": "reward_forward"}


class Ant(_Mortal, v5.Ant):
    fixed = {"forward_reward_weight": 1, "main_body": "torso"}

    def __init__(self, model: Any, settings: Any, at: dict[str, slice]) -> None:
        super().__init__(model, settings, at)
        # With contact forces, Gymnasium reports their cost in place of that of the action.
        cost = "reward_contact" if settings.use_contact_forces else "reward_ctrl"
        self.info_keys = _ON_A_PLANE | _same("reward_forward", "reward_survive")
        self.info_keys["reward_ctrl"] = cost

    def observe(self, now: np.ndarray) -> np.ndarray:
        forces = [self.forces(now)] if self.settings.use_contact_forces else []
        return joined(now[..., self.seen], *forces)

    def whereabouts(self, now: np.ndarray) -> Info:
        return v5.position_info(self.centre(now))

    def contact_cost(self, now: np.ndarray) -> Any:
        return super().contact_cost(now) if self.settings.use_contact_forces else 0.0


class _HumanoidBody(v5.HumanoidBody):
    left_out = dict.fromkeys(v5.HumanoidBody.left_out, 0)

    def includes(self, name: str) -> bool:
        return True


class Humanoid(_Mortal, _HumanoidBody, v5.Humanoid):
    info_keys = _ON_A_PLANE | {
        "reward_linvel": "reward_forward",
        "reward_quadctrl": "reward_ctrl",
        "reward_alive": "reward_survive",
    }

    def whereabouts(self, now: np.ndarray) -> Info:
        return v5.position_info(self.centre(now))

    def contact_cost(self, now: np.ndarray) -> Any:
        return 0.0


class HumanoidStandup(_V4, _HumanoidBody, v5.HumanoidStandup):
    fixed = {
        "reset_noise_scale": 0.01,
        "ctrl_cost_weight": 0.1,
        "impact_cost_weight": 5e-7,
        "impact_cost_range": (-np.inf, 10.0),
        "exclude_current_positions_from_observation": True,
    }
    info_keys = _same("reward_linup", "reward_quadctrl", "reward_impact")


TASKS = (
    *(InvertedPendulum, InvertedDoublePendulum, Reacher, HalfCheetah, Walker2d, Hopper, Swimmer),
    *(Ant, Humanoid, HumanoidStandup),
)
