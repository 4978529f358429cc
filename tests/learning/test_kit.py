"""What a learner builds on: normalisers, stateless wrappers, the buffer, infos and true returns."""

import json
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from plugrl_async import make_vec
from plugrl_async.errors import ConfigError, NotReady
from plugrl_async.rollout import EvenCollector, RolloutBuffer, RolloutCollector, Stream
from plugrl_async.wrappers import (
    NormalizeObservation,
    NormalizeReward,
    ObservationNormalizer,
    RewardNormalizer,
)
from tests.toys import Changeable, Counter, Faulty, Sampled, Steered

DELAYS = [0] * 6 + [0.003]
THEIRS = gym.wrappers.vector
NESTED = spaces.Dict(
    joints=spaces.Box(5, 9, (3,), np.float64),
    more=spaces.Tuple([spaces.Box(-90, 90, ()), spaces.Discrete(4)]),
    picture=spaces.Box(0, 255, (2, 2), np.uint8),
    say=spaces.Text(5),
)


class Observing(Sampled):
    def __init__(self):
        super().__init__(NESTED)
        self.action_space = spaces.Discrete(2)


def zeros(ready, state):
    return np.zeros(len(ready), int), {"values": np.zeros(len(ready))}


def flat_zeros(obs):
    return np.zeros(len(obs), int), np.zeros(len(obs)), np.zeros(len(obs))


def play(stream, calls):
    return [stream.act(np.zeros(len(stream.ready()), int)) for _ in range(calls)]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_floats_of_a_dict_are_normalised_and_clipped(engine, mode):
    plain, twin = (engine([Observing] * 8, autoreset_mode=mode, backend="inline") for _ in "ab")
    envs = NormalizeObservation(plain, clip=1.5)
    rollout = EvenCollector(envs, seed=0).collect(zeros, 60)
    raw, obs = EvenCollector(twin, seed=0).collect(zeros, 60).observations, rollout.observations
    for floats in (obs["joints"], obs["more"][0]):
        assert floats.dtype == np.float32 and abs(floats).max() == 1.5
        assert abs(floats.mean()) < 0.1 and 0.85 < floats.std() < 1.05
    np.testing.assert_equal([obs["more"][1], obs["picture"]], [raw["more"][1], raw["picture"]])
    assert (obs["say"] == raw["say"]).all() and raw["joints"].dtype == np.float32
    assert envs.obs_rms["joints"].mean == pytest.approx([7] * 3, abs=0.2)
    assert envs.reset()[0] in envs.observation_space
    last = play(Stream(envs), 2)[-1]
    assert last.terminated.all() and abs(last.next_observations["joints"]).max() <= 1.5


def test_statistics_are_saved_loaded_and_frozen(engine):
    def wrapped():
        inner = NormalizeObservation(engine([Counter] * 3, backend="inline"), clip=5)
        return inner, NormalizeReward(inner, clip=1.25)

    trained, fresh = wrapped(), wrapped()
    assert max(x.rewards.max() for x in play(Stream(trained[1], 0), 20)) == 1.25
    saved = json.loads(json.dumps([x.state_dict() for x in trained]))
    for old, new, state in zip(trained, fresh, saved):
        new.load_state_dict(state)
        old.frozen = new.frozen = True
    for old, new in zip(*(play(Stream(pair[1], 1), 9) for pair in (trained, fresh))):
        np.testing.assert_equal((old.observations, old.rewards), (new.observations, new.rewards))
    assert [x.state_dict() for x in fresh] == saved
    served = ObservationNormalizer(Counter.observation_space, clip=5)
    served.load_state_dict(saved[0])
    assert (served.normalize(np.arange(4.0)) == trained[0].normalize(np.arange(4.0))).all()
    for wrong in (saved[1], {"observations": {"mean": [0.0]}}, [1]):
        with pytest.raises(ConfigError, match="These statistics are for"):
            served.load_state_dict(wrong)
    for make in (partial(RewardNormalizer, clip=0), partial(ObservationNormalizer, NESTED["say"])):
        with pytest.raises(ConfigError, match=r"clip must|Flatten"):
            make()


