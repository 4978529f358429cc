"""A recurrent PPO on even rollouts. It needs torch.

    python examples/recurrent_ppo.py --skip auto

CartPole's velocities are hidden, so the policy must remember. `EvenCollector` gives the usual
`[T, N]` arrays, however late some envs were, and keeps each env's recurrent state.
"""

from dataclasses import dataclass
from typing import Literal

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import nn

from plugrl_async import make_vec
from plugrl_async.rollout import EvenCollector
from plugrl_async.wrappers import NormalizeReward, RecordEpisodeStatistics

HIDDEN = 32


@dataclass
class Args:
    num_envs: int = 32
    skip: float | Literal["auto"] = "auto"
    total_steps: int = 200_000
    num_steps: int = 16
    """Of each env in each rollout."""
    epochs: int = 4
    learning_rate: float = 4e-3
    gamma: float = 0.97
    clip: float = 0.2
    seed: int = 0


def positions_only(env):
    space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    return gym.wrappers.TransformObservation(env, lambda obs: obs[::2] * [2, 20], space)


def make_envs(args):
    return make_vec("CartPole-v1", args.num_envs, wrappers=[positions_only], skip=args.skip)


class Agent(nn.Module):
    def __init__(self, inputs, actions):
        super().__init__()
        self.memory = nn.GRUCell(inputs, HIDDEN)
        self.head = nn.Sequential(nn.Linear(HIDDEN, 64), nn.Tanh(), nn.Linear(64, actions + 1))

    def decide(self, state):
        outputs = self.head(state)
        choice = torch.distributions.Categorical(logits=outputs[..., 1:], validate_args=False)
        return choice, outputs[..., 0]

    @torch.no_grad()
    def act(self, ready, state):
        state = self.memory(torch.as_tensor(ready.observations), state)
        choice, values = self.decide(state)
        actions = choice.sample()
        extras = {"log_probs": choice.log_prob(actions), "values": values, "state": state}
        return actions.numpy(), extras

    @torch.no_grad()
    def value(self, observations, state):
        return self.decide(self.memory(torch.as_tensor(observations), state))[1]

    def replay(self, rollout):
        """Run the memory through the rollout again, with gradients."""
        state, states = rollout.states[0], []
        for obs, first in zip(
            torch.as_tensor(rollout.observations), torch.as_tensor(rollout.first)
        ):
            state = self.memory(obs, state * ~first[:, None])
            states.append(state)
        return self.decide(torch.stack(states))


def train(envs, args):
    """Yields (env steps, the mean of the last 32 returns) after each update."""
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    agent = Agent(envs.single_observation_space.shape[0], int(envs.single_action_space.n))
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5)
    statistics = RecordEpisodeStatistics(envs, buffer_length=32)
    collector = EvenCollector(
        NormalizeReward(statistics, args.gamma),
        args.gamma,
        seed=args.seed * args.num_envs,
        initial_state=torch.zeros(args.num_envs, HIDDEN),
    )
    size = args.num_steps * args.num_envs
    for steps in range(size, args.total_steps + 1, size):
        r = collector.collect(agent.act, args.num_steps, agent.value)
        advantages, returns = (torch.as_tensor(x).float() for x in (r.advantages, r.returns))
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        for _ in range(args.epochs):
            choice, values = agent.replay(r)
            ratio = (choice.log_prob(torch.as_tensor(r.actions)) - r.extras["log_probs"]).exp()
            clipped = ratio.clamp(1 - args.clip, 1 + args.clip)
            gain = torch.min(ratio * advantages, clipped * advantages)
            optimizer.zero_grad()
            (0.5 * (values - returns) ** 2 - gain).mean().backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
        yield steps, float(np.mean(statistics.return_queue or [0]))


if __name__ == "__main__":
    args = tyro.cli(Args)
    with make_envs(args) as envs:
        for steps, mean_return in train(envs, args):
            print(f"steps {steps:>7}  return {mean_return:.1f}")
