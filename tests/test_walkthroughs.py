"""The pages that a reader follows step by step. Their code runs as printed, but for less long."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE, STDOUT

import pytest

from plugrl_async import open_dataset
from tests.conftest import logged, needs_gl
from tests.manual import OFFLINE, RECIPES, TUTORIAL

# Starts two tasks as Slurm would, and notes their process ids.
SRUN = """while [[ $1 == --* ]]; do shift; done
export SLURM_STEP_ID=$RANDOM SLURM_STEP_NUM_TASKS=2
SLURM_PROCID=0 "$@" & first=$!
SLURM_PROCID=1 "$@" & second=$!
echo $first $second > tasks.txt
wait $first && wait $second"""


@pytest.fixture(autouse=True)
def program(monkeypatch):
    """Puts this Python's commands on the path, and returns a way to add a shell script."""
    (folder := Path("bin").absolute()).mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # more of torch's would spin beside the other tests

    def add(name, script):
        (folder / name).write_text(f"#!/bin/bash\n{script}\n")
        (folder / name).chmod(0o755)

    return add


def section(page, title):
    return re.search(rf"^## {title}.*?(?=^## |\Z)", page.read_text(), re.S | re.M)[0]


def shrink(text, smaller):
    for old, new in smaller.items():
        assert old in text
        text = text.replace(old, new)
    return text


def follow(text):
    """Saves the blocks that begin with a file's name, runs the others, and returns their output."""
    outputs = []
    for language, block in re.findall(r"```(python|sh)\n(.*?)```", text, re.S):
        if named := re.match(r"# (\w+\.py)\n", block):
            Path(named[1]).write_text(block)
        elif language == "python" and re.search("torch|stable_baselines3", block):
            # A new interpreter would take seconds to import them.
            pytest.importorskip("torch").set_num_threads(1)
            exec(block, {})
        else:
            command = [sys.executable, "-c"] if language == "python" else ["bash", "-ec"]
            ended = subprocess.run([*command, block], stdout=PIPE, stderr=STDOUT, text=True)
            assert ended.returncode == 0, ended.stdout
            outputs.append(ended.stdout)
    return outputs


def scores(output):
    """From the tables of `eval`."""
    return [float(x) for x in re.findall(r"(\S+) \[\S+, \S+\]$", output, re.M)]


def test_the_tutorial(program, monkeypatch):
    program("browser", 'echo "$1" > opened.txt')
    monkeypatch.setenv("BROWSER", "browser")
    smaller = {
        "--num-envs 256 --skip 0.1 --duration 60": "--num-envs 4 --skip 0.1 --num-steps 400",
        "make --num-envs 64": "make --num-envs 2 --seconds 0.03 --max-seconds 0.03",
        "time.sleep(0.05)": "time.sleep(0.001)",
    }
    job, _, at_random, check, bench, training, greedy, _ = follow(
        shrink(TUTORIAL.read_text(), smaller)
    )
    assert "plugrl-async report runs/breakout --open" in job
    assert Path("opened.txt").read_text().split() == [
        Path("runs/breakout/report.html").absolute().as_uri()
    ]
    assert scores(at_random)[0] < -50 and scores(greedy) == [-10]
    assert check[check.index("Repeats") :] in TUTORIAL.read_text()
    assert bench.splitlines()[-1].startswith("Recommended: ")
    assert [float(x) > -13 for x in re.findall(r"Return (\S+)", training)] == [True, True]


@pytest.mark.keeps_descriptors
def test_offline_learning():
    text = shrink(OFFLINE.read_text(), {"--num-steps 100000": "--num-steps 500"})
    model, clone = scores("".join(follow(text)))
    assert min(model, clone) > 50  # a random policy gets 22
    assert len(open_dataset("data/games-v0").tasks) == 5


@pytest.mark.parametrize(
    "title",
    [
        pytest.param(title, marks=[needs_gl] * (title == "Pixels"))
        for title in re.findall(r"^## (.*)", RECIPES.read_text(), re.M)
        if "Slurm" not in title
    ],
)
def test_a_recipe(title):
    text = section(RECIPES, title)
    assert re.search("```python\n[^`]*assert ", text)  # a recipe checks its own result
    follow(text)


def test_the_slurm_job_is_requeued_until_it_has_finished(program, stack, monkeypatch):
    program("srun", SRUN)
    program("scontrol", 'echo "$@" >> requests.txt')
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    text = shrink(section(RECIPES, "A Slurm job"), {"--num-envs 256": "--num-envs 2"})
    (script,) = re.findall(r"```sh\n(.*?)```", text, re.S)

    with Path("slurm.out").open("w") as log:
        job = stack.enter_context(subprocess.Popen(["bash", "-c", script], stdout=log, stderr=log))
    job.log = Path(log.name)
    try:
        logged(job, r"(?s)Connected.*Connected")
    finally:
        for task in Path("tasks.txt").read_text().split():
            os.kill(int(task), signal.SIGUSR1)
    assert job.wait() == 0, job.log.read_text()
    assert Path("requests.txt").read_text() == "requeue 7\n"

    made = json.loads(Path("runs/cheetah/summary.json").read_text())["env_steps"]
    follow(shrink(text, {"500000000": str(made + 200)}))
    summary = json.loads(Path("runs/cheetah/summary.json").read_text())
    assert summary["reason"] == "finished" and summary["env_steps"] >= 2 * (made + 200)
    assert open_dataset("data/cheetah-v0").total_steps == summary["env_steps"]
    assert Path("requests.txt").read_text() == "requeue 7\n"
