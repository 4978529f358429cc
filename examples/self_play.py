"""One network learns a board game by playing both sides. It needs torch and the pettingzoo extra.

    python examples/self_play.py
    python examples/self_play.py --game connect_four_v3 --total-moves 1000000

Both players have equal spaces, so they share a policy. Each one's transition runs from its move to
its next turn, so the opponent's reply is simply part of the env, and plain PPO applies.
"""

from collections import Counter
from dataclasses import dataclass
from importlib import import_module

import numpy as np
import torch
import tyro
from torch import nn
from torch.distributions import Categorical

from plugrl_async.multiagent import MultiAgentStream
from plugrl_async.rollout import RolloutBuffer


@dataclass
class Args:
    game: str = "tictactoe_v3"
    num_games: int = 128
    total_moves: int = 200_000
    rollout_moves: int = 2048
    epochs: int = 4
    minibatch_size: int = 512
    learning_rate: float = 3e-3
    entropy_weight: float = 0.05
    test_games: int = 1024
    seed: int = 0


class Network(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        cells = int(np.prod(observation_space["observation"].shape))
        self.body = nn.Sequential(
            nn.Flatten(), nn.Linear(cells, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()
        )
        self.logits, self.value = nn.Linear(128, int(action_space.n)), nn.Linear(128, 1)

    def forward(self, observations):
        """The distribution over the legal moves, and the position's value."""
        features = self.body(torch.as_tensor(observations["observation"]).float())
        is_illegal = torch.as_tensor(observations["action_mask"]) == 0
        moves = Categorical(logits=self.logits(features).masked_fill(is_illegal, -1e9))
        return moves, self.value(features)[:, 0]


def games_of(args, **options):
    make = import_module(f"pettingzoo.classic.{args.game}").env
    return MultiAgentStream([make] * args.num_games, seed=args.seed, **options)


def train(args):
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    with games_of(args, policy_of=lambda agent: "both", skip="auto") as stream:
        network = Network(stream.observation_spaces["both"], stream.action_spaces["both"])
        optimizer = torch.optim.Adam(network.parameters(), args.learning_rate)
        buffer = RolloutBuffer(gamma=1.0, gae_lambda=0.9)
        for _ in range(args.total_moves // args.rollout_moves):
            with torch.no_grad():
                while len(buffer) < args.rollout_moves:
                    moves, values = network(stream.ready()["both"].observations)
                    chosen = moves.sample()
                    extras = {"log_probs": moves.log_prob(chosen), "values": values}
                    by_policy = {key: {"both": value} for key, value in extras.items()}
                    for steps in stream.act({"both": chosen}, **by_policy).values():
                        buffer.add(steps)
                rollout = buffer.rollout(lambda observations: network(observations)[1])
            update(network, optimizer, rollout, args)
    return network


def update(network, optimizer, rollout, args):
    columns = rollout.actions, rollout.log_probs, rollout.advantages, rollout.returns
    for _ in range(args.epochs):
        for rows in torch.randperm(len(rollout)).split(args.minibatch_size):
            actions, old_log_probs, advantages, returns = (torch.tensor(x)[rows] for x in columns)
            moves, values = network(
                {k: torch.tensor(x)[rows] for k, x in rollout.observations.items()}
            )
            ratio = (moves.log_prob(actions) - old_log_probs).exp()
            gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
            gain += args.entropy_weight * moves.entropy()
            optimizer.zero_grad()
            ((values - returns) ** 2 / 2 - gain).mean().backward()
            optimizer.step()


@torch.no_grad()
def against_random(network, args):
    """The shares of wins, draws and losses. The network moves first in every second game."""
    rng, results = np.random.default_rng(args.seed), Counter()
    quotas = np.full(args.num_games, args.test_games // args.num_games)  # or short games count more
    with games_of(args, policy_of=lambda agent: agent) as stream:
        sides = np.resize(list(stream.agents), args.num_games)  # by game, the network's
        while quotas.any():
            actions = {}
            for side, ready in stream.ready().items():
                best = network(ready.observations)[0].logits.argmax(1)
                any_legal = (ready.action_masks + rng.random(ready.action_masks.shape)).argmax(1)
                actions[side] = np.where(sides[ready.env_ids] == side, best, any_legal)
            for steps in stream.act(actions).values():
                for episode in steps.episodes:
                    if episode.agent == sides[episode.env_index] and quotas[episode.env_index]:
                        quotas[episode.env_index] -= 1
                        results[episode.episode_return] += 1
    return [results[score] / results.total() for score in (1, 0, -1)]


if __name__ == "__main__":
    arguments = tyro.cli(Args)
    wins, draws, losses = against_random(train(arguments), arguments)
    print(f"Against a random player: {wins:.0%} wins, {draws:.0%} draws, {losses:.0%} losses")
