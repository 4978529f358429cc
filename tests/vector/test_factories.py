"""What factories hold is sent and held once, and yet each env has a copy of its own."""

import os
from dataclasses import dataclass
from functools import partial

import numpy as np
import psutil
import pytest

from plugrl_async.errors import ConfigError
from plugrl_async.vector.parent.packing import Packer
from tests.toys import Runs
from tests.vector.test_lifecycle import output_of


def holding(data, count):
    """Distinct factories, as a comprehension makes them."""
    return [partial(Runs, lambda k=k: data) for k in range(count)]


@dataclass
class Task:
    goal: list


LARGE = {
    "array": lambda: np.arange(500_000),
    "strided array": lambda: np.arange(1_000_000)[::2],
    "bytes": lambda: os.urandom(4_000_000),
    "names": lambda: [f"{k:0200}" for k in range(20_000)],
    "small arrays": lambda: {k: np.full(500, k) for k in range(1000)},
    "objects": lambda: {"tasks": [Task([k]) for k in range(20_000)]},
    "records": lambda: [{"text": f"{k:0200}", "score": k / 7} for k in range(20_000)],
    "column of text": lambda: np.array([f"{k:0200}" for k in range(20_000)], object),
    "short lists": lambda: Task([[f"{j} {k:0200}" for k in range(100)] for j in range(100)]),
}


@pytest.mark.parametrize("kind", LARGE)
def test_shared_data_is_sent_once(kind):
    def sent(count):
        packer = Packer(holding(data, count))
        return packer._size + sum(len(factory.data) for factory in packer.pickled)

    data = LARGE[kind]()
    assert sent(20) < 1.1 * sent(1)


@pytest.mark.parametrize("portable", ["0", "1"])
def test_an_array_is_held_once_and_a_write_stays_with_its_env(engine, monkeypatch, portable):
    monkeypatch.setenv("PLUGRL_ASYNC_PORTABLE", portable)
    data = np.ones(1_000_000)
    envs = engine(holding(data, 12), num_workers=1)
    assert envs.call("use", lambda data: (np.add.at(data, 0, 1), data.sum())[1]) == (1e6 + 1,) * 12
    maps = psutil.Process(envs.call("pid")[0]).memory_maps(grouped=False)
    copied = [m.anonymous for m in maps if "plugrl-async" in m.path and m.size >= data.nbytes]
    mapped = 12 if portable == "1" else 11  # in a fork, the first env has the inherited array
    assert copied == [os.sysconf("SC_PAGE_SIZE")] * mapped and data[0] == 1


def test_what_cannot_change_is_one_object_and_the_rest_is_copied(engine):
    data = {"blob": bytes(10_000), "names": [f"name {k}" for k in range(300)]}
    data["tasks"] = [Task([k]) for k in range(300)]

    def change(data):
        data["names"].pop()
        data["tasks"][0].goal.append(1)
        return id(data["blob"]), id(data["names"][0]), len(data["names"]), *data["tasks"][0].goal

    results = engine(holding(data, 3), num_workers=1).call("use", change)
    assert results[1] == results[2] and {result[2:] for result in results} == {(299, 0, 1)}


@pytest.mark.parametrize(
    ("kind", "place"),
    [
        ("records", lambda data: (data[7], "text")),
        ("records", lambda data: (data[7], "score")),
        ("column of text", lambda data: (data, 7)),
        ("short lists", lambda data: (data.goal[7], 7)),
    ],
)
def test_values_are_held_once_even_inside_what_each_env_may_change(engine, kind, place):
    def replace(data):
        holder, key = place(data)
        value, holder[key] = holder[key], None
        return value, id(value)

    data = LARGE[kind]()
    results = engine(holding(data, 3), num_workers=1).call("use", replace)
    assert results[1] == results[2] and {value for value, _ in results} == {replace(data)[0]}


def test_one_object_stays_one_object(engine):
    tasks = [Task([k]) for k in range(300)]
    looped = Task([])
    looped.goal = [Task([looped]) for _ in range(300)]
    data = {"all": tasks, "again": tasks, "first": tasks[0], "copy": list(tasks), "loop": looped}

    def look(x):
        same = x["all"] is x["again"], x["all"][0] is x["first"] is x["copy"][0]
        return *same, x["loop"].goal[0].goal[0] is x["loop"]

    assert engine(holding(data, 2)).call("use", look) == ((True,) * 3,) * 2


def test_a_rebuilt_env_gets_the_data_as_it_first_was(engine):
    data = np.zeros(100_000)
    envs = engine(holding(data, 1), on_error="restart")
    envs.reset()
    data[0] = 1
    envs.call("use", lambda data: data.fill(2))
    os.kill(envs.call("pid")[0], 9)
    envs.step([0])
    assert envs.call("use", np.sum) == (0,)


def test_a_mapped_file_and_shared_memory_stay_shared():
    body = """
        from multiprocessing.shared_memory import SharedMemory
        file, memory = np.memmap("table", "u1", "w+", 16, (4,)), SharedMemory(create=True, size=4)
        def write():
            file[0] = memory.buf[0] = 7
        AsyncVectorEnvWithSkipping([lambda: Runs(write)]).close()
        print(file[0], memory.buf[0])
        memory.unlink()  # which fails if a worker has done so
    """
    assert output_of(body) == ["7", "7"]


@pytest.mark.keeps_descriptors
def test_a_tensor_is_sent_once_and_one_in_shared_memory_is_never_copied(engine):
    torch = pytest.importorskip("torch")
    weights = torch.nn.Linear(300, 300)
    assert max(len(factory.data) for factory in Packer(holding(weights, 2)).pickled) < 10_000
    shared = torch.zeros(1).share_memory_()
    with pytest.raises(ConfigError, match=r'would arrive as a copy.*context="fork"'):
        Packer(holding(shared, 1))
    for workers in (None, 1):
        shared.zero_()
        envs = engine(holding(shared, 3), num_workers=workers)
        shared += 5
        assert envs.call("use", float) == (5.0,) * 3
