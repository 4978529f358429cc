"""Collect under a hail of faults, then audit: `python -m perf.soak`.

The job and the server are the real commands. A relay between them drops connections.
"""

import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import tyro

from perf import ledger
from perf.harness import ROOT, save
from plugrl_async import open_dataset
from plugrl_async._base.system import tree_memory
from tests.relay import Relay, free_port

FAULTS = ("exception", "segfault", "hang", "worker kill", "server kill", "dropped connection")
NUM_ENVS, NUM_PROCS = 32, 2


def soak(folder, faults, gap, seed, kill_every=67):
    """Each fault comes at least `gap` seconds after the last, once steps flow again.

    The whole job is killed rarely enough that most episodes are too old to be lost by it.
    """
    rng, port, injected, samples, kills = random.Random(seed), free_port(), Counter(), [], []
    environment = {**os.environ, "PYTHONPATH": str(ROOT), ledger.FOLDER_VARIABLE: str(folder)}

    def start(arguments, **options):
        command = [sys.executable, "-m", "plugrl_async", *arguments.split()]
        return subprocess.Popen(command, env=environment, cwd=folder, stderr=log, **options)

    def start_server():
        return start(f"serve-policy --port {port} --action-horizon 3 --hook perf.ledger:hook")

    def start_job():
        return start(
            f"gym-v1 --env.factory perf.ledger:StampedEnv --num-envs {NUM_ENVS} --skip 0.25 --json "
            f"--server-port {relay.port} --dataset data --exp-name soak "
            f"--resume --step-timeout 1 --runner.seed {seed} --num-procs {NUM_PROCS}",
            stdout=subprocess.PIPE,
        )

    def await_flow():
        """Until the server has had steps from every process, and no fault is waiting."""
        path, deadline = folder / f"server-{server.pid}.bin", time.monotonic() + 90
        size = path.stat().st_size if path.exists() else 0
        while ledger.connections_after(path, size) < NUM_PROCS or any(folder.glob("fault-*")):
            log_end = (folder / "log").read_text()[-3000:] if job.poll() is not None else ""
            assert job.poll() is None and time.monotonic() < deadline, log_end
            time.sleep(0.03)

    log, relay = (folder / "log").open("w"), Relay(port)
    server, job = start_server(), start_job()
    try:
        await_flow()
        began = time.monotonic()
        orders = [fault for _ in range(faults) for fault in rng.sample(FAULTS, len(FAULTS))]
        for number in range(1, faults + 1):
            fault = orders.pop() if number % kill_every else "job kill"
            time.sleep(gap * rng.uniform(0.8, 1.2))
            await_flow()
            top = psutil.Process(job.pid)
            with suppress(psutil.Error):  # a worker may be on its way out
                writer = top.children()[0]
                samples.append((tree_memory(top.pid) / 1e6, writer.num_fds()))
            injected[fault] += 1
            if fault == "job kill":
                job.kill()
                kills.append(time.time())
                job.communicate()
                job = start_job()
            elif fault == "worker kill":
                below = [x for collector in top.children() for x in collector.children(True)]
                rng.choice(below).kill()  # a worker, or the template that forks them
            elif fault == "server kill":
                server.kill()
                server.wait()
                server = start_server()
            elif fault == "dropped connection":
                relay.cut()
            else:
                (folder / "order").write_text(fault)
                (folder / "order").rename(folder / f"fault-{rng.randrange(NUM_ENVS * NUM_PROCS)}")
            time.sleep(1.5 * (fault == "hang"))
        await_flow()
        job.send_signal(signal.SIGTERM)
        summary = json.loads(job.communicate(timeout=60)[0])
        seconds = time.monotonic() - began
        server.terminate()
        server.wait(30)
    finally:
        for process in (job, server):
            process.kill()
            process.wait()
        relay.close()
        log.close()
    files = sorted(folder.glob("runs/soak/events*.jsonl"))
    events = [json.loads(line) for path in files for line in path.read_text().splitlines()]
    quarters = [samples[k * len(samples) // 4 : (k + 1) * len(samples) // 4] for k in range(4)]
    audit = ledger.audit(folder, open_dataset(folder / "data"), events, kills)
    return {
        "minutes": seconds / 60,
        "stored_steps_per_second": audit["stored"] / seconds,
        "injected": injected,
        "exit_code": job.returncode,
        **audit,
        **{k: summary[k] for k in ("env_steps", "possibly_lost_steps", "faults", "reconnects")},
        **{
            f"{name}_by_quarter": [statistics.median(s[k] for s in quarter) for quarter in quarters]
            for k, name in enumerate(("pss_mb", "descriptors"))
        },
    }


def main(faults: int = 1000, gap: float = 0.2, seed: int = 0, keep: Path | None = None):
    """`keep` names a new folder in which to leave the run and its dataset."""
    with tempfile.TemporaryDirectory() as scratch:
        (folder := keep or Path(scratch)).mkdir(exist_ok=True)
        results = soak(folder.resolve(), faults, gap, seed)
    print(json.dumps(results, indent=1))
    save("soak", results)
    sys.exit(any(results["violations"].values()) or results["exit_code"])


if __name__ == "__main__":
    tyro.cli(main)
