"""The shards format from outside, its commits, and the commands for datasets."""

import json
import os
import pickle
from contextlib import closing
from pathlib import Path

import duckdb
import minari
import numpy as np
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from plugrl_async import open_dataset
from plugrl_async._base.spaces import Tree
from plugrl_async.cli.main import main
from plugrl_async.datasets import shard_files
from plugrl_async.datasets.episodes import About, Episode, Piece, RowLayout
from plugrl_async.datasets.folder import Origin, dataset_id
from plugrl_async.datasets.formats import open_writer
from plugrl_async.datasets.seeds import claim_seeds
from plugrl_async.errors import ConfigError
from tests.datasets.test_dataset import (  # noqa: F401
    LAYOUT,
    UNEVEN,
    about,
    assert_no_repeats,
    assert_whole,
    counted,
    load,
)

SHARDS = (*UNEVEN, "--dataset-format", "shards")


def writer_of(folder="set-v0", layout=LAYOUT):
    return closing(open_writer("shards", Path(folder), layout, Origin()))


@pytest.mark.keeps_descriptors
def test_runs_of_any_number_of_processes_write_one_dataset_that_other_tools_read(run):
    job = *SHARDS, "--runner.seed", 0, "--num-steps", 200
    steps = sum(run(*job, "--num-procs", count)["env_steps"] for count in (2, 1))
    data = open_dataset("set-v0")
    assert data.total_steps == steps and {*about(data, "process")} == {0, 1}
    assert_whole(data)
    assert_no_repeats(data)
    assert len(pq.read_table("set-v0/data/steps")) == steps + len(data)
    with duckdb.connect() as database:
        rows = database.sql(
            "SELECT id, sum(reward), max(observation[2]) FROM 'set-v0/data/steps/*.parquet' "
            "JOIN 'set-v0/data/episodes/*.parquet' USING (episode) GROUP BY id ORDER BY id"
        ).fetchall()
    assert rows == [(e.id, e.rewards.sum(), len(e)) for e in data]


@pytest.mark.parametrize(
    ("shape", "dtype", "axis"),
    [
        ((4, 32, 32), "u1", 0),
        ((32, 32, 4), "u1", -1),
        ((3, 20, 20), "f4", 0),
        ((40, 40), "u1", None),
    ],
)
def test_a_stack_is_stored_once_and_comes_back_bit_for_bit(monkeypatch, shape, dtype, axis):
    monkeypatch.setattr(shard_files, "GROUP_ROWS", 20)
    layout = RowLayout(Tree(spaces.Box(0, 255, shape, dtype)), LAYOUT.actions, False)
    rng, rows = np.random.default_rng(0), np.zeros(41, layout.dtype)
    rows["o0"] = np.frombuffer(rng.bytes(rows["o0"].nbytes), dtype).reshape(-1, *shape)  # with NaNs
    frames = np.moveaxis(rows["o0"], axis % 4 or 1, 1) if axis is not None else []
    for t in [t for t in range(1, len(frames)) if t != 7]:  # the env may break the pattern
        frames[t, :-1] = frames[t - 1, 1:]
    with writer_of(layout=layout) as writer:
        for _ in range(2):
            pieces = [Piece(rows[k : k + 11].tobytes(), []) for k in range(0, 41, 11)]
            writer.add(Episode(About(40, 0.0, *[None] * 11), pieces))
        writer.commit()
    assert [e.observations.tobytes() for e in open_dataset("set-v0")] == [rows["o0"].tobytes()] * 2
    cells = pq.read_table("set-v0/data/steps")["observation"].to_pylist()
    whole = [k for k, cell in enumerate(cells) if len(cell) == rows["o0"][0].nbytes]
    assert whole == ([*range(82)] if axis is None else [0, 7, 22, 41, 48, 52, 74])


def test_the_index_has_few_files_and_old_readers_keep_their_view(monkeypatch):
    monkeypatch.setattr(shard_files, "INDEX_ROWS", 4)
    with writer_of() as first, writer_of() as second:
        for steps in range(1, 11):
            writer = (first, second)[steps % 2]
            writer.add(counted(LAYOUT, steps))
            writer.commit()
            if steps == 2:
                early = open_dataset("set-v0")
    data = pickle.loads(pickle.dumps(open_dataset("set-v0")))
    assert [*map(len, data)] == [*range(1, 11)] and [*map(len, early)] == [1, 2]
    assert len(os.listdir("set-v0/data/episodes")) == 3 and len({*about(data, "episode")}) == 10


