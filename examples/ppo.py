"""PPO in one process, for vectors or pixels, and discrete or continuous actions. It needs torch.

    python examples/ppo.py --family mujoco-v1 --name Hopper-v5 --folder runs/hopper

The same command goes on from the checkpoint in that folder. To evaluate it, or to collect with it:

    plugrl-async eval mujoco-v1 --env.name Hopper-v5 --num-episodes 20 --num-envs 20 \\
        --agent examples/ppo.py:Trained --agent-kwargs folder=runs/hopper
    plugrl-async mujoco-v1 --env.name Hopper-v5 --num-envs 64 --dataset data/hopper-v0 \\
        --agent examples/ppo.py:Trained --agent-kwargs folder=runs/hopper

The defaults suit MuJoCo. For Atari, start from `--family atari-v1 --name PongNoFrameskip-v4
--rollout-steps 4096 --learning-rate 2.5e-4 --clip 0.1 --entropy 0.01`.
"""

import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import nn
from torch.distributions import Categorical, Independent, Normal

from plugrl_async import Agent, make_vec
from plugrl_async.rollout import RolloutCollector
from plugrl_async.wrappers import NormalizeObservation, NormalizeReward, ObservationNormalizer

CLIP_AT = 10  # normalised observations and rewards


@dataclass
class Settings:
    total_steps: int = 1_000_000
    rollout_steps: int = 2048
    """Of all envs together."""
    epochs: int = 4
    minibatches: int = 16
    learning_rate: float = 1.5e-3
    """It falls to 0 over the run."""
    gamma: float = 0.99
    gae_lambda: float = 0.95
    clip: float = 0.2
    entropy: float = 0.0
    device: str = "cpu"
    threads: int = 1
    """For torch. More pay only with pixels."""
    seed: int = 0


@dataclass
class Args(Settings):
    family: str = "mujoco-v1"
    name: str = "Hopper-v5"
    num_envs: int = 32
    skip: float | Literal["auto"] = "auto"
    folder: Path = Path("runs/ppo")


def are_pixels(space):
    return space.dtype == np.uint8 and len(space.shape) == 3


def initialized(layer, gain=2**0.5):
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(inputs, outputs, gain):
    hidden = initialized(nn.Linear(inputs, 64)), nn.Tanh(), initialized(nn.Linear(64, 64))
    return nn.Sequential(*hidden, nn.Tanh(), initialized(nn.Linear(64, outputs), gain))


class Pixels(nn.Module):
    """From pictures, with their channels first or last, to 512 features."""

    def __init__(self, shape):
        super().__init__()
        self.channels_last = shape[-1] < shape[0]
        channels, layers = shape[-1] if self.channels_last else shape[0], []
        for sizes in ((channels, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)):
            layers += initialized(nn.Conv2d(*sizes)), nn.ReLU()
        self.layers = nn.Sequential(*layers, nn.Flatten())
        width = self(torch.zeros(1, *shape)).shape[1]
        self.layers.extend([initialized(nn.Linear(width, 512)), nn.ReLU()])

    def forward(self, pictures):
        pictures = pictures / 255
        if self.channels_last:
            return self.layers(pictures.permute(0, 3, 1, 2))
        # Of a stack, the network gets the newest frame and how the others differ from it. So what
        # moves stands out from the background.
        newest = pictures[:, -1:]
        return self.layers(torch.cat([8 * (pictures[:, :-1] - newest), newest], 1))


