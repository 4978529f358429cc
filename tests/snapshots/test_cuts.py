"""Saving and restoring some envs while others run, and what the records make of it."""

import itertools
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

from plugrl_async import errors, make_vec
from plugrl_async.rollout import RolloutBuffer, Stream
from plugrl_async.wrappers import NormalizeObservation, NormalizeReward, RecordEpisodeStatistics
from tests.snapshots.replay import assert_restores, assert_same, play
from tests.toys import Counter
from tests.vector.test_interrupts import interrupted

MODES = ["NextStep", "SameStep", "Disabled"]
LONG = partial(Counter, 10**6)


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("before", [4, 5])
def test_every_backend_goes_on_with_a_pending_autoreset(make, mode, before):
    factories = [partial(gym.make, "CartPole-v1", max_episode_steps=5)] * 4
    envs = make(factories, autoreset_mode=mode)
    assert_restores(envs, envs, before, 12)


def test_one_state_goes_into_many_envs_and_the_others_are_left_alone(make):
    envs = make([partial(gym.make, "CartPole-v1")] * 4)
    obs = envs.reset(seed=0)[0]
    states = envs.get_state([2, 0])
    assert np.array_equal(envs.set_state(states, [3, 1])[0], obs[[2, 0]])
    assert np.array_equal(envs.set_state(states[1], [2, 3])[0], obs[[0, 0]])
    after = envs.step([1] * 4)[0]
    assert (after == after[0]).all() and envs.get_state([]) == []


def test_without_autoreset_an_ended_state_needs_a_reset(engine):
    envs = engine([partial(Counter, 1)], autoreset_mode="Disabled")
    envs.reset()
    envs.step([0])
    states = envs.get_state()
    envs.reset()
    envs.set_state(states)
    with pytest.raises(errors.NotReady, match="have ended"):
        envs.step([0])
    same_step = engine([partial(Counter, 1)], autoreset_mode="SameStep")
    assert same_step.set_state(states)[0][0, :2].tolist() == [1, 0]


def test_a_straggler_holds_nobody_else_up_and_keeps_its_result(engine, gate):
    envs = engine([partial(Counter, 9, gate), LONG, LONG], skip=0.4, num_workers=3)
    envs.reset(seed=0)
    assert envs.step([5, 6, 7])[4]["valid"].tolist() == [False, True, True]
    envs.set_state(envs.get_state([1]), [2])
    assert envs.call_on([2, 1], "t") == (1, 1)
    gate.open()
    (state,) = envs.get_state([0])
    shown = envs.set_state([state], [1])[0]
    batch = envs.recv(1)
    assert batch.env_ids.tolist() == [0] and np.array_equal(batch.observations, shown)
    assert shown[0, 1:3].tolist() == [1, 5]


def test_call_on_reaches_only_those_envs_in_their_order(engine):
    envs = engine([partial(Counter, k) for k in (5, 6, 7)], num_workers=2)
    assert envs.call_on([2, 0], "length") == (7, 5)
    envs.call_on([1], "set_wrapper_attr", "length", value=9)
    assert envs.get_attr("length") == (5, 9, 7)
    with pytest.raises(errors.ConfigError, match="own reset"):
        envs.call_on([0], "reset")


def test_bad_arguments_change_nothing(engine):
    envs = engine([LONG] * 2)
    with pytest.raises(errors.NotReady, match="reset"):
        envs.get_state()
    envs.reset(seed=0)
    states = envs.get_state()
    expected = play(envs, 2, 0)
    envs.set_state(states)
    with pytest.raises(errors.WrongCount, match="2 states for 1 envs"):
        envs.set_state(states, [0])
    with pytest.raises(errors.ConfigError, match="what get_state"):
        envs.set_state([b"state", states[0]])
    with pytest.raises(errors.InvalidAction, match="distinct"):
        envs.set_state(states, [1, 1])
    with pytest.raises(errors.ConfigError, match="Env 1 cannot take"):
        envs.set_state([states[1], states[0]._replace(kind="Other")])
    assert_same(play(envs, 2, 0), expected)


