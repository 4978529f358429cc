"""`MultiAgentStream`, against PettingZoo's own loops."""

import gc
from collections import defaultdict
from functools import partial
from importlib import import_module
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo.utils import BaseParallelWrapper

from plugrl_async.envs.games.mpe import is_plain_mpe
from plugrl_async.errors import ConfigError, EnvError, InvalidAction, NotReady
from plugrl_async.multiagent import MultiAgentStream
from plugrl_async.rollout import RolloutBuffer
from tests.games.reference import (
    PlainLoop,
    assert_begins_with,
    choose_all,
    module_of,
    rows_of,
)
from tests.games.toys import FATAL, Duel, Meadow

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def game(name, api, **options):
    module = module_of(name)
    return lambda: getattr(import_module(module), api)(**options)


GAMES = {
    "tag": game("mpe2.simple_tag", "parallel_env", max_cycles=6, continuous_actions=True),
    "spread": game("mpe2.simple_spread", "parallel_env", max_cycles=5),
    "speaker": game("mpe2.simple_speaker_listener", "env", max_cycles=4),
    "tictactoe": game("pettingzoo.classic.tictactoe", "env"),
    "poker": game("pettingzoo.classic.texas_holdem", "env", num_players=3),
    "zombies": game(
        "pettingzoo.butterfly.knights_archers_zombies",
        "parallel_env",
        spawn_delay=1,
        max_zombies=30,
    ),
    "meadow": Meadow,
    "duel": Duel,
}


@pytest.fixture
def stream(stack):
    return lambda *args, **options: stack.enter_context(MultiAgentStream(*args, **options))


def actions_for(games, ready):
    return {name: choose_all(games.action_spaces[name], rows) for name, rows in ready.items()}


class Played:
    """What a stream gave in so many calls, by game and agent."""

    def __init__(self, games, calls):
        self.transitions, self.returns, self.states = (defaultdict(list) for _ in range(3))
        self.restarts = []
        for _ in range(calls):
            ready = games.ready()
            for rows in ready.values():
                for k, key in enumerate(zip(rows.env_ids.tolist(), rows.agents)):
                    self.states[key].append(None if rows.states is None else rows.states[k])
            actions = actions_for(games, ready)
            for policy, steps in games.act(actions, again=actions).items():
                assert {*steps.agents} <= {*games.agents[policy]}
                np.testing.assert_equal(steps.extras.get("again", steps.actions), steps.actions)
                for key, row in zip(zip(steps.env_ids.tolist(), steps.agents), rows_of(steps)):
                    self.transitions[key].append(row)
                for record in steps.episodes:
                    self.returns[record.env_index, record.agent].append(record.episode_return)
                self.restarts += steps.restarted_env_ids.tolist()


@pytest.mark.parametrize(
    ("name", "skip"),
    [*((name, 0.5) for name in GAMES), ("tag", 0), ("tictactoe", "auto"), ("duel", 0)],
)
def test_every_agent_gets_what_the_plain_loop_gives_it(stream, logs, name, skip):
    calls = 170 if name == "zombies" else 60
    games = stream([GAMES[name]] * 3, seed=5, skip=skip)
    played, has_state = Played(games, calls), name not in ("tictactoe", "poker")
    assert not [line for line in logs if "may disturb" in line]
    has_ended_early = False
    for i in range(3):
        plain = PlainLoop(GAMES[name](), 5 + i, calls + 1, has_state)
        for agent, expected in plain.transitions.items():
            found, turns = played.transitions[i, agent], played.states[i, agent]
            assert_begins_with(expected, found)
            assert len(turns) - 1 <= len(found) <= len(turns)
            returns = played.returns[i, agent]
            assert returns == pytest.approx(plain.returns[agent][: len(returns)])
            states = plain.states[agent][: len(turns)] if has_state else [None] * len(turns)
            np.testing.assert_equal(turns, states)
        has_ended_early |= any(x.terminated for rows in played.transitions.values() for x in rows)
    assert sum(map(len, played.transitions.values())) > calls
    assert has_ended_early or name in ("tag", "spread", "speaker")


def test_mpes_quick_path_leaves_actions_out_of_bounds_to_pettingzoo(stream):
    games, plain = stream([GAMES["tag"]], seed=0), GAMES["tag"]()
    assert is_plain_mpe(plain) and not is_plain_mpe(BaseParallelWrapper(plain))
    plain.reset(seed=0)
    for force in (0.5, 7.0, 0.2):
        action = np.array([0, force, 0, 0, 0], np.float32)
        steps = games.act({name: [action] * len(rows) for name, rows in games.ready().items()})
        seen = plain.step(dict.fromkeys(plain.agents, action))[0]
        assert (steps["agent"].next_observations == seen["agent_0"]).all()
        assert (steps["agent"].next_states == plain.state()).all()


