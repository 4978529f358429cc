"""What a kill, a power cut, a full disk or a flipped bit does to a dataset."""

import errno
import os
import pickle
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from plugrl_async import open_dataset
from plugrl_async.cli.main import main
from plugrl_async.datasets import journal, sealed_parquet, shard_files, shard_writer
from plugrl_async.datasets.folder import Origin
from plugrl_async.datasets.formats import open_writer
from plugrl_async.errors import StorageError
from plugrl_async.recording import files
from plugrl_async.recording.stats import Stats
from tests.datasets.test_dataset import LAYOUT, assert_whole, counted, kind, record  # noqa: F401
from tests.toys import Counter, until


def writer_of(kind):  # noqa: F811
    return closing(open_writer(kind, Path("set-v0"), LAYOUT, Origin("run")))


def lengths():
    return [*map(len, open_dataset("set-v0"))]


def write(writer, steps, last):
    writer.add(counted(LAYOUT, steps))
    writer.commit(last)


@pytest.fixture
def slow_shards(monkeypatch):
    """No shard is published because its time has come."""
    monkeypatch.setattr(shard_writer, "FIRST_SHARD_SECONDS", 1e9)
    monkeypatch.setattr(shard_writer, "SHARD_SECONDS", 1e9)


def test_an_episode_survives_a_kill_before_its_shard_is_published(spawn, run):
    Path("slow.py").write_text(
        "from plugrl_async.datasets import shard_writer\n"
        "from tests.awkward import Halting\n"
        "shard_writer.FIRST_SHARD_SECONDS = 1e9\n"
    )
    job = "--env.factory", "slow.py:Halting", "--dataset", "set-v0", "--exp-name", "x", "--resume"
    process = spawn(*job)
    until(lambda: Path("go.reached").exists() and len(lengths()) == 20)
    process.kill()
    process.wait()
    assert not os.listdir("set-v0/data/steps") and lengths() == [3] * 20
    Path("go").touch()
    assert run(*job, "--num-steps", 70)["saved_steps"] == sum(lengths()) < 80
    assert len(pq.read_table("set-v0/data/episodes")) == len(lengths())
    assert not os.listdir("set-v0/data/journals")
    assert_whole(open_dataset("set-v0"))


def test_a_reader_keeps_the_episodes_of_a_journal_that_is_published_meanwhile(
    slow_shards, monkeypatch
):
    monkeypatch.setattr(shard_files, "GROUP_ROWS", 4)
    with writer_of("shards") as first, writer_of("shards") as second:
        write(first, 3, True)
        write(first, 4, False)
        write(second, 5, False)
        early = pickle.dumps(open_dataset("set-v0"))
        assert [*map(len, pickle.loads(early))] == [3, 4, 5]
        second.commit()
        first.commit()
    assert [*map(len, pickle.loads(early))] == [3, 4, 5] and lengths() == [3, 5, 4]


@pytest.mark.parametrize(("kind", "index_rows"), [("shards", 1), ("shards", 100), ("minari", 1)])
def test_a_power_cut_at_any_point(slow_shards, monkeypatch, kind, index_rows):  # noqa: F811
    """The disk keeps a file's bytes once they are synced, and a name once its folder is."""
    monkeypatch.setattr(shard_files, "INDEX_ROWS", index_rows)
    synced, listings, disks, fsync, saved = {}, {}, [], os.fsync, 0
    data = Path("set-v0/data").absolute()

    def listing(folder):
        return {x: None if x.is_dir() else x.stat().st_ino for x in folder.glob("[!.]*")}

    def disk(list_folder, folder=data):
        found = {}
        for path, inode in list_folder(folder).items():
            found |= disk(list_folder, path) if inode is None else {path: synced.get(inode, b"")}
        return found

    def note_disks():  # with only the names that were synced, and with all
        disks.extend([(saved, disk(lambda x: listings.get(x, {}))), (saved, disk(listing))])

    def sync(descriptor):
        fsync(descriptor)
        if (path := Path(os.readlink(f"/dev/fd/{descriptor}"))).is_dir():
            listings[path] = listing(path)
        else:
            synced[path.stat().st_ino] = path.read_bytes()
            os.link(path, f"kept-{len(disks)}")  # or its inode could be used again
        note_disks()

    with monkeypatch.context() as patched:
        patched.setattr(os, "fsync", sync)
        with writer_of(kind) as writer:
            for steps, last in ((3, True), (4, False), (5, True)):
                write(writer, steps, last)
                saved = writer.saved["episodes"]
                note_disks()
    unique = {(saved, *sorted(disk.items())) for saved, disk in disks if saved}
    for saved, *disk in unique:
        shutil.rmtree("set-v0")
        for path, content in disk:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        assert len(kept := lengths()) >= saved and kept == [3, 4, 5][: len(kept)]
        with writer_of(kind) as writer:
            write(writer, 9, True)
        assert lengths() == [*kept, 9]
        if kind == "shards":
            assert pq.read_table("set-v0/data/episodes")["total_steps"].to_pylist() == [*kept, 9]
            assert len(pq.read_table("set-v0/data/steps")) == sum(kept) + len(kept) + 10
    assert len(unique) > 8


