"""The robomimic-v1 family. It needs only robosuite: robomimic itself would bring torch."""

from dataclasses import dataclass
from typing import Any

from plugrl_async._base.loading import require
from plugrl_async._base.rendering import render_headless
from plugrl_async.envs.family import Family, Spot, unknown
from plugrl_async.errors import ConfigError

TASKS = {
    "lift": "Lift",
    "can": "PickPlaceCan",
    "square": "NutAssemblySquare",
    "transport": "TwoArmTransport",
}


@dataclass(kw_only=True)
class Robomimic(Family):
    """robomimic's tasks on robosuite: Panda arms, OSC_POSE at 20 Hz, sparse reward."""

    name: str = "can-img"
    """lift, can, square or transport. With -img, the wrist cameras are sent too."""
    low_dim_keys: tuple[str, ...] = (
        "robot0_eef_pos",
        "robot0_eef_quat",
        "robot0_gripper_qpos",
        "object",
    )
    """State keys that must exist. Every state is sent, whatever this lists."""
    agentview_image_size: tuple[int, int] = (720, 1280)
    """Height and width."""
    horizon: int | None = None
    """Steps before truncation. Default: 400, or 700 for transport."""
    terminate_on_success: bool = True
    """End an episode once its task is done."""

    def check(self) -> None:
        if self.name.removesuffix("-img") not in TASKS:
            raise unknown("robomimic task", self.name, [t + s for t in TASKS for s in ("", "-img")])
        if min(self.agentview_image_size) < 1 or (self.horizon is not None and self.horizon < 1):
            raise ConfigError("--env.agentview-image-size and --env.horizon must be above 0.")
        require("robomimic", "robosuite")

    def wire_text(self) -> str:
        return TASKS[self.name.removesuffix("-img")]

    def make(self, spot: Spot) -> Any:
        render_headless()
        from plugrl_async.envs.robots.robosuite_envs import RobomimicEnv

        return RobomimicEnv(self, spot.index)
