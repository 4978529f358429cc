"""Behaviour cloning from a dataset of any size, and of any number of games. It needs torch.

    python examples/clone.py data/games-v0 --folder runs/clone
    plugrl-async eval atari-v1 --env.name BreakoutNoFrameskip-v4 FreewayNoFrameskip-v4 \\
        --num-episodes 8 --num-envs 8 \\
        --agent examples/ppo.py:Trained --agent-kwargs folder=runs/clone

It trains the network of ppo.py, and saves a checkpoint as that does.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import tyro
from ppo import CLIP_AT, Learner, Settings, are_pixels
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from plugrl_async import open_dataset
from plugrl_async.wrappers import ObservationNormalizer


@dataclass
class Args:
    dataset: tyro.conf.Positional[Path]
    folder: Path = Path("runs/clone")
    updates: int = 5000
    batch_size: int = 256
    learning_rate: float = 5e-4
    workers: int = 1
    device: str = "cpu"
    threads: int = 1
    seed: int = 0


def clone(args):
    """Returns, by task, how unlikely the dataset's actions are to the clone: its mean loss."""
    dataset, rng = open_dataset(args.dataset), np.random.default_rng(args.seed)
    rows, space, normalizers = dataset.transitions(), dataset.observation_space, {}
    if not are_pixels(space):
        normalizers["observations"] = ObservationNormalizer(space, clip=CLIP_AT)
        normalizers["observations"].update(rows[rng.integers(len(rows), size=9999)]["observations"])
    settings = Settings(device=args.device, threads=args.threads, seed=args.seed)
    learner = Learner(space, dataset.action_space, settings, normalizers)

    def loss_of(batch):
        observations = np.asarray(batch["observations"])
        for normalizer in normalizers.values():
            observations = normalizer.normalize(observations)
        choice, _ = learner.network(observations)
        return -choice.log_prob(torch.as_tensor(batch["actions"], device=args.device)).mean()

    # `rows` takes a whole batch of numbers at once, so the loader need not stack single samples.
    numbers = RandomSampler(rows, replacement=True, num_samples=args.updates * args.batch_size)
    batches = BatchSampler(numbers, args.batch_size, drop_last=True)
    for update, batch in enumerate(
        DataLoader(rows, None, sampler=batches, num_workers=args.workers)
    ):
        learner.optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - update / args.updates)
        learner.optimizer.zero_grad()
        (loss := loss_of(batch)).backward()
        learner.optimizer.step()
        if update % 500 == 0:
            print(f"update {update:>6}  loss {loss.item():.3f}", flush=True)
    learner.save(args.folder)

    losses = {}
    for task in dataset.tasks:
        own = dataset.of_task(task).transitions()
        losses[task] = loss_of(own[rng.integers(len(own), size=512)]).item()
    return losses


if __name__ == "__main__":
    for task, loss in clone(tyro.cli(Args)).items():
        print(f"{task}: loss {loss:.3f}")
