"""pettingzoo-v1: behind our server and a plain one, into a dataset, and in an evaluation."""

import json
import signal
from collections import defaultdict
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed

from plugrl_async import Agent, StopServing, make_vec, open_dataset
from plugrl_async.cli.main import main
from plugrl_async.errors import ConfigError
from plugrl_async.rollout import RolloutBuffer
from tests.conftest import summary_of
from tests.games.reference import (
    PlainLoop,
    Transition,
    assert_begins_with,
    choose,
    choose_all,
    module_of,
    rows_of,
)
from tests.games.toys import Duel, Meadow
from tests.plain_server import pack, serving, unpack
from tests.toys import until

TICTACTOE = "pettingzoo-v1", "--env.name", module_of("pettingzoo.classic.tictactoe")


def toy(name, *keywords):
    return "pettingzoo-v1", "--env.factory", f"tests.games.toys:{name}", "--env.kwargs", *keywords


class Listener(Agent):
    """Plays as the plain loop does. An observation tells its game, and so which env it is from."""

    info_keys = ("state",)

    def __init__(self, stops_after=None):
        self.transitions, self.stops_after = defaultdict(list), stops_after
        self.buffers = defaultdict(RolloutBuffer)

    def act(self, request):
        assert all(agent.startswith(request.policy) for agent in request.agents)
        assert (request.infos["state"] == request.observations[:, :2]).all()
        actions = choose_all(self.action_spaces[request.policy], request)
        return actions, {request.policy: actions}  # each policy has extras of its own

    def learn(self, steps):
        assert (steps.extras[steps.policy] == steps.actions).all()
        self.buffers[steps.policy].add(steps)
        for key, row in zip(zip(steps.env_ids.tolist(), steps.agents), rows_of(steps)):
            self.transitions[key].append(row)
        if self.stops_after and self.count() > self.stops_after:
            raise StopServing

    def count(self):
        return sum(map(len, self.transitions.values()))


def stored(dataset):
    """By game index and player: its transitions, and what is said of its episodes."""
    transitions, abouts = defaultdict(list), defaultdict(list)
    said = dataset.storage.get_episode_metadata(dataset.episode_indices)
    for episode, about in zip(dataset, said):
        cut = episode.truncations & (about["ending"] != "stopped")
        seen, key = episode.observations, (about["env_index"], about["player"])
        columns = seen[:-1], episode.actions, episode.rewards, seen[1:], episode.terminations, cut
        transitions[key] += map(Transition, *columns)
        abouts[key].append(about | {"game_seen": seen[0, 0]})
    return transitions, abouts


@pytest.mark.parametrize(("kind", "format"), [(Meadow, "shards"), (Duel, "minari")])
def test_an_agent_and_the_dataset_get_each_policys_transitions_once(
    run, policy_server, kind, format, capsys
):
    url = policy_server(agent=(agent := Listener()))
    summary = run(
        *(*toy(kind.__name__, "length=9"), "--env.states", "--num-envs", 5, "--skip", 0.4),
        *("--runner.seed", 2, "--num-steps", 400, "--server-host", url),
        *("--dataset", "d", "--dataset-format", format),
    )
    assert agent.observation_space is None and [*agent.observation_spaces] == ["wolf", "sheep"]
    plain = [PlainLoop(kind(), 2 + i, n + 1) for i, n in enumerate(summary["steps_by_env"])]
    by_first = {
        (player, rows[0].observation.tobytes()): rows
        for loop in plain
        for player, rows in loop.transitions.items()
    }
    for (_, player), found in agent.transitions.items():
        assert_begins_with(by_first.pop((player, found[0].observation.tobytes())), found)
    games = defaultdict(set)
    for policy, row in summary["policies"].items():
        transitions, abouts = stored(dataset := open_dataset("d", policy=policy))
        assert row["transitions"] == dataset.total_steps == len(agent.buffers[policy]) > 0
        for (i, player), found in transitions.items():
            assert_begins_with(plain[i].transitions[player], found)
            for about in abouts[i, player]:
                assert (about["policy"], about["env_seed"]) == (policy, 2 + i)
                games[about["game"]].add(about["game_seen"])
    assert sorted(map(len, games.values())) == [1] * len(set.union(*games.values()))
    assert summary["saved_steps"] == agent.count() and not summary["possibly_lost_steps"]
    with pytest.raises(ConfigError, match=r"each of the policies \['sheep', 'wolf'\]"):
        open_dataset("d")
    assert main(["inspect", "d"]) == 0 and capsys.readouterr().out.count("Verified") == 2


def test_a_server_that_stops_ends_all_policies_and_a_restart_invents_nothing(run, policy_server):
    url = policy_server(agent=(agent := Listener(stops_after=300)))
    arguments = *toy("Duel", "fails_at=40"), "--env.states", "--num-envs", 3, "--server-host", url
    summary = run(*arguments)
    assert summary["reason"] == "server stopped" and summary["restarts"]
    for rows in agent.transitions.values():
        for row, after in pairwise(rows):
            assert row.reward > 0 and row.next_observation[0] == row.observation[0]
            if not (row.terminated or row.truncated):
                assert (after.observation == row.next_observation).all()


def test_the_random_policy_plays_legal_moves_and_a_run_resumes(run, spawn):
    arguments = *TICTACTOE, "--num-envs", 5, "--dataset", "d", "--exp-name", "x", "--resume"
    first = run(*arguments, "--num-episodes", 30)
    second = summary_of(process := spawn(*arguments, "--num-episodes", 60, "--json"))
    assert first["episodes"] < 60 <= second["episodes"] < 70
    assert second["policies"]["player"]["scored_episodes"] == 2 * second["episodes"]
    assert "agents' episodes" in process.log.read_text()
    dataset = open_dataset("d")
    assert dataset.total_steps == second["policies"]["player"]["transitions"]
    for episode in dataset:
        masks = episode.observations["action_mask"]
        assert masks[np.arange(len(episode)), episode.actions].all()


