"""Datasets of both formats: what is stored, and what a crash leaves."""

import json
import resource
import shutil
from contextlib import closing
from functools import partial
from pathlib import Path

import minari
import numpy as np
import pytest
from gymnasium import spaces

from perf.soak import soak
from plugrl_async import open_dataset
from plugrl_async._base.spaces import Tree
from plugrl_async.datasets import minari_writer, waiting
from plugrl_async.datasets import recorder as dataset
from plugrl_async.datasets.episodes import About, Episode, Piece, RowLayout
from plugrl_async.datasets.folder import Origin
from plugrl_async.datasets.formats import open_writer
from plugrl_async.datasets.info_text import stack_infos
from plugrl_async.envs import Spot
from plugrl_async.envs.atari.family import Atari
from plugrl_async.errors import ConfigError, StorageError
from plugrl_async.recording import backlog
from plugrl_async.recording.stats import Stats
from tests.conftest import logged, summary_of
from tests.toys import Changeable, Counter, Faulty, Sampled, until
from tests.vector.test_contract import ARRAYS

UNEVEN = ("--env.factory", "tests.toys:uneven", "--num-envs", 4, "--dataset", "set-v0")


@pytest.fixture(params=["minari", "shards"])
def kind(request):
    return request.param


@pytest.fixture
def job(kind):
    return (*UNEVEN, "--dataset-format", kind)