def test_the_loser_gets_its_last_reward(stream):
    games = stream([GAMES["tictactoe"]])
    for move in (0, 3, 1, 4, 2):
        assert games.ready()["player"].action_masks[0, move]
        steps = games.act({"player": [move]})
    steps = steps["player"]
    assert dict(zip(steps.agents, steps.rewards)) == {"player_1": 1, "player_2": -1}
    assert steps.actions.tolist() == [2, 4] and steps.terminated.all()
    assert games.ready()["player"].first.tolist() == [True]


@pytest.mark.parametrize("toy", [Meadow, Duel])
def test_a_slow_game_is_skipped_and_then_delivered_once(stream, gate, toy):
    games = stream([partial(toy, gate=gate.path), toy, toy], seed=0, skip=0.4, num_workers=3)
    before = Played(games, 20)
    assert games.in_flight[0] and not any(i == 0 for i, _ in before.transitions)
    gate.open()
    games.call("t")
    after, plain = Played(games, 20), PlainLoop(toy(), 0, 25)
    assert any(i == 0 for i, _ in after.transitions)
    for agent, expected in plain.transitions.items():
        assert_begins_with(expected, after.transitions[0, agent])


@pytest.mark.parametrize("toy", [Meadow, Duel])
def test_a_restart_invents_nothing_and_cuts_every_agents_rollout(stream, toy):
    games = stream([partial(toy, 50, equal=True, fails_at=4)], seed=1, on_error="restart")
    (policy,), buffer, waiting, restarts = games.agents, RolloutBuffer(), {}, 0
    for _ in range(7):
        ready = games.ready()
        waiting |= dict(zip(ready[policy].agents, ready[policy].observations))
        values = {policy: np.zeros(len(ready[policy]))}
        for steps in games.act(actions_for(games, ready), values=values).values():
            buffer.add(steps)
            for agent, row in zip(steps.agents, rows_of(steps)):
                assert (waiting.pop(agent) == row.observation).all()
                assert row.next_observation[0] == row.observation[0] and row.reward > 0
            if len(steps.restarted_env_ids):
                assert steps.restarted_env_ids.tolist() == [0] and not (steps or steps.episodes)
                assert games.ready()[policy].first.all()
                restarts, waiting, before = restarts + 1, {}, len(buffer)
    rollout = buffer.rollout(lambda observations: np.zeros(len(observations)))
    last_rows = [*{agent: k for k, agent in enumerate(rollout.agents[:before])}.values()]
    assert restarts == 1 and last_rows
    assert (rollout.terminated | rollout.truncated)[last_rows].all()
    assert (rollout.advantages[last_rows] == rollout.rewards[last_rows]).all()


def test_a_fault_without_restarts_ends_the_stream(stream):
    games = stream([partial(Meadow, equal=True)], seed=0)
    Path("armed").touch()
    games.ready()
    with pytest.raises(EnvError, match="the game broke"):
        games.act({"wolf+sheep": [FATAL, 0]})
    with pytest.raises(NotReady, match="ended by"):
        games.ready()


@pytest.mark.parametrize("toy", [Meadow, Duel])
def test_a_step_limit_truncates_every_agent_with_the_rewards_that_it_had(stream, toy):
    games = stream([toy] * 8, seed=0, max_episode_steps=4)
    played, flags = Played(games, 4), set()
    for i in range(8):
        (env := toy(length=4)).reset(seed=i)
        first_game, plain = env.game, PlainLoop(env, i, 5)
        for agent in toy.possible_agents:
            found, expected = (
                [row for row in rows if row.observation[0] == first_game]
                for rows in (played.transitions[i, agent], plain.transitions[agent])
            )
            np.testing.assert_equal(found, expected)
            flags |= {(row.terminated, row.truncated) for row in found}
    assert flags == {(False, False), (True, False), (False, True)}


def test_advantages_follow_each_agent_and_a_critic_may_see_the_state(stream):
    games, gamma = stream([Duel] * 3, seed=0), 0.9
    buffers = {policy: RolloutBuffer(gamma, 1.0) for policy in games.agents}
    chains = defaultdict(list)
    for _ in range(30):
        ready = games.ready()
        values = {policy: rows.states[:, 1] for policy, rows in ready.items()}
        for policy, steps in games.act(actions_for(games, ready), values=values).items():
            for k, row in enumerate(rows_of(steps)):
                chains[policy, steps.env_ids[k], steps.agents[k]].append(
                    (len(buffers[policy]) + k, row)
                )
            buffers[policy].add(steps)
    rollouts = {p: x.rollout(central_value=lambda _, s: s[:, 1]) for p, x in buffers.items()}
    for (policy, _, agent), chain in chains.items():
        rollout, later = rollouts[policy], None
        for place, row in reversed(chain):
            if later is None or row.truncated:
                later = row.next_observation[1]
            later = row.reward + gamma * later * (not row.terminated)
            assert rollout.returns[place] == pytest.approx(later, rel=1e-5)
            assert (rollout.agents[place], rollout.states[place, 1]) == (agent, row.observation[1])


