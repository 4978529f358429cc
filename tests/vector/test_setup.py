"""What a program sets up before it makes envs reaches its workers."""

import logging
import multiprocessing
import os
import subprocess
import sys
import threading
import warnings
from functools import partial
from multiprocessing.managers import SyncManager
from pathlib import Path

import numpy as np
import pytest

from plugrl_async._base import network
from plugrl_async.errors import ConfigError, EnvError
from tests import toys
from tests.conftest import needs_gl
from tests.toys import Counter, Runs
from tests.vector.test_lifecycle import HEAD, output_of, script

FORK = multiprocessing.get_context("fork")  # any other leaves a resource tracker behind


@pytest.fixture(params=["forks", "fresh interpreters"])
def either_start(request, monkeypatch):
    monkeypatch.setenv("PLUGRL_ASYNC_PORTABLE", str(int(request.param != "forks")))


@pytest.fixture
def fresh_start(monkeypatch):
    monkeypatch.setenv("PLUGRL_ASYNC_PORTABLE", "1")


def test_log_records_reach_the_programs_handlers_once(either_start, engine, stack, caplog):
    def talk():
        log = logging.getLogger("sim.physics")
        log.debug("too quiet")
        log.info("%d%% done", 5, extra={"cell": (1, 2), "lock": threading.Lock()})
        logging.getLogger("muted").error("muted")
        try:
            raise KeyError("joint")
        except KeyError:
            log.exception("lost")

    file = logging.FileHandler("sim.log")
    stack.callback(file.close)
    logging.getLogger("sim").addHandler(file)
    stack.callback(logging.getLogger("sim").removeHandler, file)
    caplog.set_level(logging.CRITICAL, "muted")
    caplog.set_level(logging.INFO, "sim")
    envs = engine([partial(Runs, talk, at_close=lambda: logging.getLogger("sim").info("bye"))])
    pid = envs.call("pid")[0]
    envs.call("run", talk)
    envs.close()
    assert caplog.messages == ["5% done", "lost"] * 2 + ["bye"]
    assert (caplog.records[0].cell, caplog.records[0].process) == ((1, 2), pid)
    text = Path("sim.log").read_text()
    assert text.count("5% done") == text.count("KeyError: 'joint'") == 2


def test_a_library_that_sets_its_logging_up_as_it_is_imported(either_start):
    Path("library.py").write_text(
        "import logging\nfrom tests.toys import Counter\n"
        "logging.basicConfig(filename='unwanted.log')\n"
        "log = logging.getLogger('library')\nlog.setLevel('ERROR')\n"
        "log.addHandler(logging.FileHandler('library.log'))\n"
        "class Env(Counter):\n    def talk(self):\n        log.info('heard')\n"
    )
    body = """
        import logging
        logging.basicConfig(filename="program.log", format="%(message)s")
        import library
        library.log.setLevel("INFO")
        with AsyncVectorEnvWithSkipping([library.Env]) as envs:
            envs.call("talk")
    """
    output_of(body)
    assert {path.name: path.read_text() for path in Path().glob("*.log")} == {
        "program.log": "heard\n",
        "library.log": "heard\n",
    }


def test_loguru_lines_reach_the_programs_sinks(either_start, engine, logs):
    def talk():
        from loguru import logger

        logger.bind(cell=3).warning("{braces} stay")

    envs = engine([partial(Runs, lambda: __import__("loguru"))])
    envs.call("run", talk)
    lines = [(x.record["extra"], x.record["function"], x) for x in logs if "stay" in x]
    assert lines == [({"cell": 3}, "talk", "{braces} stay\n")]


def test_warning_filters_hold_but_not_for_imports_that_the_program_has_made(
    either_start, engine, monkeypatch
):
    Path("dated.py").write_text(
        "import warnings\nclass Drift(UserWarning): pass\nwarnings.warn('old', Drift)\n"
    )
    monkeypatch.syspath_prepend(".")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import dated

        warnings.filterwarnings("error", category=dated.Drift)
        envs = engine([partial(Runs, lambda: __import__("dated"))])
    envs.call("run", lambda: warnings.warn("another kind", stacklevel=1))
    with pytest.raises(dated.Drift, match="far"):
        envs.call("run", lambda: warnings.warn("far", dated.Drift, stacklevel=1))


