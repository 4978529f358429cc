"""The tuned families against the C++ engines, from Python and over the wire."""

import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

from perf.harness import ENVPOOL_PYTHON, Command, compete, entry, ratio, summarize
from plugrl_async._base.system import tree_memory

STREAMED = ("--num-envs", "256", "--skip", "0.1")
MAIN_JOB = ("atari-v1", *STREAMED)
MINUTE = 3.0, 20  # seconds in a round, and rounds
FIRST_SECONDS = 4.0


def envpool(env, num_envs, **options):
    if not ENVPOOL_PYTHON.exists():
        raise SystemExit(f"EnvPool needs its own venv at {ENVPOOL_PYTHON}. perf/run makes it.")
    peer = partial(entry, "envpool", python=ENVPOOL_PYTHON, env=env, num_envs=num_envs, **options)
    return {
        "EnvPool sync": peer(batch_size=num_envs),
        "EnvPool async": peer(batch_size=num_envs // 2),
    }


def native_atari(**options):
    return envpool("atari", 256, **options) | {
        "ALE sync": entry("ale", num_envs=256, batch_size=256, **options),
        "ALE async": entry("ale", num_envs=256, batch_size=128, **options),
    }


def mujoco(rounds=15):
    results, ratios = {}, []
    for name in ("HalfCheetah-v5", "Hopper-v5", "Ant-v5"):
        work = {"name": "mujoco-v1", "num_envs": 256, "env_kwargs": {"name": name}}
        with tempfile.TemporaryDirectory() as scratch:
            job = partial(Command, Path(scratch), "mujoco-v1", "--env.name", name, *STREAMED)
            ours = {
                f"{name}, make_vec": entry("family", **work),
                f"{name}, make_vec, EnvPool's MuJoCo": entry(
                    "family", python=ENVPOOL_PYTHON, **work
                ),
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


def main_job():
    with tempfile.TemporaryDirectory() as scratch:
        ours = {
            "main job": partial(Command, Path(scratch), *MAIN_JOB),
            "engine alone": entry("family", name="atari-v1", num_envs=256, skip=0.1),
        }
        results = compete(ours | (natives := native_atari()), *MINUTE)
    return results, [ratio(results, name, *natives) for name in ours]


def whole_games():
    """The main job with no episode for each life, on both sides."""
    with tempfile.TemporaryDirectory() as scratch:
        job = partial(Command, Path(scratch), *MAIN_JOB, "--env.no-episodic-life")
        natives = native_atari(episodic_life=False)
        results = compete({"main job": job} | natives, *MINUTE)
    return results, [ratio(results, "main job", *natives)]


def _start_main_job():
    began = time.monotonic()
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(Command(Path(scratch), *MAIN_JOB)) as job,
    ):
        while (row := job.next_row())["seconds"] < FIRST_SECONDS - 0.2:
            pass
        started = time.monotonic() - began - row["seconds"]
    return {"rate": row["env_steps"] / row["seconds"], "start_seconds": started}


def _start_native(launch):
    began = time.monotonic()
    with closing(launch()) as peer:
        peer.run_for(1e-9)  # its first calls
        started = time.monotonic() - began
        return {"rate": peer.run_for(FIRST_SECONDS)["rate"], "start_seconds": started}


def start(rounds=6):
    """From launching a process to its first steps, and the rate in the seconds after them."""
    natives = {name: partial(_start_native, x) for name, x in native_atari(warm_up=0).items()}
    starters = {"main job": _start_main_job} | natives
    samples = {name: [] for name in starters}
    for _ in range(rounds):
        for name, measure in starters.items():
            samples[name].append(measure())
    results = summarize(samples)
    return results, [
        ratio(results, "main job", "EnvPool async", key="start_seconds"),
        ratio(results, "main job", *natives),
    ]


def alone():
    """What needs no rival: bytes on the wire, and memory with no others to share pages."""
    facts = {}
    for label, arguments in {
        "Breakout": MAIN_JOB,
        "HalfCheetah": ("mujoco-v1", *STREAMED),
        "Ms. Pac-Man": (*MAIN_JOB, "--env.name", "MsPacmanNoFrameskip-v4", "--num-envs", "32"),
    }.items():
        with tempfile.TemporaryDirectory() as scratch:
            job = Command(Path(scratch), *arguments)
            try:
                facts[label] = {"bytes_per_step": job.measure(20.0)["bytes_per_step"]}
                facts[label]["pss_mb"] = tree_memory(job.process.pid) / 1e6
            finally:
                job.close()
    print(f"  {facts}")
    return {"facts": facts}, []


SUITES = (mujoco, exchange, main_job, whole_games, start, alone)
