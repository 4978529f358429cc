"""`--resume`, and the limits that end a run."""

import json
import os
from pathlib import Path

import pytest

from plugrl_async import open_dataset
from plugrl_async.cli.main import main
from plugrl_async.cli.parse import parse
from plugrl_async.runner.base import Runner
from plugrl_async.runner.launcher.disk import DiskWatch
from plugrl_async.runner.launcher.display import summary_text
from plugrl_async.runner.same_env import env_changes, env_options
from tests.conftest import logged, summary_of
from tests.datasets.test_dataset import UNEVEN, about, assert_no_repeats, assert_whole
from tests.toys import until

RESUMED = "--exp-name", "week", "--resume", "--runner.seed", 0


@pytest.mark.parametrize("kind", ["minari", "shards"])
def test_a_killed_run_goes_on_to_exactly_its_total(spawn, run, kind):
    job = "--env.factory", "tests.awkward:Halting", "--num-envs", 2, "--num-procs", 2, *RESUMED
    job += "--dataset", "set", "--dataset-format", kind, "--num-episodes", 101, "--exact-episodes"
    process = spawn(*job)
    until(lambda: any(Path("set").glob("**/data/metadata.json")) and len(open_dataset("set")))
    rival = spawn(*job)
    assert rival.wait(60) == 1 and "still going" in rival.log.read_text()
    process.kill()
    process.wait()
    Path("go").touch()
    process = spawn(*job, "--num-envs", 3, "--json")
    summary, data = summary_of(process), open_dataset("set")
    assert "--num-envs was 2 and is 3" in process.log.read_text()
    assert len(data) == summary["saved_episodes"] == 101 and {*about(data, "attempt")} == {0, 1}
    assert {*about(data, "ending")} == {"terminated"} and summary["episodes"] >= 101
    assert_whole(data)
    assert_no_repeats(data)
    assert json.loads(Path("runs/week/events.jsonl").read_text())["after_kill"]
    again = spawn(*job, "--json")
    assert summary_of(again)["env_steps"] == summary["env_steps"]
    assert "Connected" not in again.log.read_text() and len(open_dataset("set")) == 101


def test_without_a_dataset_the_summary_covers_every_attempt(run):
    first = run(*UNEVEN[:4], *RESUMED, "--num-steps", 100)
    whole = run(*UNEVEN[:4], *RESUMED, "--num-steps", 400)
    last = json.loads(Path("runs/week/rollout/proc_000/summary.json").read_text())
    assert 400 <= whole["env_steps"] == first["env_steps"] + last["timing"]["env_steps"] < 420
    assert (
        whole["episodes"]
        == whole["scored_episodes"]
        == first["episodes"] + last["completed_episodes"]
    )
    assert sum(whole["steps_by_env"]) == whole["env_steps"] and whole["seconds"] > first["seconds"]
    assert whole["success_rate"] is None and main(["report", "runs/week"]) == 0
    assert json.loads(Path("runs/week/rollout/proc_000/manifest.json").read_text())["seed"] == 4


def test_a_runs_record_is_never_replaced(spawn, run, capsys):
    def refusal(*words):
        assert main(["gym-v1", *map(str, words), "--exp-name", "week"])
        return capsys.readouterr().err

    def record():
        return {x: x.read_bytes() for x in Path("runs/week").rglob("*.json*")}

    live = spawn(*UNEVEN[:4], *RESUMED, "--json")
    logged(live, "Connected")
    for words in ([], ["--resume"]):
        assert "still going" in refusal(*UNEVEN[:4], *words)
    live.terminate()
    summary_of(live)
    before = record()
    assert "holds another run" in refusal(*UNEVEN[:4])
    assert "has another env" in refusal("--env.name", "CartPole-v1", "--resume")
    assert record() == before


def test_an_evaluation_is_neither_replaced_nor_resumed_and_a_failed_start_leaves_its_name(
    run, spawn
):
    job = "classic-v1", "--num-episodes", 1, "--exp-name", "score"
    assert spawn("eval", *job, "--policy", "no_such:policy").wait(60)
    run("eval", *job)
    before = Path("runs/score/evaluation.json").read_bytes()
    assert [spawn(*words).wait(60) for words in (["eval", *job], [*job, "--resume"])] == [2, 2]
    assert Path("runs/score/evaluation.json").read_bytes() == before


