"""Starting and ending: factories, limits, signals, and what is left behind."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium import spaces

from plugrl_async import AsyncVectorEnvWithSkipping
from plugrl_async.errors import ConfigError, EnvError, EnvHung, WorkerDied
from tests.conftest import descriptors
from tests.leaks import living
from tests.toys import Counter, Faulty, Scripted, until

HEAD = """import gymnasium as gym, numpy as np
from plugrl_async import AsyncVectorEnvWithSkipping
from tests.toys import *
"""


def script(body, **options):
    Path("script.py").write_text(HEAD + textwrap.dedent(body))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "script.py"], **pipes, **options)


def output_of(body, **options):
    out, err = script(body, **options).communicate(timeout=120)
    assert "Traceback" not in err, err
    return out.split()


def test_factories_from_an_unguarded_main_and_ids_registered_at_run_time():
    body = """
        LENGTH = 7
        class Mine(Counter):
            def __init__(self):
                super().__init__(LENGTH)
        gym.register("ByClass-v0", Mine)
        gym.register("ByName-v0", "__main__:Mine")
        fns = [lambda: Mine(), lambda: gym.make("ByClass-v0"), lambda: gym.make("ByName-v0")]
        print(*AsyncVectorEnvWithSkipping(fns).get_attr("length"))
    """
    assert output_of(body) == ["7", "7", "7"]


@pytest.mark.parametrize("context", ["fork", "spawn", "forkserver"])
def test_named_start_methods(context):
    body = f"""
        if __name__ == "__main__":
            fns = [lambda: Counter()] * 3
            envs = AsyncVectorEnvWithSkipping(fns, context="{context}", on_error="restart")
            envs.reset(seed=0)
            os.kill(envs.call("pid")[0], 9)
            print(*envs.step([1, 2, 3])[4]["restarted"][:1], envs.step([1, 2, 3])[0][2, 2])
    """
    assert output_of(body) == ["True", "3.0"]


def test_a_factory_that_cannot_travel_fails_by_name(engine, monkeypatch):
    monkeypatch.setenv("PLUGRL_ASYNC_PORTABLE", "1")  # where workers are not forks
    lock = threading.Lock()
    with pytest.raises(ConfigError, match=r"env_fns\[1\].*cannot be sent"):
        engine([Counter, lambda: lock and Counter()])
    with pytest.raises(ConfigError, match="not a function"):
        engine([Counter()])


@pytest.mark.parametrize(
    ("factory", "error", "says"),
    [
        (lambda: 1 / 0, EnvError, r"(?s)Env 1 .*ZeroDivisionError"),
        (object, EnvError, "without reset, step"),
        (lambda: os.kill(os.getpid(), 9), WorkerDied, "SIGKILL.*env 1"),
        (lambda: time.sleep(1000), EnvHung, "(?s)Env 1 .*start_timeout.*<lambda>"),
    ],
)
def test_a_failed_start_is_named(engine, factory, error, says):
    with pytest.raises(error, match=says):
        engine([Counter, factory], num_workers=1, start_timeout=8)


def test_no_env_is_built_in_a_parent_whose_threads_hold_locks(engine):
    with Path("builders").open("w"), sys.modules["logging"]._lock:
        envs = engine([lambda: (Path("builders").write_text(str(os.getpid())), Counter())[1]])
    assert int(Path("builders").read_text()) == envs.call("pid")[0] != os.getpid()


def test_a_slow_constructor_is_not_a_hung_step(engine):
    envs = engine([lambda: time.sleep(1.5) or Faulty()], step_timeout=0.5, on_error="restart")
    envs.reset()
    pid = envs.call("pid")
    assert envs.step([99])[4]["restarted"][0] and envs.call("pid") == pid


def test_global_generators_are_distinct_and_reproducible(engine):
    def draw(env, action):
        import random

        return [0, 0], 0, False, False, {"x": np.random.random(), "y": random.random()}

    envs = engine([partial(Scripted, draw)] * 2, num_workers=2)
    draws = []
    for seed in (None, 3, 3):
        envs.reset(seed=seed)
        infos = envs.step(np.zeros((2, 2)))[4]
        draws.append([*infos["x"], *infos["y"]])
    assert len({*draws[0], *draws[1]}) == 8 and draws[1] == draws[2]


@pytest.mark.parametrize(("given", "portable"), [(None, "0"), (None, "1"), ("2", "1")])
def test_workers_get_one_thread_unless_the_user_chose(engine, monkeypatch, given, portable):
    monkeypatch.setenv("PLUGRL_ASYNC_PORTABLE", portable)

    class Threads(Counter):
        def counts(self):
            import cv2
            import threadpoolctl

            most = max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())
            return most, cv2.getNumThreads()

    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    if given:
        monkeypatch.setenv("OMP_NUM_THREADS", given)
    before = dict(os.environ)
    assert engine([Threads]).call("counts") == ((min(int(given or 1), os.cpu_count()), 1),)
    assert dict(os.environ) == before


def test_large_rows_use_no_dev_shm_and_impossible_ones_are_refused(engine):
    def blank(shape):
        return partial(Scripted, None, spaces.Box(0, 0, shape, np.uint8))

    before = set(os.listdir("/dev/shm"))
    envs = engine([blank((1 << 20,))] * 96, backend="thread")
    assert not any("plugrl" in name for name in set(os.listdir("/dev/shm")) - before)
    assert not envs.source.table.rows.obs[0].any()
    with pytest.raises(ConfigError, match=r"need [\d,]+ MB"):
        envs.source._launcher.arena.reserve([((1 << 50,), "u1")])


def test_a_descriptor_limit_of_256():
    body = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        print(len(AsyncVectorEnvWithSkipping([Counter] * 512).reset()[0]))
        try:
            AsyncVectorEnvWithSkipping([Counter] * 512, num_workers=128)
        except ValueError as error:
            print(error)
    """
    words = output_of(body)
    assert words[0] == "512" and "descriptors," in words


