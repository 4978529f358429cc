"""Ours beside every peer: `python -m perf.speed [SUITE ...]`. Results go to perf/results.

The suite `quick` is for everyday tuning. It needs no peer, and saves nothing.
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from perf import (
    cloning,
    core,
    datasets,
    families,
    filling,
    games,
    sampling,
    serving,
    skipping,
    snapshots,
    tasks,
)
from perf.families import MAIN_JOB, envpool
from perf.harness import ROOT, Command, compete, entry, ratio, save
from perf.wire import cpu_share
from plugrl_async._base.system import usable_cores

PUFFER_PYTHON = ROOT / ".venv-puffer" / "bin" / "python"
ATARI_ROW = 4 * 84 * 84


def field(env, num_envs, skip, limit_env=None, puffer=((2, 2), (4, 2))):
    """Ours, the limit, and the peers that take any Python env.

    Those with a process per env get 32 envs, and so does a second copy of ours. `puffer` lists
    settings to try: workers per two cores, and batches in flight.
    """
    if not PUFFER_PYTHON.exists():
        raise SystemExit(f"PufferLib needs its own venv at {PUFFER_PYTHON}. perf/run makes it.")
    small = {"env": env, "num_envs": 32}
    entries = {
        "ours": entry("ours", env=env, num_envs=num_envs, skip=skip),
        "ours, send and recv": entry("ours_halves", env=env, num_envs=num_envs, skip=skip),
        "limit": entry("limit", env=limit_env or env, num_envs=num_envs),
        "ours, 32 envs": entry("ours", **small, skip=skip),
        "Gymnasium Sync": entry("gymnasium", **small, kind="Sync"),
        "Gymnasium Async": entry("gymnasium", **small, kind="Async"),
        "SB3 Subproc": entry("sb3", **small),
        "polling": entry("polling", **small, skip=skip),
    }
    size = min(num_envs, 64)
    settings = [(min(size, workers * usable_cores() // 2), batches) for workers, batches in puffer]
    # Its parent spins, so one setting leaves that a core. Workers must divide the envs.
    spare = max(n for n in range(1, max(2, usable_cores())) if not size % n)
    for workers, batches in [*settings, (spare, 1 if spare % 2 else 2)]:
        entries[f"PufferLib, {workers} workers, batch {size // batches}"] = entry(
            "puffer",
            python=PUFFER_PYTHON,
            env=env,
            num_envs=size,
            workers=workers,
            batch_size=size // batches,
        )
    return entries


def usual_ratios(results):
    puffers = [name for name in results if name.startswith("PufferLib")]
    return [
        ratio(results, "ours", "limit"),
        ratio(results, "ours", *puffers),
        ratio(results, "ours, send and recv", *puffers),
        *(
            ratio(results, "ours, 32 envs", peer)
            for peer in ("Gymnasium Sync", "Gymnasium Async", "SB3 Subproc", "polling")
        ),
    ]


def native_ratios(results, natives):
    return [ratio(results, ours, *natives) for ours in ("ours", "ours, send and recv")]


def cartpole():
    results = compete(field("CartPole-v1", 64, 0) | envpool("CartPole-v1", 64), 0.4, 15)
    return results, [*usual_ratios(results), *native_ratios(results, envpool("", 0))]


def halfcheetah():
    results = compete(field("HalfCheetah-v5", 64, 0.1) | envpool("HalfCheetah-v5", 64), 0.4, 15)
    return results, [*usual_ratios(results), *native_ratios(results, envpool("", 0))]


def stragglers():
    settings = ((2, 2), (16, 16), (32, 32))
    entries = field("stragglers", 64, 0.1, "no-waits", settings)
    for name, handover in (("ours, skip 0", False), ("ours, skip 0, hand-over", True)):
        entries[name] = entry("ours", env="stragglers", num_envs=64, handover=handover)
    results = compete(entries, 1.5, 11)
    gains = [("ours, skip 0, hand-over", "ours, skip 0"), ("ours", "ours, skip 0, hand-over")]
    return results, [*usual_ratios(results), *(ratio(results, *pair) for pair in gains)]


def atari():
    """The peers that take a Python env. `main_job` has the native ones."""
    with tempfile.TemporaryDirectory() as scratch:
        entries = field("atari", 64, 0.1, puffer=[(2, 2)])
        entries["Gymnasium Async, plain wrappers"] = entry(
            "gymnasium", env="atari-wrappers", num_envs=32, kind="Async"
        )
        entries["main job, 32 envs"] = partial(
            Command, Path(scratch), *MAIN_JOB, "--num-envs", "32"
        )
        results = compete(entries, 1.5, 9)
    return results, [
        *usual_ratios(results),
        ratio(results, "main job, 32 envs", "Gymnasium Async"),
        ratio(results, "main job, 32 envs", "Gymnasium Async, plain wrappers"),
    ]


def pipeline():
    # A row costs the envs 1 ms of one core, and so 1 / cores ms of wall time.
    overlap = {"env": "steady", "num_envs": 256, "inference_ms_per_row": 1 / usable_cores()}
    results = compete(
        {
            "pipeline 1": entry("wire:streamed", **overlap, pipeline=1),
            "pipeline 2": entry("wire:streamed", **overlap, pipeline=2),
            "noise rows": entry("wire:streamed", env="free", num_envs=256),
            "bare websockets": entry("wire:bare_socket", rows=128, row_bytes=ATARI_ROW),
            "small rows": entry("wire:streamed", env="CartPole-v1", num_envs=256),
        },
        4.0,
        7,
    )
    with tempfile.TemporaryDirectory() as scratch:
        arguments = "classic-v1", "--num-envs", "256", "--skip", "0.1", "--inference-ms", "3600000"
        paused = Command(Path(scratch), *arguments)
        try:
            time.sleep(6)
            share = cpu_share(paused.process.pid, 15)
        finally:
            paused.close()
    print(f"  waiting for a paused server: {share:.1%} of a core")
    ratios = [
        ratio(results, "pipeline 2", "pipeline 1"),
        ratio(results, "noise rows", "bare websockets"),
    ]
    return results | {"facts": {"paused_cpu_share": share}}, ratios


def scale():
    sizes = (256, 1280, 2560)
    entries = {f"{n} envs": entry("ours", env="CartPole-v1", num_envs=n) for n in sizes}
    entries |= {
        f"limit, {n} envs": entry("limit", env="CartPole-v1", num_envs=n) for n in sizes[::2]
    }
    results = compete(entries, 0.4, 9)
    return results, [ratio(results, f"{p}256 envs", f"{p}2560 envs") for p in ("", "limit, ")]


def native():
    springs = {"env": "springs", "num_envs": 64}
    natives = envpool("CartPole-v1", 4096)
    entries = {
        "threads": entry("ours", **springs, backend="thread"),
        "threads, skip 0.1": entry("ours", **springs, backend="thread", skip=0.1),
        "processes": entry("ours", **springs),
        "limit": entry("limit", **springs),
        "CartPole blocks": entry("ours_blocks", num_envs=4096, blocks=usable_cores()),
        "CartPole block, one process": entry("numpy_block", num_envs=4096),
    }
    results = compete(entries | natives, 0.4, 11)
    ratios = [ratio(results, name, "limit") for name in list(entries)[:3]]
    peers = (natives, ["CartPole block, one process"])
    return results, [*ratios, *(ratio(results, "CartPole blocks", *names) for names in peers)]


SUITES = (
    *core.SUITES,
    cartpole,
    halfcheetah,
    stragglers,
    pipeline,
    scale,
    native,
    *skipping.SUITES,
    *families.SUITES,
    *serving.SUITES,
    tasks.tasks,
    filling.filling,
    datasets.shards,
    datasets.million,
    sampling.sampling,
    cloning.cloning,
    snapshots.snapshots,
    games.games,
    atari,
)

if __name__ == "__main__":
    by_name = {suite.__name__: suite for suite in SUITES}
    for name in sys.argv[1:] or by_name:
        if name == "quick":
            core.quick()
            continue
        print(name, flush=True)
        results, ratios = by_name[name]()
        save(name, {**results, "ratios": ratios})
