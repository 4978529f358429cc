"""Datasets, as Minari itself reads them."""

import json
import resource
from functools import partial
from pathlib import Path

import minari
import numpy as np
import pytest
from gymnasium import spaces

from perf.soak import soak
from plugrl_async.envs import Spot
from plugrl_async.envs.atari import Atari
from plugrl_async.recording import backlog, dataset
from plugrl_async.recording.stats import Stats
from tests.conftest import logged, summary_of
from tests.test_contract import ARRAYS
from tests.toys import Counter, Faulty, Sampled, until

UNEVEN = ("--env.factory", "tests.toys:uneven", "--num-envs", 4, "--dataset", "set-v0")


@pytest.fixture
def load(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return lambda name="set-v0": minari.load_dataset(name)


def assert_whole(data):
    for episode in data:
        obs, steps = episode.observations, np.arange(1, len(episode) + 1)
        assert (obs[:, 0] == obs[0, 0]).all() and obs[0, 1] == 0 and (obs[1:, 1] == steps).all()
        assert (obs[1:, 2] == episode.actions).all() and (episode.rewards == steps).all()
        assert (episode.terminations | episode.truncations).tolist() == (
            steps == steps[-1]
        ).tolist()
    assert data.total_steps == sum(map(len, data))


def test_every_step_of_every_chunk_is_stored_and_a_second_run_appends(run, load):
    first = run(*UNEVEN, "--skip", 0.5, "--action-horizon", 4, "--num-steps", 500)
    assert first["saved_steps"] == first["env_steps"] == load().total_steps
    second = run(*UNEVEN, "--num-steps", 30)
    data = load()
    assert_whole(data)
    assert len(data) == first["saved_episodes"] + second["saved_episodes"]
    assert (
        sum(e.terminations[-1] for e in data) == first["episodes"] + second["episodes"] < len(data)
    )
    assert data.storage.metadata["plugrl_async_format"] == 1 and data.spec.dataset_id == "set-v0"


def test_what_was_reported_as_saved_survives_sigkill(spawn, run, load):
    process = spawn(*UNEVEN, "--inference-ms", 5)
    saved = int(logged(process, r"([\d,]+) saved")[1].replace(",", ""))
    rival = spawn(*UNEVEN)
    assert rival.wait(60) == 1 and "Another run is writing to set-v0" in rival.log.read_text()
    process.kill()
    process.wait()
    kept = len(load())
    added = run(*UNEVEN, "--num-steps", 20)["saved_episodes"]
    assert kept >= saved and len(load()) == kept + added
    assert_whole(load())


def test_a_disk_that_takes_no_more_ends_the_run_and_spoils_nothing(spawn, run, load):
    process = spawn(*UNEVEN, "--json", stderr=-3)
    until(lambda: Path("set-v0/data/metadata.json").exists() and len(load()))
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (700, 700))  # writes now stop short
    summary = summary_of(process, 1)
    assert (
        "Writing the dataset set-v0 failed" in summary["error"]
        and len(load()) >= summary["saved_episodes"] > 0
    )
    run(*UNEVEN, "--num-steps", 20)
    assert_whole(load())


def test_other_spaces_and_other_files_are_refused(spawn, run):
    run(*UNEVEN, "--num-steps", 5)
    before = Path("set-v0/data/metadata.json").read_text()
    for folder, says in (("set-v0", "another observation space"), ("runs", "holds other files")):
        process = spawn("classic-v1", "--dataset", folder)
        assert process.wait(60) == 1 and says in process.log.read_text()
    assert Path("set-v0/data/metadata.json").read_text() == before


def record(envs):
    return dataset.DatasetTap(Path("set-v0"), envs.source, Stats(), "test")


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_crash_keeps_the_episode_up_to_its_last_real_step(engine, load, mode):
    envs = engine([partial(Faulty, "segfault", length=50)], on_error="restart", autoreset_mode=mode)
    tap = record(envs)
    envs.reset()
    for chunk in ([1, 2], [3, 4, 99, 5], [6], [7]):
        envs.send(np.array(chunk)[:, None], chunk=True)
        envs.recv()
    tap.close()
    assert [e.actions.tolist() for e in load()] == [
        [1, 2, 3, 4],
        [7] if mode == "NextStep" else [6, 7],
    ]
    assert_whole(load())


def test_atari_frames_are_exact_and_small_through_the_spill_to_disk(engine, load, monkeypatch):
    monkeypatch.setattr(dataset, "_BUFFERED", 200_000)
    envs = engine([partial(Atari().make, Spot())], autoreset_mode="Disabled")
    tap = record(envs)
    frames = [envs.reset(seed=0)[0][0]] + [envs.step([0])[0][0] for _ in range(18)]
    tap.close()
    assert (load()[0].observations == frames).all()
    assert Path("set-v0/data/0/part-0.arrow").stat().st_size < np.size(frames) / 20


def test_nested_spaces_and_text(engine, load):
    class WithText(Sampled):
        def __init__(self):
            super().__init__(spaces.Dict(rest=ARRAYS, text=spaces.Text(5)))
            self.action_space = spaces.Box(-1, 1, (2,))

    envs = engine([WithText])
    tap = record(envs)
    seen = [envs.reset(seed=0)[0], *(envs.step([[0.5, 1]])[0] for _ in range(2))]
    tap.close()
    (episode,) = load()
    assert episode.observations["text"] == [obs["text"][0] for obs in seen]
    assert (episode.observations["rest"]["b"][0] == [obs["rest"]["b"][0][0] for obs in seen]).all()


def test_an_endless_episode_is_stored_in_parts(engine, load, monkeypatch):
    monkeypatch.setattr(dataset, "MAX_EPISODE_BYTES", 1000)
    envs = engine([partial(Counter, 999)], backend="thread")
    tap = record(envs)
    envs.reset()
    for _ in range(15):
        envs.step([0])
    tap.close()
    assert [e.observations[[0, -1], 1].tolist() for e in load()] == [[0, 6], [6, 12], [12, 15]]


def test_a_slow_disk_pushes_back(gate):
    writer = backlog.Backlog("a test")
    writer.add(1 << 30, gate.wait)
    assert writer.congested()
    gate.open()
    assert until(lambda: not writer.congested())
    writer.close()


def test_a_short_chaos_soak(tmp_path):
    results = soak(tmp_path, faults=6, gap=0.2, seed=1)
    assert not any(results["violations"].values()) and results["exit_code"] == 0, json.dumps(
        results
    )
    assert results["stored"] == results["env_steps"] == results["served"] + results["missing"]
    assert (
        results["faults"] == {"exception": 1, "death": 2, "hang": 1} and results["reconnects"] >= 2
    )