class Parent(Faulty):
    def __init__(self):
        super().__init__("hang with the GIL")
        self.child = subprocess.Popen(["sleep", "1000"])


def test_close_ends_hung_envs_and_their_children_with_large_infos_unread(engine):
    loud = partial(Scripted, lambda env, action: ([0, 0], 0, False, False, {"x": bytes(1 << 22)}))
    envs, noisy = engine([Parent] * 2, num_workers=2), engine([loud] * 4)
    tree = psutil.Process().children(recursive=True)
    envs.reset(), noisy.reset()
    envs.send([99, 0]), noisy.send(np.zeros((4, 2)))
    for each in (envs, noisy, envs):
        each.close()
    assert len(tree) >= 5 and until(lambda: not living(tree), 5)


@pytest.mark.parametrize(
    ("number", "portable"), [(signal.SIGINT, "0"), (signal.SIGKILL, "0"), (signal.SIGKILL, "1")]
)
def test_nothing_outlives_the_parent(number, portable, tmp_path):
    body = f"""
        import signal, subprocess
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        def make():
            subprocess.Popen(["sleep", "1000"])
            return Faulty("{"hang" if portable == "1" else "hang with the GIL"}")
        envs = AsyncVectorEnvWithSkipping([make] * 2, num_workers=2)
        envs.reset()
        envs.step_async([99, 0])
        print(flush=True)
        envs.step_wait()
    """
    (temp := tmp_path / "temp").mkdir()
    environment = {**os.environ, "PLUGRL_ASYNC_PORTABLE": portable, "TMPDIR": str(temp)}
    with script(body, start_new_session=True, env=environment) as process:
        process.stdout.readline()
        tree = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, number)
        assert process.communicate(timeout=30)[1].count("Traceback") == (number == signal.SIGINT)
    assert len(tree) == 4 + (portable == "0")  # with the template
    assert until(lambda: not living(tree), 5) and not list(temp.iterdir())


@pytest.mark.parametrize(("backend", "cycles"), [("process", 10), ("thread", 100)])
def test_descriptors_and_threads_are_flat_over_open_and_close(backend, cycles):
    def cycle():
        envs = AsyncVectorEnvWithSkipping([Counter] * 3, backend=backend, skip=0.5, num_workers=1)
        with envs:
            envs.reset()
            envs.step([0, 0, 0])
        return envs

    kept = [cycle()]
    before, threads = descriptors(), threading.active_count()
    kept += [cycle() for _ in range(cycles)]
    assert until(lambda: descriptors() <= before and threading.active_count() <= threads, 5)


