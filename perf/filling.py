"""Whether the default commands could keep a large machine busy, judged by CPU time.

The workers are crowded onto this machine's cores. Each process's share of the work is as on a
machine with a core for each, but its caches are colder.
"""

import json
import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil

from perf.cpu import cpu_seconds
from perf.harness import Command, compete

JOBS = {
    "Breakout": ("atari-v1", "--num-envs", "256", "--skip", "0.1"),
    "HalfCheetah": ("mujoco-v1", "--num-envs", "4096"),
}


def _roles(launcher):
    """Each process's role, by its id."""
    below = launcher.children(recursive=True)
    parents, roles = {process.ppid() for process in below}, {launcher.pid: "launcher"}
    for process in below:
        if os.sched_getscheduler(process.pid) == os.SCHED_BATCH:
            roles[process.pid] = "worker"
        elif process.pid in parents and process.num_threads() > 2:
            roles[process.pid] = "collector"
        else:  # a template is counted among the servers, and is idle
            roles[process.pid] = "server"
    return roles


class Roomy(Command):
    def run_for(self, seconds):
        return super().run_for(1.0)


class Crowded(Command):
    roles = None

    def _cpu_by_process(self):
        return {pid: cpu_seconds(pid) for pid in self.roles}

    def _has_every_env_stepped(self):
        """Collectors begin one after another."""
        summary, arguments = self.timeline.with_name("summary.json"), self.process.args
        steps = json.loads(summary.read_text())["steps_by_env"] if summary.exists() else []
        return sum(map(bool, steps)) == int(arguments[arguments.index("--num-envs") + 1])

    def run_for(self, seconds):
        self.next_row()
        if self.roles is None:
            while not self._has_every_env_stepped():
                self.next_row()
            self.roles = _roles(psutil.Process(self.process.pid))
        first, before = self.next_row(), self._cpu_by_process()
        time.sleep(seconds)
        last, after = self.next_row(), self._cpu_by_process()
        steps, by_role = last["env_steps"] - first["env_steps"], {}
        for pid, role in self.roles.items():
            by_role.setdefault(role, []).append(1e6 * (after[pid] - before[pid]) / steps)
        worker = statistics.median(by_role.pop("worker"))
        rate = steps / (last["seconds"] - first["seconds"])
        busiest = {role: max(times) for role, times in by_role.items()}
        return {
            "rate": rate,
            "collectors": len(by_role["collector"]),
            "launcher_share_of_a_core": busiest["launcher"] * rate / 1e6,
            **{f"{role}_us_per_step": time for role, time in busiest.items()},
            **{f"{role}_to_worker": time / worker for role, time in busiest.items()},
        }


def _saved_policy(folder, name):
    """An untrained network of SB3's default size for this env."""
    from stable_baselines3 import PPO

    from perf.workloads import factory

    env = factory("atari" if name == "Breakout" else "HalfCheetah-v5")()
    PPO("CnnPolicy" if name == "Breakout" else "MlpPolicy", env, device="cpu").save(
        folder / "model"
    )
    return folder / "model.zip"


def _measure(name, workers, extra, seconds, rounds):
    with tempfile.TemporaryDirectory() as scratch:
        folder, job = Path(scratch), JOBS[name]
        if extra is not None:
            job += extra, folder / "data" if extra == "--dataset" else _saved_policy(folder, name)
        # On few cores, all the copies of a model take minutes to load.
        job += "--num-workers", str(workers), "--connect-timeout", "600"
        entries = {
            "crowded": partial(Crowded, folder / "b", *job),
            "a worker per core": partial(Roomy, folder / "a", *JOBS[name]),
        }
        crowded, roomy = compete(entries, seconds, rounds).values()
    figures = {key: value for key, value in crowded.items() if key != "rounds"}
    for role in ("collector", "server", "launcher"):
        pairs = zip(roomy["rounds"]["workers_us_per_row"], crowded["rounds"][f"{role}_us_per_step"])
        figures[f"cores_fed_by_{role}"] = statistics.median(step / time for step, time in pairs)
    return figures


def filling(cases=None, seconds=5.0, rounds=5):
    cases = cases or [
        (name, workers, extra)
        for name in JOBS
        for workers, extra in ((32, None), (64, None), (64, "--dataset"), (64, "--policy"))
    ]
    facts = {}
    for name, workers, extra in cases:
        label = " ".join(filter(None, [f"{name}, {workers} workers", extra]))
        facts[label] = _measure(name, workers, extra, seconds, rounds)
        print(f"  {label}:", {key: round(x, 2) for key, x in facts[label].items()}, flush=True)
    return {"facts": facts}, []
