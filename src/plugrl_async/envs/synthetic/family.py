"""Families without a simulator, for trying a server."""

from dataclasses import dataclass
from typing import Any

from plugrl_async.envs.family import Family, Spot
from plugrl_async.errors import ConfigError


@dataclass(kw_only=True)
class Dummy(Family):
    """Random images, states and rewards. It ignores its actions."""

    img_width: int = 224
    """Of the image `base`, in pixels."""
    img_height: int = 224
    """The same for its height."""
    action_dim: int = 7
    """Numbers in an action."""
    state_dim: int = 10
    """Numbers in the state."""
    text: str = "do something"
    """The text sent with every row."""
    terminated_prob: float = 0.01
    """The chance that a step ends its episode."""

    def check(self) -> None:
        if min(self.img_width, self.img_height, self.state_dim) < 2 or self.action_dim < 1:
            raise ConfigError("dummy-v1 needs image sides and a state of 2 or more, and an action.")
        if not 0 <= self.terminated_prob <= 1:
            raise ConfigError(f"--env.terminated-prob is from 0 to 1, not {self.terminated_prob}.")

    def wire_text(self) -> str:
        return self.text

    def make(self, spot: Spot) -> Any:
        from plugrl_async.envs.synthetic.envs import DummyEnv
        from plugrl_async.envs.wrappers import StepLimit

        return StepLimit(DummyEnv(self), 200_000)


@dataclass(kw_only=True)
class Probe(Family):
    """The env that PlugRL's conformance checker expects."""

    action_dim: int = 3
    """Numbers in an action."""

    def check(self) -> None:
        if self.action_dim < 1:
            raise ConfigError(f"--env.action-dim must be 1 or more, not {self.action_dim}.")

    def wire_text(self) -> str:
        return "probe"

    def make(self, spot: Spot) -> Any:
        from plugrl_async.envs.synthetic.envs import ProbeEnv

        return ProbeEnv(3 + 2 * (spot.local_index % 3), self.action_dim)
