"""What an agent has for training: the buffer, tasks, a run folder, and curves of its own."""

import pickle
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from plugrl_async import RemoteVectorEnv, collect, open_dataset, serve_agent
from plugrl_async.cli.main import main
from plugrl_async.envs import Family, Spot
from plugrl_async.envs.building import family_factory
from plugrl_async.errors import ConfigError, NotReady, ServerError, StorageError
from plugrl_async.recording.files import read_lines
from plugrl_async.rollout import RolloutBuffer, Stream
from plugrl_async.server import agent_run
from tests.agents import Keeper
from tests.conftest import logged, scrape
from tests.learning.test_kit import scaled_inside
from tests.plain_client import PlainClient
from tests.server.test_agent import QUICK, served
from tests.toys import Counter, Faulty, until

ODD_NAME = 'a "b"\n<script>'


def value_of(obs):
    return obs[:, 1] + obs[:, 3]


def valued(request):
    return np.zeros(len(request), int), {"values": value_of(request.observations)}


@pytest.mark.parametrize("horizon", [1, 2])
def test_an_agents_rollout_has_gae_along_each_env_and_true_returns(policy_server, horizon):
    agent, buffer = Keeper(valued, info_keys=["t"]), RolloutBuffer(0.9, 0.8, info_keys=["t"])
    url = policy_server(agent=agent, action_horizon=horizon)
    for count in (1, 2):
        collect([partial(scaled_inside, 5), partial(Counter, 4)], url, num_steps=45, **QUICK)
        until(partial(agent.has_lost, count))
    for steps in agent.steps:
        buffer.add(steps)
    r, ahead, row = buffer.rollout(value_of), {}, sum(map(len, agent.steps))
    for steps in reversed(agent.steps):
        for k in reversed(range(len(steps))):
            discount, i, row = 0.9 ** steps.steps[k], steps.env_ids[k], row - 1
            after = value_of(steps.next_observations)[k] * ~steps.terminated[k]
            chain = 0.8 * ahead.get(i, 0) * ~(steps.terminated | steps.truncated)[k]
            ahead[i] = steps.rewards[k] + discount * (after + chain) - steps.extras["values"][k]
            assert r.advantages[row] == pytest.approx(ahead[i], abs=1e-4)
    assert r.actions.shape == (len(r), 2)[:horizon] and r.infos["_t"].all() and len(ahead) == 4
    assert len(r.episodes) == (r.terminated | r.truncated).sum() == len({x.id for x in r.episodes})
    found = {(x.steps, x.episode_return, x.final_info["t"], x.truncated) for x in r.episodes}
    assert found == {(5, 15, 5, True), (4, 10, 4, False)}


def test_a_plain_clients_episodes_are_counted_for_the_agent(policy_server):
    with PlainClient(policy_server(agent=(agent := Keeper()), discrete_actions=2)) as client:
        for done in ([], [7], [3]):
            client.infer([3, 7])
            client.feedback([3, 7], done)
    until(lambda: agent.has_lost(1))
    found = [(x.env_index, x.steps, x.episode_return) for s in agent.steps for x in s.episodes]
    assert found == [(1, 2, 2), (0, 3, 3)]


@dataclass(kw_only=True)
class Lengths(Family):
    """An env's observations begin with its task's number."""

    def task(self, spot):
        return f"task {spot.index % 3}"

    def make(self, spot):
        env = Faulty(length=4)
        env.observe = lambda action: np.array([spot.index % 3, env.t, action, 0], float)
        return env


def of_family(numbers):
    return [family_factory(Lengths(), Spot(i), None, None) for i in numbers]


def says_its_task(rows):
    return [f"task {x:.0f}" for x in rows.observations[:, 0]] == rows.tasks.tolist()


@pytest.mark.parametrize("batching", ["padded", "compact"])
def test_each_row_behind_the_server_says_its_task(policy_server, batching):
    def choose(request):
        return np.where((request.env_ids == 1) & ~request.first, 99, 0)  # one is restarted

    agent = Keeper(choose, info_keys=["task"], batch_sizes=[4])
    options = {"num_steps": 60, "on_error": "restart", "batching": batching}
    collect(of_family(range(5)), policy_server(agent=agent), **options, **QUICK)
    until(lambda: agent.has_lost(1))
    assert max(x.env_ids.max() for x in agent.steps) == 5
    for rows in (*agent.requests, *agent.steps):
        assert says_its_task(rows) and (rows.infos["task"] == rows.tasks).all()
    assert {x.task for s in agent.steps for x in s.episodes} == {"task 0", "task 1", "task 2"}


def test_hosts_that_have_one_task_each_make_a_run_of_several(env_host):
    urls = [env_host(of_family([i, i + 3]), backend="thread") for i in (0, 2)]
    with RemoteVectorEnv(urls) as envs:
        ready = (stream := Stream(envs)).ready()
        steps = stream.act(np.zeros(4, int))
    assert (
        says_its_task(ready) and says_its_task(steps) and (steps.infos["task"] == steps.tasks).all()
    )