def test_convert_there_and_back_and_inspect(run, load, capsys):  # noqa: F811
    job = "--env.factory", "tests.toys:Film", "--num-envs", 2, "--runner.seed", 1, "--dataset-infos"
    run(*job, "--dataset", "set-v0", "--num-steps", 50, "--dataset-format", "minari")
    assert (
        main(["convert", "set-v0", "shards-v0"]) == main(["convert", "shards-v0", "back-v0"]) == 0
    )
    assert main(["convert", "set-v0", "back-v0"]) == main(["convert", "set-v0", "back"]) == 2
    first, last = load(), load("back-v0")
    np.testing.assert_equal([*map(vars, last)], [*map(vars, first)])
    assert all(about(first, key) == about(last, key) for key in About._fields)
    assert last.env_spec == first.env_spec and len(minari.list_local_datasets()) == 3
    assert claim_seeds(Path("back-v0"), 1, 2, 50) == 3
    assert minari.combine_datasets([open_dataset("shards-v0")] * 2, "two-v0").total_steps >= 100
    capsys.readouterr()
    assert main(["inspect", "shards-v0", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["verified"] and (found["format"], found["steps"]) == ("shards", first.total_steps)
    assert found["runs"][0]["setups"][0]["env"]["factory"] == "tests.toys:Film"
    shard = Path("shards-v0/data/steps/0000000.parquet")
    data, footer = bytearray(shard.read_bytes()), pq.read_metadata(shard).row_group(0).column(4)
    data[footer.data_page_offset + footer.total_compressed_size - 5] ^= 1
    shard.write_bytes(data)
    Path("back-v0/data/1/part-0.arrow").unlink()
    for damaged in ("shards-v0", "back-v0"):
        assert main(["inspect", damaged]) == 1 and "cannot be read" in capsys.readouterr().out
    with pytest.raises(ConfigError, match="no dataset in runs"):
        open_dataset("runs")


def test_each_game_is_recovered_and_another_env_is_refused(spawn, run):
    games = ["PongNoFrameskip-v4", "SpaceInvadersNoFrameskip-v4"]
    job = "atari-v1", "--dataset", "set-v0", "--num-steps", 6, "--num-envs", 2, "--env.name"
    run(*job, *games)
    refused = spawn(*job, games[0], "--env.full-action-space")
    assert refused.wait(100) == 2 and "another env: --env.name was [" in refused.log.read_text()
    data = open_dataset("set-v0")
    assert about(data, "env") == games
    for k, rom in enumerate(["pong", "space_invaders"]):
        with data.filter_episodes(lambda e, k=k: e.id == k).recover_environment() as env:
            assert env.unwrapped.env._game.rom == rom and env.action_space.n == 18
    with pytest.raises(ConfigError, match=r"has the tasks .*task='Pong"):
        data.recover_environment()


def test_env_arguments_and_wrappers_are_recovered(run):
    Path("job.yaml").write_text("env:\n  name: Pendulum-v1\n  kwargs: {g: 2.5}\n")
    job = "classic-v1", "--config", "job.yaml", "--num-steps", 3, "--runner.seed", 0
    run(*job, "--dataset", "plain-v0", "--env.max-episode-steps", 2)
    env = open_dataset("plain-v0").recover_environment()
    assert (env.unwrapped.g, env.spec.max_episode_steps) == (2.5, 2)
    assert "plugrl" not in env.spec.entry_point
    stack = "gymnasium.wrappers:FrameStackObservation(2, padding_type='zero')"
    run(*job, "--dataset", "stacked-v0", "--env.wrappers", stack, "--env.kwargs", "g=1")
    data = open_dataset("stacked-v0")
    env = data.recover_environment()
    assert (env.reset(seed=0)[0] == data[0].observations[0]).all()
    assert (env.step(data[0].actions[0])[0] == data[0].observations[1]).all()


def test_ids_follow_the_place_below_minaris_root(monkeypatch, tmp_path):
    assert dataset_id(Path("data/walk-v2/proc_001-v0")) == "walk-v2/proc_001-v0"
    assert dataset_id(Path("data/my walk")) == "my_walk-v0"
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    assert dataset_id(Path("robots/walk-v2")) == "robots/walk-v2"


def test_claimed_seeds_never_overlap(tmp_path):
    claims = [(0, 4), (100, 4), (0, 4), (2, 96), (50, 1)]
    assert [claim_seeds(tmp_path, *claim, 0) for claim in claims] == [0, 100, 4, 104, 50]


@pytest.mark.filterwarnings("ignore")
def test_a_dataset_of_minaris_own_becomes_shards(load):  # noqa: F811
    seen, steps = np.ones((3, 4), np.float32), ([0, 1], [1.0, 1.0], [False, True], [False, False])
    buffers = [
        EpisodeBuffer(None, seed, None, seen * k, *steps) for k, seed in enumerate((1, 2**64 - 1))
    ]
    original = minari.create_dataset_from_buffers(
        "theirs-v0", buffers, "CartPole-v1", data_format="arrow"
    )
    assert main(["convert", "theirs-v0", "set-v0"]) == 0
    assert about(load(), "seed") == [1, 2**64 - 1] and load().env_spec.id == "CartPole-v1"
    np.testing.assert_equal([x.observations for x in load()], [x.observations for x in original])
