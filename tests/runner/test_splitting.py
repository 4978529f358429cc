"""A run with many workers has several collectors, and is still one run to its user."""

import json
import random
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest

from plugrl_async import open_dataset
from plugrl_async.cli.parse import parse
from plugrl_async.policies.loading import threads_for
from plugrl_async.runner.launcher import splitting
from plugrl_async.runner.launcher.splitting import local_jobs, plan_split
from tests.conftest import logged, summary_of
from tests.datasets.test_dataset import about, assert_no_repeats, assert_whole
from tests.toys import Counter, until

ENVS = 32
SIZE = "--num-envs", ENVS, "--num-workers", 6
JOB = "--env.factory", "tests.toys:uneven", *SIZE, "--exp-name", "wide"
STORED = *JOB, "--dataset", "set", "--runner.seed", 7


def options(*words):
    runner = parse([*map(str, words)])[0]
    runner.check()
    return runner


@pytest.fixture
def large_machine(monkeypatch):
    monkeypatch.setattr(splitting, "usable_cores", lambda: 64)


def test_the_default_commands_are_split_only_on_a_large_machine(monkeypatch):
    for words in ("atari-v1 --num-envs 256 --skip 0.1", "mujoco-v1 --num-envs 4096"):
        runner = options(*words.split())
        monkeypatch.setattr(splitting, "usable_cores", lambda: 2)
        assert plan_split(runner) is None
        monkeypatch.setattr(splitting, "usable_cores", lambda: 64)
        split = plan_split(runner)
        assert sum(split.workers) == 64 and len(split.workers) > 10 and split.copies_policy


@pytest.mark.parametrize(
    "words",
    [
        ("--server-port", 8000),
        ("--num-procs", 2),
        ("--policy", "tests.policies.test_models:constant"),
        ("--agent", "tests.agents:Reporter", "--hook", "builtins:print"),
        ("--backend", "thread"),
        ("--dataset", "set", "--dataset-format", "minari"),
        ("--recorder.episode-freq", 10),
        ("--min-batch", 200, "--pipeline", 1),
    ],
)
def test_what_needs_one_collector_keeps_it(large_machine, words):
    assert plan_split(options("classic-v1", "--num-envs", 256, *words)) is None


@pytest.mark.parametrize(
    "words",
    [
        ("--agent", "tests.agents:Reporter"),
        ("--inference-ms", 5),
    ],
)
def test_a_policy_that_may_keep_state_is_not_copied(large_machine, words):
    assert not plan_split(options("classic-v1", "--num-envs", 256, *words)).copies_policy


def test_a_large_models_copy_gets_half_of_its_collectors_cores(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (small := tmp_path / "small.onnx").write_bytes(bytes(100_000))
    (large := tmp_path / "large.onnx").write_bytes(bytes(7_000_000))
    assert [threads_for(large, cores) for cores in (1, 2, 5)] == [1, 1, 3]
    assert threads_for(small, 5) == 1
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert threads_for(large, 5) == 2


def test_the_parts_add_up_to_the_run_and_each_can_still_skip():
    rng, splits = random.Random(0), 0
    runner = options("classic-v1", "--skip", 0.1, "--runner.seed", 5)
    for _ in range(300):
        runner.num_envs, runner.num_workers = rng.randint(20, 600), rng.randint(1, 130)
        runner.num_steps, runner.num_episodes = rng.randint(1, 10**6), rng.randint(1, 40)
        if (split := plan_split(runner)) is None:
            continue
        splits += 1
        jobs = local_jobs(runner, Path(), split)
        for name in ("num_envs", "num_steps", "num_episodes"):
            shares = [getattr(job.runner, name) for job in jobs]
            assert sum(shares) == getattr(runner, name) and min(shares) > 0
        assert sum(split.workers) == min(runner.num_workers, runner.num_envs)
        seeds = [job.runner.runner.seed + i for job in jobs for i in range(job.runner.num_envs)]
        assert seeds == [*range(5, 5 + runner.num_envs)]
        assert all(int(0.1 * (job.runner.num_envs // runner.pipeline)) for job in jobs)
    assert splits > 100


def test_it_has_one_summary_one_dataset_and_the_seeds_of_one_process(spawn):
    process = spawn(*STORED, "--num-steps", 4000, "--json")
    summary, data = summary_of(process), open_dataset("set")
    assert "6 workers run under 2 collectors" in process.log.read_text()
    assert 4000 <= summary["env_steps"] == summary["saved_steps"] == data.total_steps < 4200
    assert_whole(data)
    assert {*about(data, "process")} == {0}
    indices = np.array(about(data, "env_index"))
    by_env = np.bincount(indices, about(data, "total_steps"))
    assert by_env.tolist() == summary["steps_by_env"] and len(by_env) == ENVS
    firsts = [k for k, number in enumerate(about(data, "env_episode")) if number == 0]
    assert sorted(indices[firsts]) == [*range(ENVS)]
    for k in firsts:
        assert data[k].observations[0, 3] == Counter().reset(seed=7 + int(indices[k]))[0][3]
    assert len({data[k].actions[:5].tobytes() for k in firsts}) == ENVS
    (folder,) = Path("runs/wide/rollout").iterdir()
    assert json.loads((folder / "manifest.json").read_text())["num_envs"] == ENVS
    timing = json.loads((folder / "summary.json").read_text())["timing"]
    assert timing["env_steps"] == summary["env_steps"]


def test_it_stops_on_a_signal_and_resumes_with_any_split_to_exactly_its_total(spawn, run):
    process = spawn(*STORED, "--resume", "--inference-ms", 5, "--json")
    until(Path("runs/wide/timeline.jsonl").exists)
    process.send_signal(signal.SIGTERM)
    first = summary_of(process)
    assert first["reason"] == "interrupted" and first["env_steps"] == first["saved_steps"] > 0
    total = first["episodes"]
    for workers in (2, 6):
        total += 41
        limit = "--num-episodes", total, "--exact-episodes"
        summary = run(*STORED, "--resume", *limit, "--num-workers", workers)
        data = open_dataset("set")
        assert about(data, "ending").count("terminated") == total
        assert len(summary["steps_by_env"]) == ENVS
    assert_whole(data)
    assert_no_repeats(data)


def test_a_restart_names_the_envs_by_their_numbers_in_the_run(spawn):
    process = spawn(*JOB, "--inference-ms", 5, "--json")
    until(Path("runs/wide/timeline.jsonl").exists)
    collectors = [x for x in psutil.Process(process.pid).children() if x.children()]
    last = max(collectors, key=lambda collector: collector.pid)
    max(last.children(recursive=True), key=lambda worker: worker.pid).kill()
    logged(process, "whose env 0 is the run's env 16.*SIGKILL")
    until(Path("runs/wide/events.jsonl").exists)
    process.terminate()
    assert summary_of(process)["restarts"] > 0
    (event,) = map(json.loads, Path("runs/wide/events.jsonl").read_text().splitlines())
    assert event["env_ids"] == [*range(ENVS - len(event["env_ids"]), ENVS)]


def test_one_agent_gets_every_transition(spawn):
    process = spawn(*JOB, "--agent", "tests.agents:Reporter", "--num-steps", 2000, "--json")
    summary, report = summary_of(process), json.loads(Path("report.json").read_text())
    assert "2 collectors, which share one server" in process.log.read_text()
    assert report["rows"] == summary["env_steps"] >= 2000 and report["events"].count("start") == 1
