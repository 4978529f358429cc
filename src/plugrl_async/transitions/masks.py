"""Find the legal actions of some rows, wherever their env has put them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from plugrl_async._base.spaces import Batched

ACTION_MASK = "action_mask"
"""The key of Gymnasium and PettingZoo, in an observation or else in an info."""


def action_masks_in(observations: Batched, infos: Mapping[str, Any]) -> Batched:
    """None if no row has a mask. A row without one, beside others with one, may do anything."""
    if isinstance(observations, Mapping) and ACTION_MASK in observations:
        return observations[ACTION_MASK]
    masks = infos.get(ACTION_MASK)
    if isinstance(masks, np.ndarray) and masks.dtype.kind in "biuf":
        masks = masks.copy()
        masks[~infos[f"_{ACTION_MASK}"]] = 1
    return masks
