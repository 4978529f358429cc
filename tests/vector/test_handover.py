"""Passing a straggler that shares a worker, and what must stay on the thread that built an env."""

import os
import signal
import sys
import threading
import time
from functools import partial

import numpy as np
import pytest

from tests.toys import Counter, Faulty, until
from tests.vector.test_contract import step_until_valid


def on_main():
    return threading.current_thread() is threading.main_thread()


class Threaded(Counter):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"on_main": on_main(), "threads": threading.active_count()}


@pytest.mark.parametrize(
    ("options", "render_mode", "passes"),
    [
        ({}, None, False),
        ({"skip": 0.5}, "rgb_array", False),
        ({"skip": 0.5, "handover": False}, None, False),
        ({"skip": 0.5, "handover": True}, "rgb_array", True),
    ],
)
def test_handover_is_off_where_it_is_unsafe(engine, gate, options, render_mode, passes):
    fns = [partial(Threaded, 9, g, render_mode=render_mode) for g in (gate, None)]
    envs = engine(fns, num_workers=1, **options)
    envs.reset()
    envs.send([0, 0])
    if not passes:
        assert not len(envs.recv(timeout=1))
        gate.open()
    assert envs.recv(env_ids=[1]).infos["on_main"].tolist() == [not passes]


def test_handover_under_stress(engine):
    delays = [0] * 100 + [0.0004, 0.001, 0.02]
    envs = engine([partial(Threaded, 10**6, delays=delays)] * 32, skip=0.5, num_workers=2)
    envs.reset()
    steps, on_first_thread, moves = np.zeros(32), np.ones(32, bool), 0
    for _ in range(1500):
        obs, *_, infos = envs.step(np.zeros(32, int))
        valid = infos["valid"]
        steps += valid
        assert (obs[:, 1] == steps).all()
        moves += (infos["on_main"] != on_first_thread)[valid].sum()
        on_first_thread[valid] = infos["on_main"][valid]
    assert envs.get_attr("t") == tuple(steps + ~valid)
    assert moves > 100


def test_evenly_slow_envs_are_not_handed_over(engine):
    envs = engine([partial(Threaded, 99, delays=[0.1])] * 4, skip=0.25, num_workers=1)
    envs.reset()
    for _ in range(3):
        infos = envs.step([0] * 4)[4]
        assert infos["on_main"][infos["valid"]].all()


def test_a_wave_of_slow_resets_does_not_pass_for_normal(engine, gate):
    gate.open()
    envs = engine(
        [partial(Counter, 99, gate), *[partial(Counter, 99)] * 3], skip=0.5, num_workers=1
    )
    envs.reset()
    for _ in range(2):
        envs.send([0] * 4)
        envs.recv(4)
    envs.source.table.rows.seconds[:] = 1000  # as after a last step and its reset, in each env
    time.sleep(0.15)  # until the usual step is due to be learned again
    gate.close()
    envs.send([0], [0])
    envs.send([0], [1])
    assert envs.recv(1, timeout=30).env_ids.tolist() == [1]
    gate.open()


def test_the_threads_of_a_worker_are_capped(engine, gate):
    gate.open()
    envs = engine([partial(Threaded, 99, gate)] * 80, skip=0.5, num_workers=1)
    envs.reset()
    envs.send([0] * 80)
    envs.recv(80)
    tasks = f"/proc/{envs.call('pid')[0]}/task"
    gate.close()
    envs.send([0] * 80)
    until(lambda: len(os.listdir(tasks)) > 64)
    assert not len(envs.recv(timeout=0.3))
    gate.open()
    assert envs.recv(80).infos["threads"].max() == 64 + 1  # and the one that watches the clock


@pytest.mark.parametrize("made_in", ["reset", "step"])
def test_a_context_that_is_made_late_stays_on_its_thread(engine, made_in):
    class Late(Threaded):
        def make_context(self, where):
            if where == made_in and self.render_mode is None:
                time.sleep(0.08)
                self.render_mode, self.made_on_main = "rgb_array", on_main()

        def reset(self, **kwargs):
            self.make_context("reset")
            return super().reset(**kwargs)

        def step(self, action):
            self.make_context("step")
            time.sleep(0.3 * action)
            return super().step(action)

    envs = engine([partial(Late, 99)] * 4, skip=0.25, num_workers=1)
    envs.reset()
    for actions in ([0, 0, 0, 0], [1, 0, 0, 0]):
        envs.send(actions)
        assert envs.recv(4).infos["on_main"].all()
    assert all(envs.get_attr("made_on_main"))


class Built(Faulty):
    """Notes where it is built and closed, and beside how many other factories."""

    def __init__(self, closed=None, **options):
        running = sys.__dict__.setdefault("running_factories", [])
        running.append(self)
        time.sleep(0.05)
        self.built = (on_main(), len(running))
        running.remove(self)
        super().__init__(length=99, **options)
        self.closed = closed

    def close(self):
        if self.closed is not None:
            time.sleep(0.05)
            with self.closed.open("a") as file:
                file.write(f"{on_main()}\n")


@pytest.mark.parametrize("handover", [None, True])
def test_a_new_worker_builds_its_envs_one_by_one_on_its_main_thread(engine, handover):
    options = {"on_error": "restart", "autoreset_mode": "SameStep", "handover": handover}
    envs = engine([Built] * 6, skip=0.5, num_workers=1, **options)
    envs.reset()
    os.kill(envs.call("pid")[0], signal.SIGKILL)
    envs.step([0] * 6)
    assert envs.get_attr("built") == ((True, 1),) * 6


def test_an_env_that_fails_beside_a_straggler_is_closed_and_rebuilt_on_the_main_thread(
    engine, gate, tmp_path
):
    fns = [partial(Built, gate=gate), partial(Built, tmp_path / "closed"), Built]
    envs = engine(fns, skip=0.7, num_workers=1, on_error="restart")
    envs.reset()
    for actions in ([0, 99, 0], [0, 0, 0], [0, 0, 0]):
        assert envs.step(actions)[4]["valid"].tolist() == [False, False, True]
    gate.open()
    assert step_until_valid(envs, 1)[4]["restarted"][1]
    assert envs.get_attr("built")[1] == (True, 1)
    assert (tmp_path / "closed").read_text().split() == ["True"]


@pytest.mark.parametrize("straggler", ["has finished", "finishes during close"])
def test_after_a_handover_every_env_is_closed_on_the_main_thread(
    engine, gate, tmp_path, logs, straggler
):
    fns = [partial(Built, tmp_path / "closed", gate=g) for g in (gate, None, None, None)]
    envs = engine(fns, skip=0.5, num_workers=1)
    envs.reset()
    assert not envs.step([0] * 4)[4]["valid"][0]
    if straggler == "has finished":
        gate.open()
        envs.call("pid")
    else:
        threading.Timer(0.2, gate.open).start()
    envs.close()
    assert (tmp_path / "closed").read_text().split() == ["True"] * 4 and not logs


def test_a_straggler_that_never_returns_does_not_keep_the_others_open(engine, gate, tmp_path, logs):
    fns = [partial(Built, tmp_path / "closed", gate=g) for g in (gate, None, None)]
    envs = engine(fns, skip=0.5, num_workers=1)
    envs.reset()
    envs.step([0] * 3)
    envs.close()
    assert len((tmp_path / "closed").read_text().split()) == 2
    assert "Env 0 did not close" in "".join(logs)
