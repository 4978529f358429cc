"""The normalisers as vector wrappers, which count only real rows."""

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from plugrl_async.learning.normalizers import ObservationNormalizer, RewardNormalizer
from plugrl_async.learning.row_wrappers import RowWrapper
from plugrl_async.vector.batch import Batch


class NormalizeObservation(RowWrapper, ObservationNormalizer):
    """Centres and scales observations, `final_obs` too, as an `ObservationNormalizer` does.

    It has that one's `frozen`, `state_dict`, `load_state_dict`, `normalize` and `obs_rms`.

    Args:
        env: A vector env of this package.
        epsilon: Added to the variance.
        clip: The results are clipped to plus and minus this.

    Raises:
        ConfigError: The observation space has nothing to normalise.
    """

    def __init__(self, env: VectorEnv, epsilon: float = 1e-8, clip: float | None = None) -> None:
        RowWrapper.__init__(self, env)
        ObservationNormalizer.__init__(self, env.single_observation_space, epsilon, clip)
        self.single_observation_space = self._normalized_space()
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)

    def reset(self, **kwargs: Any) -> Any:
        obs, infos = self.env.reset(**kwargs)
        self.update(obs, infos["reset_only"])
        return self.normalize(obs), infos

    def _process(self, batch: Batch) -> Batch:
        infos = batch.infos
        self.update(batch.observations, infos["valid"] & ~infos["restarted"])
        for i in np.flatnonzero(infos.get("_final_obs", ())):
            infos["final_obs"][i] = self.normalize(infos["final_obs"][i])
        return replace(batch, observations=self.normalize(batch.observations))


class NormalizeReward(RowWrapper, RewardNormalizer):
    """Scales rewards by the spread of each env's discounted return, as Gymnasium 1.4 does.

    It has a `RewardNormalizer`'s `frozen`, `state_dict`, `load_state_dict` and `return_rms`.

    Args:
        env: A vector env of this package.
        gamma: The discount.
        epsilon: Added to the variance.
        clip: The results are clipped to plus and minus this.
    """

    def __init__(
        self,
        env: VectorEnv,
        gamma: float = 0.99,
        epsilon: float = 1e-8,
        clip: float | None = None,
    ) -> None:
        RowWrapper.__init__(self, env)
        RewardNormalizer.__init__(self, gamma, epsilon, clip)
        self.accumulated_reward = np.zeros(self.num_envs, np.float32)
        self._mode = AutoresetMode(self.metadata.get("autoreset_mode", "NextStep"))

    def reset(self, **kwargs: Any) -> Any:
        self.accumulated_reward[:] = 0
        return self.env.reset(**kwargs)

    def _process(self, batch: Batch) -> Batch:
        real, returns = batch.steps > 0, self.accumulated_reward
        ids, outcome = batch.env_ids[real], (batch.rewards, batch.steps, batch.terminated)
        returns[ids] = self._count(returns[ids], *(column[real] for column in outcome))
        # In next-step mode, Gymnasium carries what is left of a return into the next episode.
        ended = batch.terminated | batch.truncated
        over = batch.infos["restarted"] if self._mode is AutoresetMode.NEXT_STEP else ended
        returns[batch.env_ids[over]] = 0
        if batch.restored:
            returns[[*batch.restored]] = 0
        return replace(batch, rewards=self.normalize(batch.rewards))
