"""Add up an env's rewards beneath its wrappers that scale or clip them."""

from typing import Any

from gymnasium import RewardWrapper, Wrapper
from gymnasium.wrappers import NormalizeReward

from plugrl_async.envs.layers import layers_of


class RewardSum(Wrapper):
    """Its owner sets `total` back, since an outer wrapper may decide where episodes end."""

    total = 0.0

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.total += float(result[1].item() if hasattr(result[1], "item") else result[1])
        return result

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """The user did not add this wrapper, so it is no part of how their env is made."""
        return self.env.spec


def sum_beneath_scaling(env: Any) -> RewardSum | None:
    """Put a `RewardSum` beneath the innermost of those wrappers. None if the env has none."""
    scaling = [x for x in layers_of(env) if isinstance(x, (RewardWrapper, NormalizeReward))]
    if not scaling:
        return None
    if not isinstance(rewards := scaling[-1].env, RewardSum):
        rewards = scaling[-1].env = RewardSum(rewards)
    return rewards
