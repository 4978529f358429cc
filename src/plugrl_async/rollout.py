"""Real transitions from envs that skip: one at a time, or as rollouts with advantages."""

from plugrl_async.learning.even_rollout import EvenCollector, EvenRollout
from plugrl_async.learning.flat_rollout import RolloutCollector
from plugrl_async.learning.rollout_buffer import Rollout, RolloutBuffer
from plugrl_async.learning.stream import Ready, Stream
from plugrl_async.transitions.steps import Steps

__all__ = [
    "EvenCollector",
    "EvenRollout",
    "Ready",
    "Rollout",
    "RolloutBuffer",
    "RolloutCollector",
    "Steps",
    "Stream",
]