def test_what_does_not_fit_is_refused_before_any_game_steps(stream):
    games = stream([Meadow] * 2, seed=0)
    assert games.agents == {"wolf": ["wolf_0", "wolf_1"], "sheep": ["sheep_0", "sheep_1"]}
    with pytest.raises(NotReady, match="without ready"):
        games.act({})
    good = actions_for(games, games.ready())
    for actions, extras, message in [
        ({"wolf": good["wolf"]}, {}, "lacks the policy 'sheep'"),
        (good | {"fox": [0]}, {}, "has 'fox'"),
        (good["wolf"], {}, "not a dict"),
        (good | {"sheep": [0, 0, 0]}, {}, "policy 'sheep', actions has shape"),
        (good | {"sheep": [0.5, 0]}, {}, "cannot represent"),
        (good, {"values": np.zeros(2)}, "`values` is a ndarray"),
        (good, {"values": {"sheep": np.zeros(3)}}, "must have 2 rows"),
    ]:
        with pytest.raises(InvalidAction, match=message):
            games.act(actions, **extras)
    assert games.call("t") == (0, 0)
    assert sum(map(len, games.act(good).values())) == 4


class Nameless(Meadow):
    possible_agents = None


class Intruded(Meadow):
    possible_agents = ("wolf_0",)


@pytest.mark.parametrize(
    ("fns", "options", "error", "message"),
    [
        ([Meadow], {"policy_of": lambda agent: "all"}, ConfigError, "'wolf_0', which sees"),
        ([Meadow], {"policy_of": {"wolf_0": "a"}}, ConfigError, "fails for 'wolf_1'"),
        ([Meadow], {"dummy": "zeros"}, ConfigError, "no option 'dummy'"),
        ([Meadow, Intruded], {}, ConfigError, "Env 1 has"),
        ([Intruded], {}, EnvError, "'sheep_0' plays, but is not one of"),
        ([Nameless], {}, EnvError, "needs `possible_agents`"),
        ([partial(gym.make, "CartPole-v1")], {}, EnvError, "no PettingZoo env"),
    ],
)
def test_games_and_policies_that_cannot_work_are_named(fns, options, error, message):
    with pytest.raises(error, match=message):
        MultiAgentStream(fns, seed=0, **options)


class Chat:
    """Its agents are numbers. They leave without a word, and are then shown nothing."""

    possible_agents = (0, 1)

    def observation_space(self, agent):
        return spaces.Dict(heard=spaces.Text(9), turn=spaces.Discrete(9))

    def action_space(self, agent):
        return spaces.Text(9)

    def reset(self, seed=None, options=None):
        self.agents = [0, 1]
        return {x: {"heard": options or "again", "turn": 0} for x in self.agents}, {}

    def step(self, actions):
        self.agents.pop()
        return {x: {"heard": actions[1], "turn": 1} for x in self.agents}, {1: 2}, {}, {}, {}


def test_texts_and_a_game_that_tells_little(stream):
    games = stream([Chat], options="hello")
    (ready,) = games.ready().values()
    assert ready.observations["heard"] == ("hello", "hello") and ready.agents.tolist() == [0, 1]
    assert ready.action_masks is ready.states is None
    steps = games.act({"agent": ["a", "b"]})["agent"]
    assert steps.next_observations["heard"] == ("b", "hello") and steps.actions == ("a", "b")
    assert (steps.rewards.tolist(), steps.terminated.tolist()) == ([0, 2], [False, True])


class Superstitious(Meadow):
    metadata = {}

    def chance(self, share):
        return np.random.random() < share


@pytest.mark.parametrize(
    ("make", "processes"),
    [
        (GAMES["tag"], 1),
        (GAMES["poker"], 1),
        (Superstitious, 2),
        (game("pettingzoo.classic.go", "env", board_size=5), 2),
    ],
)
def test_games_share_a_process_by_the_rule_for_any_env(stream, one_core, make, processes):
    assert stream([make] * 2, seed=0)._engine.num_workers == processes


@pytest.mark.parametrize(
    "make",
    [
        game("pettingzoo.butterfly.pistonball", "parallel_env", n_pistons=3),
        game("pettingzoo.butterfly.cooperative_pong", "parallel_env"),
        game("pettingzoo.sisl.pursuit", "parallel_env"),
        game("pettingzoo.sisl.multiwalker", "parallel_env"),
        game("pettingzoo.classic.chess", "env"),
    ],
)
def test_games_that_share_a_process_leave_each_other_alone(stream, one_core, make):
    games = stream([make] * 2, seed=0)
    played = Played(games, 3)
    assert games._engine.num_workers == 1
    for i in range(2):
        plain = PlainLoop(make(), i, 4)
        for agent, expected in plain.transitions.items():
            assert_begins_with(expected, played.transitions[i, agent])
    assert len(played.transitions) >= 4


def test_a_stream_that_is_dropped_ends_its_workers():
    games = MultiAgentStream([Meadow], seed=0)
    (worker,) = games._engine.processes
    del games
    gc.collect()
    assert not worker.is_alive()