def test_an_env_that_was_restarted_has_no_state_but_takes_one(engine):
    class Breaks(Counter):
        def step(self, action):
            return super().step(1 // int(action))

    envs = engine([partial(Breaks, 9)], on_error="restart")
    envs.reset(seed=0)
    states, expected = envs.get_state(), envs.step([1])
    assert envs.step([0])[4]["restarted"].all()
    with pytest.raises(errors.ConfigError, match="a fault has ended its episode"):
        envs.get_state()
    envs.set_state(states)
    assert_same([envs.step([1])], [expected])


def test_records_are_cut_and_a_restored_episode_has_its_whole_totals(engine):
    inner = engine([partial(Counter, 5)], record_episodes=True)
    envs = RecordEpisodeStatistics(inner)
    envs.reset(seed=7)
    play(envs, 2, 0)
    states = envs.get_state()
    play(envs, 1, 0)
    envs.set_state(states)
    envs.set_state(states)  # which cuts no step off
    play(envs, 3, 0)
    records = [(x.steps, x.episode_return, x.terminated, x.seed) for x in inner.finished_episodes()]
    assert records == [(3, 6.0, False, 7), (5, 15.0, True, None)]
    assert [*envs.return_queue, *envs.length_queue] == [15.0, 5]


def test_wrappers_show_a_restored_observation_as_any_other(engine):
    normalizer = NormalizeObservation(engine([partial(Counter, 4)] * 2))
    envs = RecordEpisodeStatistics(NormalizeReward(normalizer))
    envs.reset(seed=0)
    normalizer.frozen = True
    obs = envs.step([1, 2])[0]
    assert np.array_equal(envs.set_state(envs.get_state(), [1, 0])[0], obs)
    play(envs, 3, 0)
    assert not envs.return_queue  # the scaled rewards from before the restore are not known
    play(envs, 5, 0)
    assert [*envs.length_queue] == [4, 4]


@pytest.mark.parametrize("mode", MODES)
def test_no_transition_of_a_stream_spans_a_cut_or_is_lost(engine, mode):
    factories = [partial(Counter, 6, delays=[0, 0, 0.001])] * 6
    envs, rng = (
        engine(factories, autoreset_mode=mode, skip=0.5, num_workers=3),
        np.random.default_rng(0),
    )
    stream, states, sent, received = Stream(envs, seed=0), [], 0, 0
    reached, cuts = {}, 0
    for _ in range(300):
        ids = rng.permutation(6)[: rng.integers(1, 4)]
        match rng.integers(8):
            case 0:
                states += stream.get_state(ids)
            case 1 if states:
                stream.set_state([states[k] for k in rng.integers(len(states), size=len(ids))], ids)
            case 2:
                assert not stream.reset(ids, seed=3)[0][:, 1].any()
        ready = stream.ready()
        steps = stream.act(rng.integers(100, size=len(ready)))
        sent, received = sent + len(ready), received + len(steps)
        assert len(ready) and len({*steps.env_ids.tolist()}) == len(steps)
        assert (steps.next_observations[:, 1] == steps.observations[:, 1] + 1).all()
        assert (steps.next_observations[:, 2] == steps.actions).all()
        for i in steps.reset_env_ids.tolist():
            cuts += reached.pop(i, None) is not None
        for k, i in enumerate(steps.env_ids.tolist()):
            assert np.array_equal(reached.pop(i, steps.observations[k]), steps.observations[k])
            if not steps.terminated[k]:
                reached[i] = steps.next_observations[k]
        assert {(x.steps, x.episode_return) for x in steps.episodes} <= {(6, 21.0)}
    assert sent == received + stream.in_flight.sum() and cuts > 30


def test_a_rollout_bootstraps_at_a_restore(engine):
    stream, buffer = Stream(engine([LONG]), seed=0), RolloutBuffer(1.0, 1.0)
    states = stream.get_state()
    for step in range(4):
        if step == 2:
            assert stream.set_state(states)[0][0, 1] == 0 and stream.ready().first.all()
        stream.ready()
        buffer.add(stream.act([0], values=np.zeros(1)))
    rollout = buffer.rollout(lambda obs: 100 * obs[:, 1])
    assert rollout.returns.tolist() == [203, 202] * 2
    assert rollout.truncated.tolist() == [False, True, False, False]


def test_a_stream_resets_with_seeds_and_options_and_needs_a_new_ready(engine):
    envs = engine([LONG] * 3)
    stream = Stream(envs, seed=0)
    first = stream.ready().observations
    obs, infos = stream.reset([2, 1], seed=[0, 2], options={"level": 4})
    assert np.array_equal(obs, first[[0, 2]]) and infos["level"].tolist() == [4, 4]
    with pytest.raises(errors.NotReady, match="without ready"):
        stream.act([0, 0, 0])
    envs.set_state(stream.get_state())
    with pytest.raises(errors.NotReady, match="from elsewhere"):
        stream.ready()


def test_a_restored_game_has_the_length_of_its_earlier_lives(stack):
    def rest_of_game(stream):
        while True:
            stream.ready()
            if episodes := stream.act([1]).episodes:
                return episodes[0].steps

    stream = Stream(stack.enter_context(make_vec("atari-v1", 1, backend="inline")), seed=0)
    while stream.ready().infos["lives"][0] > 3:
        stream.act([1])
    states, length = stream.get_state(), rest_of_game(stream)
    stream.set_state(states)
    assert rest_of_game(stream) == length


@pytest.mark.parametrize("backend", ["process", "thread"])
def test_a_restore_goes_on_wherever_ctrl_c_lands(engine, backend):
    envs = engine([LONG] * 2, backend=backend, num_workers=1)
    envs.reset(seed=0)
    states, expected = envs.get_state(), play(envs, 2, 0)

    def save_and_restore():
        envs.set_state(envs.get_state([0]), [1])

    for at in itertools.count():
        if not interrupted(save_and_restore, at):
            break
        envs.set_state(states)
        assert_same(play(envs, 2, 0), expected)
    assert at > 100


def test_a_restore_outlasts_the_recycling_of_its_worker(engine):
    envs = engine([partial(Counter, 2)] * 2, num_workers=1, recycle_episodes=1)
    envs.reset(seed=0)
    states, expected, pids = envs.get_state(), play(envs, 2, 0), set()
    while len(pids) < 3:
        envs.set_state(states)
        assert_same(play(envs, 2, 0), expected)
        pids.add(envs.call("pid")[0])
