import asyncio
import gc
import json
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from ctypes.util import find_library
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
from loguru import logger

from plugrl_async import AsyncVectorEnvWithSkipping, RemoteVectorEnv
from plugrl_async._base import network
from plugrl_async._base.system import run_loop
from plugrl_async.errors import EnvError
from plugrl_async.remote.host import EnvHost
from plugrl_async.server.options import ServerOptions
from plugrl_async.server.server import PolicyServer
from tests.leaks import nothing_left
from tests.manual import ROOT
from tests.toys import Gate, until

os.environ["PYTHONPATH"] = str(ROOT)
os.environ["SDL_VIDEODRIVER"] = "dummy"
run_loop(asyncio.sleep(0))  # libuv opens a pipe for good with its first loop
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    # Under nohup. A command that a test starts would inherit "ignore", but not a handler.
    signal.signal(signal.SIGHUP, lambda *_: None)


def pytest_collection_finish():
    gc.freeze()  # or each collection walks through torch, and the leak checks make many


@pytest.fixture(autouse=True)
def nothing_left_behind(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with nothing_left(descriptors=not request.node.get_closest_marker("keeps_descriptors")):
        yield


def descriptors():
    gc.collect()
    return psutil.Process().num_fds()


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def gate(tmp_path, stack):
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()


@pytest.fixture
def one_core(monkeypatch):
    monkeypatch.setattr("plugrl_async.vector.engine.usable_cores", lambda: 1)


@pytest.fixture
def logs():
    lines = []
    sink = logger.add(lines.append, format="{message}")
    yield lines
    logger.remove(sink)


@pytest.fixture
def engine(stack):
    return lambda *args, **options: stack.enter_context(
        AsyncVectorEnvWithSkipping(*args, **options)
    )


@contextmanager
def in_thread(serve, stop, port=0):
    """Run `serve(socket)` on a loop of its own. Yields its URL."""
    sock, loops = network.listen("127.0.0.1", port), []
    url = f"ws://127.0.0.1:{sock.getsockname()[1]}"

    async def main():
        loops.append(asyncio.get_running_loop())
        with suppress(EnvError):  # a host ends with its envs, after telling its client
            await serve(sock)

    thread = threading.Thread(target=run_loop, args=(main(),), daemon=True)
    thread.start()
    try:
        yield url
    finally:
        if not until(lambda: loops)[0].is_closed():
            loops[0].call_soon_threadsafe(stop)
        thread.join(30)


@pytest.fixture
def policy_server(stack):
    def start(policy=None, hook=None, agent=None, **options):
        if isinstance(policy, str):  # as on the command line
            options["policy"], policy = policy, None
        server = PolicyServer(ServerOptions(**options), policy, hook, agent)
        return stack.enter_context(in_thread(server.serve, server.stop))

    return start


@pytest.fixture
def env_host(stack, engine):
    def start(fns, token=None, allow_shutdown=False, serving=(), **options):
        host = EnvHost(engine(fns, **{"skip": 0.5, **options}), token, allow_shutdown)
        return stack.enter_context(in_thread(lambda s: host.serve(s, *serving), host.stop.set))

    return start


@pytest.fixture(params=["process", "thread", "portable", "remote"])
def make(request, engine, env_host, stack, monkeypatch):
    """Builds the same vector env on each backend."""

    def local(fns, **options):
        return engine(fns, backend="thread" if request.param == "thread" else "process", **options)

    def remote(fns, autoreset_mode="NextStep", num_workers=1, **options):
        halves = fns[: len(fns) // 2], fns[len(fns) // 2 :]
        urls = [
            env_host(h, autoreset_mode=autoreset_mode, num_workers=num_workers) for h in halves if h
        ]
        return stack.enter_context(RemoteVectorEnv(urls, **options))

    if request.param == "portable":
        monkeypatch.setenv("PLUGRL_ASYNC_PORTABLE", "1")
    return remote if request.param == "remote" else local


@pytest.fixture
def spawn(stack):
    """Starts the real command. Its stderr goes to the file `process.log`."""

    def start(*arguments, prefix=(), **options):
        log = Path(f"stderr-{os.urandom(4).hex()}.txt").resolve()
        command = [*prefix, sys.executable, "-m", "plugrl_async", *map(str, arguments)]
        options.setdefault("stderr", stack.enter_context(log.open("w")))
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)
        process.log = log
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    return start


def summary_of(process, code=0):
    output = process.communicate(timeout=170)[0]
    assert process.returncode == code, process.log.read_text()
    (line,) = output.splitlines()
    return json.loads(line)


def logged(process, pattern):
    """Waits for a line of the process's log, and returns the match."""

    def look():
        ended = process.poll() is not None
        found = re.search(pattern, process.log.read_text())
        assert found or not ended, process.log.read_text()
        return found

    return until(look)


def scrape(url):
    """A metrics page's values, each under its name and labels."""
    with build_opener(ProxyHandler({})).open(url) as response:
        lines = [line.rsplit(" ", 1) for line in response.read().decode().splitlines()]
    return {name: float(value) for name, value in lines if not name.startswith("#")}


@pytest.fixture
def run(spawn):
    """Runs the command to its end, and returns its summary."""
    return lambda *arguments, **options: summary_of(spawn(*arguments, "--json", **options))


needs_gl = pytest.mark.skipif(
    not (find_library("EGL") or find_library("OSMesa")), reason="needs EGL or OSMesa"
)
