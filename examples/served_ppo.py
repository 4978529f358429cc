"""PPO behind the server, fed by any number of collectors. It needs torch.

    plugrl-async serve-policy --port 8000 --agent examples/served_ppo.py:PPO
    plugrl-async classic-v1 --num-envs 32 --skip 0.1 --server-port 8000

It ends the run after `total_steps`. `--agent-kwargs` sets that, or any other field of `Args`.
"""

import numpy as np
import ppo
import torch

from plugrl_async import Agent, StopServing

FIELDS = [
    "env_ids",
    "observations",
    "actions",
    "rewards",
    "next_observations",
    "terminated",
    "truncated",
]


class PPO(Agent):
    def __init__(self, **settings):
        self.args, self.buffer = ppo.Args(**settings), []
        self.max_queue = self.args.rollout_steps // 4  # which keeps the actions fresh

    def start(self):
        torch.set_num_threads(1)
        torch.manual_seed(self.args.seed)
        self.net = ppo.Agent(self.observation_space.shape[0], self.action_space, self.args)

    def act(self, request):
        actions, log_probs, _ = self.net.act(request.observations)
        return actions, {"log_probs": log_probs}

    def learn(self, steps):
        self.buffer.append([*(getattr(steps, name) for name in FIELDS), steps.extras["log_probs"]])
        if sum(len(part[0]) for part in self.buffer) >= self.args.rollout_steps:
            with self.updating():  # no action is served meanwhile
                self.update(*map(np.concatenate, zip(*self.buffer)))
            self.buffer.clear()
            if self.version * self.args.rollout_steps >= self.args.total_steps:
                raise StopServing

    def update(self, envs, obs, actions, rewards, next_obs, terminated, truncated, log_probs):
        args, values, ahead = self.args, self.net.act(obs)[2], {}
        advantages = 0.1 * rewards + args.gamma * self.net.act(next_obs)[2] * ~terminated - values
        for k in reversed(range(len(envs))):
            if not (terminated[k] or truncated[k]):
                advantages[k] += args.gamma * args.gae_lambda * ahead.get(envs[k], 0.0)
            ahead[envs[k]] = advantages[k]
        self.net.learn(obs, actions, log_probs, advantages, advantages + values, np.ones(len(obs)))
