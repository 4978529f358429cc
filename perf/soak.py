"""Collect under a hail of faults, then audit: `python -m perf.soak`.

The collector and the server are the real commands. A relay between them drops connections.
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
from pathlib import Path

import minari
import psutil
import tyro

from perf import ledger
from perf.harness import ROOT, save
from plugrl_async._base.system import tree_memory
from tests.relay import Relay, free_port

FAULTS = ("exception", "segfault", "hang", "worker kill", "server kill", "dropped connection")
NUM_ENVS = 16


def soak(folder, faults, gap, seed):
    """Each fault comes at least `gap` seconds after the last, once steps flow again."""
    rng, port, injected, samples = random.Random(seed), free_port(), Counter(), []
    environment = {**os.environ, "PYTHONPATH": str(ROOT), ledger.FOLDER_VARIABLE: str(folder)}

    def start(arguments, **options):
        command = [sys.executable, "-m", "plugrl_async", *arguments.split()]
        return subprocess.Popen(command, env=environment, cwd=folder, stderr=log, **options)

    def start_server():
        return start(f"serve-policy --port {port} --action-horizon 3 --hook perf.ledger:hook")

    def await_flow():
        path, deadline = folder / f"server-{server.pid}.txt", time.monotonic() + 90
        size = path.stat().st_size if path.exists() else 0
        while not path.exists() or path.stat().st_size < size + 2000 or any(folder.glob("fault-*")):
            assert collector.poll() is None and time.monotonic() < deadline, (
                folder / "log"
            ).read_text()[-3000:]
            time.sleep(0.05)

    log, relay = (folder / "log").open("w"), Relay(port)
    server = start_server()
    collector = start(
        f"gym-v1 --env.factory perf.ledger:StampedEnv --num-envs {NUM_ENVS} --skip 0.25 --json "
        f"--server-port {relay.port} --dataset data --exp-name soak --step-timeout 2 "
        f"--runner.seed {seed} --num-workers 2",
        stdout=subprocess.PIPE,
    )
    top = psutil.Process(collector.pid)
    try:
        await_flow()
        began = time.monotonic()
        rounds = (rng.sample(FAULTS, len(FAULTS)) for _ in range(faults))
        for fault in [fault for order in rounds for fault in order][:faults]:
            time.sleep(gap * rng.uniform(0.8, 1.2))
            await_flow()
            samples.append((tree_memory(top.pid) / 1e6, top.memory_info().rss / 1e6, top.num_fds()))
            injected[fault] += 1
            if fault == "worker kill":
                rng.choice(top.children()).kill()
            elif fault == "server kill":
                server.kill()
                server.wait()
                server = start_server()
            elif fault == "dropped connection":
                relay.cut()
            else:
                (folder / "order").write_text(fault)
                (folder / "order").rename(folder / f"fault-{rng.randrange(NUM_ENVS)}")
            time.sleep(2.5 * (fault == "hang"))
        await_flow()
        collector.send_signal(signal.SIGTERM)
        summary = json.loads(collector.communicate(timeout=60)[0])
        minutes = (time.monotonic() - began) / 60
        server.terminate()
        server.wait(30)
    finally:
        for process in (collector, server):
            process.kill()
            process.wait()
        relay.close()
        log.close()
    events = map(json.loads, (folder / "runs/soak/events.jsonl").read_text().splitlines())
    spans = [span for event in events for span in event.get("spans", ())]
    quarters = [samples[k * len(samples) // 4 : (k + 1) * len(samples) // 4] for k in range(4)]
    return {
        "minutes": minutes,
        "injected": injected,
        "exit_code": collector.returncode,
        **ledger.audit(folder, minari.MinariDataset(folder / "data" / "data"), spans),
        **{
            key: summary[key]
            for key in ("env_steps", "possibly_lost_steps", "faults", "reconnects")
        },
        **{
            f"{name}_by_quarter": [statistics.median(s[k] for s in quarter) for quarter in quarters]
            for k, name in enumerate(("pss_mb", "parent_rss_mb", "descriptors"))
        },
    }


def main(faults: int = 210, gap: float = 5.4, seed: int = 0, keep: Path | None = None):
    """`keep` names a new folder in which to leave the run and its dataset."""
    with tempfile.TemporaryDirectory() as scratch:
        (folder := keep or Path(scratch)).mkdir(exist_ok=True)
        results = soak(folder.resolve(), faults, gap, seed)
    print(json.dumps(results, indent=1))
    save("soak", results)
    sys.exit(any(results["violations"].values()) or results["exit_code"])


if __name__ == "__main__":
    tyro.cli(main)
