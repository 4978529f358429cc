"""Random access to a dataset: `transitions`, `sequences` and `of_task`."""

import os
import pickle
import shutil
from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from plugrl_async import open_dataset
from plugrl_async._base.spaces import Tree
from plugrl_async.datasets.reader import Reader
from plugrl_async.errors import ConfigError, StorageError
from plugrl_async.rollout import Stream
from tests.datasets.test_dataset import recording
from tests.toys import Counter, Film, Sampled

MIXED = spaces.Dict(
    say=spaces.Text(9), parts=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (1500,))])
)


class Speaking(Sampled):
    def __init__(self):
        super().__init__(MIXED)
        self.action_space = MIXED["parts"]


def stacked_last():
    space = spaces.Box(0, 255, (64, 64, 3), np.uint8)
    return gym.wrappers.TransformObservation(Film(), lambda x: x["stack"].transpose(1, 2, 0), space)


ENVS = {
    "vectors": [partial(Counter, n, truncates=n == 4) for n in (1, 4, 7)],
    "pictures": [partial(Film, n) for n in (2, 11)],
    "frames last": [stacked_last],
    "texts": [Speaking] * 2,
}


@pytest.fixture
def store(engine):
    def play(fns, kind="shards", steps=24, seed=0):
        envs = engine(fns, backend="inline")
        envs.single_action_space.seed(seed)
        with closing(recording(kind, envs)):
            stream, tree = Stream(envs, seed), Tree(envs.single_action_space)
            for _ in range(steps):
                rows = [envs.single_action_space.sample() for _ in stream.ready().env_ids]
                stream.act(
                    tree.nest([np.array([x.pick(r, "") for r in rows]) for x in tree.leaves])
                )
        return open_dataset("set-v0")

    return play


def steps_of(dataset, episode, start, stop):
    """By plain slices of an episode."""

    def sliced(space, values, shift=0):
        tree = Tree(space)
        return tree.nest([x.pick(values, "")[start + shift : stop + shift] for x in tree.leaves])

    return {
        "observations": sliced(dataset.observation_space, episode.observations),
        "actions": sliced(dataset.action_space, episode.actions),
        "rewards": episode.rewards[start:stop],
        "next_observations": sliced(dataset.observation_space, episode.observations, 1),
        "terminated": episode.terminations[start:stop],
        "truncated": episode.truncations[start:stop],
    }


def assert_samples_are_the_steps(dataset):
    rows, at = dataset.transitions(), 0
    for episode in dataset:
        np.testing.assert_equal(
            rows[at : at + len(episode)], steps_of(dataset, episode, 0, len(episode))
        )
        at += len(episode)
    assert at == len(rows) == dataset.total_steps > 0


@pytest.mark.parametrize("kind", ["minari", "shards"])
@pytest.mark.parametrize("name", ENVS)
def test_samples_are_the_steps_and_no_sequence_crosses_an_end(store, kind, name):
    dataset = store(ENVS[name], kind)
    assert_samples_are_the_steps(dataset)
    for length in {1, 2, max(map(len, dataset))}:
        sequences = dataset.sequences(length)
        expected = [
            steps_of(dataset, episode, start, start + length)
            for episode in dataset
            for start in range(len(episode) - length + 1)
        ]
        np.testing.assert_equal(list(sequences), expected)
        order = np.random.default_rng(0).permutation(len(sequences)).tolist()
        np.testing.assert_equal(sequences.__getitems__(order), [expected[k] for k in order])


@pytest.mark.keeps_descriptors
@pytest.mark.parametrize("workers", [0, 2])
def test_a_data_loader_takes_them(store, workers):
    from torch.utils.data import DataLoader

    rows = store(ENVS["pictures"]).transitions()
    rows[0]  # so that the workers inherit an open cache
    seen = []
    for batch in DataLoader(rows, 7, shuffle=True, num_workers=workers):
        for k, at in enumerate(batch["next_observations"]["at"].tolist()):
            assert (
                batch["next_observations"]["stack"][k].numpy() == Film.picture(*at)["stack"]
            ).all()
            seen.append(at)
    assert sorted(seen) == sorted(rows[:]["next_observations"]["at"].tolist())
    assert len(pickle.dumps(rows)) < 100_000
    np.testing.assert_equal(pickle.loads(pickle.dumps(rows))[3], rows[3])


