"""What the shards format costs: CPU per step, bytes per step, and a million episodes."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from perf.harness import Command, compete, ratio
from plugrl_async import open_dataset

JOBS = {"CartPole": "classic-v1", "HalfCheetah": "mujoco-v1", "Breakout": "atari-v1"}
OPENING = """import sys, time
began = time.perf_counter()
from plugrl_async import open_dataset
open_dataset(sys.argv[1])
print(time.perf_counter() - began)"""


def shards():
    results, ratios = {}, []
    for name, family in JOBS.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder, job = Path(scratch), (family, "--num-envs", "256", "--skip", "0.1")
            stored = (*job, "--dataset", folder / "data")
            entries = {
                name: partial(Command, folder / "a", *job),
                f"{name}, shards": partial(Command, folder / "b", *stored),
            }
            results |= compete(entries, 2.0, 25)
            size = sum(path.stat().st_size for path in (folder / "data").rglob("*"))
            per_step = size / open_dataset(folder / "data").total_steps
        results[f"{name}, shards"]["disk_bytes_per_step"] = per_step
        print(f"  {per_step:.0f} bytes a step on disk")
        ratios += [
            ratio(results, f"{name}, shards", name, key=k) for k in ("all_us_per_row", "rate")
        ]
    return results, ratios


def million():
    """A million CartPole episodes from two processes. The opening time includes the imports."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, memory = Path(scratch) / "data", []
        job = (
            "classic-v1 --num-envs 512 --num-procs 2 --num-episodes 1000000 --exact-episodes --json"
        )
        command = [sys.executable, "-m", "plugrl_async", *job.split(), "--dataset", folder]
        with subprocess.Popen(command, cwd=scratch, stdout=subprocess.PIPE) as process:
            time.sleep(5)
            below = psutil.Process(process.pid).children()
            writers = [child for child in below if child.children()]
            while all(writer.is_running() and writer.status() != "zombie" for writer in writers):
                memory.append(max(writer.memory_info().rss for writer in writers) / 1e6)
                time.sleep(1)
            summary = json.loads(process.stdout.read())
        opening = float(subprocess.check_output([sys.executable, "-c", OPENING, folder]))
        data, reads = open_dataset(folder), []
        for number in np.random.default_rng(0).integers(len(data), size=200):
            began = time.perf_counter()
            assert len(data[number])
            reads.append(1000 * (time.perf_counter() - began))
        facts = {
            "episodes": len(data),
            "steps": data.total_steps,
            "seconds": summary["seconds"],
            "files": sum(len(files) for *_, files in os.walk(folder)),
            "megabytes": summary["dataset_bytes"] / 1e6,
            "opening_seconds": opening,
            "random_episode_ms": {"median": statistics.median(reads), "most": max(reads)},
            "writer_rss_mb_by_quarter": [float(np.median(x)) for x in np.array_split(memory, 4)],
        }
    print(f"  {facts}")
    return {"facts": facts}, []
