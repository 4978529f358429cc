"""State-dependent exploration (gSDE) for envs that step at their own pace."""

from typing import Any

import numpy as np
import torch


class NoiseByEnv:
    """SB3 draws a matrix for every env at once. Here each env keeps its own until it is due."""

    def __init__(self, owner: Any, size: int) -> None:
        """`owner` has `reset_noise` and `action_dist`: a policy, or the actor of one."""
        self._owner, self._size = owner, size
        self._held: Any = None

    def hold(self) -> None:
        """Take what was drawn last as every env's."""
        self._held = self._owner.action_dist.exploration_matrices

    def renew(self, due: np.ndarray) -> None:
        """Give the envs `due` new noise. A draw that SB3 has made since the last call is used."""
        distribution = self._owner.action_dist
        drawn = distribution.exploration_matrices
        if len(due) and (drawn is self._held or len(drawn) != self._size):
            self._owner.reset_noise(self._size)
            drawn = distribution.exploration_matrices
        if self._held is None:
            self._held = drawn
        rows = torch.as_tensor(due, device=drawn.device)
        self._held = self._held.index_copy(0, rows, drawn[rows]).detach()
        distribution.exploration_matrices = self._held