def test_what_may_be_an_index(store):
    dataset = store(ENVS["vectors"])
    rows = dataset.transitions()
    every = rows[:]["observations"]
    for index in (-1, [], [[0, 1], [2, -3]], np.uint8(2), every[:, 1] > 1, slice(9, 2, -2)):
        np.testing.assert_array_equal(rows[index]["observations"], every[index], strict=True)
    for index in (len(rows), [0, -len(rows) - 1]):
        with pytest.raises(IndexError, match=f"There are {len(rows)}"):
            rows[index]
    for index in ("rewards", 1.0):
        with pytest.raises(TypeError, match="whole numbers"):
            rows[index]
    for steps, message in ((0, "1 or more"), (1.5, "1 or more"), (8, "longest has 7")):
        with pytest.raises(ConfigError, match=message):
            dataset.sequences(steps)
    with pytest.raises(ConfigError, match=r"The tasks are \['toy'\]"):
        dataset.of_task("Toy")


@pytest.mark.parametrize("kind", ["minari", "shards"])
def test_each_episode_is_prepared_once_and_only_if_it_is_wanted(store, kind, monkeypatch):
    def counting(self, numbers, get=Reader.get_episodes):
        read.extend(numbers)
        return get(self, numbers)

    first, read = store(ENVS["vectors"], kind), []
    long = first.filter_episodes(lambda episode: len(episode) == 7)
    with monkeypatch.context() as patch:
        patch.setattr(Reader, "get_episodes", counting)
        early = long.transitions()
        assert read == long.episode_indices.tolist()
        grown = store(ENVS["vectors"], kind, seed=5)
        grown.transitions(), grown.sequences(2), first.of_task("toy").transitions()
        assert sorted(read) == list(range(len(grown))) and len(grown) > len(first)
    assert_samples_are_the_steps(grown)
    np.testing.assert_equal(early[:7], steps_of(long, long[0], 0, 7))


def test_damage_to_the_cache_never_gives_a_wrong_sample(store):
    dataset = store(ENVS["pictures"])
    expected, errors = dataset.transitions()[:], 0
    files = sorted(Path("set-v0/.samples").glob("v*"))
    whole, rng = [path.read_bytes() for path in files], np.random.default_rng(0)
    for k in rng.integers(2, size=40):
        damaged = bytearray(whole[k])
        damaged[rng.integers(len(damaged))] ^= 1 << rng.integers(8)
        for path, content in zip(files, whole):
            path.write_bytes(damaged if path == files[k] else content)
        try:
            np.testing.assert_equal(dataset.transitions()[:], expected)
        except StorageError as error:
            errors += "Delete its folder" in str(error)
    assert errors > 10
    for path in files:  # as by a kill, or a copy that was cut short
        os.truncate(path, path.stat().st_size - 5)
        assert_samples_are_the_steps(dataset)
    stale = dataset.transitions()
    shutil.rmtree("set-v0/.samples")
    assert_samples_are_the_steps(dataset)
    with pytest.raises(StorageError, match="damaged or gone"):
        stale[0]


def test_a_dataset_that_cannot_be_written_has_its_cache_elsewhere(store, monkeypatch, tmp_path):
    dataset = store(ENVS["vectors"])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    assert_samples_are_the_steps(dataset)
    dataset.transitions(cache="named")
    folders = {path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("*.steps")}
    assert folders == {"home", "named"}
    with pytest.raises(StorageError, match="cache="):
        dataset.transitions(cache="set-v0/data/metadata.json/below")
