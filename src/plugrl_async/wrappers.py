"""Wrappers and normalisers for training, which count only real rows.

Three take the arguments of Gymnasium's vector wrappers of the same names, which would count
dummies. They work with `step`, with `send` and `recv`, and so with `Stream`.
"""

from typing import Any

import numpy as np
from gymnasium import Wrapper

from plugrl_async.learning.episode_statistics import RecordEpisodeStatistics
from plugrl_async.learning.normalizers import ObservationNormalizer, RewardNormalizer
from plugrl_async.learning.normalizing import NormalizeObservation, NormalizeReward
from plugrl_async.learning.row_wrappers import transitions
from plugrl_async.transitions.masks import ACTION_MASK

__all__ = [
    "ActionMaskInInfo",
    "NormalizeObservation",
    "NormalizeReward",
    "ObservationNormalizer",
    "RecordEpisodeStatistics",
    "RewardNormalizer",
    "transitions",
]


class ActionMaskInInfo(Wrapper):
    """For a single env. It puts its `action_masks()` into every info as "action_mask"."""

    def reset(self, **options: Any) -> Any:
        return self._with_mask(self.env.reset(**options))

    def step(self, action: Any) -> Any:
        return self._with_mask(self.env.step(action))

    def _with_mask(self, result: tuple[Any, ...]) -> tuple[Any, ...]:
        mask = np.array(self.env.get_wrapper_attr("action_masks")(), bool)
        return *result[:-1], {**result[-1], ACTION_MASK: mask}