class Network(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.is_discrete = isinstance(action_space, gym.spaces.Discrete)
        outputs = int(action_space.n) if self.is_discrete else action_space.shape[0]
        if are_pixels(observation_space):
            self.features = Pixels(observation_space.shape)
            self.actor = initialized(nn.Linear(512, outputs), 0.01)
            self.critic = initialized(nn.Linear(512, 1), 1.0)
        else:
            inputs, self.features = gym.spaces.flatdim(observation_space), nn.Flatten()
            self.actor, self.critic = mlp(inputs, outputs, 0.01), mlp(inputs, 1, 1.0)
        self.log_std = nn.Parameter(torch.zeros(outputs))

    def forward(self, observations):
        """Returns the distribution of the actions, and the values."""
        features = self.features(torch.as_tensor(observations, device=self.log_std.device))
        outputs, values = self.actor(features), self.critic(features)[:, 0]
        if self.is_discrete:
            return Categorical(logits=outputs, validate_args=False), values
        spread = Normal(outputs, self.log_std.exp(), validate_args=False)
        return Independent(spread, 1, validate_args=False), values

    @torch.no_grad()
    def act(self, observations, best=False):
        """Returns actions, their log-probabilities, and values."""
        choice, values = self(observations)
        actions = choice.mode if best else choice.sample()
        return [x.cpu().numpy() for x in (actions, choice.log_prob(actions), values)]


def within_bounds(actions, space):
    return np.clip(actions, space.low, space.high) if hasattr(space, "low") else actions


class Learner:
    """The network, and all that a checkpoint needs beside it."""

    def __init__(self, observation_space, action_space, settings, normalizers):
        torch.set_num_threads(settings.threads)
        torch.manual_seed(settings.seed)
        self.settings, self.steps, self.updates = settings, 0, 0
        self.network = Network(observation_space, action_space).to(settings.device)
        self.optimizer = torch.optim.Adam(self.network.parameters(), eps=1e-5, fused=True)
        self.parts = {"network": self.network, "optimizer": self.optimizer, **normalizers}

    def update(self, rollout, actions):
        """`actions` are as they were sampled, before they were clipped. Returns values to log."""
        settings, network, weights = self.settings, self.network, [*self.network.parameters()]
        left = max(0.0, 1 - self.steps / settings.total_steps)
        self.optimizer.param_groups[0]["lr"] = left * settings.learning_rate
        arrays = rollout.observations, actions, rollout.log_probs, rollout.advantages
        data = [torch.as_tensor(x, device=settings.device) for x in (*arrays, rollout.returns)]
        for _ in range(settings.epochs):
            for rows in torch.randperm(len(rollout)).tensor_split(settings.minibatches):
                observations, taken, old_log_probs, advantages, returns = (x[rows] for x in data)
                advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
                choice, values = network(observations)
                ratio = (choice.log_prob(taken) - old_log_probs).exp()
                clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
                gain = torch.min(ratio * advantages, clipped * advantages).mean()
                if settings.entropy:
                    gain = gain + settings.entropy * choice.entropy().mean()
                value_loss = 0.5 * ((values - returns) ** 2).mean()
                self.optimizer.zero_grad()
                (0.5 * value_loss - gain).backward()
                nn.utils.clip_grad_norm_(weights, 0.5, foreach=True)
                self.optimizer.step()
        self.steps, self.updates = self.steps + len(rollout), self.updates + 1
        return {"value_loss": value_loss.item(), "kl": (ratio - 1 - ratio.log()).mean().item()}

    def save(self, folder):
        state = {name: part.state_dict() for name, part in self.parts.items()}
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(state | {"steps": self.steps, "updates": self.updates}, folder / "draft.pt")
        (folder / "draft.pt").replace(folder / "checkpoint.pt")  # a kill leaves the old one whole

    def load(self, folder):
        state = torch.load(Path(folder, "checkpoint.pt"), map_location=self.settings.device)
        for name, part in self.parts.items():
            part.load_state_dict(state[name])
        self.steps, self.updates = state["steps"], state["updates"]
        torch.manual_seed(self.settings.seed + self.steps)


def train(envs, args):
    """Yields the env steps so far, and the episodes that have ended, after each update."""
    observation_space, action_space = envs.single_observation_space, envs.single_action_space
    envs = gym.wrappers.vector.TransformAction(envs, lambda x: within_bounds(x, action_space))
    normalizers = {}
    if not are_pixels(observation_space):
        envs = normalizers["observations"] = NormalizeObservation(envs, clip=CLIP_AT)
    envs = normalizers["rewards"] = NormalizeReward(envs, args.gamma, clip=CLIP_AT)
    learner = Learner(observation_space, action_space, args, normalizers)
    if (args.folder / "checkpoint.pt").exists():
        learner.load(args.folder)

    # The collector is all that knows of skipping. It hands over real transitions, each with the
    # action, log-probability and value that its env acted on.
    seed = args.seed * envs.num_envs + learner.steps
    collector = RolloutCollector(envs, args.gamma, args.gae_lambda, seed)
    while learner.steps < args.total_steps:
        rollout = collector.collect(learner.network.act, args.rollout_steps)
        learner.update(rollout, rollout.actions)
        if learner.updates % 10 == 0 or learner.steps >= args.total_steps:
            learner.save(args.folder)
        yield learner.steps, rollout.episodes


class Trained(Agent):
    """A checkpoint, for `--agent`. Under `eval` it takes the best action, and else it samples."""

    def __init__(self, folder, **settings):
        self.folder, self.settings = folder, Settings(**settings)

    def start(self):
        space, self.normalizers = self.observation_space, {}
        if not are_pixels(space):
            self.normalizers["observations"] = ObservationNormalizer(space, clip=CLIP_AT)
        self.learner = Learner(space, self.action_space, self.settings, self.normalizers)
        self.learner.load(self.folder)
        self.version = self.learner.updates

    def act(self, request):
        observations = request.observations
        if normalizer := self.normalizers.get("observations"):
            observations = normalizer.normalize(observations)
        actions, _, _ = self.learner.network.act(observations, best=self.evaluating)
        return within_bounds(actions, self.action_space)


if __name__ == "__main__":
    args, returns, began = tyro.cli(Args), deque(maxlen=100), time.perf_counter()
    with make_vec(args.family, args.num_envs, name=args.name, skip=args.skip) as envs:
        for steps, episodes in train(envs, args):
            returns.extend(episode.episode_return for episode in episodes)
            recent = f"{np.mean(returns):.1f}" if returns else "-"
            print(
                f"steps {steps:>9,}  seconds {time.perf_counter() - began:>5.0f}  return {recent}"
            )
    print(f"The checkpoint is in {args.folder}.")
