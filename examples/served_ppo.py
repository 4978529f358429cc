"""PPO behind the policy server, fed by the command line over the wire. It needs torch.

    plugrl-async serve-policy --port 8000 --policy examples/served_ppo.py:act \\
        --hook examples/served_ppo.py:learn
    plugrl-async classic-v1 --num-envs 32 --skip 0.1 --server-port 8000

The server calls both functions on one thread. It ends the run after `Args.total_steps`.
"""

from collections import defaultdict

import numpy as np
import torch
from ppo import Agent, Args

from plugrl_async import StopServing

torch.set_num_threads(1)
torch.manual_seed(0)
args = Args()
agent = None
# By (connection, env): the (observation, log-probability) of each action without an outcome yet.
asked = defaultdict(list)
buffer = []
steps = 0


def act(request):
    global agent
    obs = request.obs["states"]["obs"]
    agent = agent or Agent(obs.shape[1], request.action_space, args)
    actions, log_probs, _ = agent.act(obs)
    for k in np.flatnonzero(request.mask):  # the other rows are dummies
        asked[request.connection, request.env_ids[k]].append((obs[k].tobytes(), log_probs[k]))
    return actions


def learn(done):
    obs, next_obs = done.obs["states"]["obs"], done.next_obs["states"]["obs"]
    for k, env_id in enumerate(done.env_ids):
        env = (done.connection, env_id)
        seen, log_prob = asked[env].pop(0)
        while seen != obs[k].tobytes():  # an action that a restart swallowed
            seen, log_prob = asked[env].pop(0)
        outcome = done.rewards[k], next_obs[k], done.terminated[k], done.truncated[k]
        buffer.append((env, obs[k], done.actions[0, k], log_prob, *outcome))
    if len(buffer) >= args.rollout_steps:
        update()


def update():
    global steps
    envs, *columns = zip(*buffer)
    obs, actions, log_probs, rewards, next_obs, terminated, truncated = map(np.array, columns)
    buffer.clear()
    values, next_values = agent.act(obs)[2], agent.act(next_obs)[2]
    advantages = 0.1 * rewards + args.gamma * next_values * ~terminated - values
    ahead = {}
    for k in reversed(range(len(envs))):
        if not (terminated[k] or truncated[k]):
            advantages[k] += args.gamma * args.gae_lambda * ahead.get(envs[k], 0.0)
        ahead[envs[k]] = advantages[k]
    agent.learn(obs, actions, log_probs, advantages, advantages + values, np.ones(len(obs)))
    steps += len(obs)
    if steps >= args.total_steps:
        raise StopServing
