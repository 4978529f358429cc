"""The tuned families against the C++ engines, from Python and over the wire."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from perf.harness import Command, compete, entry, ratio
from plugrl_async._base.system import tree_memory, usable_cores

STREAMED = ("--num-envs", "256", "--skip", "0.1")
MAIN_JOB = ("atari-v1", *STREAMED)


def envpool(env, num_envs):
    return {
        "EnvPool sync": entry("envpool", env=env, num_envs=num_envs, batch_size=num_envs),
        "EnvPool async": entry("envpool", env=env, num_envs=num_envs, batch_size=num_envs // 2),
    }


def mujoco(rounds=15):
    results, ratios = {}, []
    for name in ("HalfCheetah-v5", "Hopper-v5", "Ant-v5"):
        work = {"name": "mujoco-v1", "num_envs": 256, "env_kwargs": {"name": name}}
        with tempfile.TemporaryDirectory() as scratch:
            job = partial(Command, Path(scratch), "mujoco-v1", "--env.name", name, *STREAMED)
            ours = {
                f"{name}, make_vec": entry("family", **work),
                f"{name}, make_vec, skip 0.1": entry("family", **work, skip=0.1),
                f"{name}, streamed": job,
            }
            natives = {f"{name}, {label}": peer for label, peer in envpool(name, 256).items()}
            results |= compete(ours | natives, 1.0, rounds)
        ratios += [ratio(results, label, *natives) for label in ours]
    return results, ratios


def exchange():
    """The collector's CPU for one exchange of 32 rows, engine included."""
    with tempfile.TemporaryDirectory() as scratch:
        entries = {
            "collector": partial(Command, Path(scratch), "mujoco-v1", "--num-envs", "64"),
            "bare websockets": entry("wire:bare_exchange", rows=32),
        }
        results = compete(entries, 1.0, 41)
    return results, [ratio(results, *entries, key="parent_us_per_row")]


def _rom_load_seconds():
    """One load, while every core is loading."""
    script = (
        "import time, ale_py; from ale_py import roms; path = roms.get_rom_path('breakout')\n"
        "ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error); began = time.time()\n"
        "kept = [(ale := ale_py.ALEInterface(), ale.loadROM(path)) for _ in range(16)]\n"
        "print((time.time() - began) / 16)"
    )
    command = [sys.executable, "-c", script]
    loaders = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(usable_cores())]
    return sum(float(loader.communicate()[0]) for loader in loaders) / len(loaders)


def main_job():
    with tempfile.TemporaryDirectory() as scratch:
        folder, facts = Path(scratch), {}

        def first_and_alone():
            before, job = _rom_load_seconds(), Command(folder / "a", *MAIN_JOB)
            facts["startup_seconds"] = job.measure(3.0)["startup_seconds"]
            facts["pss_mb"] = tree_memory(job.process.pid) / 1e6  # with no others to share pages
            facts["rom_loads_seconds"] = (before + _rom_load_seconds()) / 2 * 256 / usable_cores()
            return job

        entries = {
            "main job": first_and_alone,
            "main job, recording": partial(
                Command, folder / "b", *MAIN_JOB, "--dataset", folder / "data"
            ),
            "engine alone": entry("family", name="atari-v1", num_envs=256, skip=0.1),
        }
        natives = envpool("atari", 256) | {
            "ALE sync": entry("ale", num_envs=256, batch_size=256),
            "ALE async": entry("ale", num_envs=256, batch_size=128),
        }
        results = compete(entries | natives, 3.0, 13)  # a round spans commits of the dataset
    print(f"  {facts}")
    ratios = [
        *(ratio(results, name, *natives) for name in ("main job", "engine alone")),
        ratio(results, "main job", "engine alone"),
        *(
            ratio(results, "main job, recording", "main job", key=key)
            for key in ("rate", "all_us_per_row", "parent_us_per_row")
        ),
    ]
    return results | {"facts": facts}, ratios


def alone():
    """What needs no rival: bytes on the wire, and memory with no others to share pages."""
    facts = {}
    for label, arguments in {
        "HalfCheetah": ("mujoco-v1", *STREAMED),
        "Ms. Pac-Man": (*MAIN_JOB, "--env.name", "MsPacmanNoFrameskip-v4", "--num-envs", "32"),
    }.items():
        with tempfile.TemporaryDirectory() as scratch:
            job = Command(Path(scratch), *arguments)
            try:
                facts[label] = {"bytes_per_step": job.measure(10.0)["bytes_per_step"]}
                facts[label]["pss_mb"] = tree_memory(job.process.pid) / 1e6
            finally:
                job.close()
    print(f"  {facts}")
    return {"facts": facts}, []


SUITES = (mujoco, exchange, main_job, alone)
