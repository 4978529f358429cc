"""Run contestants in processes of their own, and measure them in turn.

Every contestant is built once and then frozen, so nothing else runs while one is measured.
"""

import json
import math
import os
import platform
import select
import signal
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from functools import cache, partial
from importlib import import_module, metadata
from pathlib import Path

import psutil

from perf.cpu import CpuMeter
from plugrl_async._base.system import tree_memory, usable_cores

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "perf" / "results"
ENVPOOL_PYTHON = ROOT / ".venv-envpool" / "bin" / "python"
START_LIMIT = 900
_WARM_UP = 0.1  # seconds: past work that finished, and waits that ran out, while it was frozen
_SHOWN = ("parent_us_per_call", "parent_us_per_row", "workers_us_per_row", "server_us_per_row")


class Frozen:
    """A process tree that runs only while it is measured."""

    def __init__(self, command, **options):
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
        self.process = subprocess.Popen(command, env=environment, text=True, **options)

    def signal(self, number):
        with suppress(psutil.Error):
            top = psutil.Process(self.process.pid)
            for process in (top, *top.children(recursive=True)):
                with suppress(psutil.Error):
                    process.send_signal(number)

    def measure(self, seconds):
        self.signal(signal.SIGCONT)
        try:
            return self.run_for(seconds)
        finally:
            self.signal(signal.SIGSTOP)

    def close(self):
        self.signal(signal.SIGKILL)
        self.process.wait()


class Contestant(Frozen):
    """Runs `perf.<module>:<generator>(**arguments)`, which yields the real steps of each call."""

    def __init__(self, target, python=sys.executable, prefix=(), **arguments):
        command = [*prefix, str(python), "-m", "perf.harness", target, json.dumps(arguments)]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def run_for(self, seconds):
        print(seconds, file=self.process.stdin, flush=True)
        if not select.select([self.process.stdout], [], [], START_LIMIT)[0]:
            raise TimeoutError(self.process.args)
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"{self.process.args} ended")
        return json.loads(line)


class Command(Frozen):
    """The real command line. Its rate comes from the timeline in its run folder."""

    def __init__(self, folder, *arguments, prefix=()):
        folder.mkdir(exist_ok=True)
        self.timeline = folder / "run" / "timeline.jsonl"
        command = [*prefix, sys.executable, "-m", "plugrl_async", *arguments, "--exp-name", "run"]
        super().__init__([*command, "--runs-dir", str(folder)], stderr=subprocess.DEVNULL)

    def next_row(self):
        def rows():
            return self.timeline.read_text().split("\n")[:-1] if self.timeline.exists() else []

        seen, deadline = len(rows()), time.monotonic() + START_LIMIT
        while len(found := rows()) == seen:
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{self.process.args} ended or never started")
            time.sleep(0.01)
        return json.loads(found[-1])

    def run_for(self, seconds):
        time.sleep(0.7)  # past the row that is written on waking
        first, meter = self.next_row(), CpuMeter(self.process.pid)
        time.sleep(max(0, seconds - 0.5))
        last = self.next_row()
        # A long freeze trips the server's feedback timer, but that is over by the first row.
        assert not last["restarts"] and last["reconnects"] == first["reconnects"]
        steps = last["env_steps"] - first["env_steps"]
        rate = steps / (last["seconds"] - first["seconds"])
        return {
            "rate": rate,
            "bytes_per_step": (last["sent_bytes"] - first["sent_bytes"]) / steps,
            **meter.figures(steps),
        }


def run_command(folder, *words):
    """The real command line, to its end, with its run folder in `folder`. Returns its summary."""
    command = [sys.executable, "-m", "plugrl_async", *map(str, words), "--runs-dir", folder]
    return json.loads(subprocess.check_output([*command, "--json"], stderr=subprocess.DEVNULL))


def entry(target, **arguments):
    return partial(Contestant, target if ":" in target else f"contestants:{target}", **arguments)


def compete(entries, seconds=2.0, repeats=5):
    """`entries` maps a name to a function that starts a contestant. Returns their figures."""
    with ExitStack() as stack:
        running, samples, memory = {}, {name: [] for name in entries}, {}
        for name, start in entries.items():
            running[name] = start()
            stack.callback(running[name].close)
            running[name].measure(0.5)  # build, and warm up
        names = list(running)
        for repeat in range(repeats):
            for name in names[:: -1 if repeat % 2 else 1]:
                samples[name].append(running[name].measure(seconds))
        for name in names:
            memory[name] = tree_memory(running[name].process.pid) / 1e6
    return {name: found | {"pss_mb": memory[name]} for name, found in summarize(samples).items()}


