"""This code beside that of the released commit."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

from plugrl_async import open_dataset
from plugrl_async.cli.main import main
from tests.agents import Keeper
from tests.conftest import ROOT, logged
from tests.datasets.test_dataset import UNEVEN, assert_no_repeats, assert_whole, load  # noqa: F401
from tests.datasets.test_sampling import assert_samples_are_the_steps
from tests.skips import NO_HISTORY
from tests.toys import Changeable, Film, until
from tests.vector.test_contract import assert_same

RELEASED, FIRST_FORMATS = "2d827e2", "3345082"
CLIENT = """import pickle, sys, plugrl_async
with plugrl_async.RemoteVectorEnv(sys.argv[1]) as envs:
    results = [envs.reset(seed=0), *(envs.step([t, t + 1, t + 2]) for t in range(20))]
pickle.dump(results, sys.stdout.buffer)"""


def environment_of(commit):
    """In which Python imports the package of that commit."""
    archive = subprocess.run(["git", "archive", commit, "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(NO_HISTORY)
    subprocess.run(["tar", "x"], input=archive.stdout, check=True)
    environment = os.environ | {"PYTHONPATH": f"{os.path.abspath('src')}{os.pathsep}{ROOT}"}
    script = "import os, plugrl_async; assert plugrl_async.__file__.startswith(os.getcwd())"
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    return environment


@pytest.fixture
def released():
    return environment_of(RELEASED)


@pytest.fixture
def first_release():
    """Which wrote version 1 of the dataset and of the run folder."""
    return environment_of(FIRST_FORMATS)


@pytest.mark.parametrize("older", ["host", "client"])
@pytest.mark.parametrize(("env", "mode"), [(Changeable, "NextStep"), (Film, "SameStep")])
def test_a_host_and_a_client_of_different_releases(released, spawn, older, env, mode):
    options = (
        f"--env.factory tests.toys:{env.__name__} --num-envs 3 --port 0 --autoreset-mode {mode}"
    )
    host = spawn(
        "serve-envs", "gym-v1", *options.split(), env=released if older == "host" else None
    )
    command = [sys.executable, "-c", CLIENT, logged(host, r"ws://127.0.0.1:\d+")[0]]
    output = subprocess.check_output(command, env=released if older == "client" else None)
    first, *steps = pickle.loads(output)
    sync = SyncVectorEnv([env] * 3, autoreset_mode=mode)
    assert_same(first, sync.reset(seed=0))
    for t, result in enumerate(steps):
        assert_same(result, sync.step(np.arange(3) + t))


@pytest.mark.parametrize("older", ["server", "client"])
def test_a_policy_server_and_a_collector_of_different_releases(released, spawn, run, older):
    policy = ["--policy", "tests.toys:watch_film", "--port", 0]
    server = spawn("serve-policy", *policy, env=released if older == "server" else None)
    job = "gym-v1 --env.factory tests.toys:Film --num-envs 4 --num-steps 200 --server-host"
    url = logged(server, r"ws://127.0.0.1:\d+")[0]
    summary = run(*job.split(), url, env=released if older == "client" else None)
    assert summary["reconnects"] == 0 and server.poll() is None
    assert summary["sent_bytes"] / summary["env_steps"] < Film.BYTES


def test_a_released_collector_feeds_an_agent(released, policy_server, run):
    url = policy_server(agent=(agent := Keeper()))
    job = "classic-v1 --num-envs 5 --skip 0.5 --num-steps 200 --server-host"
    summary = run(*job.split(), url, env=released)
    assert until(lambda: agent.has_lost(1)) and agent.rows == summary["env_steps"]


def test_a_released_dataset_takes_more_and_its_run_folder_opens(first_release, run, spawn, load):  # noqa: F811
    old = run(*UNEVEN, "--num-steps", 200, "--exp-name", "old", env=first_release)
    new = run(*UNEVEN, "--num-steps", 200)
    assert load().total_steps == old["env_steps"] + new["env_steps"]
    assert_whole(load())
    assert spawn("report", "runs/old").wait(60) == 0 and os.path.getsize("runs/old/report.html")
    assert_whole(open_dataset("set-v0"))
    assert_samples_are_the_steps(open_dataset("set-v0"))


@pytest.mark.parametrize("kind", ["minari", "shards"])
def test_a_dataset_without_checksums_opens_unchanged_and_its_run_goes_on(run, capsys, kind):
    job = *UNEVEN[:4], "--exp-name", "old", "--resume", "--dataset-infos", "--dataset"
    before = environment_of(RELEASED)
    old = run(*job, "set-v0", "--dataset-format", kind, "--num-steps", 200, env=before)
    files = {x: x.read_bytes() for x in Path("set-v0").rglob("*") if x.is_file()}
    assert open_dataset("set-v0").total_steps == old["env_steps"]
    assert_whole(open_dataset("set-v0"))
    assert main(["inspect", "set-v0"]) == 0
    assert ("no checksum" in capsys.readouterr().out) == (kind == "minari")
    assert files == {x: x.read_bytes() for x in Path("set-v0").rglob("*") if x.is_file()}
    assert_samples_are_the_steps(open_dataset("set-v0"))
    Path("set-v0").rename("moved-v0")
    whole = run(*job, "moved-v0", "--num-steps", 400, "--agent", "tests.agents:Keeper")
    assert_samples_are_the_steps(grown := open_dataset("moved-v0"))
    first, last = grown.storage.get_episode_metadata([0, len(grown) - 1])
    assert "agent" not in first and last["agent"] == "tests.agents:Keeper"
    assert 400 <= whole["saved_steps"] == open_dataset("moved-v0").total_steps < 450
    assert_whole(open_dataset("moved-v0"))


def test_a_released_run_is_resumed_and_its_datasets_become_shards(first_release, run, spawn):
    job = *UNEVEN, "--num-procs", 2, "--runner.seed", 0, "--exp-name", "old"
    old = run(*job, "--num-steps", 100, env=first_release)
    assert open_dataset("set-v0").total_steps == old["env_steps"]
    for _ in range(2):
        assert run(*job, "--num-steps", 100, "--resume")["env_steps"] == old["env_steps"]
    whole = run(*job, "--num-steps", 300, "--resume")
    assert 600 <= whole["env_steps"] == open_dataset("set-v0").total_steps < 600 + old["env_steps"]
    assert spawn("convert", "set-v0", "shards-v0").wait(60) == 0
    assert_whole(open_dataset("shards-v0"))
    assert_no_repeats(open_dataset("shards-v0"))
    refused = spawn(*UNEVEN, "--dataset", "shards-v0", env=first_release)
    assert refused.wait(60) == 1 and "needs a newer plugrl-async" in refused.log.read_text()