@pytest.mark.parametrize("length", [3, 10**6])
def test_an_info_key_that_never_comes_is_reported_once(length, logs):
    agent = Keeper(info_keys=["t", "fresh", "tt"])
    served(agent, lambda url: collect([partial(Counter, length)], url, num_steps=9, **QUICK))
    (warning,) = [line for line in logs if "info_keys" in line]
    assert "'tt'" in warning


class Logging(Keeper):
    """Counts its updates in a checkpoint, and has a new version after each."""

    def start(self):
        saved = self.run_dir / "count.txt"
        self.version = int(saved.read_text()) if saved.exists() else 0
        (self.run_dir / "evaluating.txt").write_text(str(self.evaluating))

    def learn(self, transitions):
        with self.updating():
            self.log({"count": self.version, ODD_NAME: np.float32([0.5]), "lost": np.nan})

    def act(self, request):
        return np.full(len(request), self.version % 100)

    def checkpoint(self):
        (self.run_dir / "count.txt").write_text(str(self.version))


AGENT = "--agent", f"{__name__}:Logging"
JOB = "gym-v1", "--env.factory", "tests.toys:Counter", "--num-envs", 2


def assert_has_the_curves(folder):
    lines = list(read_lines(folder / "agent.jsonl"))
    assert [line["values"]["count"] for line in lines] == list(range(len(lines)))
    assert (np.diff([line["steps"] for line in lines]) >= 0).all() and len(lines) > 9
    assert main(["report", str(folder)]) == 0
    page = (folder / "report.html").read_text()
    assert "The agent's count" in page and "&lt;script&gt;" in page and "<script>" not in page
    events = b"".join(x.read_bytes() for x in (folder / "tensorboard/agent").iterdir())
    assert events.count(b"agent/count") == len(lines)


def test_an_embedded_agent_has_the_runs_folder_and_the_dataset_names_it(run, capsys):
    job = *JOB, *AGENT, "--exp-name", "x", "--resume", "--tensorboard", "--dataset", "set-v0"
    for steps in (30, 60):
        run(*job, "--num-steps", steps)
    assert_has_the_curves(Path("runs/x"))
    dataset = open_dataset("set-v0")
    for episode, about in zip(dataset, dataset.storage.get_episode_metadata(range(len(dataset)))):
        versions = [about["agent_version"], about["last_agent_version"]]
        assert about["agent"] == AGENT[1] and versions == episode.actions[[0, -1]].tolist()
    assert versions[0] > 20 and main(["inspect", "set-v0"]) == 0
    assert f"{AGENT[1]}, version 0 to " in capsys.readouterr().out
    run("eval", *JOB, *AGENT, "--exp-name", "y", "--num-episodes", 2)
    assert [Path("runs", x, "evaluating.txt").read_text() for x in "xy"] == ["False", "True"]


def test_a_server_has_a_run_folder_of_its_own_and_shows_the_values(spawn):
    job = partial(collect, [Counter] * 2, num_steps=10, **QUICK)
    server = spawn(
        "serve-policy", *AGENT, "--port", 0, "--metrics-port", 0, "--exp-name", "x", "--tensorboard"
    )
    page = logged(server, r"http://\S+")[0]
    job(logged(server, r"ws://127.0.0.1:\d+")[0])
    name = r'plugrl_agent_value{name="a \"b\"\n<script>"}'
    assert until(lambda: scrape(page).get(name)) == 0.5
    with pytest.raises(StorageError, match="still going"):
        serve_agent(Logging(), port=0, exp_name="x")
    server.terminate()
    assert server.wait(60) == 0
    with pytest.raises(ConfigError, match="holds another run"):
        serve_agent(Logging(), port=0, exp_name="x")
    served(agent := Logging(), job, exp_name="x", resume=True, tensorboard=True)
    assert_has_the_curves(agent.run_dir)
    assert pickle.loads(pickle.dumps(agent)).version >= 20


def test_a_flood_of_values_becomes_means(monkeypatch):
    def learn(steps):
        for number in range(1000):
            agent.log({"number": number})

    monkeypatch.setattr(agent_run, "EXACT_POINTS", 3)
    agent = Keeper(learn=learn)
    served(agent, lambda url: collect([Counter], url, num_steps=1, **QUICK))
    numbers = [line["values"]["number"] for line in read_lines(agent.run_dir / "agent.jsonl")]
    assert numbers[:3] == [0, 1, 2] and len(numbers) < 100 and numbers[-1] > 400


@pytest.mark.parametrize(
    "values", [0.5, {"loss": [1, 2]}, {"loss": "3"}, {1: 1}, {f"loss {k}": 0 for k in range(300)}]
)
def test_what_cannot_be_logged_is_named(values):
    agent = Keeper(observation_space=Counter.observation_space, action_space=Counter.action_space)
    agent.start = lambda: agent.log(values)
    with pytest.raises(ServerError, match=r"log\(\)"):
        serve_agent(agent, port=0)


def test_an_agent_that_needs_no_folder_gets_none_and_keeps_its_own_attributes():
    with pytest.raises(NotReady, match="start"):
        print(Keeper().run_dir)
    agent = Keeper(run_dir="mine", evaluating="mine too")
    served(agent, lambda url: collect([Counter], url, num_steps=2, **QUICK))
    assert (agent.run_dir, agent.evaluating) == ("mine", "mine too") and not Path("runs").exists()