def test_a_dataset_is_known_wherever_it_lies(run):
    def resumed(folder, steps):
        summary = run(*UNEVEN[:4], *RESUMED, "--dataset", folder, "--num-steps", steps)
        assert steps <= summary["env_steps"] < steps + 20
        return summary["saved_steps"]

    resumed("first", 100)
    Path("first").rename("moved")
    assert resumed(Path("moved").absolute(), 200) == open_dataset("moved").total_steps
    resumed("other", 300)
    assert resumed("moved", 400) == sum(open_dataset(x).total_steps for x in ("moved", "other"))


def test_one_env_may_be_spelled_in_several_ways():
    def options(*words):
        return parse(["gym-v1", "--env.factory", *words])[0]

    old = env_options(options("./envs/e.py:make", "--env.kwargs", "a=1", "b=2"))
    del old["wrappers"]  # as from a release that had no such option
    same = options("/home/envs/e.py:make", "--env.kwargs", '{"b": 2, "a": 1}')
    assert env_changes(same, "gym-v1", "gym-v1", old) == []
    assert (
        len(env_changes(options("e.py:make", "--env.wrappers", "a:b"), "gym-v1", "gym-v1", old))
        == 2
    )


def test_a_run_that_had_a_dataset_resumes_without_one(run):
    first = run(*UNEVEN, *RESUMED, "--num-steps", 100)
    whole = run(*UNEVEN[:4], *RESUMED, "--num-steps", 400)
    assert whole["env_steps"] >= 400 and whole["saved_steps"] == first["saved_steps"] > 0
    assert f"{first['saved_steps']:,} steps\n" in summary_text(whole)


def test_a_size_cap_and_a_floor_end_the_run_cleanly(run):
    capped = *UNEVEN, "--dataset-format", "shards", "--dataset-max-gb", 1e-5
    summary = run(*capped)
    assert summary["reason"] == "size cap" and summary["saved_steps"] == summary["env_steps"] > 0
    assert run(*capped)["env_steps"] == 0
    assert run(*capped[:-2], "--dataset-min-free-gb", 1e9)["reason"] == "disk low"


def test_the_warning_of_inodes_and_the_floor_during_a_run(logs):
    watch = DiskWatch(Runner(env=None, dataset_min_free_gb=1), 0)
    disk = {"written_bytes": 1000, "written_files": 30, "free_bytes": 2e9, "free_inodes": 10**6}
    assert watch.look([disk], 10) is None and not logs
    assert watch.look([disk | {"free_bytes": 1e8}] * 4, 10) == "disk low"
    assert "12 inodes a second" in logs[0] and watch.figures["disk_full_seconds"] == 10**7 / 120


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ("--resume", "needs --exp-name"),
        ("--dataset-format shards", "needs --dataset DIR"),
        ("--dataset d --exact-episodes", "needs --num-episodes"),
        ("--dataset d --dataset-max-gb 0", "above 0"),
        ("--num-envs 1000000000", "GB of memory"),
        ("--env.kwargs 3", "words such as g=9.8"),
        ("--env.wrappers gymnasium.wrappers:TimeLimit(open())", "plain values"),
    ],
)
def test_options_that_cannot_work(capsys, options, says):
    assert main(["classic-v1", *options.split()]) == 2 and says in capsys.readouterr().err
    assert os.listdir() == []


def test_names_that_are_not_utf8(spawn):
    name = os.fsdecode(b"caf\xe9 {x}")
    options = "--exp-name", name, "--dataset", name, "--dataset-format", "shards", "--resume"
    process = spawn(*UNEVEN[:4], *options, "--metrics-port", 0, "--num-steps", 50, "--json")
    assert summary_of(process)["saved_steps"] == open_dataset(name).total_steps >= 50
    assert logged(process, "Run folder") and "Traceback" not in process.log.read_text()
    assert main(["report", f"runs/{name}"]) == 0