def test_interpreter_flags_and_settings(either_start):
    body = """
import decimal, sys
np.seterr(divide="raise"); np.set_printoptions(precision=2); sys.setrecursionlimit(4321)
decimal.getcontext().prec = 7; os.putenv("FROM_C", "yes")
def look():
    return [
        __debug__, sys.flags.utf8_mode, np.geterr()["divide"], np.get_printoptions()["precision"],
        sys.getrecursionlimit(), decimal.getcontext().prec, os.environ["FROM_C"],
    ]
print(*AsyncVectorEnvWithSkipping([Runs]).call("run", look)[0])
"""
    said = subprocess.check_output([sys.executable, "-O", "-X", "utf8", "-c", HEAD + body])
    assert said.split() == b"False 1 raise 2 4321 7 yes".split()


@pytest.mark.keeps_descriptors  # of the fork server
@pytest.mark.parametrize("context", [None, "forkserver"])
def test_a_restarted_worker_has_the_first_folder_and_variables(engine, monkeypatch, context):
    first = os.getcwd()
    monkeypatch.setenv("LEVEL", "first")
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "3")
    envs = engine([Runs], on_error="restart", context=context)
    envs.reset()
    monkeypatch.setenv("LEVEL", "second")
    monkeypatch.chdir("/")
    os.kill(envs.call("pid")[0], 9)
    assert envs.step([0])[4]["restarted"].all()
    look = lambda: (os.getcwd(), os.environ["LEVEL"], os.getenv("OMPI_COMM_WORLD_RANK"))  # noqa: E731
    assert envs.call("run", look) == ((first, "first", None),)
    assert subprocess.check_output(["printenv", "OMPI_COMM_WORLD_RANK"]) == b"3\n"


def test_the_registry_as_it_stands_survives_a_second_import(either_start):
    Path("games.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('Game-v0', 'tests.toys:Counter', kwargs={'length': 1})\n"
    )
    body = """
        import games
        gym.spec("Game-v0").kwargs["length"] = 8
        gym.register("CartPole-v1", "tests.toys:Counter", kwargs={"length": 9})
        del gym.registry["Pendulum-v1"]
        fns = [lambda: gym.make("games:Game-v0"), lambda: gym.make("CartPole-v1")]
        fns.append(lambda: Counter("Pendulum-v1" in gym.registry))
        print(*AsyncVectorEnvWithSkipping(fns, num_workers=1).get_attr("length"))
    """
    assert output_of(body) == ["8", "9", "False"]


@pytest.mark.parametrize("password", [None, b"its own"])
def test_a_managers_proxies_work(either_start, engine, stack, password):
    manager = stack.enter_context(SyncManager(authkey=password, ctx=FORK))
    seen = manager.list()
    envs = engine([partial(Runs, partial(lambda seen, k: seen.append(k), seen, k)) for k in (1, 2)])
    envs.close()
    assert sorted(seen) == [1, 2]


def test_a_seeded_program_builds_the_same_envs_again(engine):
    def layouts(workers):
        np.random.seed(5)
        envs = engine([lambda: Counter(np.random.random())] * 2, num_workers=workers)
        return envs.get_attr("length")

    assert len({*(first := layouts(1))}) == 2 and layouts(2) == first


@pytest.mark.parametrize("make", [FORK.Lock, FORK.Pipe])
def test_what_only_a_fork_can_carry_says_so(fresh_start, engine, make):
    held = make()
    with pytest.raises(ConfigError, match='context="fork"'):
        engine([lambda: held and Counter()])


def test_a_patch_needs_a_fork_and_the_error_says_so(fresh_start, engine, monkeypatch):
    monkeypatch.setattr(toys, "LENGTH", 6, raising=False)
    with pytest.raises(EnvError, match=r'(?s)LENGTH.*context="fork"'):
        engine([lambda: Counter(toys.LENGTH)])


def test_a_fork_works_after_thread_pools_and_keeps_queues_and_proxies_apart():
    body = """
        import multiprocessing, cv2, torch
        def work():
            cv2.resize(np.zeros((480, 640, 3), np.uint8), (1000, 800))
            return float((torch.ones(300, 300) @ torch.ones(300, 300)).exp().log().numel())
        torch.set_num_threads(2); cv2.setNumThreads(2); os.environ["OMP_NUM_THREADS"] = "2"
        work()
        queue, manager = multiprocessing.Queue(), multiprocessing.Manager()
        table = manager.dict()
        queue.put(0); table["parent"] = queue.get()
        def talk():
            for k in range(200):
                table[os.getpid()] = k
                assert table[os.getpid()] == k
        fns = [lambda: Runs(lambda: (work(), talk()), at_close=lambda: queue.put("closed"))] * 2
        options = dict(context="fork", num_workers=2, start_timeout=60)
        AsyncVectorEnvWithSkipping(fns, **options).close()
        print(queue.get(timeout=30), queue.get(timeout=30), len(table), cv2.getNumThreads())
    """
    assert output_of(body) == ["closed", "closed", "3", "2"]