def test_many_episodes_are_synced_with_their_file_system(monkeypatch):
    synced, sync = [], files._sync_file_system
    monkeypatch.setattr(files, "_sync_file_system", lambda x: synced.append(x) or sync(x))
    with writer_of("minari") as writer:
        for _ in range(70):
            writer.add(counted(LAYOUT, 1))
        writer.commit()
    assert synced == [Path("set-v0/data")]


def test_no_flipped_bit_changes_what_is_read(kind, slow_shards, capsys):  # noqa: F811
    def contents():
        data = open_dataset("set-v0")
        said = data.storage.get_episode_metadata(range(len(data)))
        return repr([data.total_steps, data.observation_space, *said, *map(vars, data)])

    with writer_of(kind) as writer:
        write(writer, 3, True)
        write(writer, 4, False)
    whole, rng = contents(), np.random.default_rng(0)
    for path in [x for x in Path("set-v0/data").rglob("*") if x.is_file()]:
        good, noticed = path.read_bytes(), 0
        for bit in rng.choice(8 * len(good), 40).tolist():
            bad = bytearray(good)
            bad[bit // 8] ^= 1 << bit % 8
            path.write_bytes(bad)
            try:
                assert contents() == whole
            except StorageError as error:
                assert str(path) in str(error) and "\n" not in str(error)
                noticed += 1
                assert noticed > 1 or main(["inspect", "set-v0"]) == 1
        path.write_bytes(good)
        assert noticed > 20
    assert "Verified" not in capsys.readouterr().out


def test_a_cut_index_stops_a_run_with_one_line(capsys):
    with writer_of("shards") as writer:
        write(writer, 3, True)
    (index,) = Path("set-v0/data/episodes").iterdir()
    index.write_bytes(index.read_bytes()[:500])
    assert main(["classic-v1", "--dataset", "set-v0"]) == 1
    assert f"error: The index cannot be read: {index}" in capsys.readouterr().err


def test_what_fits_on_a_full_disk_is_saved_and_the_rest_is_counted(engine, record, monkeypatch):  # noqa: F811
    def with_quota(write):
        def limited(target, data, *arguments, **options):
            used = sum(x.stat().st_size for x in Path("set-v0").rglob("*") if x.is_file())
            if used + len(data) > room:
                raise OSError(errno.ENOSPC, "No space left on device")
            return write(target, data, *arguments, **options)

        return limited

    envs = engine([lambda: Counter(10**9)] * 3, backend="inline")
    tap = record(envs)
    stats = next(tap for tap in envs.source.taps if isinstance(tap, Stats))
    envs.reset()
    for k, steps in enumerate((5, 4000, 7)):
        envs.send(np.ones((steps, 1), int), [k], chunk=True)
        envs.recv()
    room = sum(x.stat().st_size for x in Path("set-v0").rglob("*") if x.is_file()) + 12_000
    for owner, name in (
        (journal, "write_all"),
        (sealed_parquet, "write_all"),
        (Path, "write_bytes"),
        (Path, "write_text"),
    ):
        monkeypatch.setattr(owner, name, with_quota(getattr(owner, name)))
    with pytest.raises(StorageError, match=r"No space left.* 4,000 steps are not stored"):
        tap.close()
    assert lengths() == [5, 7] and (stats.saved_steps, stats.unsaved_steps) == (12, 4000)
