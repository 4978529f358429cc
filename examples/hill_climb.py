"""A custom runner: hill climbing on a linear policy.

plugrl-async run examples/hill_climb.py --num-envs 16 --rounds 20
plugrl-async run examples/hill_climb.py --eval --num-episodes 20 --weights 0 1 1 1
"""

import numpy as np

from plugrl_async import Runner
from plugrl_async.wrappers import transitions


class HillClimb(Runner):
    """Each env tries its own variation of the weights, and the best is kept."""

    family = "classic-v1"

    rounds: int = 10
    """How many times to vary the weights."""
    noise: float = 0.5
    """The size of a variation."""
    weights: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)
    """Where to start."""

    def act(self, observations):
        return (observations @ np.array(self.weights) > 0).astype(np.int64)

    def run(self):
        envs, rng = self.make_envs(), np.random.default_rng(self.seed)
        envs.reset(seed=self.seed)
        for number in range(self.rounds):
            tries = self.weights + self.noise * rng.normal(size=(self.num_envs, len(self.weights)))
            obs, _ = envs.reset()
            returns, going = np.zeros(self.num_envs), np.ones(self.num_envs, bool)
            while going.any():
                obs, rewards, terminated, truncated, infos = envs.step((obs * tries).sum(1) > 0)
                returns += rewards * (going & transitions(infos))
                going &= ~(terminated | truncated)
            self.weights = tuple(tries[returns.argmax()])
            self.log.info(f"Round {number}: best return {returns.max():.0f}")
        self.evaluate(num_episodes=10)
        return {"weights": self.weights}
