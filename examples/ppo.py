"""PPO on the skipping engine, in one process. It needs torch.

    python examples/ppo.py --env-id CartPole-v1 --skip 0.1

The only part that knows about skipping is `RolloutCollector`: it hands over real transitions, each
with the action, value and log-probability that its env acted on.
"""

import time
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import nn

from plugrl_async import make_vec
from plugrl_async.rollout import RolloutCollector
from plugrl_async.wrappers import NormalizeReward, RecordEpisodeStatistics


@dataclass
class Args:
    env_id: str = "CartPole-v1"
    num_envs: int = 32
    skip: float = 0.1
    total_steps: int = 40_000
    rollout_steps: int = 1024
    epochs: int = 6
    minibatches: int = 2
    learning_rate: float = 2e-3
    gamma: float = 0.99
    gae_lambda: float = 0.95
    clip: float = 0.2
    equal_shares: bool = False
    """Weight every env alike, however many steps it made."""
    seed: int = 0


def mlp(inputs, outputs, gain):
    layers = nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)
    for layer, scale in zip(layers, (2**0.5, 2**0.5, gain)):
        nn.init.orthogonal_(layer.weight, scale)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Agent(nn.Module):
    def __init__(self, inputs, action_space, args):
        super().__init__()
        self.args = args
        self.discrete = isinstance(action_space, gym.spaces.Discrete)
        outputs = int(action_space.n) if self.discrete else action_space.shape[0]
        self.actor, self.critic = mlp(inputs, outputs, 0.01), mlp(inputs, 1, 1.0)
        self.log_std = nn.Parameter(torch.full((outputs,), -0.5))
        self.optimizer = torch.optim.Adam(self.parameters(), args.learning_rate, eps=1e-5)

    def forward(self, obs, actions=None):
        obs = torch.as_tensor(obs, dtype=torch.float32)
        if self.discrete:
            choice = torch.distributions.Categorical(logits=self.actor(obs), validate_args=False)
        else:
            choice = torch.distributions.Normal(
                self.actor(obs), self.log_std.exp(), validate_args=False
            )
        actions = choice.sample() if actions is None else actions
        log_probs = choice.log_prob(actions).reshape(len(obs), -1).sum(1)
        return actions, log_probs, self.critic(obs)[:, 0]

    @torch.no_grad()
    def act(self, obs):
        return tuple(part.numpy() for part in self(obs))

    def learn(self, obs, actions, log_probs, advantages, returns, weights):
        args = self.args
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        floats = (obs, log_probs, advantages, returns, weights)
        data = [
            torch.as_tensor(actions),
            *(torch.as_tensor(x, dtype=torch.float32) for x in floats),
        ]
        for _ in range(args.epochs):
            for rows in torch.randperm(len(obs)).chunk(args.minibatches):
                taken, seen, old_log_probs, advantage, target, weight = (x[rows] for x in data)
                _, new_log_probs, values = self(seen, taken)
                ratio = (new_log_probs - old_log_probs).exp()
                gain = torch.min(
                    ratio * advantage, ratio.clamp(1 - args.clip, 1 + args.clip) * advantage
                )
                self.optimizer.zero_grad()
                (weight * (0.5 * (values - target) ** 2 - gain)).mean().backward()
                nn.utils.clip_grad_norm_(self.parameters(), 0.5)
                self.optimizer.step()


def train(envs, args):
    """Yields (env steps, seconds, return) after each update.

    The return is the mean of the last 32 episodes. Episodes under way count once they exceed it,
    or a policy that has stopped failing would seem to have stopped improving.
    """
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    statistics = RecordEpisodeStatistics(envs, buffer_length=32)
    agent = Agent(envs.single_observation_space.shape[0], envs.single_action_space, args)
    scaled = NormalizeReward(statistics, args.gamma)
    collector = RolloutCollector(
        scaled, args.gamma, args.gae_lambda, seed=args.seed * args.num_envs
    )
    steps, began = 0, time.perf_counter()
    while steps < args.total_steps:
        r = collector.collect(agent.act, args.rollout_steps)
        weights = r.equal_share_weights() if args.equal_shares else np.ones(len(r))
        agent.learn(r.observations, r.actions, r.log_probs, r.advantages, r.returns, weights)
        steps += len(r)
        recent = np.maximum(statistics.episode_returns, np.mean(statistics.return_queue or [0]))
        yield steps, time.perf_counter() - began, float(recent.mean())


if __name__ == "__main__":
    args = tyro.cli(Args)
    with make_vec(args.env_id, args.num_envs, skip=args.skip) as envs:
        for steps, seconds, mean_return in train(envs, args):
            print(f"steps {steps:>7}  steps/s {steps / seconds:>6.0f}  return {mean_return:.1f}")
