"""DQN on a `Stream`. It needs torch.

    python examples/dqn.py --env-id CartPole-v1 --skip auto

The stream shows the envs that need an action, and returns real transitions with their true next
observation. They go into the replay buffer as they are.
"""

from copy import deepcopy
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import tyro
from torch import nn

from plugrl_async import make_vec
from plugrl_async.rollout import Stream
from plugrl_async.wrappers import RecordEpisodeStatistics


@dataclass
class Args:
    env_id: str = "CartPole-v1"
    num_envs: int = 16
    skip: float | Literal["auto"] = "auto"
    total_steps: int = 100_000
    buffer_size: int = 50_000
    exploration_steps: int = 10_000
    steps_per_update: int = 8
    updates_per_target: int = 50
    batch_size: int = 128
    learning_rate: float = 1e-3
    gamma: float = 0.99
    seed: int = 0


class ReplayBuffer:
    def __init__(self, size, shape):
        self.size, self.added = size, 0
        self.obs, self.next_obs = torch.zeros(2, size, *shape)
        self.actions, self.rewards, self.terminated = torch.zeros(3, size)
        self.columns = self.obs, self.actions, self.rewards, self.next_obs, self.terminated

    def add(self, steps):
        rows = (self.added + torch.arange(len(steps))) % self.size
        parts = steps.observations, steps.actions, steps.rewards, steps.next_observations
        for column, part in zip(self.columns, (*parts, steps.terminated)):
            column[rows] = torch.as_tensor(part).float()
        self.added += len(steps)

    def sample(self, count):
        rows = torch.randint(min(self.added, self.size), (count,))
        return [column[rows] for column in self.columns]


def train(envs, args):
    """Yields (env steps, the mean of the last 32 returns) at each new target network."""
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    rng = np.random.default_rng(args.seed)
    shape, choices = envs.single_observation_space.shape, int(envs.single_action_space.n)
    q = nn.Sequential(
        nn.Linear(shape[0], 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, choices)
    )
    target, optimizer = deepcopy(q), torch.optim.Adam(q.parameters(), args.learning_rate)
    buffer, updates = ReplayBuffer(args.buffer_size, shape), 0
    statistics = RecordEpisodeStatistics(envs, buffer_length=32)
    stream = Stream(statistics, seed=args.seed * envs.num_envs)
    while buffer.added < args.total_steps:
        ready = stream.ready()
        with torch.no_grad():
            best = q(torch.as_tensor(ready.observations).float()).argmax(1).numpy()
        explores = rng.random(len(ready)) < max(0.05, 1 - buffer.added / args.exploration_steps)
        buffer.add(stream.act(np.where(explores, rng.integers(choices, size=len(ready)), best)))

        while updates < buffer.added // args.steps_per_update:
            obs, actions, rewards, next_obs, terminated = buffer.sample(args.batch_size)
            with torch.no_grad():
                goal = rewards + args.gamma * (1 - terminated) * target(next_obs).amax(1)
            optimizer.zero_grad()
            taken = q(obs).gather(1, actions.long()[:, None])[:, 0]
            nn.functional.smooth_l1_loss(taken, goal).backward()
            optimizer.step()
            updates += 1
            if updates % args.updates_per_target == 0:
                target.load_state_dict(q.state_dict())
                yield buffer.added, float(np.mean(statistics.return_queue or [0]))


if __name__ == "__main__":
    args = tyro.cli(Args)
    with make_vec(args.env_id, args.num_envs, skip=args.skip) as envs:
        for steps, mean_return in train(envs, args):
            print(f"steps {steps:>7}  return {mean_return:.1f}")
