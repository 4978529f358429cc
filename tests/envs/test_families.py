"""What each family puts on the wire."""

import json
import socket
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from plugrl_async import StopServing, make_vec
from plugrl_async._base import loading
from plugrl_async.cli.main import main
from plugrl_async.envs import Spot, find_family
from plugrl_async.envs.mujoco.family import MuJoCo
from plugrl_async.envs.outside.env import JsonSplitter, OutsideEnv
from plugrl_async.envs.robots import d4rl
from plugrl_async.errors import ProtocolError
from tests.conftest import ROOT, logged, needs_gl, summary_of
from tests.relay import free_port
from tests.toys import noop, until

FRAME = (84, 84, 1)


def first_request(policy_server, run, arguments):
    requests = []

    def policy(request):
        requests.append(request)
        if len(requests) > 4:
            raise StopServing
        return noop(request)

    summary = run(*arguments.split(), "--num-envs", 2, "--server-host", policy_server(policy))
    assert summary["env_steps"] and not summary["restarts"]
    assert {path.name for path in Path().iterdir() if path.suffix != ".txt"} == {"runs"}
    return requests[-1]


@pytest.mark.parametrize(
    ("arguments", "images", "states", "text", "action"),
    [
        ("atari-v1", dict.fromkeys("0123", FRAME), {}, "BreakoutNoFrameskip-v4", ()),
        ("mujoco-v1", {}, {"obs": (17, "f")}, "HalfCheetah-v5", (6,)),
        ("classic-v1 --env.render", {"env": (400, 600, 3)}, {"obs": (4, "f")}, "CartPole-v1", ()),
        ("probe-v1", {}, {"t": (1, "d"), "a": (3, "d")}, "probe", (3,)),
        ("d4rl-v1", {}, {"obs": (11, "d")}, "hopper-medium-v2", (3,)),
        (
            "gym-v1 --env.name gymnasium.envs:FrozenLake-v1",
            {},
            {"obs": (1, "l")},
            "gymnasium.envs:FrozenLake-v1",
            (),
        ),
        (
            "dummy-v1 --env.img-width 32 --env.text héllo",
            {"base": (224, 32, 3), "wrist": (112, 16, 3)},
            {"robot_state": (10, "d"), "joint_angles": (5, "d")},
            "héllo",
            (7,),
        ),
    ],
)
def test_wire_keys(policy_server, run, arguments, images, states, text, action):
    request = first_request(policy_server, run, arguments)
    assert {key: value.shape[1:] for key, value in request.obs["images"].items()} == images
    assert {key: (v.shape[1], v.dtype.char) for key, v in request.obs["states"].items()} == states
    assert request.obs["text"].tolist() == [text] and request.action_space.shape == action


def test_probe_envs_end_at_3_5_and_7_and_show_their_last_action():
    for index, length in enumerate((3, 5, 7, 3)):
        env = find_family("probe-v1")().make(Spot(local_index=index))
        env.reset()
        results = [env.step(np.full(3, 10.0 * t)) for t in range(length)]
        assert [result[2] for result in results] == [False] * (length - 1) + [True]
        assert (results[-1][0]["t"][0], results[-1][0]["a"][2]) == (length, 10 * (length - 1))


@needs_gl
def test_mujoco_envs_of_one_worker_each_render_their_own_scene(engine):
    make = partial(MuJoCo(name="InvertedPendulum-v5", render=True).make, Spot())
    frames = []
    for workers in (1, 2):
        envs = engine([make] * 2, num_workers=workers, skip=0.5)
        envs.reset(seed=0)
        envs.send(np.array([[[3.0], [-3.0]]] * 2), chunk=True)
        batch = envs.recv(2)
        frames.append(batch.observations["env"][np.argsort(batch.env_ids)])
    assert (frames[0] == frames[1]).all() and (frames[0][0] != frames[0][1]).any()


def test_d4rl_scores_are_normalised():
    family = d4rl.D4RL(name="walker2d-expert-v2")
    assert [round(family.normalized_score(score)) for score in (1.629008, 4592.3)] == [0, 100]


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setattr(loading.importlib.util, "find_spec", lambda name: None)
    assert main(["atari-v1"]) == 2
    assert "pip install 'plugrl-async[atari]'" in capsys.readouterr().err