def test_plain_normalisers_do_to_steps_what_the_wrappers_do(engine):
    fns = [partial(Counter, n, truncates=n == 4) for n in (3, 4, 9)]
    raw, twin = (engine(fns, autoreset_mode="SameStep", backend="inline") for _ in "ab")
    rewards, observations = (
        RewardNormalizer(0.9, clip=3),
        ObservationNormalizer(Counter.observation_space),
    )
    steps = play(Stream(raw, 0), 20)
    for plain, scaled in zip(steps, play(Stream(NormalizeReward(twin, 0.9, clip=3), 0), 20)):
        ours = observations.normalize_steps(rewards.normalize_steps(plain))
        assert (ours.rewards == scaled.rewards).all() and ours.episodes == plain.episodes
        assert (ours.next_observations == observations.normalize(plain.next_observations)).all()
    seen = np.concatenate([x.observations for x in steps])
    assert observations.obs_rms.mean == pytest.approx(seen.mean(0), rel=1e-4)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_gymnasiums_stateless_wrappers_work_under_both_collectors(engine, mode):
    fns, offsets = [partial(Steered, n, delays=DELAYS) for n in (2, 3, 50, 50)], np.arange(4)
    envs = THEIRS.ClipReward(engine(fns, skip=0.5, autoreset_mode=mode), 0, 2)
    envs = THEIRS.TransformReward(envs, lambda rewards: rewards + offsets)  # by the env's place
    (envs := NormalizeReward(envs, epsilon=0)).frozen = True
    envs = THEIRS.RescaleAction(envs, np.float32(0), np.float32(8))
    if mode != "SameStep":  # where Gymnasium refuses observation wrappers
        envs = THEIRS.ReshapeObservation(THEIRS.ReshapeObservation(envs, (2, 2)), (4,))
    even = EvenCollector(envs).collect(lambda x, _: (x.env_ids[:, None] * 2.0, {}), 12)
    answer = offsets[:, None] * 2.0, offsets, offsets
    flat = RolloutCollector(envs).collect(lambda _: answer, 99, lambda obs: obs[:, 0])
    for r, ids in ((even, np.tile(offsets, (12, 1))), (flat, flat.env_ids)):
        steps_before, last_actions = r.observations[..., 1], r.observations[..., 2]
        assert (r.rewards == np.minimum(steps_before + 1, 2) + ids).all()
        assert (r.actions[..., 0] == 2 * ids).all()
        assert (last_actions == ids / 2 - 1)[steps_before > 0].all()
        assert {(x.steps, x.episode_return) for x in r.episodes} <= {(2, 3), (3, 6)} and r.episodes


def test_a_wrapper_that_converts_the_arrays_is_named(engine):
    class AsLists(gym.vector.VectorWrapper):
        def reset(self, **kwargs):
            obs, infos = self.env.reset(**kwargs)
            return obs, {key: column.tolist() for key, column in infos.items()}

    with pytest.raises(ConfigError, match="NumpyToTorch"):
        Stream(AsLists(engine([Counter], backend="inline")))


def scaled_inside(length):
    env = gym.wrappers.NormalizeReward(Faulty(length=99))
    return gym.wrappers.TimeLimit(gym.wrappers.ClipReward(env, 0, 0.1), length)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_episodes_have_their_true_returns_beneath_any_scaling(make, mode):
    fns = [partial(scaled_inside, 3), partial(Counter, 4, delays=DELAYS)]
    collector = EvenCollector(NormalizeReward(make(fns, skip=0.5, autoreset_mode=mode)), seed=5)
    episodes = [x for _ in range(3) for x in collector.collect(zeros, 4).episodes]
    found = [(x.env_index, x.steps, x.episode_return, x.terminated) for x in episodes]
    assert sorted(found) == [(0, 3, 6, False)] * 4 + [(1, 4, 10, True)] * 3
    assert [x.seed for x in episodes if x.env_index] == [6, None, None]


