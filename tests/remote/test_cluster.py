"""Ray and MPI, for real."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT, logged, scrape, summary_of
from tests.runner.test_eval import CARTPOLE, alone
from tests.toys import until

ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
]


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "scenario", ["collectors", "vector_env", "local_cluster", "clean_workers", "manual"]
)
def test_ray(scenario):
    """A Ray head probes cloud metadata addresses as it starts, so it gets only its own network."""
    pytest.importorskip("ray")
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs network namespaces")
    switches = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    switches |= {"RAY_health_check_period_ms": "1000", "RAY_health_check_initial_delay_ms": "1000"}
    command = [*ISOLATED, sys.executable, "-m", "tests.ray_scenarios", scenario]
    ended = subprocess.run(
        command, env=os.environ | switches, capture_output=True, text=True, timeout=280
    )
    assert ended.returncode == 0, ended.stderr[-5000:]


@pytest.fixture
def mpirun(spawn):
    pytest.importorskip("mpi4py")
    beside = Path(sys.executable).with_name("mpirun")
    if not (program := str(beside) if beside.exists() else shutil.which("mpirun")):
        pytest.skip("needs mpirun")
    switches = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    prefix = [program, "--oversubscribe", "--mca", "btl", "^tcp", "-n", "2"]
    return lambda *arguments: spawn(*arguments, "--json", prefix=prefix, env=os.environ | switches)


def test_mpi_ranks_collect_with_disjoint_seeds(mpirun):
    summary = summary_of(
        mpirun("probe-v1", "--num-envs", 3, "--num-episodes", 9, "--runner.seed", 4)
    )
    manifests = sorted(Path(summary["run_dir"]).glob("rollout/*/manifest.json"))
    assert [json.loads(path.read_text())["seed"] for path in manifests] == [4, 7]
    assert summary["episodes"] >= 18 and len(summary["steps_by_env"]) == 6


def test_the_metrics_show_each_mpi_ranks_server(mpirun):
    job = mpirun("probe-v1", "--num-envs", 2, "--metrics-port", 0, "--exp-name", "x")
    page = logged(job, r"Metrics: (http://\S+)")[1]
    names = [f'plugrl_server_rows_total{{run="x",server="{rank}"}}' for rank in (0, 1)]
    until(lambda: all(map(scrape(page).get, names)))
    assert scrape(page)['plugrl_server_connections{run="x",server="1"}'] == 1
    job.terminate()
    job.wait(60)


def test_mpi_ranks_share_an_evaluation_and_a_custom_runner(mpirun):
    table = summary_of(mpirun(*CARTPOLE, "--num-episodes", 3))["evaluation"]
    assert [episode["return"] for episode in table["episodes"]] == [
        alone(seed) for seed in (5, 6, 7)
    ]
    assert (
        len(summary_of(mpirun("run", ROOT / "examples/hill_climb.py", "--rounds", 1))["results"])
        == 2
    )


def test_an_env_may_import_mpi_under_mpirun(mpirun):
    Path("parallel.py").write_text(
        "from tests.toys import Counter\n"
        "def make():\n    from mpi4py import MPI\n"
        "    assert MPI.COMM_WORLD.size == 1\n    return Counter()\n"
    )
    summary = summary_of(mpirun("--env.factory", "parallel.py:make", "--num-episodes", 2))
    assert summary["episodes"] >= 4 and summary["restarts"] == 0


@pytest.mark.parametrize("failure", ["raise KeyError('bad rank')", "os.kill(os.getpid(), 9)"])
def test_a_failed_rank_ends_the_job(mpirun, failure):
    Path("job.py").write_text(
        "import os, time\nfrom plugrl_async import Runner\n"
        f"class Job(Runner):\n    def run(self):\n        if self.rank:\n            {failure}\n"
        "        envs = self.make_envs()\n        envs.reset()\n"
        "        while True:\n            envs.step(envs.action_space.sample())\n"
    )
    process = mpirun("run", "job.py", "probe-v1")
    assert process.wait(100) != 0 and ("bad rank" in process.log.read_text()) == (
        "raise" in failure
    )
