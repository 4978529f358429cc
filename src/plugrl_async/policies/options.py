"""The options that say what chooses the actions, for a server or for a run's embedded one."""

import hashlib
import os
import time
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from plugrl_async._base.flags import read_keywords
from plugrl_async._base.loading import require
from plugrl_async.errors import ConfigError

_MODELS = {".zip": ("sb3", "stable_baselines3"), ".onnx": ("onnx", "onnxruntime")}
_MODELS |= dict.fromkeys((".pt2", ".pt", ".pth"), ("torch", "torch"))


@dataclass(kw_only=True)
class PolicyOptions:
    agent: str | None = None
    """module:Class of a plugrl_async.Agent, which acts for all collectors at once, and learns."""
    agent_kwargs: tuple[str, ...] = ()
    """The agent's arguments: words such as lr=0.001, or a JSON object."""
    learn: bool = True
    """Call the agent's learn and checkpoint. eval never does."""
    policy: str | None = None
    """A saved model (.zip, .onnx, .pt2, .pt) or a module:callable. Default: random."""
    policy_kwargs: tuple[str, ...] = ()
    """Arguments for a policy given as code: words such as gain=2, or a JSON object."""
    policy_stats: str | None = None
    """A saved model's VecNormalize file, or none. Default: the one that is clearly its own."""
    policy_device: str = "cpu"
    """Where a saved model runs, such as cuda:0."""
    policy_mode: Literal["auto", "deterministic", "sample"] = "auto"
    """How a saved model acts. auto: deterministic in eval, else it samples."""
    epsilon: float = 0.0
    """The chance that an action is replaced by a random one."""
    action_noise: float = 0.0
    """The standard deviation of Gaussian noise on Box actions, which are then clipped."""
    hook: str | None = None
    """module:callable that receives completed Transitions."""
    action_horizon: int = 1
    """Steps in each action chunk."""
    inference_ms: float = 0.0
    """Simulated inference time per batch."""
    inference_ms_per_row: float = 0.0
    """Simulated inference time per row."""

    def check_policy(self) -> None:
        if self.agent and self.policy:
            raise ConfigError("--agent and --policy both choose the actions. Give one of them.")
        if read_keywords(self.agent_kwargs, "--agent-kwargs") and not self.agent:
            raise ConfigError("--agent-kwargs is for an --agent.")
        if self.action_horizon < 1:
            raise ConfigError(f"--action-horizon must be 1 or more, not {self.action_horizon}.")
        if not (self.inference_ms >= 0 and self.inference_ms_per_row >= 0):
            raise ConfigError("The simulated inference time must be 0 or more.")
        if not (0 <= self.epsilon <= 1 and 0 <= self.action_noise < float("inf")):
            raise ConfigError("--epsilon must be from 0 to 1, and --action-noise 0 or more.")
        model, keywords = self.model_file(), read_keywords(self.policy_kwargs, "--policy-kwargs")
        if keywords and (model or not self.policy):
            raise ConfigError("--policy-kwargs is for a --policy that is given as module:callable.")
        for name in ("policy_stats", "policy_device", "policy_mode"):
            if not model and getattr(self, name) != getattr(PolicyOptions, name):
                raise ConfigError(
                    f"--{name.replace('_', '-')} is for a --policy that is a saved model."
                )
        if model:
            if not os.path.isfile(model):
                raise ConfigError(f"There is no file {model} for --policy.")
            require(*_MODELS[model.suffix.lower()])

    def has_functions(self) -> bool:
        """Whether there is a hook, or a policy that is not a saved model."""
        return bool(self.hook or (self.policy and self.model_file() is None))

    def has_no_shared_state(self) -> bool:
        """Whether several servers, each for some of the envs, do the same as one for all.

        Users' code may keep anything. A GPU, real or simulated, is one device for all collectors.
        """
        if self.agent or self.has_functions() or self.inference_seconds(1):
            return False
        return not self.policy or self.policy_device == "cpu"

    def inference_seconds(self, rows: int) -> float:
        return (self.inference_ms + self.inference_ms_per_row * rows) / 1000

    def simulate_inference(self, rows: int) -> None:
        if seconds := self.inference_seconds(rows):
            time.sleep(seconds)  # finer than an event loop's timers

    def model_file(self) -> Path | None:
        if not self.policy:
            return None
        path = Path(self.policy).expanduser()
        if path.suffix.lower() in _MODELS and (":" not in self.policy or os.path.isfile(path)):
            return path
        return Path(f"{path}.zip") if os.path.isfile(f"{path}.zip") else None  # as SB3 names them

    def is_sb3_model(self) -> bool:
        return (model := self.model_file()) is not None and model.suffix.lower() == ".zip"

    def describe_policy(self) -> dict[str, Any]:
        """For a dataset: its name, and the options that were set."""
        names = [
            x.name
            for x in fields(PolicyOptions)
            if x.name.startswith(("policy_", "agent_", "eps", "action_"))
        ]
        given = {k: v for k in names if (v := getattr(self, k)) != getattr(PolicyOptions, k)}
        if model := self.model_file():
            with model.open("rb") as file:
                given["sha256"] = hashlib.file_digest(file, "sha256").hexdigest()
        return {"name": self.policy or self.agent or "random"} | given
