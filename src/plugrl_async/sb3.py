"""Stable-Baselines3 on the engine: its `VecEnv`, and algorithms that can skip stragglers."""

from plugrl_async._base.loading import require

require("sb3", "stable_baselines3")

from plugrl_async.learning.sb3.algorithms import with_skipping  # noqa: E402
from plugrl_async.learning.sb3.vec_env import AsyncVecEnv  # noqa: E402

__all__ = ["AsyncVecEnv", "with_skipping"]