def test_a_family_from_an_entry_point_and_a_factory_from_the_current_folder(
    run, monkeypatch, tmp_path
):
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text(
        "[plugrl_async.families]\nmine-v1 = mine:Mine\n"
    )
    (tmp_path / "mine.py").write_text(
        "from dataclasses import dataclass\nfrom plugrl_async.envs import Family\n"
        "from tests.toys import Counter\n"
        "def four():\n    return Counter(4)\n"
        "@dataclass\nclass Mine(Family):\n    length: int = 1\n"
        "    def make(self, spot):\n        return Counter(self.length)\n"
    )
    assert run("mine-v1", "--env.length", 3, "--num-episodes", 2)["mean_return"] == 6
    limited = run(
        "--env.factory",
        "mine:four",
        "--num-episodes",
        2,
        "--runner.max-episode-steps",
        2,
        "--env.max-episode-steps",
        3,
    )
    assert limited["mean_return"] == 3


def test_json_is_found_however_tcp_cuts_it():
    messages = [{"a": '}{"\\'}, {"b": {"c": ["é", 1]}}, {}]
    stream = (
        b"\xef\xbb\xbf" + "\r\n".join(json.dumps(m, ensure_ascii=False) for m in messages).encode()
    )
    for size in (1, 2, 7, 999):
        splitter, found = JsonSplitter(40), []
        for at in range(0, len(stream), size):
            splitter.feed(stream[at : at + size])
            found += iter(splitter.take, None)
        assert found == messages


@pytest.mark.parametrize(
    ("reply", "error", "says"),
    [
        (b'{"observation": [' + b"0," * 999, ProtocolError, "exceeds 200 bytes"),
        (b"hello", ProtocolError, "Expected a JSON object"),
        (b'{"observation": [0,]}', ProtocolError, "is not JSON"),
        (b'{"observation": [0]}', ProtocolError, "without reward"),
        (
            b'{"observation": [0, 0], "reward": 0, "terminated": false, "truncated": false}',
            ProtocolError,
            "finite numbers",
        ),
        (b'{"observation": [0', ConnectionError, "has left"),
    ],
)
def test_a_bad_simulator_is_named(reply, error, says):
    port = free_port()

    def simulator():
        with socket.socket() as link:
            until(lambda: link.connect_ex(("127.0.0.1", port)) == 0)
            link.sendall(b'{"actionCount": 1, "observationCount": 1}{"observation": [0.5]}')
            link.recv(99)
            link.sendall(reply)

    threading.Thread(target=simulator).start()
    env = OutsideEnv("127.0.0.1", port, 200)
    assert env.reset()[0].tolist() == [0.5]
    with pytest.raises(error, match=says):
        env.step(np.zeros(1))
    env.close()


def test_the_example_simulator_may_leave_and_return(spawn, stack):
    def simulator():
        process = stack.enter_context(
            subprocess.Popen([sys.executable, ROOT / "examples/simulator.py", str(port)])
        )
        stack.callback(process.kill)
        return process

    port = free_port()
    collector, first = spawn("socket-v1", "--env.port", port, "--json"), simulator()
    logged(collector, "steps/s")
    first.kill()
    simulator()
    before = int(logged(collector, r"([\d,]+) steps \| 1 restarts")[1].replace(",", ""))
    collector.terminate()
    summary = summary_of(collector)
    assert summary["lost_episodes"] == 1 and summary["env_steps"] >= before and summary["episodes"]


@pytest.mark.parametrize(
    ("family", "name", "limit"),
    [
        ("mujoco-v1", "Reacher-v5", 70),
        ("mujoco-v1", "HalfCheetah-v5", 1003),
        ("classic-v1", "Pendulum-v1", 230),
        ("gym-v1", "Pendulum-v1", 230),
        ("gym-v1", "Pendulum-v1", 9),
    ],
)
def test_max_episode_steps_replaces_the_ids_limit(family, name, limit):
    with make_vec(family, 1, env_kwargs={"name": name, "max_episode_steps": limit}) as envs:
        envs.reset(seed=0)
        ends = [envs.step(np.zeros(envs.action_space.shape))[3][0] for _ in range(limit)]
    assert ends.index(True) == limit - 1
