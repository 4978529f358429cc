"""The envs behind robomimic-v1 and libero-v1.

Both have a render mode, which keeps them on the thread that made their GL context. robosuite draws
from NumPy's global generator, so each env seeds that from its own before it resets.
"""

import logging
import math
import os
import string
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from PIL import Image

from plugrl_async.envs.family import tame_mujoco_warnings
from plugrl_async.errors import ConfigError

Step = tuple[Any, float, bool, bool, dict[str, Any]]


def _import_robosuite() -> Any:
    logging.getLogger("robosuite_logs").disabled = True  # three lines of advice per worker
    tame_mujoco_warnings()
    import robosuite

    return robosuite


class _RobosuiteEnv(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 20, "shares_process": True}
    render_mode = "rgb_array"
    _sim: Any
    _limit: int
    _steps = 0
    _succeeded = False
    _frame: Any = None

    def limit_steps(self, limit: int) -> None:
        self._limit = limit

    def _enter(self) -> None:
        """Every env of a worker has its own GL context."""
        self._sim.sim._render_context_offscreen.gl_ctx.make_current()

    def _begin(self, seed: int | None) -> None:
        super().reset(seed=seed)
        np.random.seed(self.np_random.integers(2**32))
        self._enter()
        self._steps, self._succeeded = 0, False

    def _outcome(self, obs: Any, reward: float, terminated: bool) -> Step:
        self._steps += 1
        self._succeeded |= bool(reward >= 1.0)
        truncated = not terminated and self._steps >= self._limit
        return obs, float(reward), terminated, truncated, {"is_success": self._succeeded}

    def render(self) -> Any:
        return self._frame

    def close(self) -> None:
        self._enter()
        self._sim.close()


class RobomimicEnv(_RobosuiteEnv):
    def __init__(self, config: Any, index: int) -> None:
        """`config` is the `Robomimic` family, which imports this module."""
        robosuite = _import_robosuite()
        two_arms = config.name.startswith("transport")
        arms = range(2 if two_arms else 1)
        self._config = config
        self._cameras = [f"robot{k}_eye_in_hand" for k in arms if config.name.endswith("-img")]
        self._limit = config.horizon or (700 if two_arms else 400)
        np.random.seed(index)  # building the model draws object sizes
        self._sim = robosuite.make(
            config.wire_text(),
            robots=["Panda" for _ in arms],
            controller_configs=robosuite.load_controller_config(default_controller="OSC_POSE"),
            has_renderer=False,
            has_offscreen_renderer=True,
            use_camera_obs=bool(self._cameras),
            camera_names=self._cameras or "agentview",
            camera_heights=96,
            camera_widths=96,
            control_freq=20,
            ignore_done=True,
            hard_reset=False,
            reward_shaping=False,
            **({"env_configuration": "single-arm-opposed"} if two_arms else {}),
        )
        for name in self._sim.observation_names:  # robomimic turns these on
            if "joint_pos" in name or "eef_vel" in name:
                self._sim.modify_observable(name, "active", True)
        sample = self._observe(self._sim.reset())
        if missing := set(config.low_dim_keys) - sample["states"].keys():
            raise ConfigError(
                f"--env.low-dim-keys: {sorted(missing)} not in {[*sample['states']]}."
            )
        self.observation_space = spaces.Dict(
            {g: spaces.Dict({k: _space_of(v) for k, v in sample[g].items()}) for g in sample}
        )
        self.action_space = spaces.Box(-1, 1, (self._sim.action_dim,), np.float32)

    def _observe(self, raw: dict[str, np.ndarray]) -> dict[str, Any]:
        height, width = self._config.agentview_image_size
        self._frame = self._sim.sim.render(width=width, height=height, camera_name="agentview")[
            ::-1
        ]
        images = {camera: raw[f"{camera}_image"][::-1] for camera in self._cameras}
        states = {
            key: value
            for key, value in raw.items()
            if key.startswith("robot") and not key.endswith(("proprio-state", "_image"))
        }
        return {
            "images": {"agentview": self._frame, **images},
            "states": {"object": raw["object-state"], **states},
        }

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._begin(seed)
        return self._observe(self._sim.reset()), {}

    def step(self, action: Any) -> Step:
        self._enter()
        raw, reward, _, _ = self._sim.step(np.asarray(action, np.float64))
        done = self._config.terminate_on_success and bool(self._sim._check_success())
        return self._outcome(self._observe(raw), reward, done)