def test_an_engine_that_is_dropped_closes():
    pid = AsyncVectorEnvWithSkipping([Counter]).call("pid")[0]
    descriptors()  # collects garbage
    assert not psutil.pid_exists(pid)


class SlowToClose(Counter):
    def __init__(self, path, wait):
        super().__init__()
        self.path, self.wait = path, wait

    def close(self):
        self.wait()
        self.path.touch()


def test_each_env_has_its_own_time_to_close(engine, tmp_path, logs):
    paths = [tmp_path / name for name in "abc"]
    engine(
        [partial(SlowToClose, p, partial(time.sleep, 1.6)) for p in paths], num_workers=1
    ).close()
    assert all(path.exists() for path in paths) and not logs


def test_envs_that_are_killed_before_they_have_closed_are_named(engine, tmp_path, gate, logs):
    fns = [partial(SlowToClose, tmp_path / "closed", wait) for wait in (int, gate.wait, int)]
    engine(fns, num_workers=1).close(timeout=1)
    assert "Envs 1 to 2 did not close" in "".join(logs) and (tmp_path / "closed").exists()


def test_close_drops_the_jobs_that_have_not_begun(engine, gate, tmp_path):
    class Marking(Counter):
        def step(self, action):
            (tmp_path / "stepped").touch()
            return super().step(action)

    envs = engine([partial(Counter, gate=gate), Marking], num_workers=1)
    envs.reset()
    envs.send([0, 0])
    gate.await_arrival()
    threading.Timer(0.3, gate.open).start()
    envs.close()
    assert not (tmp_path / "stepped").exists()


def test_workers_that_share_cores_are_forks_of_one_template(engine, one_core, logs):
    class Drawing(Faulty):
        def draw(self):
            import random

            return id(type), np.random.random(), random.random()

    options = {"on_error": "restart", "autoreset_mode": "SameStep", "num_workers": 5}
    envs = engine([partial(Drawing, "segfault", length=99)] * 5, **options)
    envs.reset()
    addresses, *draws = map(set, zip(*envs.call("draw")))
    assert len(addresses) == 1 and [len(each) for each in draws] == [5, 5]
    (template,) = psutil.Process().children()
    assert envs.step([0, 99, 0, 0, 0])[4]["restarted"].tolist() == [0, 1, 0, 0, 0]
    assert "SIGSEGV" in logs[0] and len(template.children()) == 5
    template.kill()  # which costs no episode, and a worker can still be replaced
    assert envs.step([0, 0, 99, 0, 0])[4]["restarted"].tolist() == [0, 0, 1, 0, 0]
    assert envs.step([0] * 5)[0][:, 1].tolist() == [3, 2, 1, 3, 3]


def test_forked_workers_end_with_a_parent_that_is_killed():
    body = """
        import plugrl_async.vector.engine
        plugrl_async.vector.engine.usable_cores = lambda: 1
        envs = AsyncVectorEnvWithSkipping([lambda: Faulty("hang with the GIL")] * 3, num_workers=3)
        envs.reset()
        envs.step_async([99, 0, 0])
        print(flush=True)
        envs.step_wait()
    """
    with script(body) as process:
        process.stdout.readline()
        tree = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    assert len(tree) == 4 and until(lambda: not living(tree), 5)


def test_an_env_has_as_long_to_close_as_to_reset(engine, tmp_path, gate, logs, monkeypatch):
    monkeypatch.setattr("plugrl_async.vector.parent.shutdown.CLOSE_GRACE", 0.2)
    fns = [partial(SlowToClose, tmp_path / "closed", gate.wait)]
    engine(fns, reset_timeout=0.3).close()
    assert "Env 0 did not close" in "".join(logs)
    envs = engine(fns)
    threading.Timer(0.6, gate.open).start()
    envs.close()
    assert (tmp_path / "closed").exists()
