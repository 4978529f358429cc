"""Code written for `AsyncVectorEnv`: its interface, errors, values, and debugging."""

import asyncio
import multiprocessing
import os
import pickle
import signal
import subprocess
import threading
import traceback
from contextlib import closing
from decimal import Decimal
from fractions import Fraction
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import error as theirs
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import plugrl_async
from plugrl_async import collect, make_vec
from plugrl_async.errors import CallTimeout, ConfigError, EnvError, NotReady, WorkerDied
from tests.awkward import Jammed
from tests.toys import Counter, Faulty, Runs, Scripted, until
from tests.vector.test_contract import assert_same
from tests.vector.test_lifecycle import HEAD, output_of, script


@pytest.mark.keeps_descriptors  # of multiprocessing's heap
def test_every_public_name_of_async_vector_env_is_there(engine):
    with closing(AsyncVectorEnv([Counter], context="fork")) as original:
        names = [name for name in dir(original) if not name.startswith("_")]
    envs = engine([Counter] * 2)
    assert isinstance(envs, AsyncVectorEnv) and [x for x in names if not hasattr(envs, x)] == []
    assert (envs.reset(seed=3)[0] == envs.observations).all() and envs.np_random_seed == (3, 4)
    envs.parent_pipes[1].send(("_setattr", ("length", 9)))
    assert envs.parent_pipes[1].recv() == (None, True) and envs.get_attr("length") == (3, 9)
    processes = envs.processes
    assert [(x.pid, x.is_alive()) for x in processes] == [(x, True) for x in envs.call("pid")]
    envs.close()
    assert not any(process.is_alive() for process in processes)
    assert plugrl_async.wrappers.transitions


def test_a_call_in_two_halves(engine, gate):
    envs = engine([Runs] * 2)
    envs.reset()
    envs.call_async("run", lambda: gate.wait() or 5)
    with pytest.raises(multiprocessing.TimeoutError) as caught:
        envs.call_wait(0.01)
    assert isinstance(caught.value, CallTimeout)
    with pytest.raises(theirs.AlreadyPendingCallError) as caught:
        envs.step([0, 0])
    assert caught.value.name == "call"
    gate.open()
    assert envs.call_wait() == (5, 5) and envs.step([0, 0])[1].tolist() == [1, 1]


def test_misuse_raises_our_class_and_gymnasiums(engine):
    def refused(kind, call, *arguments):
        with pytest.raises(kind) as caught:
            call(*arguments)
        assert isinstance(pickle.loads(pickle.dumps(caught.value)), NotReady)

    envs = engine([Counter], backend="thread")
    refused(theirs.ResetNeeded, envs.step, [0])
    for wait in (envs.reset_wait, envs.step_wait, envs.call_wait):
        refused(theirs.NoAsyncCallError, wait)
    envs.reset()
    envs.step_async([0])
    refused(theirs.AlreadyPendingCallError, envs.step_async, [0])
    envs.close()
    refused(theirs.ClosedEnvironmentError, envs.reset)


@pytest.mark.parametrize("backend", ["process", "thread", "inline"])
def test_an_envs_exception_is_caught_by_its_type_and_is_the_cause(engine, backend):
    def jam(env, action):
        raise Jammed("knee", angle=3)

    envs = engine([partial(Scripted, jam)], backend=backend)
    with pytest.raises(AttributeError):
        envs.call("missing")
    envs.reset()
    with pytest.raises(Jammed, match=r"(?s)Env 0 raised in step.*knee is stuck") as caught:
        envs.step(np.zeros((1, 2)))
    error = caught.value
    assert isinstance(error, EnvError) and (error.angle, error.env_ids) == (3, (0,))
    assert type(error.__cause__) is Jammed
    with pytest.raises(FileNotFoundError):
        engine([partial(open, "absent")], backend=backend)


def test_a_dead_worker_is_an_end_of_file(engine):
    envs = engine([partial(Faulty, "kill")])
    envs.reset()
    with pytest.raises(EOFError) as caught:
        envs.step([99])
    assert isinstance(caught.value, WorkerDied)


@pytest.mark.parametrize(
    "arguments",
    [
        {"g": 3.0, "max_episode_steps": 2},
        {"wrappers": [gym.wrappers.ClipAction], "vector_kwargs": {"autoreset_mode": "SameStep"}},
    ],
)
def test_make_vec_takes_gymnasiums_arguments(stack, arguments):
    expected = gym.make_vec("Pendulum-v1", 2, "sync", **arguments)
    envs = stack.enter_context(make_vec("Pendulum-v1", 2, "sync", **arguments))
    again = stack.enter_context(make_vec(envs.spec, backend="thread"))
    assert envs.spec.kwargs.keys() == expected.spec.kwargs.keys()
    first, actions = expected.reset(seed=1), np.ones((2, 1), np.float32)
    results = [expected.step(actions) for _ in range(4)]
    for ours in (envs, again):
        assert_same(ours.reset(seed=1), first)
        for result in results:
            assert_same(ours.step(actions), result)


def test_make_vec_can_use_an_ids_batched_env(stack):
    expected = gym.make_vec("CartPole-v1", 3, "vector_entry_point")
    envs = stack.enter_context(make_vec("CartPole-v1", 3, "vector_entry_point"))
    assert (envs.reset(seed=1)[0] == expected.reset(seed=1)[0]).all()
    with pytest.raises(ConfigError, match="vectorization_mode"):
        make_vec("CartPole-v1", 3, "parallel")