def as_the_plain_loop(request):
    rows = zip(request.obs["states"]["obs"], request.action_masks)
    assert all(agent.startswith(request.policy) for agent in request.agents[request.mask])
    return [choose(request.action_space, *row) for row in rows]


def test_eval_scores_each_policy_with_all_that_its_agents_got(spawn, policy_server):
    heard = []
    url = policy_server(as_the_plain_loop, heard.append)
    options = "--num-envs", 3, "--num-episodes", 10, "--server-host", url
    process = spawn("eval", *toy("Duel", "length=5"), *options, "--exp-name", "x")
    assert process.communicate()[0].startswith("policy"), process.log.read_text()
    table = json.loads(Path("runs/x/evaluation.json").read_text())
    games = [PlainLoop(Duel(5), seed, 6).games[0] for seed in range(10)]
    assert [game["agents"] for game in table["episodes"]] == games
    for policy, scores in table["policies"].items():
        means = [np.mean([x[agent] for agent in x if agent.startswith(policy)]) for x in games]
        assert scores["mean_return"] == pytest.approx(np.mean(means))
    assert {(x.policy, agent[:-2]) for x in heard for agent in x.agents} == {
        ("wolf", "wolf"),
        ("sheep", "sheep"),
    }


class Plain:
    """A server that knows no extension of ours. It keeps each index's transitions."""

    def __init__(self, **metadata):
        self.metadata, self.transitions = metadata, defaultdict(list)

    def __call__(self, link):
        link.send(pack({"message_type": "metadata", "data": self.metadata}))
        owed = {}
        with suppress(ConnectionClosed):
            while True:
                infer = unpack(link.recv())
                ids, seen = infer["env_indices"].tolist(), infer["data"]["states"]["obs"]
                assert ids and "mask" not in infer and not owed.keys() & {*ids}
                masks = [np.arange(100) % 3 == row[1] % 3 for row in seen]
                actions = [*map(choose, [Duel().action_space("wolf")] * len(ids), seen, masks)]
                owed |= zip(ids, zip(seen, actions))
                chunks = np.array([actions, [0] * len(ids)])
                link.send(pack({"message_type": "action", "data": {"action": chunks}}))
                data = (feedback := unpack(link.recv()))["data"]
                outcomes = data["rewards"], data["obs"]["states"]["obs"]
                outcomes += data["terminated"], data["truncated"]
                for i, *outcome in zip(feedback["env_indices"].tolist(), *outcomes):
                    self.transitions[i].append(Transition(*owed.pop(i), *outcome))


def test_a_plain_server_sees_the_agents_of_one_policy_as_envs(spawn):
    options = "--num-envs", 5, "--runner.seed", 0, "--num-steps", 300, "--skip", 0.5, "--json"
    with serving(server := Plain(action_horizon=2)) as port:
        summary = summary_of(
            process := spawn(*toy("Duel", "equal=True"), *options, "--server-port", port)
        )
    assert "WARNING" not in process.log.read_text()
    for i, steps in enumerate(summary["steps_by_env"]):
        plain = PlainLoop(Duel(equal=True), i, steps + 1)
        for k, player in enumerate(Duel.possible_agents):
            assert_begins_with(plain.transitions[player], server.transitions[4 * i + k])
    count = sum(map(len, server.transitions.values()))
    assert count == summary["policies"]["wolf+sheep"]["transitions"] > 200


@pytest.mark.parametrize(
    ("keywords", "metadata", "message"),
    [
        ("equal=False", {}, "policies ['wolf', 'sheep'], and a plain PlugRL server has one"),
        ("equal=True", {"lockstep": True}, "needs a row of every agent in every step"),
    ],
)
def test_a_server_that_cannot_play_the_game_is_refused(spawn, keywords, metadata, message):
    with serving(Plain(**metadata)) as port:
        process = spawn(*toy("Duel", keywords), "--runner.seed", 0, "--server-port", port)
        assert process.wait() and message in process.log.read_text()


def test_ctrl_c_loses_no_step_of_any_policy(spawn, policy_server):
    url = policy_server(agent=(agent := Listener()))
    options = "--env.states", "--num-envs", 4, "--runner.seed", 0, "--skip", "auto", "--json"
    process = spawn(*toy("Duel", "length=9"), *options, "--server-host", url)
    until(lambda: len(agent.buffers["wolf"]) > 50)
    process.send_signal(signal.SIGINT)
    summary = summary_of(process)
    assert agent.count() == sum(row["transitions"] for row in summary["policies"].values())
    assert not summary["possibly_lost_steps"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["pettingzoo-v1"], "needs either --env.name"),
        (["pettingzoo-v1", "--env.name", "mpe2.simple_tag_v1"], "Did you mean: mpe2.simple_tag_v"),
        (["pettingzoo-v1", "--env.name", "chess_v6"], "Name its whole module"),
        ([*TICTACTOE, "--env.api", "parallel"], "has no parallel_env()"),
        ([*TICTACTOE, "--env.policy-of", "team"], "is spaces, name, agent or"),
        ([*TICTACTOE, "--action-horizon", "2", "--runner.replan-steps", "2"], "one move at a"),
        (["serve-envs", *TICTACTOE], "needs envs with one agent"),
    ],
)
def test_options_that_cannot_work_are_named(arguments, message, capsys):
    assert main(arguments) == 2 and message in capsys.readouterr().err


def test_make_vec_points_to_the_stream():
    with pytest.raises(ConfigError, match="MultiAgentStream"):
        make_vec("pettingzoo-v1", name=TICTACTOE[-1])
