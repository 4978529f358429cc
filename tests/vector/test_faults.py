"""Envs that raise, crash, hang and leak."""

import asyncio
import os
import signal
import time
from functools import partial

import numpy as np
import psutil
import pytest
from gymnasium import spaces

from plugrl_async.errors import EnvError, EnvHung, WorkerDied
from tests.conftest import descriptors
from tests.toys import Counter, Faulty, Sampled, until
from tests.vector.test_contract import step_until_valid


@pytest.mark.parametrize(
    ("fault", "error", "says"),
    [
        ("exit", EnvError, "SystemExit"),
        ("kill", WorkerDied, r"SIGKILL while env 1 was in step\(\)"),
        ("segfault", WorkerDied, "(?s)SIGSEGV.*in commit"),
        ("hang", EnvHung, "(?s)Env 1 .*step_timeout.*in commit"),
        ("hang with the GIL", EnvHung, "(?s)Env 1 .*in commit"),
    ],
)
def test_a_mask_never_hides_a_fault(engine, fault, error, says):
    envs = engine([partial(Faulty, fault)] * 2, skip=0.5, step_timeout=1, num_workers=2)
    envs.reset()
    with pytest.raises(error, match=says) as caught:
        while True:
            assert not envs.step([0, 99])[4]["valid"][1]
    assert caught.value.env_ids == (1,)


def test_a_thread_that_hangs_is_reported(engine, gate):
    envs = engine(
        [partial(Counter, gate=gate)], backend="thread", step_timeout=0.2, on_error="restart"
    )
    envs.reset()
    with pytest.raises(EnvHung, match=r"gate\.wait"):
        envs.step([0])


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize("fault", ["raise", "segfault", "hang"])
def test_each_lost_episode_ends_in_one_marker(engine, logs, mode, fault):
    fns = [partial(Faulty, fault, length=50)] * 4
    envs = engine(fns, on_error="restart", autoreset_mode=mode, num_workers=2, step_timeout=1)
    envs.reset(seed=0)
    before = envs.step([1, 1, 1, 1])[0]
    obs, rewards, terminated, truncated, infos = envs.step([99, 2, 2, 2])
    lost = np.array([True, fault != "raise", False, False])
    assert (infos["restarted"] == lost).all() and (truncated == lost).all() and infos["valid"].all()
    assert not terminated.any() and (rewards == 2 * ~lost).all() and "in commit" in "".join(logs)
    last = np.stack(infos["final_obs"][lost]) if mode == "SameStep" else obs[lost]
    assert (last == before[lost]).all()
    if mode == "Disabled":
        envs.reset(options={"reset_mask": lost})
    obs, *_, infos = envs.step([3, 3, 3, 3])
    assert (obs[:, 1] == np.where(lost, mode != "NextStep", 3)).all() and not infos[
        "restarted"
    ].any()
    assert (infos["reset_only"] == lost & (mode == "NextStep")).all()


def test_a_finished_result_outlives_its_worker_and_an_ended_episode_needs_no_marker(engine):
    envs = engine([partial(Counter, 1), partial(Counter, 9)], on_error="restart", num_workers=1)
    envs.reset(seed=0)
    envs.send([5, 6])
    os.kill(envs.call("pid")[0], signal.SIGKILL)
    assert sorted(envs.recv(2).observations[:, 2]) == [5, 6]
    infos = envs.step([0, 0])[4]
    assert (infos["reset_only"].tolist(), infos["restarted"].tolist()) == (
        [True, False],
        [False, True],
    )


@pytest.mark.parametrize("fault", ["raise", "kill"])
def test_a_last_step_survives_a_fault_in_the_reset_after_it(engine, tmp_path, fault):
    fns = [partial(Faulty, fault, tmp_path / "trap", length=1)]
    envs = engine(fns, on_error="restart", autoreset_mode="SameStep")
    envs.reset(seed=0)
    (tmp_path / "trap").touch()
    obs, rewards, terminated, _, infos = envs.step([7])
    assert (rewards[0], terminated[0], infos["restarted"][0], obs[0, 1]) == (1, True, False, 0)
    assert infos["final_obs"][0][2] == 7 and not (tmp_path / "trap").exists()


