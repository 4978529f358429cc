"""`--resume` goes on in mid-episode, and the dataset reads such an episode as one."""

import json
import re
import signal
from pathlib import Path

import numpy as np
import pytest

from plugrl_async import Runner, open_dataset
from plugrl_async.datasets.convert import convert
from plugrl_async.datasets.inspection import inspect_dataset
from tests.conftest import logged, summary_of
from tests.datasets.test_dataset import about
from tests.relay import free_port
from tests.toys import Counter

RESUMED = "--exp-name", "week", "--resume", "--runner.seed", 0, "--num-workers", 1
LENGTH = 50
COUNTING = (
    "--env.factory",
    "tests.toys:Counter",
    "--env.kwargs",
    f"length={LENGTH}",
    "--num-envs",
    2,
)


@pytest.fixture
def attempt(spawn):
    """Runs one to its end, and returns its summary and its log."""

    def start(*arguments, code=0):
        process = spawn(*arguments, *RESUMED, "--json")
        return summary_of(process, code), process.log.read_text()

    return start


def assert_counts_on(data):
    """Each episode of a `Counter` is there from its first step, without a gap or a seam."""
    for episode in data:
        steps = np.arange(len(episode) + 1)
        assert np.array_equal(episode.observations[:, 1], steps)
        assert np.array_equal(episode.observations[1:, 2], episode.actions)
        assert np.array_equal(episode.rewards, steps[1:])
        assert not episode.truncations[:-1].any() and episode.terminations[-1] == (
            len(episode) == LENGTH
        )


@pytest.mark.parametrize("kind", ["shards", "minari"])
def test_an_episode_spans_three_attempts(attempt, kind):
    job = *COUNTING, "--dataset", "set-v0", "--dataset-format", kind, "--dataset-infos"
    for steps in (20, 60, 140):
        summary, log = attempt(*job, "--num-steps", steps)
        data = open_dataset("set-v0")
        assert_counts_on(data)
        assert len(data) == summary["saved_episodes"] == (4 if steps > 100 else 2)
        assert len(data.transitions()) == data.total_steps == summary["env_steps"]
        assert inspect_dataset(Path("set-v0"), True)["verified"]
    assert "2 envs go on with their episodes" in log
    assert about(data, "ending") == ["terminated"] * 2 + ["stopped"] * 2
    assert about(data, "seed")[:2] == about(data, "env_seed")[2:] == [0, 1]
    assert data[0].infos["t"][1:].tolist() == [*range(1, LENGTH + 1)]
    assert summary["episodes"] == 2 and summary["mean_return"] == sum(range(LENGTH + 1))
    draws = np.random.default_rng(0).random(LENGTH + 1)
    assert np.array_equal(data[0].observations[:, 3], draws)
    assert np.array_equal(data.sequences(LENGTH)[0]["observations"], data[0].observations[:-1])
    copy = convert(Path("set-v0"), Path("copy-v0"), None)
    assert_counts_on(copy)
    assert [*map(len, copy)] == [*map(len, data)]
    assert len([*Path("runs/week/open_episodes").iterdir()]) <= 2


def test_exactly_whole_episodes_begun_by_an_earlier_attempt_come_first(attempt):
    job = *COUNTING, "--dataset", "set-v0", "--dataset-infos", "--exact-episodes", "--num-episodes"
    for _ in range(2):
        attempt(*job, 2, "--num-steps", 30)
        assert not len(open_dataset("set-v0"))
    summary, _ = attempt(*job, 2, "--num-envs", 3)
    data = open_dataset("set-v0")
    assert_counts_on(data)
    assert sorted(about(data, "seed")) == [0, 1] and summary["saved_steps"] == 2 * LENGTH
    assert data[0].infos["t"][1:].tolist() == [*range(1, LENGTH + 1)]
    assert inspect_dataset(Path("set-v0"), True)["returns"]
    _, log = attempt(*job, 4, "--num-envs", 3)
    assert "3 envs begin new episodes, because the dataset has not kept" in log
    assert_counts_on(open_dataset("set-v0"))


def test_after_a_signal_with_other_envs_and_an_attempt_that_made_no_step(spawn, attempt):
    job = "atari-v1", "--env.name", "PongNoFrameskip-v4", "--dataset", "set-v0", "--num-envs"
    process = spawn(*job, 2, *RESUMED, "--json")
    logged(process, "Connected")
    process.send_signal(signal.SIGTERM)
    steps = summary_of(process)["env_steps"]
    before = [*open_dataset("set-v0")]
    attempt(*job, 1, "--server-port", free_port(), "--connect-timeout", 0.1, code=1)
    _, log = attempt(*job, 3, "--num-steps", steps + 60)
    assert "2 envs go on" in log and "1 envs begin new episodes" in log
    data = open_dataset("set-v0")
    assert len(data) == 3
    for earlier, episode in zip(before, data):
        assert np.array_equal(episode.observations[: len(earlier) + 1], earlier.observations)
        assert np.array_equal(episode.observations[1:, :3], episode.observations[:-1, 1:])


class Stubborn(Counter):
    def get_snapshot(self):
        return self.t

    def set_snapshot(self, snapshot):
        raise OSError("the simulator has moved")


@pytest.mark.parametrize(
    "trouble, said",
    [
        ("killed", "was killed.* Every env begins a new episode"),
        ("damaged", "2 envs begin new episodes, because .* is damaged"),
        ("other dataset", "this dataset lacks the start"),
        ("test_own_envs:Locked", r"because they cannot be saved: Locked\.guard"),
        ("test_resuming:Stubborn", "(?s)because restoring them has failed.*simulator has moved"),
    ],
)
def test_what_cannot_go_on_begins_anew_and_says_why(attempt, trouble, said):
    job = (
        ("--env.factory", f"tests.snapshots.{trouble}", "--num-envs", 2)
        if ":" in trouble
        else COUNTING
    )
    attempt(*job, "--dataset", "set-v0", "--num-steps", 2)
    if trouble == "killed":
        summary = json.loads((path := Path("runs/week/summary.json")).read_text())
        path.write_text(json.dumps({key: x for key, x in summary.items() if key != "reason"}))
    if trouble == "damaged":
        (path,) = Path("runs/week/open_episodes").glob("**/*.bin")
        path.write_bytes(path.read_bytes()[:-9] + bytes(9))
    name = "other-v0" if trouble == "other dataset" else "set-v0"
    _, log = attempt(*job, "--dataset", name, "--num-steps", 20)
    assert re.search(said, log), log
    data = open_dataset(name)
    assert not any(about(data, "resumes")) and about(data, "attempt").count(1) >= 2
    assert all(episode.observations[0, 1] == 0 for episode in data)


class Rewinds(Runner):
    def run(self):
        envs = self.make_envs()
        envs.reset(seed=0)
        envs.step([0])
        states = envs.get_state()
        envs.step([0])
        envs.set_state(states)
        for _ in range(2):
            envs.step([1])


def test_a_dataset_cuts_at_a_restore(run):
    summary = run("run", __file__, *COUNTING[:2], "--num-envs", 1, "--dataset", "set-v0")
    data = open_dataset("set-v0")
    assert [episode.observations[:, 1].tolist() for episode in data] == [[0, 1, 2], [1, 2, 3]]
    assert about(data, "ending") == ["reset", "terminated"]
    assert about(data, "restored_at_step") == [None, 1] and about(data, "env_seed") == [0, None]
    assert summary["mean_return"] == 6 and summary["env_steps"] == 4
    assert not inspect_dataset(Path("set-v0"), True)["returns"]