def test_an_episode_that_a_fault_has_cut_is_no_record_and_the_next_is_true(engine):
    envs = engine([partial(scaled_inside, 3)], on_error="restart", record_episodes=True)
    stream, episodes = Stream(envs), []
    for action in (0, 99, 0, 0, 0):
        steps = stream.act([action] * len(stream.ready()))
        episodes += steps.episodes
    assert [(x.id, x.episode_return) for x in episodes] == [(steps.infos["episode_id"][0], 6)]


def test_rollouts_have_the_infos_that_were_asked_for_and_float32(engine, logs):
    def policy(ready, state):
        assert ready.observations.dtype == np.float32
        return (ready.observations[:, 1] + ready.env_ids).astype(int), {"values": ready.env_ids}

    envs = engine([partial(Changeable, 4, delays=DELAYS)] * 3, skip=0.5, autoreset_mode="SameStep")
    collector = EvenCollector(envs, info_keys=["t", "goal", "say", "gaol"])
    r = collector.collect(policy, 8, lambda obs, _: obs[:, 0])
    assert set(r.infos) == {"t", "_t", "goal", "_goal", "say", "_say"}
    assert (r.infos["_t"] == (r.actions % 4 < 3)).all() and (
        r.infos["_say"] == ~r.infos["_t"]
    ).all()
    assert (r.infos["t"] == (r.rewards - 1) * r.infos["_t"]).all()
    assert (r.infos["goal"]["at"][..., 1] == r.actions * (r.actions % 4 == 2)).all()
    assert {x.dtype for x in (r.observations, r.rewards, r.advantages, r.returns)} == {
        np.dtype("f4")
    }
    later = collector.collect(zeros, 2)
    assert later.infos["goal"]["at"].shape == (2, 3, 2) and not later.infos["_goal"].any()
    (warning,) = [line for line in logs if "info_keys" in line]
    assert "'gaol'" in warning and "on, x" in warning
    flat = RolloutCollector(envs, info_keys=["t"]).collect(flat_zeros, 9)
    assert (flat.infos["t"] == flat.rewards - 1).all()
    assert flat.values.dtype == flat.log_probs.dtype == flat.equal_share_weights().dtype == "f4"


def test_what_the_buffer_refuses(engine):
    with pytest.raises(ConfigError, match="list of names"):
        RolloutBuffer(info_keys="lives")
    with pytest.raises(ConfigError, match="gamma must be a number"):
        RolloutBuffer(2048)
    with pytest.raises(NotReady, match="empty"):
        RolloutBuffer().rollout()
    (steps,) = play(Stream(engine([Observing] * 2, backend="inline")), 1)
    with pytest.raises(ConfigError, match="pass that space"):
        RolloutBuffer().add(steps)
    (buffer := RolloutBuffer(observation_space=NESTED)).add(steps)
    with pytest.raises(ConfigError, match="'values' must be one number"):
        buffer.rollout(len)
    assert buffer.rollout().observations["say"] == steps.observations["say"] and not len(buffer)


def test_each_row_says_its_game_and_an_episode_is_a_whole_game():
    games = ["BreakoutNoFrameskip-v4", "SpaceInvadersNoFrameskip-v4"]
    options = {"protocol": "sb3", "autoreset_mode": "SameStep", "max_frames": 1500}
    with make_vec("atari-v1", 2, name=games, backend="inline", **options) as envs:
        assert envs.reset(seed=0)[1]["task"].tolist() == games
        collector = EvenCollector(envs, seed=0, info_keys=["game_score", "task"])
        r = collector.collect(lambda x, _: (np.ones(len(x), int), {}), 380)
    assert (r.tasks == games).all() and (r.infos["task"] == games).all()
    assert len(r.episodes) == r.infos["_game_score"].sum() < (r.terminated | r.truncated).sum()
    invaders = next(x for x in r.episodes if x.task == games[1])
    assert invaders.episode_return == r.infos["game_score"][invaders.steps - 1, 1]
    assert invaders.episode_return >= 5 * r.rewards[: invaders.steps, 1].sum() > 0
