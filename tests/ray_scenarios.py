"""Scenarios on a real two-node Ray cluster. test_cluster.py runs them in a network namespace."""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import ray
from ray.cluster_utils import Cluster

from plugrl_async import AsyncVectorEnvWithSkipping, make_ray_vec
from tests.manual import PAGES, python_of
from tests.toys import Counter, Runs, until


def two_nodes():
    cluster = Cluster()
    small = {"num_cpus": 2, "object_store_memory": 80 << 20}
    cluster.add_node(include_dashboard=False, **small)
    return cluster, cluster.add_node(**small)


def collectors():
    cluster, second = two_nodes()
    options = (
        f"--launcher ray --ray-address {cluster.address} --num-procs 2 --num-envs 2 --runner.seed 0"
    )
    command = [
        sys.executable,
        "-m",
        "plugrl_async",
        "probe-v1",
        *options.split(),
        "--inference-ms=50",  # or it would take the cores from Ray and from other tests
        "--exp-name",
        "x",
        "--json",
    ]
    process = subprocess.Popen(command, stdout=subprocess.PIPE)

    def both_step(lost):
        assert process.poll() is None
        path = Path("runs/x/summary.json")
        summary = json.loads(path.read_text()) if path.exists() else {"steps_by_env": []}
        return np.count_nonzero(summary["steps_by_env"]) == 4 and summary["restarts"] == lost

    try:
        until(lambda: both_step(0), 100)
        cluster.remove_node(second, allow_graceful=False)
        until(lambda: both_step(1), 100)
        process.terminate()
        summary = json.loads(process.communicate(timeout=60)[0])
    finally:
        process.kill()
        cluster.shutdown()
    seeds = [
        json.loads(path.read_text())["seed"]
        for path in Path().glob("runs/x/rollout/*/manifest.json")
    ]
    assert process.returncode == 0 and summary["env_steps"] > sum(summary["steps_by_env"])
    assert sorted(seeds) in ([0, 6], [2, 4])  # the restarted one has moved on from its first range


def vector_env():
    cluster, second = two_nodes()
    fns, markers = [partial(Counter, 10**9)] * 4, np.zeros(4)
    try:
        with make_ray_vec(fns, 2, address=cluster.address, skip=0.25, on_error="restart") as envs:
            envs.reset(seed=0)
            envs.step(np.zeros(4, int))
            cluster.remove_node(second, allow_graceful=False)
            steps = None
            while not (markers.any() and steps[markers > 0].min() > 5):
                obs, *_, infos = envs.step(np.zeros(4, int))
                markers += infos["restarted"]
                if steps is not None:
                    expected = np.where(
                        infos["reset_only"], 0, steps + (infos["valid"] & ~infos["restarted"])
                    )
                    assert (obs[:, 1] == expected).all()
                steps = obs[:, 1]
    finally:
        cluster.shutdown()
    assert sorted(markers) == [0, 0, 1, 1]


def local_cluster():
    options = "probe-v1 --launcher ray --num-procs 2 --num-episodes 3 --json"
    summary = json.loads(
        subprocess.check_output([sys.executable, "-m", "plugrl_async", *options.split()])
    )
    assert summary["episodes"] >= 6 and len(summary["steps_by_env"]) == 2


def clean_workers():
    def look():
        names = "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"
        with AsyncVectorEnvWithSkipping([Runs]) as envs:
            theirs = envs.call("run", lambda: [os.getenv(name) for name in names])[0]
        return [os.getenv(name) for name in names], theirs

    os.environ["RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO"] = "1"
    os.environ.pop("OMP_NUM_THREADS", None)
    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=80 << 20)
    assert ray.get(ray.remote(num_cpus=2)(look).remote()) == (["2", ""], ["1", None])


def manual():
    script = python_of(PAGES, ray=True)
    assert script
    subprocess.run([sys.executable, "-c", script], check=True)


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
    with socket.socket() as sock:
        fcntl.ioctl(sock, 0x8914, struct.pack("16sH14x", b"lo", 0x41))  # SIOCSIFFLAGS: bring it up
    globals()[sys.argv[1]]()
    os._exit(0)