def _space_of(value: np.ndarray) -> spaces.Box:
    if value.dtype == np.uint8:
        return spaces.Box(0, 255, value.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, value.shape, value.dtype.type)


def open_libero(bddl_file: Path, seed: int) -> Any:
    _import_robosuite()
    os.environ.setdefault("MPLBACKEND", "agg")
    from libero.libero.envs import OffScreenRenderEnv

    try:
        sim = OffScreenRenderEnv(
            bddl_file_name=str(bddl_file), camera_heights=256, camera_widths=256
        )
    except FileNotFoundError as error:
        raise ConfigError(
            f"One of LIBERO's scene assets is missing ({error}). Run once with network access, "
            "which completes them. If the libero package has an assets folder, remove that first."
        ) from None
    sim.seed(seed)
    return sim


class LiberoEnv(_RobosuiteEnv):
    _WAIT = (0.0, 0.0, 0.0, 0.0, 0.0, 0.0, -1.0)

    def __init__(self, config: Any, sim: Any, instruction: str, states: np.ndarray) -> None:
        """`config` is the `Libero` family, which imports this module."""
        self._config, self._sim, self._instruction, self._states = config, sim, instruction, states
        self._limit = config.step_limit()
        self._episodes = 0
        self.np_random = np.random.default_rng(config.seed)
        image = spaces.Box(0, 255, (config.resize_size, config.resize_size, 3), np.uint8)
        self.observation_space = spaces.Dict(
            base=image,
            wrist=image,
            eef=spaces.Box(-np.inf, np.inf, (8,), np.float64),
            text=spaces.Text(512, charset=string.printable),
        )
        self.action_space = spaces.Box(-1, 1, (7,), np.float32)

    def _observe(self, raw: dict[str, np.ndarray]) -> dict[str, Any]:
        size = (self._config.resize_size,) * 2  # the cameras are square, so no padding is needed
        self._frame, wrist = (
            np.asarray(
                Image.fromarray(raw[key][::-1, ::-1]).resize(size, Image.Resampling.BILINEAR)
            )
            for key in ("agentview_image", "robot0_eye_in_hand_image")
        )
        pose = (
            raw["robot0_eef_pos"],
            axis_angle(raw["robot0_eef_quat"]),
            raw["robot0_gripper_qpos"],
        )
        eef = np.concatenate(pose)
        return {"base": self._frame, "wrist": wrist, "eef": eef, "text": self._instruction}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._begin(seed)
        chosen = self._episodes % len(self._states)
        if self._config.randomize_initial_state:
            chosen = int(self.np_random.integers(len(self._states)))
        self._episodes += 1
        self._sim.reset()
        self._enter()  # a hard reset makes a new context
        raw = self._sim.set_init_state((options or {}).get("initial_state", self._states[chosen]))
        for _ in range(self._config.num_steps_wait):
            raw = self._sim.step(list(self._WAIT))[0]
        return self._observe(raw), {"initial_state": chosen}

    def step(self, action: Any) -> Step:
        self._enter()
        raw, reward, done, _ = self._sim.step(np.asarray(action).tolist())
        return self._outcome(self._observe(raw), reward, bool(done))


def axis_angle(xyzw: np.ndarray) -> np.ndarray:
    half = math.acos(min(1.0, max(-1.0, float(xyzw[3]))))
    sine = math.sin(half)
    return xyzw[:3] * (2 * half / sine) if sine > 1e-12 else np.zeros(3)