@pytest.fixture
def load(monkeypatch, tmp_path):
    """By Minari's own function, which reads shards too once `open_dataset` is imported."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return lambda name="set-v0": minari.load_dataset(name)


def recording(kind, envs, infos=False, folder="set-v0", **options):
    (stats := Stats()).attach(envs)
    layout = RowLayout(envs.source.table.tree, envs.source.actions, infos)
    writer = open_writer(kind, Path(folder), layout, Origin())
    tasks = ["toy"] * envs.num_envs
    return dataset.DatasetTap(writer, envs.source, stats, tasks, ("test", 0, 0), **options)


@pytest.fixture
def record(kind):
    return partial(recording, kind)


def about(data, key):
    return [said.get(key) for said in data.storage.get_episode_metadata(range(len(data)))]


def assert_whole(data):
    for episode in data:
        obs, steps = episode.observations, np.arange(1, len(episode) + 1)
        assert (obs[:, 0] == obs[0, 0]).all() and obs[0, 1] == 0 and (obs[1:, 1] == steps).all()
        assert (obs[1:, 2] == episode.actions).all() and (episode.rewards == steps).all()
        assert (episode.terminations | episode.truncations).tolist() == (
            steps == steps[-1]
        ).tolist()
    assert data.total_steps == sum(map(len, data))


def assert_no_repeats(data):
    assert len({episode.observations[0, 3] for episode in data}) == len(data)


def test_every_step_is_stored_and_the_same_seeded_command_adds_new_episodes(run, load, job):
    seeded = (*job, "--runner.seed", 3)
    first = run(*seeded, "--skip", 0.5, "--action-horizon", 4, "--num-steps", 500)
    assert first["saved_steps"] == first["env_steps"] == load().total_steps
    second = run(*seeded, "--num-steps", 30)
    data = load()
    assert_whole(data)
    assert_no_repeats(data)
    assert len(data) == first["saved_episodes"] + second["saved_episodes"]
    whole = first["episodes"] + second["episodes"]
    assert about(data, "ending").count("terminated") == whole < len(data)
    assert sorted(filter(None, about(data, "seed"))) == [*range(3, 11)]
    assert data.spec.dataset_id == "set-v0" and "set-v0" in minari.list_local_datasets()


def test_a_name_without_a_version_is_listed_by_minari(run, load, job):
    steps = 0
    for procs in (1, 2):
        steps += run(*job, "--dataset", "mine", "--num-procs", procs, "--num-steps", 20)[
            "env_steps"
        ]
        listed = minari.list_local_datasets()
        assert "mine/proc_000-v0" in listed and open_dataset("mine").total_steps == steps
        assert sum(load(name).total_steps for name in listed) == steps


def test_what_was_reported_as_saved_survives_sigkill(spawn, run, load, job, kind):
    process = spawn(*job, "--inference-ms", 5)
    saved = int(logged(process, r"([\d,]+) saved \| disk full in")[1].replace(",", ""))
    assert_whole(open_dataset("set-v0"))  # while it is written
    if kind == "minari":
        rival = spawn(*job)
        assert rival.wait(60) == 1 and "Another run is writing to set-v0" in rival.log.read_text()
    process.kill()
    process.wait()
    kept = len(load())
    added = run(*job, "--num-steps", 20)["saved_episodes"]
    assert kept >= saved and len(load()) == kept + added and not any(Path().glob("set-v0/.open/*"))
    assert_whole(load())


def test_a_disk_that_takes_no_more_ends_the_run_and_spoils_nothing(spawn, run, load, job):
    process = spawn(*job, "--json", stderr=-3)
    until(lambda: Path("set-v0/data/metadata.json").exists() and len(load()))
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (700, 700))  # writes now stop short
    summary = summary_of(process, 1)
    assert "Writing the dataset set-v0 failed" in summary["error"]
    assert len(load()) >= summary["saved_episodes"] > 0
    run(*job, "--num-steps", 20)
    assert_whole(load())


def test_a_folder_that_vanishes_leaves_nothing_called_saved(engine, record):
    envs = engine([Counter], backend="thread")
    tap = record(envs)
    envs.reset()
    stats = next(tap for tap in envs.source.taps if isinstance(tap, Stats))
    for _ in range(3):
        envs.step([0])
    until(lambda: stats.saved_episodes)
    shutil.rmtree("set-v0")
    with pytest.raises(StorageError, match="removed or replaced"):
        tap.close()
    assert stats.saved_episodes == 0 and not Path("set-v0").exists()


def test_other_spaces_files_and_formats_are_refused(spawn, run):
    run(*UNEVEN, "--num-steps", 5)
    before = Path("set-v0/data/metadata.json").read_text()
    for options, says in (
        (["set-v0"], "another env: the family was gym-v1"),
        (["runs"], "holds other files"),
        (["set-v0", "--dataset-format", "minari"], "has the format shards"),
        (["x" * 300], "cannot be written"),
    ):
        process = spawn("classic-v1", "--dataset", *options)
        assert process.wait(60) and says in process.log.read_text()
    other = RowLayout(Tree(spaces.Discrete(2)), LAYOUT.actions, False)
    with pytest.raises(StorageError, match="another observation space"):
        open_writer("shards", Path("set-v0"), other, Origin())
    assert Path("set-v0/data/metadata.json").read_text() == before


def test_a_folder_keeps_its_format(run):
    run(*UNEVEN, "--num-steps", 5, "--dataset-format", "minari")
    run(*UNEVEN, "--num-steps", 5)
    assert minari.MinariDataset("set-v0/data").total_steps >= 10


@pytest.mark.parametrize(
    ("size", "dtype"), [(0, "f4"), (3, ">f4"), (3, "g"), (2000, ">f4"), (3, "f2")]
)
def test_an_odd_space_is_stored_exactly_or_refused_at_the_start_by_key(kind, size, dtype):
    odd = spaces.Box(-1, 9, (size,), np.dtype(dtype))
    layout = RowLayout(Tree(spaces.Dict(odd=odd)), LAYOUT.actions, False)
    try:
        writer = open_writer(kind, Path("set-v0"), layout, Origin())
    except ConfigError as error:
        assert "observation['odd']" in str(error) and dtype != "f2" and not Path("set-v0").exists()
        return
    rows = np.zeros(2, layout.dtype)
    rows["o0"] = 3
    with closing(writer):
        writer.add(Episode(About(1, 0.0, *[None] * 11), [Piece(rows.tobytes(), [])]))
        writer.commit()
    assert open_dataset("set-v0")[0].observations["odd"].tolist() == [[3] * size] * 2


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_crash_keeps_the_episode_up_to_its_last_real_step(engine, record, load, mode):
    envs = engine([partial(Faulty, "segfault", length=50)], on_error="restart", autoreset_mode=mode)
    tap = record(envs)
    envs.reset(seed=5)
    for chunk in ([1, 2], [3, 4, 99, 5], [6], [7]):
        envs.send(np.array(chunk)[:, None], chunk=True)
        envs.recv()
    tap.close()
    data = load()
    assert [e.actions.tolist() for e in data] == [
        [1, 2, 3, 4],
        [7] if mode == "NextStep" else [6, 7],
    ]
    assert about(data, "ending") == ["fault", "stopped"] and about(data, "first_step") == [0, 4]
    for episode, seed in zip(data, about(data, "seed")):
        assert (Counter().reset(seed=seed)[0] == episode.observations[0]).all()
    assert_whole(data)


class Wild(Counter):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, np.nan if action == 99 else reward, *rest


@pytest.mark.parametrize("chunk", [[1, 99, 2], [1, 99], [99]])
def test_a_nan_reward_is_its_envs_fault_and_is_not_stored(engine, record, load, chunk):
    envs = engine([partial(Wild, 9)], on_error="restart", backend="thread")
    tap = record(envs)
    envs.reset()
    envs.step([5])
    envs.send(np.array(chunk)[:, None], chunk=True)
    assert envs.recv().infos["restarted"].all()
    tap.close()
    assert load()[0].actions.tolist() == [5, *chunk[: chunk.index(99)]]
    assert_whole(load())


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_endings_seeds_and_returns_whatever_the_size_of_a_piece(
    engine, record, load, monkeypatch, mode
):
    monkeypatch.setattr(dataset, "_PIECE_ROWS", 3)
    fns = [partial(Counter, 2), partial(Counter, 7, truncates=True)]
    envs = engine(fns, backend="thread", autoreset_mode=mode)
    tap = record(envs)
    envs.reset(seed=10)
    for t in range(9):
        _, _, terminated, truncated, _ = envs.step([t, t + 1])
        if mode == "Disabled" and (terminated | truncated).any():
            envs.reset(options={"reset_mask": terminated | truncated})
    envs.reset(seed=20)
    envs.step([0, 0])
    tap.close()
    data = load()
    assert_whole(data)
    keys = "env_index", "ending", "seed", "env_seed", "env_episode", "rewards_sum"
    rows = [row[1:] for row in zip(*(about(data, key) for key in keys)) if row[0] == 1]
    assert rows == [
        ("time_limit", 11, 11, 0, 28),
        ("reset", None, 11, 1, 1 if mode == "NextStep" else 3),
        ("stopped", 21, 21, 0, 1),
    ]


def test_exactly_the_first_episodes_to_begin_that_end_whole(engine, record, load):
    fns = [partial(Faulty, length=n) for n in (2, 9, 5)]
    envs = engine(fns, backend="thread", autoreset_mode="SameStep", on_error="restart")
    tap, t = record(envs, exactly=4), 0
    envs.reset()
    while not tap.has_exactly:
        envs.step([0, 0, 99 if (t := t + 1) == 3 else 0])
    tap.close()
    assert [len(episode) for episode in load()] == [2, 2, 5, 9]
    assert_whole(load())


def test_atari_frames_are_exact_and_small_through_the_spill_to_disk(
    engine, record, load, monkeypatch
):
    monkeypatch.setattr(dataset, "_BUFFERED", 200_000)
    monkeypatch.setattr(waiting, "IN_MEMORY", 3000)
    envs = engine([partial(Atari().make, Spot())], autoreset_mode="Disabled")
    tap = record(envs)
    frames = [envs.reset(seed=0)[0][0]] + [envs.step([0])[0][0] for _ in range(18)]
    tap.close()
    assert (load()[0].observations == frames).all()
    assert load().storage.metadata["dataset_size"] * 1e6 < np.size(frames) / 20


def test_nested_spaces_and_text(engine, record, load):
    class WithText(Sampled):
        def __init__(self):
            super().__init__(spaces.Dict([("text", spaces.Text(5)), ("rest", ARRAYS)]))
            self.action_space = spaces.Box(-1, 1, (2,))

    envs = engine([WithText])
    tap = record(envs)
    seen = [envs.reset(seed=0)[0], *(envs.step([[0.5, 1]])[0] for _ in range(2))]
    tap.close()
    for (episode,) in (load(), open_dataset("set-v0")):
        assert episode.observations["text"] == [obs["text"][0] for obs in seen]
        for leaf in envs.source.table.tree.leaves[1:]:
            expected = np.concatenate([leaf.pick(obs, "") for obs in seen])
            np.testing.assert_array_equal(
                leaf.pick(episode.observations, ""), expected, strict=True
            )


def test_infos_on_request(engine, record, load):
    for infos in (False, True):
        envs = engine([partial(Changeable, 4)], backend="thread", autoreset_mode="SameStep")
        tap = record(envs, infos)
        envs.reset()
        envs.send([[0], [2], [3]], chunk=True)
        envs.recv()
        envs.step([1])
        tap.close()
    without, episode = open_dataset("set-v0")
    nan = np.nan
    assert without.infos == {} and episode.infos["say"].tolist() == [None] * 3 + ["so", None]
    assert repr(episode.infos["t"].tolist()) == "[None, 0, 1, None, 3]"
    assert repr(episode.infos["on"].tolist()) == "[None, True, None, None, True]"
    np.testing.assert_equal(episode.infos["x"], [nan, 0, nan, nan, 1])
    assert episode.infos["goal"]["at"][1:3].tolist() == [None, [2, 2]]
    np.testing.assert_equal([*load()][1].infos["x"], episode.infos["x"])


@pytest.mark.parametrize(
    "values", [[2**60 + 1, None], [2**60 + 1, 0.5], [True, 2], [[True, False], None], [2**64, 1]]
)
def test_infos_come_back_exactly(values):
    stacked = stack_infos([{} if value is None else {"k": value} for value in values])
    assert repr(stacked["k"].tolist()) == repr(values)


def test_an_endless_episode_is_stored_in_parts(engine, record, load, monkeypatch):
    monkeypatch.setattr(dataset, "MAX_EPISODE_BYTES", 400)
    envs = engine([partial(Counter, 999)], backend="thread")
    tap = record(envs)
    envs.reset()
    for t in range(15):
        envs.step([t])
    tap.close()
    assert [e.observations[[0, -1], 1].tolist() for e in load()] == [[0, 6], [6, 12], [12, 15]]
    assert np.concatenate([e.actions for e in load()]).tolist() == [*range(15)]
    assert about(load(), "ending") == ["continued", "continued", "stopped"]


def counted(layout, steps):
    """An episode of `Counter`, without the time that stepping it takes."""
    rows, t = np.zeros(steps + 1, layout.dtype), np.arange(steps + 1)
    rows["o0"][:, 1], rows["o0"][1:, 2], rows["a0"][:-1] = t, t[:-1] % 100, t[:-1] % 100
    rows["reward"][:-1], rows["terminated"][-2] = t[1:], True
    said = About(steps, float(t.sum()), "terminated", *[None] * 10)
    return Episode(said, [Piece(rows.tobytes(), [])])


LAYOUT = RowLayout(Tree(Counter.observation_space), Tree(Counter.action_space), False)


@pytest.mark.parametrize("as_released", [False, True])
def test_an_episode_longer_than_an_arrow_batch(load, monkeypatch, as_released):
    if as_released:
        monkeypatch.setattr(minari_writer, "MOST_STEPS", 10**9)
    with closing(open_writer("minari", Path("set-v0"), LAYOUT, Origin())) as writer:
        for steps in (140_000, 10, 20):
            writer.add(counted(LAYOUT, steps))
        writer.commit()
    data = open_dataset("set-v0")
    assert [*map(len, data)] == about(data, "total_steps") == [140_000, 10, 20]
    assert_whole(data)
    assert as_released or [*map(len, load())] == [131_071, 8_929, 10, 20]


def test_a_slow_disk_pushes_back(gate):
    writer = backlog.Backlog("a test")
    writer.add(1 << 30, gate.wait)
    assert writer.congested()
    gate.open()
    assert until(lambda: not writer.congested())
    writer.close()


def test_a_short_chaos_soak(tmp_path):
    results = soak(tmp_path, faults=8, gap=0.1, seed=1, kill_every=7)
    assert not any(results["violations"].values()) and results["exit_code"] == 0, json.dumps(
        results
    )
    assert results["stored"] == results["env_steps"] and len(results["injected"]) == 7
    assert results["stored"] + results["lost_to_kills"] == results["served"] + results["missing"]
