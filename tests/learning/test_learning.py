"""The two collectors, and the wrappers that count only real rows."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from packaging.version import Version

from plugrl_async import wrappers
from plugrl_async.errors import ConfigError
from plugrl_async.rollout import EvenCollector, RolloutCollector
from tests.toys import Counter, Faulty, Masked

DELAYS = [0] * 6 + [0.003]


def value_of(obs):
    return obs[..., 3] + obs[..., 1]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_gae_equals_a_plain_loop_over_each_env(engine, mode):
    class Breaking(Faulty):
        def step(self, action):
            return super().step(99 if self.t == 2 and self.episode == 1 else action)

    fns = [partial(Counter, n, delays=DELAYS, truncates=n % 2 == 0) for n in (1, 3, 4, 6, 50)]
    envs = engine(
        [*fns, partial(Breaking, length=5)],
        skip=0.5,
        autoreset_mode=mode,
        on_error="restart",
        dummy="zeros",
    )
    rng = np.random.default_rng(0)

    class Watching(gym.vector.VectorWrapper):
        def step(self, actions):
            obs, *_, infos = result = self.env.step(actions)
            for i in np.flatnonzero(wrappers.transitions(infos)):
                ended = "final_obs" in infos and infos["_final_obs"][i]
                outcomes[i].append(infos["final_obs"][i] if ended else obs[i])
            return result

    def policy(obs):
        actions = rng.integers(0, 99, len(obs))
        return actions, actions / 100 + collector.version, value_of(obs)

    collector, carried, cut = RolloutCollector(Watching(envs), 0.9, 0.8, seed=0), 0, 0
    for version in range(12):
        outcomes = [[] for _ in range(6)]
        r = collector.collect(policy, 40)
        assert len(r) >= 40 and (r.log_probs == np.float32(r.actions / 100 + r.versions)).all()
        assert (r.values == value_of(r.observations)).all() and (
            r.returns == r.advantages + r.values
        ).all()
        carried += (r.versions < version).sum()
        cut += r.truncated[r.env_ids == 5].sum()
        for i, afters in enumerate(outcomes):
            ahead, next_obs = 0.0, None
            for k, after in reversed(
                list(zip(np.flatnonzero(r.env_ids == i), afters, strict=True))
            ):
                assert (after[1], after[2]) == (r.observations[k, 1] + 1, r.actions[k])
                if r.terminated[k] or r.truncated[k]:
                    ahead = 0.0
                else:
                    assert next_obs is None or (np.float32(after) == next_obs).all()
                delta = r.rewards[k] + 0.9 * value_of(after) * (not r.terminated[k]) - r.values[k]
                ahead, next_obs = delta + 0.9 * 0.8 * ahead, r.observations[k]
                assert r.advantages[k] == pytest.approx(ahead, abs=1e-4)
        totals = np.bincount(r.env_ids, r.equal_share_weights())
        assert np.allclose(totals[totals > 0], totals.max()) and r.equal_share_weights(1).max() <= 1
    assert carried and cut


def test_statistics_count_only_real_rows(engine):
    plain = engine(
        [partial(Counter, n, delays=DELAYS) for n in (3, 3, 3, 3)], skip=0.5, dummy="zeros"
    )
    episodes = wrappers.RecordEpisodeStatistics(plain)
    observations = wrappers.NormalizeObservation(episodes)
    envs = wrappers.NormalizeReward(observations, gamma=0.5)
    envs.reset(seed=0)
    phases, discounted, steps, skipped = [0] * 4, [], np.zeros(4, int), 0
    for _ in range(200):
        infos = envs.step(np.zeros(4, int))[4]
        steps += infos["valid"]
        skipped += (~infos["valid"]).sum()
        phases += list(steps[infos["valid"]] % 4)
        for t in steps[wrappers.transitions(infos)]:  # Gymnasium carries a return past its end
            discounted.append((1, 2.5, 3)[t - 1] if t < 4 else (2.5, 3.25, 3)[t % 4 - 1])
    assert skipped and set(episodes.return_queue) == {6} and set(episodes.length_queue) == {3}
    assert episodes.episode_count == phases.count(3)
    assert observations.obs_rms.mean[1] == pytest.approx(np.mean(phases), rel=1e-4)
    assert envs.return_rms.var == pytest.approx(np.var(discounted), rel=1e-4)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_wrappers_give_by_recv_what_they_give_by_step(engine, mode):
    def wrapped():
        plain = engine([partial(Counter, n) for n in (2, 3, 5)], autoreset_mode=mode)
        envs = wrappers.RecordEpisodeStatistics(plain)
        envs = wrappers.NormalizeReward(wrappers.NormalizeObservation(envs))
        envs.reset(seed=0)
        return envs

    stepped, sent, episodes = wrapped(), wrapped(), 0
    for t in range(12):
        *expected, infos = stepped.step(np.full(3, t))
        sent.send(np.full(3, t))
        batch = sent.recv(by_id=True)
        found = batch.observations, batch.rewards, batch.terminated, batch.truncated
        np.testing.assert_equal(found, tuple(expected))
        for side in (infos, batch.infos):
            episodes += side.get("episode", {}).pop("t", None) is not None
        for side in (infos, batch.infos):  # an array of arrays cannot be compared
            side["final_obs"] = list(side.get("final_obs", ()))
        np.testing.assert_equal(batch.infos, infos)
    assert episodes


def test_the_wrappers_count_the_steps_of_a_chunk_for_its_env(engine):
    envs = wrappers.RecordEpisodeStatistics(engine([partial(Counter, 5)] * 3))
    envs.reset()
    for _ in range(2):
        envs.send(np.zeros((3, 1), int), [2], chunk=True)
        batch = envs.recv()
    assert (batch.infos["episode"]["r"].tolist(), batch.infos["episode"]["l"].tolist()) == (
        [15],
        [5],
    )
    with pytest.raises(ConfigError, match="VectorWrapper has no send"):
        wrappers.NormalizeReward(gym.vector.VectorWrapper(envs)).recv()


class Recurrent:
    """Each env draws from its own generator, among the actions that its mask allows."""

    def __init__(self, size):
        self.rngs = [np.random.default_rng(i) for i in range(size)]

    def act(self, ids, obs, masks, state):
        actions = np.array([self.rngs[i].choice(m.nonzero()[0]) for i, m in zip(ids, masks)])
        following = state[0] / 2 + obs[:, 3:], state[1] + 1
        extras = {"values": self.value(obs, state), "draws": {"half": actions / 2}}
        return actions, extras | {"state": following}

    def __call__(self, ready, state):
        return self.act(ready.env_ids, ready.observations, ready.infos["action_mask"], state)

    @staticmethod
    def value(obs, state):
        return value_of(obs) + state[0][:, 0] - state[1]


def initial_state(size):
    return np.arange(size * 1.0)[:, None], np.zeros(size, int)


def plain_rollouts(fns, length, count):
    """The textbook loop over `SyncVectorEnv`."""
    size = len(fns)
    envs, policy = gym.vector.SyncVectorEnv(fns, autoreset_mode="SameStep"), Recurrent(size)
    (obs, infos), state, first = envs.reset(seed=0), initial_state(size), np.ones(size, bool)
    for _ in range(count):
        rows = []
        for _ in range(length):
            for part, initial in zip(state, initial_state(size)):
                part[first] = initial[first]
            obs, masks = np.float32(obs), infos["action_mask"]
            actions, extras = policy.act(range(size), obs, masks, state)
            row = {"observations": obs, "first": first, "action_masks": masks, "actions": actions}
            row |= {"h": state[0], "n": state[1], "values": extras["values"]}
            obs, rewards, terminated, truncated, infos = envs.step(actions)
            state, first, after = extras["state"], terminated | truncated, obs.copy()
            for i in first.nonzero()[0]:
                after[i] = infos["final_obs"][i]
            row |= {
                "rewards": np.float32(rewards),
                "terminated": terminated,
                "truncated": truncated,
            }
            rows.append(row | {"next_values": policy.value(np.float32(after), state) * ~terminated})
        r = {key: np.stack([row[key] for row in rows]) for key in rows[0]}
        ahead, r["advantages"] = 0, np.zeros((length, size))
        for t in reversed(range(length)):
            goes_on = ~(r["terminated"][t] | r["truncated"][t])
            delta = r["rewards"][t] + 0.9 * r["next_values"][t] - r["values"][t]
            r["advantages"][t] = ahead = delta + 0.9 * 0.8 * goes_on * ahead
        yield r


def even_rollouts(envs, length, count):
    size = envs.num_envs
    collector, policy = (
        EvenCollector(envs, 0.9, 0.8, 0, initial_state=initial_state(size)),
        Recurrent(size),
    )
    batches = []

    def watched(ready, state):
        batches.append(len(ready))
        return policy(ready, state)

    rollouts = [vars(collector.collect(watched, length, policy.value)) for _ in range(count)]
    for rollout in rollouts:  # their order and their times depend on the stalls
        rollout["episodes"] = sorted((x.env_index, x.episode_return) for x in rollout["episodes"])
    return rollouts, batches


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_even_rollouts_are_the_same_at_any_skip_and_equal_a_plain_loop(make, mode):
    delays = [0] * 12 + [0.012]
    fns = [partial(Masked, n, delays=delays, truncates=n % 2 == 0) for n in (1, 3, 4, 6, 50, 50)]
    envs, found = make(fns, skip=0.5, autoreset_mode=mode, num_workers=3), []
    for envs.skip in (0, 0.2, "auto", 1):
        skip, (rollouts, batches) = envs.skip, even_rollouts(envs, 8, 3)
        assert envs.skip == skip and sum(batches) == 3 * 8 * 6
        found.append(rollouts)
        np.testing.assert_equal(rollouts, found[0])
    calm = [partial(fn, delays=None) for fn in fns]
    for ours, plain in zip(found[0], plain_rollouts(calm, 8, 3), strict=True):
        for key in (
            "observations",
            "first",
            "action_masks",
            "actions",
            "rewards",
            "terminated",
            "truncated",
        ):
            np.testing.assert_array_equal(ours[key], plain[key], strict=True)
        np.testing.assert_equal(ours["states"], (plain["h"], plain["n"]))
        np.testing.assert_equal(
            ours["extras"], {"values": plain["values"], "draws": {"half": plain["actions"] / 2}}
        )
        np.testing.assert_allclose(ours["advantages"], plain["advantages"], atol=1e-5)
        np.testing.assert_equal(ours["returns"], ours["advantages"] + np.float32(plain["values"]))


def test_a_stall_delays_only_its_own_column(engine, gate):
    envs = engine([partial(Counter, 9, gate=gate), *[partial(Counter, 9)] * 3], skip=0.1)
    seen = np.zeros(4, int)

    def policy(ready, state):
        seen[ready.env_ids] += 1
        if (seen[1:] == 20).all() and not gate.path.exists():
            assert seen[0] == 1
            gate.open()
        return np.zeros(len(ready), int), {}

    rollout = EvenCollector(envs).collect(policy, 20)
    assert (seen == 20).all() and (rollout.rewards == rollout.rewards[:, :1]).all()
    assert rollout.advantages is rollout.states is rollout.action_masks is None


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_restart_truncates_its_column_and_is_bootstrapped(engine, mode):
    envs = engine([partial(Faulty, length=50)] * 2, on_error="restart", autoreset_mode=mode)

    def policy(ready, state):
        obs = ready.observations
        return np.where((ready.env_ids == 1) & (obs[:, 1] == 3), 99, 0), {"values": 10 + obs[:, 1]}

    r = EvenCollector(envs, 0.5, 0).collect(policy, 5, lambda obs, _: 10 + obs[:, 1])
    assert r.observations[:, 1, 1].tolist() == [0, 1, 2, 0, 1] and not r.actions.any()
    assert r.truncated.nonzero() == ([2], [1]) and r.first[:, 1].tolist() == [1, 0, 0, 1, 0]
    assert (r.returns == r.rewards + 0.5 * (11 + r.observations[..., 1])).all()


def test_no_action_of_a_failed_rollout_reaches_the_next(engine, gate):
    envs = engine([partial(Counter, 50, gate=gate), partial(Counter, 50)], skip=1)
    collector = EvenCollector(envs)

    def failing(ready, state):
        if len(ready) == 1:
            raise ArithmeticError
        return np.ones(2, int), {}

    with pytest.raises(ArithmeticError):
        collector.collect(failing, 4)
    gate.open()
    r = collector.collect(lambda ready, _: (np.full(len(ready), 2), {}), 4)
    assert (r.actions == 2).all() and (r.observations[0, :, 1] == 1).all() and envs.skip == 1


def test_even_rollouts_keep_tensors(engine):
    def policy(ready, state):
        return np.zeros(len(ready), int), {"state": state + 1, "values": state[:, 0]}

    collector = EvenCollector(engine([Counter] * 2), initial_state=torch.zeros(2, 3))
    r = collector.collect(policy, 4, lambda _, state: state[:, :1])
    assert r.states[:, 1, 2].tolist() == [0, 1, 2, 0] and torch.is_tensor(r.extras["values"])
    assert r.returns[3, 0] == pytest.approx(1 + 0.99)


@pytest.mark.parametrize(
    ("options", "extras", "message"),
    [
        ({}, {"state": np.zeros(2), "values": np.zeros(2)}, "needs both initial_state"),
        ({"initial_state": np.zeros(2)}, {"values": np.zeros(2)}, "needs both initial_state"),
        ({"initial_state": np.zeros((1, 2, 8))}, {}, "envs on its first axis"),
        ({}, {}, "'values' must be one number for each of 2 rows"),
        ({"mask_key": "fresh"}, {"values": np.zeros(2)}, "Some infos have 'fresh'"),
    ],
)
def test_what_even_rollouts_refuse(engine, options, extras, message):
    with pytest.raises(ConfigError, match=message):
        collector = EvenCollector(engine([Counter] * 2, backend="thread"), **options)
        collector.collect(lambda *_: (np.zeros(2, int), extras), 2, value_of)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_rewards_are_scaled_as_by_gymnasiums_wrapper(engine, mode):
    if Version(gym.__version__) < Version("1.4"):
        pytest.skip("before 1.4, Gymnasium counted the resets as steps")
    fns = [partial(Counter, n, truncates=n == 4) for n in (3, 4, 9)]
    ours = wrappers.NormalizeReward(engine(fns, autoreset_mode=mode))
    plain = gym.vector.SyncVectorEnv(fns, autoreset_mode=mode)
    theirs = gym.wrappers.vector.NormalizeReward(plain)
    for _ in range(2):
        ours.reset(seed=0), theirs.reset(seed=0)
        for _ in range(25):
            np.testing.assert_allclose(*(x.step(np.zeros(3, int))[1] for x in (ours, theirs)), 1e-6)