class Array:
    """Of a library that NumPy knows only through `__array__`."""

    def __array__(self, dtype=None, copy=None):
        return np.array([1, 2], dtype)


@pytest.mark.filterwarnings("ignore")
def test_values_give_what_sync_vector_env_gives(engine):
    observations = [[1, 2], (1, 2), range(2), Array(), torch.tensor([1, 2]), [True, False]]
    observations += [np.array([1, 2], ">i2"), np.ma.array([1, 2])]
    rewards = [True, 2, "2.5", None, Decimal("1.5"), Fraction(1, 4), np.float16(2), np.array(2)]
    rewards += [torch.tensor(1.5), 10**30]
    flags = [0, None, "", [], np.array([False]), torch.tensor(False), np.bool_(True), 0.5]
    results = [(obs, 0, False, False, {}) for obs in observations]
    results += [([0, 0], reward, False, False, {}) for reward in rewards]
    results += [([0, 0], 0, flag, False, {}) for flag in flags]
    results += [([0, 0], 0, False, flag, {}) for flag in flags]
    compared = 0
    for result in results:
        env = Counter()
        env.observation_space, env.step = Scripted.observation_space, lambda _, x=result: x
        env.reset = lambda **_: ([0, 0], {})
        sync, envs = SyncVectorEnv([lambda x=env: x]), engine([lambda x=env: x], backend="inline")
        sync.reset(), envs.reset()
        try:
            expected = sync.step([0])
        except (ValueError, TypeError):
            continue
        np.testing.assert_equal(envs.step([0])[:4], expected[:4], err_msg=repr(result))
        compared += 1
        envs.close()
    assert compared >= len(results) - 4


@pytest.mark.parametrize(
    "actions",
    [
        [[0.5, 1], [2, 3]],
        iter([[0.5, 1], [2, 3]]),
        torch.tensor([[0.5, 1], [2, 3]], requires_grad=True),
        torch.tensor([[0.5, 1], [2, 3]], dtype=torch.bfloat16),
        [torch.tensor([0.5, 1]), np.array([2, 3])],
        np.array([[[0.5, 1]], [[2, 3]]]),
    ],
)
def test_actions_of_any_library(engine, actions):
    echo = partial(Scripted, lambda _, action: (action, 0, 0, 0, {}), spaces.Box(-9, 9, (2,)))
    envs = engine([echo] * 2, backend="inline")
    envs.reset()
    assert envs.step(actions)[0].tolist() == [[0.5, 1], [2, 3]]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_inline_backend_runs_envs_in_the_calling_thread(engine, mode):
    fns = [partial(Counter, 2), Runs]
    envs = engine(fns, backend="inline", autoreset_mode=mode)
    sync = SyncVectorEnv(fns, autoreset_mode=mode)
    assert_same(envs.reset(seed=0), sync.reset(seed=0))
    for t in range(5):
        assert_same(envs.step([t, t]), sync.step([t, t]))
    assert engine([Runs], backend="inline").call("run", threading.get_ident) == (
        threading.get_ident(),
    )


def test_a_post_mortem_opens_in_the_env(engine):
    envs = engine([Faulty], backend="inline")
    envs.reset()
    with pytest.raises(ZeroDivisionError) as caught:
        envs.step([99])
    assert traceback.extract_tb(caught.tb)[-1].name == "commit"


def test_a_breakpoint_opens_inline_and_says_so_in_a_worker(engine, monkeypatch):
    def stop(env, action):
        breakpoint()

    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    envs = engine([partial(Scripted, stop)])
    envs.reset()
    with pytest.raises(EnvError, match="backend='inline'"):
        envs.step(np.zeros((1, 2)))
    body = """
        def stop(env, action):
            breakpoint()
            return [0, 0], 0, False, False, {}
        envs = AsyncVectorEnvWithSkipping([lambda: Scripted(stop)], backend="inline")
        envs.reset()
        print(envs.step([[7, 8]])[4]["valid"])
    """
    said = script(body, stdin=subprocess.PIPE).communicate("p action.tolist()\nc\n", 100)[0]
    assert "[7.0, 8.0]" in said and said.endswith("[ True]\n")


def test_a_notebook_cells_traceback_shows_its_source():
    body = f"""
        from IPython.core.interactiveshell import InteractiveShell
        os.environ["IPYTHONDIR"] = os.getcwd()
        shell = InteractiveShell.instance()
        shell.run_cell({HEAD!r} + "make = lambda: Counter(1 / 0)  # marked")
        shell.run_cell("try: AsyncVectorEnvWithSkipping([make])\\nexcept Exception as e: print(e)")
    """
    assert "marked" in output_of(body)


def test_collect_works_inside_a_running_loop_and_ctrl_c_ends_it(policy_server, engine, stack):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    stack.callback(signal.signal, signal.SIGINT, before)
    url, envs = policy_server(), engine([Counter] * 2, autoreset_mode="SameStep")

    def interrupt():
        ticket = envs.source.ticket
        until(lambda: envs.source.ticket > ticket + 5)
        os.kill(os.getpid(), signal.SIGINT)

    async def cell():
        assert collect(envs, url, num_steps=20)["env_steps"] >= 20
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            collect(envs, url)
        return collect(envs, url, num_steps=20)["env_steps"]

    with closing(asyncio.new_event_loop()) as loop:
        assert loop.run_until_complete(cell()) >= 20