def summarize(samples):
    """Print and return each contestant's medians, with the figures of its rounds."""
    results = {}
    for name, found in samples.items():
        rounds = {key: [sample[key] for sample in found] for key in found[0]}
        medians = {key: statistics.median(values) for key, values in rounds.items()}
        results[name] = {**medians, "rounds": rounds}
        cpu = [
            f"{key.replace('_us_per_', ' ')} {medians[key]:,.2f}"
            for key in _SHOWN
            if key in medians
        ]
        print(f"  {name:<44}{medians['rate']:>12,.0f}/s  CPU us: {', '.join(cpu)}", flush=True)
    return results


def ratio(results, ours, *others, key="rate"):
    """The median over rounds of our figure to that of the fastest of the others.

    Its 95% interval comes from the sign test, and assumes nothing about the noise but that the
    rounds are independent. Below six rounds there is none, and it is their range.
    """
    best = max(others, key=lambda name: results[name]["rate"])
    rounds = (results[name]["rounds"][key] for name in (ours, best))
    ratios = sorted(a / b for a, b in zip(*rounds))
    n, cut = len(ratios), 0
    while sum(math.comb(n, k) for k in range(cut + 2)) <= 0.025 * 2**n:
        cut += 1
    median, low, high = statistics.median(ratios), ratios[cut], ratios[-1 - cut]
    print(f"  {key}: {ours} / {best} = {median:.2f} ({low:.2f} to {high:.2f})", flush=True)
    return {"of": ours, "to": best, "key": key, "median": median, "low": low, "high": high}


@cache
def machine():
    versions = {}
    for package in (
        "gymnasium",
        "numpy",
        "ale-py",
        "mujoco",
        "stable-baselines3",
        "rlmesh",
    ):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    for path in ENVPOOL_PYTHON.parent.parent.glob("lib/*/site-packages"):
        for found in metadata.distributions(name="envpool", path=[str(path)]):
            versions["envpool"] = found.version
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.split(": ")[1] for line in lines if line.startswith("model name")), "")
    return {"cpu": cpu, "cores": usable_cores(), "python": platform.python_version(), **versions}


def save(name, results):
    def rounded(text):
        return float(f"{float(text):.5g}")

    RESULTS.mkdir(exist_ok=True)
    for found in results.values():  # of the rounds, only the rates are kept
        if isinstance(found, dict) and "rounds" in found:
            found["rates"] = found.pop("rounds")["rate"]
    data = json.loads(json.dumps({"machine": machine(), **results}), parse_float=rounded)
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in data.items())
    (RESULTS / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _serve(target, arguments):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # simulators print
    module, name = target.split(":")
    warm_up = (arguments := json.loads(arguments)).pop("warm_up", _WARM_UP)
    calls = getattr(import_module(f"perf.{module}"), name)(**arguments)
    timed_itself = next(calls) is None  # it then takes a duration and gives its own figures
    for line in sys.stdin:
        seconds = float(line)
        figures = calls.send(seconds) if timed_itself else time_calls(calls, seconds, warm_up)
        print(json.dumps(figures), file=answers, flush=True)


def time_calls(calls, seconds, warm_up=_WARM_UP):
    meter, began, warm_calls = CpuMeter(), time.perf_counter(), 0
    while warm_calls < 3 or time.perf_counter() - began < warm_up:
        next(calls)
        warm_calls += 1
    steps, durations = 0, []
    meter.restart()
    began = now = time.perf_counter()
    while now - began < seconds:
        steps += next(calls)
        now, before = time.perf_counter(), now
        durations.append(now - before)
    cpu = meter.figures(int(steps), len(durations))
    durations.sort()
    return {
        "rate": int(steps) / (now - began),
        "rows_per_call": int(steps) / len(durations),
        "call_median_ms": 1e3 * durations[len(durations) // 2],
        "call_p99_ms": 1e3 * durations[len(durations) * 99 // 100],
        **cpu,
    }


if __name__ == "__main__":
    _serve(*sys.argv[1:])