def test_one_env_object_for_two_rows_of_a_worker_is_refused():
    body = """
        env = Counter()
        try:
            env.steps = (k for k in range(9))  # with which it cannot be copied
            fns = [lambda: gym.Wrapper(env)] * 2
            AsyncVectorEnvWithSkipping(fns, context="fork", num_workers=1)
        except ValueError as error:
            print("same object as env 0" in str(error))
    """
    assert output_of(body) == ["True"]


CARRIED = """
    import enum, multiprocessing, sys
    from gymnasium.envs.classic_control import cartpole
    from tests import toys
    class Mode(enum.Enum):
        HARD = 1
    class Mine(Counter):
        mode = None
        def look(self):
            return toys.LENGTH, helper(), cartpole.CartPoleEnv.step(self, 0), self.mode is Mode.HARD
        def own_class(self):
            return Mode.HARD
    def helper():
        return SCALE
    def main():
        global SCALE
        toys.LENGTH, SCALE = 6, 7
        cartpole.CartPoleEnv.step = lambda env, action: "patched"
        for kind in (AsyncVectorEnvWithSkipping, gym.vector.AsyncVectorEnv):
            envs = kind([Mine] * 5)
            envs.set_attr("mode", Mode.HARD)
            print({*envs.call("look")}, envs.call("own_class")[4] is Mode.HARD)
            envs.close()
    main()
"""


def test_patches_globals_and_the_main_script_arrive_as_in_gymnasium():
    assert " ".join(output_of(CARRIED)) == " ".join(["{(6, 7, 'patched', True)} True"] * 2)


def test_a_restarted_worker_has_the_patch_that_the_first_had(engine, monkeypatch):
    monkeypatch.setattr(toys, "LENGTH", 6, raising=False)
    envs = engine([lambda: Counter(toys.LENGTH)], on_error="restart")
    envs.reset()
    monkeypatch.setattr(toys, "LENGTH", 7)
    os.kill(envs.call("pid")[0], 9)
    assert envs.step([0])[4]["restarted"].all() and envs.get_attr("length") == (6,)


def test_where_workers_are_no_forks_a_guarded_script_is_run_again_as_in_gymnasium(fresh_start):
    body = """
        from tests import toys
        toys.LENGTH = 6
        if __name__ == "__main__":
            with AsyncVectorEnvWithSkipping([lambda: Counter(toys.LENGTH)]) as envs:
                print(*envs.get_attr("length"))
    """
    assert output_of(body) == ["6"]


def test_a_start_method_that_needs_a_guard_says_so():
    errors = script("AsyncVectorEnvWithSkipping([Counter], context='spawn')").communicate()[1]
    assert 'put its work under `if __name__ == "__main__":`' in errors


@needs_gl
def test_after_the_program_has_rendered_only_envs_that_render_are_not_forks():
    body = """
        from plugrl_async._base.rendering import render_headless
        from tests import toys
        render_headless()
        def make():
            return gym.make("Hopper-v5", render_mode="rgb_array", width=32, height=32)
        with make() as env:
            env.reset(seed=0)
            frame = env.render()
        with AsyncVectorEnvWithSkipping([make] * 3, reset_timeout=60) as envs:
            envs.reset(seed=0)
            print((envs.render()[0] == frame).all())
        toys.LENGTH = 6
        with AsyncVectorEnvWithSkipping([lambda: Counter(toys.LENGTH)]) as envs:
            print(*envs.get_attr("length"))
    """
    assert output_of(body) == ["True", "6"]


def test_a_build_that_enters_a_library_which_a_fork_breaks_starts_afresh():
    Path("tensorflow.py").write_text(
        "import os\nSTARTED_IN = os.getpid()\n"
        "def compute():\n    while os.getpid() != STARTED_IN: pass\n    return 4\n"
    )
    body = """
        import tensorflow
        with AsyncVectorEnvWithSkipping([lambda: Counter(tensorflow.compute())]) as envs:
            print(*envs.get_attr("length"))
    """
    assert output_of(body) == ["4"]


def test_workers_do_not_keep_our_ports_open(engine):
    with network.listen("127.0.0.1", 0) as listener:
        port = listener.getsockname()[1]
        engine([Counter])
    network.listen("127.0.0.1", port).close()
