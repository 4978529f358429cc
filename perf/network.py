"""Remote envs and a slow link, across namespaces: `python -m perf.network`, as root.

It needs iproute2. A client namespace has one veth link to each of four host namespaces, and nothing
else is reachable.
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np

from perf import ledger
from perf.contestants import actions, drive, factories
from perf.families import MAIN_JOB
from perf.harness import Command, Contestant, compete, ratio, save
from plugrl_async import AsyncVectorEnvWithSkipping, RemoteVectorEnv, serve_envs
from plugrl_async._base.system import keep_large_buffers
from plugrl_async.wrappers import transitions

HOSTS = range(4)
DELAY = 0.01  # each way


def inside(name):
    return ["ip", "netns", "exec", f"plugrl-{name}"]


def ip(name, command):
    subprocess.run(["ip", "-n", f"plugrl-{name}", *command.split()], check=True)


@contextmanager
def namespaces():
    with ExitStack() as stack:
        for name in ("client", *HOSTS):
            subprocess.run(["ip", "netns", "add", f"plugrl-{name}"], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", f"plugrl-{name}"])
            ip(name, "link set lo up")
        for k in HOSTS:
            ip("client", f"link add to{k} type veth peer name wire netns plugrl-{k}")
            for name, device, last in (("client", f"to{k}", 1), (k, "wire", 2)):
                ip(name, f"addr add 10.77.{k}.{last}/24 dev {device}")
                ip(name, f"link set {device} up")
        yield


def start(k, job, **arguments):
    command = [sys.executable, "-m", "perf.network", job, json.dumps(arguments)]
    return subprocess.Popen([*inside(k), *command], stdout=2, stderr=subprocess.DEVNULL)


def host(address, port, env, num_envs, **options):
    keep_large_buffers()
    fns = [partial(ledger.StampedEnv, pause=0.002)] * num_envs
    fns = fns if env == "ledger" else factories(env, num_envs)
    serve_envs(fns, address, port, token="bench", **options)


def rlmesh_host(address, port, env, num_envs):
    import rlmesh

    envs = AsyncVectorEnvWithSkipping(factories(env, num_envs))
    rlmesh.EnvServer(envs, f"{address}:{port}").serve()


def delay(address, port, target):
    """A relay that holds every byte for a while, since not every kernel has netem."""

    async def pump(reader, writer):
        queue = asyncio.Queue()

        async def deliver():
            while True:
                due, data = await queue.get()
                await asyncio.sleep(due - time.monotonic())
                writer.write(data)

        task = asyncio.create_task(deliver())
        while data := await reader.read(1 << 16):
            queue.put_nowait((time.monotonic() + DELAY, data))
        task.cancel()
        writer.close()

    async def relay(reader, writer):
        with suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection(address, target)
            await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))
        writer.close()

    async def main():
        await (await asyncio.start_server(relay, address, port)).serve_forever()

    asyncio.run(main())


def remote(env, num_envs, hosts, port, skip, delayed=False):
    keep_large_buffers()
    addresses, workers = [], max(1, len(os.sched_getaffinity(0)) // hosts)
    for k in range(hosts):
        own = {"address": f"10.77.{k}.2", "port": port}
        start(k, "host", **own, env=env, num_envs=num_envs // hosts, num_workers=workers)
        addresses.append(f"10.77.{k}.2:{port}")
    if delayed:
        start(0, "delay", address="10.77.0.2", port=port + 1, target=port)
        addresses[0] = f"10.77.0.2:{port + 1}"
    patient = {"connect_timeout": 600, "host_timeout": 600}
    yield from drive(RemoteVectorEnv(addresses, skip=skip, token="bench", **patient))


def through_rlmesh(env, num_envs, port):
    import rlmesh.numpy

    start(0, "rlmesh_host", address="10.77.0.2", port=port, env=env, num_envs=num_envs)
    for _ in range(120):
        with suppress(Exception):
            envs = rlmesh.numpy.RemoteVectorEnv(f"10.77.0.2:{port}")
            break
        time.sleep(0.5)
    envs.reset(seed=list(range(num_envs)))
    space = envs.single_action_space.to_gymnasium_space()
    for batch in actions(space, num_envs):
        _, _, terminated, truncated, _ = envs.step(batch)
        yield num_envs - np.count_nonzero(np.logical_or(terminated, truncated))


def partitions():
    """Take each host's link down in turn, and audit every row."""
    own = {"port": 9000, "env": "ledger", "num_envs": 4, "num_workers": 1}
    servers = [start(k, "host", address=f"10.77.{k}.2", **own) for k in HOSTS]
    found, seen, options = Counter(), set(), {"skip": 0.25, "on_error": "restart", "token": "bench"}
    with RemoteVectorEnv([f"10.77.{k}.2:9000" for k in HOSTS], host_timeout=2, **options) as envs:
        last, ended = envs.reset(seed=0)[0], np.zeros(16, bool)
        for k, state in ((k, state) for k in HOSTS for state in ("down", "up")):
            ip(k, f"link set wire {state}")
            calls = 0
            while calls < 100:
                obs, _, terminated, truncated, infos = envs.step(np.zeros(16, int))
                calls += infos["offline"].any() == (state == "down")
                for i in np.flatnonzero(transitions(infos)):
                    found.update(ledger.faults_in(last[i], obs[i], 1))
                    found["repeated"] += (key := tuple(obs[i, :3])) in seen
                    seen.add(key)
                found["spliced"] += int((infos["reset_only"] != (ended & infos["valid"])).sum())
                found["markers"] += int(infos["restarted"].sum())
                last, ended = obs, np.where(infos["valid"], terminated | truncated, ended)
    for server in servers:
        server.terminate()
        server.wait()
    counts = {kind: found[kind] for kind in ("repeated", "torn", "spliced", "markers")}
    print(json.dumps({"partitions": len(HOSTS), "transitions": len(seen), **counts}))


