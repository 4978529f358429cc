"""`skip="auto"` leaves stragglers behind, and waits for the rest."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

from plugrl_async import collect
from plugrl_async.cli.parse import parse
from plugrl_async.errors import ConfigError
from plugrl_async.vector.source import Tap
from tests.plain_server import PlainServer
from tests.toys import Counter

LONG = partial(Counter, 10**6)


@pytest.mark.parametrize("held", [1, 6])
def test_any_number_of_stragglers_is_left_and_loses_nothing(make, gate, held):
    envs = make([*[partial(LONG, gate=gate)] * held, *[LONG] * (8 - held)], skip="auto")
    envs.reset(seed=0)
    steps = np.zeros(8, int)
    while steps[held:].min() < 20:
        steps += envs.step(np.zeros(8, int))[4]["valid"]
    assert not steps[:held].any()
    gate.open()
    while not steps.all():
        _, rewards, *_, infos = envs.step(np.zeros(8, int))
        steps += infos["valid"]
        assert (rewards == steps * infos["valid"]).all()


@pytest.fixture
def clock(monkeypatch):
    class Clock(Tap):
        """Stands in for all time: what each step took, and so how long the caller waited."""

        now, seconds = 1.0, 0.0005

        def delivered(self, delivery):
            delivery.rows.seconds[:] = self.seconds
            self.now += np.max(self.seconds)

    clock = Clock()
    monkeypatch.setattr("plugrl_async.vector.auto_skip.monotonic", lambda: clock.now)
    return clock


def test_it_plans_to_leave_only_as_many_as_have_been_slow(engine, clock):
    def plan(calls):
        for _ in range(calls):
            envs.send(np.zeros(20, int))
            leave = envs.quorum(None, 20, 1, None).leave
            envs.recv(20)
        return leave

    envs = engine([LONG] * 20, skip="auto", backend="thread")
    envs.source.taps.insert(0, clock)
    envs.reset()
    assert plan(20) == 0
    clock.seconds = [0.05, *[0.0005] * 19]
    assert 0 < plan(20) <= 8
    clock.seconds = 0.0005
    assert plan(800) == 0


def test_a_wave_of_slow_resets_does_not_make_it_wait_for_the_next(engine, clock):
    envs = engine([LONG] * 4, skip="auto", backend="thread")
    envs.source.taps.insert(0, clock)
    envs.reset()
    for clock.seconds in (0.0005, 1000):
        envs.send([0] * 4)
        envs.recv(4)
    assert envs.quorum(None, 4, 1, None).patience < 100


def test_max_lag_still_holds(engine, gate):
    envs = engine([partial(LONG, gate=gate), LONG], skip="auto", max_lag=2)
    envs.reset()
    for _ in range(2):
        assert envs.step([0, 0])[4]["valid"].tolist() == [False, True]
    gate.open()
    assert envs.step([0, 0])[4]["valid"][0]


@pytest.mark.parametrize("pipeline", [1, 2])
def test_the_pipeline_goes_on_without_a_straggler(gate, pipeline):
    def meddle(server, link, exchange):
        if exchange == 30:
            assert not server.transitions.get(0)
            gate.open()

    fns = [partial(Counter, gate=gate), *[Counter] * 5]
    with PlainServer(10**9, meddle=meddle) as server:
        summary = collect(fns, server.url, skip="auto", pipeline=pipeline, num_steps=400)
    assert gate.path.exists() and summary["skipped_share"] > 0 and summary["reconnects"] == 0


def test_the_command_line_and_config_files(run):
    summary = run("classic-v1", "--num-envs", 4, "--skip", "auto", "--num-steps", 500)
    assert summary["env_steps"] >= 500
    for name, text in (("a.yaml", "skip: auto"), ("a.toml", 'skip = "auto"')):
        Path(name).write_text(text)
        assert parse(["classic-v1", "--config", name])[0].skip == "auto"


def test_other_words_are_refused(engine):
    with pytest.raises(ConfigError, match="or auto, not 'Auto'"):
        engine([Counter], skip="Auto")
