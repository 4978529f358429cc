"""Tasks of one `srun`. The tests start them as Slurm would: with its variables, all at once."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from plugrl_async import open_dataset
from plugrl_async.runner.launcher.slurm import is_under_srun
from tests.conftest import logged, summary_of

STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
IMPATIENT = """import signal, sys
from plugrl_async.cli.main import main
from plugrl_async.runner.launcher import slurm
def lose_patience(*_):
    slurm.PATIENCE = 0.6
signal.signal(signal.SIGALRM, lose_patience)
sys.exit(main(sys.argv[4:]))"""


@pytest.fixture
def task(spawn):
    def start(rank, *arguments, is_patient=True):
        variables = os.environ | STEP | {"SLURM_PROCID": str(rank)}
        prefix = () if is_patient else (sys.executable, "-c", IMPATIENT)
        return spawn(*arguments, "--json", env=variables, prefix=prefix)

    return start


def test_tasks_make_one_run_with_seeds_of_their_own(task):
    job = "classic-v1", "--num-envs", 2, "--num-steps", 200, "--runner.seed", 5, "--dataset", "d"
    second, first = task(1, *job), task(0, *job)
    summary = summary_of(first)
    assert second.wait() == 0 and not second.stdout.read()
    assert summary["env_steps"] >= 400 and len(summary["steps_by_env"]) == 4
    dataset = open_dataset("d")
    said = dataset.storage.get_episode_metadata(dataset.episode_indices)
    assert {(x["process"], x["env_seed"]) for x in said} == {(0, 5), (0, 6), (1, 7), (1, 8)}
    assert [path.name for path in Path("runs").iterdir()] == [Path(summary["run_dir"]).name]


def test_a_task_ends_if_the_first_is_refused(task):
    (folder := Path("runs/x")).mkdir(parents=True)
    (folder / "summary.json").write_text("{}")
    first, second = (task(rank, "probe-v1", "--exp-name", "x") for rank in range(2))
    assert first.wait() == 2 and "holds another run" in first.log.read_text()
    assert second.wait() == 1 and "because task 0 has" in second.log.read_text()


@pytest.mark.parametrize("killed", [0, 1])
def test_no_task_waits_for_ever_for_one_that_was_killed(task, killed):
    tasks = [task(rank, "probe-v1", "--exp-name", "x", is_patient=False) for rank in range(2)]
    logged(tasks[0], r"\[process 1\] Connected")
    tasks[killed].kill()
    tasks[1 - killed].send_signal(signal.SIGALRM)
    assert tasks[1 - killed].wait() == 1
    if killed:
        assert "may be dead" in json.loads(Path("runs/x/summary.json").read_text())["error"]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (STEP, True),
        (STEP | {"PMI_SIZE": "2"}, True),  # srun --mpi=pmi2
        ({"SLURM_NTASKS": "2", "SLURM_PROCID": "0"}, False),  # the batch script itself
        (STEP | {"SLURM_PTY_PORT": "1"}, False),
        (STEP | {"OMPI_COMM_WORLD_SIZE": "8"}, False),
        (STEP | {"PMI_SIZE": "8"}, False),
    ],
)
def test_only_srun_itself_gives_ranks(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert is_under_srun() == expected
