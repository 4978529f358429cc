"""`plugrl-async bench`, and how long its rounds last."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from plugrl_async.bench import trials
from plugrl_async.bench.command import _table
from plugrl_async.bench.plan import Search
from plugrl_async.cli.parse import parse
from tests.awkward import InGlobal
from tests.conftest import summary_of
from tests.toys import Counter


def test_the_command(spawn):
    limits = "--seconds", 0.1, "--max-seconds", 0.3
    process = spawn("bench", "classic-v1", "--num-envs", 4, *limits, "--json", "--plot", "b.png")
    results = summary_of(process)
    assert list(results["skip"]) == ["0.0", "auto", "0.25", "0.5", "1.0"]
    for name in ("skip", "pipeline"):
        for value, (low, high) in results["spread"][name].items():
            assert 0 < low <= results[name][value] <= high
    assert 0 < results["step_ms"]["median"] <= results["step_ms"]["max"] and results["reset_ms"]
    assert parse(["classic-v1", *results["recommended"].split()])[0].num_envs == 4
    assert Path("b.png").read_bytes().startswith(b"\x89PNG")
    table = _table(results | {"cut_short": ["skip auto"]})
    assert "--skip 0.25" in table and " to " in table and "skip auto. Raise --max-seconds" in table


@pytest.mark.parametrize(("rate_on_all_cores", "chosen"), [(98, 2), (90, 1)])
def test_among_equal_worker_counts_it_recommends_one_per_core(rate_on_all_cores, chosen):
    plan = Search(parse(["classic-v1", "--num-envs", "4"])[0], 1, 1, 0)
    rates = {1: 100, 2: rate_on_all_cores, 4: 100}
    rounds = {workers: [trials.Round(rate, 1)] for workers, rate in rates.items()}
    assert plan._record("workers", rounds, preferred=2) == chosen


@pytest.mark.parametrize(
    ("reset_seconds", "steps_for_stalls", "steps"),
    [(0.0, 0, 2), (0.0, 31, 32), (1e3, 0, 100), (math.inf, 0, 100), (1e3, 101, 200)],
)
def test_a_round_holds_whole_episodes_and_enough_stalls(
    engine, reset_seconds, steps_for_stalls, steps
):
    envs = engine([partial(Counter, 50)] * 2, autoreset_mode="SameStep", backend="thread")
    envs.reset()
    slowness = partial(trials.Slowness, reset_seconds, steps_for_stalls)
    found = trials.run_round(envs, 1e-9, 60, slowness)
    assert (found.steps, found.cut_short) == (steps, False)
    assert trials.run_round(envs, 1e-9, 1e-9, slowness).cut_short == (steps > 2)


def test_slow_resets_and_rare_stalls_are_noticed(engine):
    class Scripted(trials.Tap):
        """Stands in for the clock: step 100 of env 0 takes 1,000 s, and a later reset 500."""

        def delivered(self, delivery):
            delivery.rows.seconds[:] = np.where(delivery.ended, 500.001, 0.001)
            delivery.rows.seconds[0] += 1000 * (delivery.rewards[0] == 100)

    envs = engine([partial(Counter, 151)] * 2, autoreset_mode="SameStep", backend="thread")
    envs.source.taps += [Scripted(), timings := trials.Timings(2)]
    envs.reset()
    envs.step([0, 0])
    assert timings.slowness(probing=True) == trials.Slowness(math.inf, 0)
    assert timings.slowness() == trials.Slowness(0, 0)
    for _ in range(150):
        envs.step([0, 0])
    assert vars(timings.slowness(probing=True)) == pytest.approx(
        {"reset_seconds": 500, "steps_for_stalls": 10 * 300}
    )


class Boasting(InGlobal):
    metadata = {"shares_process": True}


@pytest.mark.parametrize(
    "words", ["awkward:InGlobal", "awkward:InGlobal --num-workers 2", "bench.test_bench:Boasting"]
)
def test_it_tries_no_sharing_that_is_unsafe(words):
    options = parse(f"gym-v1 --num-envs 6 --env.factory tests.{words}".split())[0]
    assert Search(options, 1, 1, 0)._safe_worker_counts() == [6]