def test_a_half_written_row_is_never_valid(engine):
    class DiesMidWrite(Counter):
        def set_observation_buffer(self, buffer):
            self.buffer = buffer

        def step(self, action):
            self.buffer[:2] = -5
            os.kill(os.getpid(), signal.SIGKILL)

    envs = engine([DiesMidWrite], on_error="restart")
    first = envs.reset(seed=0)[0]
    assert (envs.step([0])[0] == first).all()


def test_others_keep_stepping_while_a_worker_is_replaced(engine, gate):
    gate.open()
    fns = [lambda: gate.wait() or Faulty("kill", length=99), partial(Counter, 99)]
    envs = engine(fns, on_error="restart", skip=0.5, num_workers=2)
    envs.reset()
    gate.close()
    assert [envs.step([99, 0])[4]["valid"].tolist() for _ in range(20)] == [[False, True]] * 20
    gate.open()
    assert step_until_valid(envs, 0)[4]["restarted"][0]


def test_a_stopped_worker_is_replaced(engine):
    envs = engine([Counter], on_error="restart", step_timeout=0.5)
    envs.reset()
    os.kill(envs.call("pid")[0], signal.SIGSTOP)
    assert envs.step([0])[4]["restarted"][0]


def test_rebuilt_envs_get_fresh_reproducible_seeds(engine):
    def draws():
        envs = engine([Faulty] * 2, on_error="restart", autoreset_mode="SameStep", backend="thread")
        return [
            *envs.reset(seed=0)[0][:, 3],
            *(x for _ in range(3) for x in envs.step([99, 99])[0][:, 3]),
        ]

    assert draws() == draws() and len(set(draws())) == 8


@pytest.mark.parametrize("fault", ["raise", "kill"])
def test_retries_are_bounded(engine, fault):
    envs = engine(
        [partial(Faulty, fault)], on_error="restart", max_restarts=2, autoreset_mode="SameStep"
    )
    envs.reset()
    assert all(envs.step([99])[4]["restarted"][0] for _ in range(2))
    with pytest.raises(EnvError, match="failed 3 times in a row"):
        envs.step([99])


@pytest.mark.parametrize(("fault", "restarts"), [("raise", 100), ("kill", 12)])
def test_descriptors_are_flat_over_restarts(engine, fault, restarts):
    envs = engine([partial(Faulty, fault, length=1)], on_error="restart", autoreset_mode="SameStep")
    envs.reset()
    envs.step([0])
    before = descriptors()
    for _ in range(restarts):
        assert envs.step([99])[4]["restarted"][0] and envs.step([0])[2][0]
    assert descriptors() <= before


@pytest.mark.parametrize("backend", ["thread", "inline"])
def test_a_fault_that_is_never_read_keeps_nothing_open(engine, backend):
    before = descriptors()
    envs = engine([Faulty], backend=backend)
    envs.reset()
    envs.send(np.array([99]), np.array([0]))
    until(lambda: envs.source._workers.handles[0].push() or envs.source.table.rows.replies[0])
    envs.close()
    assert until(lambda: descriptors() <= before)


class Leaky(Counter):
    leaked = []

    def reset(self, **kwargs):
        self.leaked.append(b"\1" * 4_000_000)
        return super().reset(**kwargs)

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"pid": os.getpid()}


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("limit", [{"recycle_episodes": 5}, {"recycle_memory_mb": 150}])
def test_recycling_loses_no_episode(engine, mode, limit):
    lengths = np.array([3, 7, 11])
    fns = [partial(Leaky, n, delays=[0.001]) for n in lengths]
    envs = engine(fns, autoreset_mode=mode, num_workers=1, skip=0.4, **limit)
    envs.reset(seed=0)
    pids, steps = set(), np.zeros(3)
    while len(pids) < 3:
        _, rewards, terminated, truncated, infos = envs.step([0, 0, 0])
        real = infos["valid"] & ~infos["reset_only"]
        steps += real
        assert (rewards == steps * real).all() and (terminated == (steps == lengths)).all()
        assert not truncated.any()
        steps[terminated] = 0
        pids |= set(infos["pid"][infos["_pid"]]) if "pid" in infos else set()
    assert until(
        lambda: not len(envs.recv(timeout=0.01)) and not os.path.exists(f"/proc/{min(pids)}")
    )


