"""Shuffled batches from an Atari dataset, beside the same arrays in memory."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from perf.harness import compete, entry, ratio, run_command
from plugrl_async import open_dataset
from plugrl_async._base.system import keep_large_buffers
from plugrl_async.datasets.folder import SAMPLES_FOLDER

BATCH = 256
GAMES = {"Breakout": "BreakoutNoFrameskip-v4", "Atari-5": "atari-5"}


class InMemory:
    """Each observation is kept once, for the step before it and for the step after it."""

    def __init__(self, dataset):
        space, total = dataset.observation_space, dataset.total_steps + dataset.total_episodes
        self.observations, at, parts = np.empty((total, *space.shape), space.dtype), 0, []
        for x in dataset:
            self.observations[at : at + len(x) + 1] = x.observations
            parts.append(
                (at + np.arange(len(x)), x.actions, x.rewards, x.terminations, x.truncations)
            )
            at += len(x) + 1
        self.rows, *columns = map(np.concatenate, zip(*parts))
        self.columns = dict(zip(("actions", "rewards", "terminated", "truncated"), columns))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, numbers):
        rows, batch = self.rows[numbers], {key: x[numbers] for key, x in self.columns.items()}
        batch["observations"] = self.observations.take(rows, 0)
        return batch | {"next_observations": self.observations.take(rows + 1, 0)}


def batches(path, in_memory=False, loader=False, share=1.0):
    """A contestant. `share` is how much of the dataset it samples from."""
    keep_large_buffers()  # or the arrays in memory would be slowed by page faults, in some runs
    dataset = open_dataset(path)
    dataset = type(dataset)(dataset.storage, np.arange(round(share * len(dataset))))
    before, rng = psutil.Process().memory_info().rss, np.random.default_rng(0)
    rows = InMemory(dataset) if in_memory else dataset.transitions()
    for start in range(0, len(rows), BATCH):  # so that all of it is in memory
        rows[np.arange(start, min(start + BATCH, len(rows)))]
    memory = (psutil.Process().memory_info().rss - before) / 1e6
    source = iter(lambda: rows[rng.integers(len(rows), size=BATCH)], None)
    if loader:
        import torch

        torch.set_num_threads(1)
        sampler = torch.utils.data.RandomSampler(rows, True, 10**9)
        source = iter(torch.utils.data.DataLoader(rows, BATCH, sampler=sampler, num_workers=1))
    seconds = yield
    while True:
        began, count = time.perf_counter(), 0
        while time.perf_counter() < began + seconds:
            count += len(next(source)["rewards"])
        rate = count / (time.perf_counter() - began)
        seconds = yield {"rate": rate, "added_mb": memory, "steps": len(rows)}


def _cold_rate(path):
    """With none of the cache in memory, as for a dataset that is far larger than that."""
    rng, seconds = np.random.default_rng(0), []
    for _ in range(9):
        rows = open_dataset(path).transitions()
        with next((path / SAMPLES_FOLDER).glob("*.steps")).open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        began = time.perf_counter()
        rows[rng.integers(len(rows), size=BATCH)]
        seconds.append(time.perf_counter() - began)
    return BATCH / np.median(seconds)


def sampling(steps=60_000):
    results, ratios = {"facts": {}}, []
    for name, games in GAMES.items():
        with tempfile.TemporaryDirectory() as folder:
            path, job = Path(folder, "data-v0"), ("atari-v1", "--env.name", games, "--num-envs", 20)
            run_command(folder, *job, "--runner.seed", 0, "--dataset", path, "--num-steps", steps)
            began = time.perf_counter()
            count = len(open_dataset(path).transitions())
            facts = {"preparing_steps_per_second": count / (time.perf_counter() - began)}
            size = sum(x.stat().st_size for x in (path / SAMPLES_FOLDER).iterdir())
            facts |= {"cache_bytes_per_step": size / count, "cold_rate": _cold_rate(path)}
            print(f"  {name}: {facts}")
            kinds = {
                "": {},
                ", in memory": {"in_memory": True},
                ", a tenth": {"share": 0.1},
                ", a tenth in memory": {"share": 0.1, "in_memory": True},
                ", DataLoader": {"loader": True},
                ", DataLoader in memory": {"loader": True, "in_memory": True},
            }
            entries = {
                name + k: entry("sampling:batches", path=str(path), **x) for k, x in kinds.items()
            }
            results |= compete(entries, 0.4, 9)
        results["facts"][name] = facts
        ratios += [
            ratio(results, name, f"{name}, in memory"),
            ratio(results, name, f"{name}, in memory", key="added_mb"),
            ratio(results, f"{name}, DataLoader", f"{name}, DataLoader in memory"),
            ratio(results, name, f"{name}, a tenth"),
            ratio(results, f"{name}, in memory", f"{name}, a tenth in memory"),
        ]
    return results, ratios