def shaped_link():
    """The main job against `serve-policy`: over loopback, and over 20 Mbit/s each way."""
    for name, device in (("client", "to1"), (1, "wire")):
        shape = f"tc qdisc add dev {device} root tbf rate 20mbit burst 4kb latency 500ms"
        subprocess.run([*inside(name), *shape.split()], check=True)
    with ExitStack() as stack:
        folder, entries = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        for label, name, address in (
            ("20 Mbit", 1, "10.77.1.2"),
            ("loopback", "client", "127.0.0.1"),
        ):
            serve = [sys.executable, "-m", "plugrl_async", "serve-policy", "--host", address]
            server = subprocess.Popen([*inside(name), *serve], stderr=subprocess.DEVNULL)
            stack.callback(stack.enter_context(server).terminate)
            job = folder / label, *MAIN_JOB, "--server-host", address
            entries[f"main job, {label}"] = partial(Command, *job, prefix=inside("client"))
        results = compete(entries, 2.0, 15)
    return results, ratio(results, *entries)


def main():
    def entry(target, **arguments):
        return partial(Contestant, target, prefix=inside("client"), **arguments)

    atari = {"env": "atari", "num_envs": 128, "skip": 0.1}
    cheetah = {"env": "HalfCheetah-v5", "num_envs": 64}
    slow = {**cheetah, "hosts": 4, "delayed": True}
    with namespaces():
        command = [*inside("client"), sys.executable, "-m", "perf.network", "partitions", "{}"]
        facts = json.loads(subprocess.check_output(command, timeout=300))
        print(facts, flush=True)
        entries = {
            "Atari, local": entry("contestants:ours", **atari),
            "Atari, remote": entry("network:remote", **atari, hosts=1, port=9010),
            "delayed, skip 0": entry("network:remote", **slow, port=9020, skip=0),
            "delayed, skip 0.25": entry("network:remote", **slow, port=9030, skip=0.25),
            "one host": entry("network:remote", **cheetah, hosts=1, port=9040, skip=0),
            "one host, rlmesh": entry("network:through_rlmesh", **cheetah, port=9050),
        }
        results = compete(entries, 1.0, 9)
        shaped, shaped_ratio = shaped_link()
    names = list(entries)
    ratios = [ratio(results, names[a], names[b]) for a, b in ((1, 0), (3, 2), (4, 5))]
    save("network", {**results, **shaped, "facts": facts, "ratios": [*ratios, shaped_ratio]})


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2])) if sys.argv[1:] else main()