def test_a_limit_that_every_worker_exceeds_starts_one_successor_which_may_die(engine, logs):
    envs = engine([partial(Counter, 2)], recycle_memory_mb=1, on_error="restart")
    envs.reset()
    first = envs.call("pid")[0]
    assert not len(envs.recv(1, timeout=1.5))
    (successor,) = (x for x in psutil.Process(first).parent().children() if x.pid != first)
    successor.kill()
    until(lambda: not len(envs.recv(timeout=0.01)) and "Restarting" in "".join(logs))
    assert [envs.step([0])[0][0, 1] for _ in range(4)] == [1, 2, 0, 1]
    assert envs.call("pid")[0] not in (first, successor.pid)


class Unreadable(Exception):
    """It can be pickled, but not unpickled."""

    def __init__(self, first, second):
        super().__init__(first)


class Garbled(Counter):
    def step(self, action):
        *result, info = super().step(action)
        return *result, {"why": Unreadable(1, 2)} if action == 99 else info

    def garble(self):
        return Unreadable(1, 2)


@pytest.mark.parametrize("length", [1, 9], ids=["final info", "info"])
def test_an_info_that_cannot_be_unpickled_is_that_envs_fault(engine, length):
    make = partial(engine, [partial(Garbled, length)] * 2, autoreset_mode="SameStep")
    envs = make(num_workers=1)
    for actions, culprit in (([0, 99], 1), ([99, 99], 0)):
        envs.reset()
        assert envs.step([1, 2])[1].tolist() == [1, 1]
        envs.reset()
        for call in (partial(envs.step, actions), envs.step_wait):
            with pytest.raises(EnvError, match=rf"(?s)Env {culprit} .*unpickle.*second") as caught:
                call()
            assert caught.value.env_ids == (culprit,)
    assert envs.reset()[1]["valid"].all()

    envs = make(on_error="restart")
    first = envs.reset()[0]
    _, rewards, terminated, _, infos = envs.step([0, 99])
    assert infos["valid"].all() and infos["restarted"].tolist() == [False, True]
    assert (rewards[1], terminated[1]) == (0, False) and (infos["final_obs"][1] == first[1]).all()
    assert envs.step([0, 0])[1][1] == 1


def test_what_cannot_be_unpickled_in_a_call_fails_only_that_call(engine):
    envs = engine([Garbled] * 2)
    envs.reset()
    with pytest.raises(EnvError, match=r"(?s)Env 0 failed on 'garble'.*second"):
        envs.call("garble")
    with pytest.raises(EnvError, match=r"(?s)Env 0 failed on 'length'.*second"):
        envs.set_attr("length", Unreadable(1, 2))
    assert envs.step([1, 2])[1].tolist() == [1, 1]


@pytest.mark.parametrize("fault", ["raise", "kill"])
@pytest.mark.parametrize("space", ["observation_space", "action_space"])
def test_a_rebuilt_env_must_have_the_same_spaces(engine, tmp_path, fault, space):
    def build():
        env = Faulty(fault)
        if (tmp_path / "built").exists():
            setattr(env, space, spaces.Box(0, 1, (4,), np.float64))
        (tmp_path / "built").touch()
        return env

    envs = engine([Counter, build], on_error="restart", max_restarts=1, num_workers=2)
    envs.reset()
    with pytest.raises(EnvError, match=rf"(?s)Env 1 .*{space.replace('_', ' ')} Box\(0.0, 1.0"):
        envs.step([0, 99])


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_a_restart_never_sleeps_in_the_event_loop(engine, monkeypatch, number):
    envs = engine([Counter], on_error="restart", step_timeout=0.3)
    envs.reset()
    os.kill(envs.call("pid")[0], number)
    envs.send([0])
    with monkeypatch.context() as patch:
        patch.setattr(time, "sleep", lambda seconds: pytest.fail(f"it slept for {seconds} s"))
        assert asyncio.run(envs.recv_async()).infos["restarted"].all()


def test_an_action_that_a_worker_cannot_unpickle_is_that_envs_fault(engine):
    envs = engine([partial(Sampled, spaces.Text(3))] * 2, on_error="restart", num_workers=1)
    envs.reset()
    infos = envs.step(["a", Unreadable(1, 2)])[4]
    assert infos["restarted"].tolist() == [False, True] and infos["action"][0] == ["a"]
