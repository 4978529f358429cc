"""The collector, the mask-aware wrappers, Stable-Baselines3 and the training examples."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common import vec_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor

from examples.ppo import Args, train
from plugrl_async import make_vec, wrappers
from plugrl_async.errors import ConfigError
from plugrl_async.rollout import RolloutCollector
from plugrl_async.sb3 import AsyncVecEnv
from tests.conftest import ROOT, logged, summary_of
from tests.toys import Counter, Faulty

DELAYS = [0] * 6 + [0.003]


def value_of(obs):
    return obs[..., 3] + obs[..., 1]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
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
        assert len(r) >= 40 and (r.log_probs == r.actions / 100 + r.versions).all()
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
                    assert next_obs is None or (after == next_obs).all()
                delta = r.rewards[k] + 0.9 * value_of(after) * (not r.terminated[k]) - r.values[k]
                ahead, next_obs = delta + 0.9 * 0.8 * ahead, r.observations[k]
                assert r.advantages[k] == pytest.approx(ahead)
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
        discounted += [(1, 2.5, 4.25)[t % 4 - 1] for t in steps[wrappers.transitions(infos)]]
    assert skipped and set(episodes.return_queue) == {6} and set(episodes.length_queue) == {3}
    assert episodes.episode_count == phases.count(3)
    assert observations.obs_rms.mean[1] == pytest.approx(np.mean(phases), rel=1e-4)
    assert envs.return_rms.var == pytest.approx(np.var(discounted), rel=1e-4)


def test_sb3_ppo_learns_the_same_weights_as_on_dummy_vec_env():
    torch.set_num_threads(1)

    def weights(kind):
        envs = make_vec_env(
            "CartPole-v1", 4, seed=0, vec_env_cls=kind, env_kwargs={"max_episode_steps": 15}
        )
        envs = vec_env.VecNormalize(vec_env.VecFrameStack(envs, 2))
        model = PPO("MlpPolicy", envs, n_steps=64, n_epochs=2, seed=0, device="cpu").learn(768)
        envs.close()
        return torch.nn.utils.parameters_to_vector(model.policy.parameters()), [
            e["r"] for e in model.ep_info_buffer
        ]

    (ours, returns), (theirs, expected) = weights(AsyncVecEnv), weights(vec_env.DummyVecEnv)
    assert torch.equal(ours, theirs) and returns == expected and 15 in returns


def test_sb3s_conventions(stack):
    fns = [partial(Counter, 2, truncates=t, render_mode="rgb_array") for t in (False, True)]
    pair = [vec_env.VecMonitor(kind(fns)) for kind in (AsyncVecEnv, vec_env.DummyVecEnv)]
    stack.callback(pair[0].close)
    results = []
    for envs in pair:
        envs.seed(3)
        envs.set_options([{"a": 1}, {}])
        seen = [
            envs.reset(),
            list(envs.venv.reset_infos),
            *(envs.step(np.array([t, 9])) for t in range(3)),
        ]
        for info in seen[3][3]:
            del info["episode"]["t"]
        envs.set_attr("length", 7, 1)
        seen += [envs.get_attr("length"), envs.env_method("render", indices=[1]), envs.get_images()]
        results.append(
            [
                *seen,
                envs.env_is_wrapped(Monitor),
                envs.has_attr("t"),
                envs.has_attr("x"),
                envs.render(),
            ]
        )
    np.testing.assert_equal(*results)
    assert [info["TimeLimit.truncated"] for info in results[0][3][3]] == [False, True]
    with pytest.raises(ConfigError, match="no mask"):
        AsyncVecEnv(fns, skip=0.1)


def test_the_ppo_example_learns():
    with make_vec("CartPole-v1", 16, skip=0.25) as envs:
        assert any(mean_return > 60 for _, _, mean_return in train(envs, Args(total_steps=40_000)))


def test_the_served_example_learns(spawn):
    example = ROOT / "examples/served_ppo.py"
    server = spawn(
        "serve-policy", "--port", 0, "--policy", f"{example}:act", "--hook", f"{example}:learn"
    )
    port = logged(server, r"ws://127.0.0.1:(\d+)")[1]
    summary = summary_of(
        spawn("classic-v1", "--num-envs", 64, "--skip", 0.1, "--server-port", port, "--json")
    )
    assert (
        summary["reason"] == "server stopped"
        and summary["recent_return"] > 60
        and server.wait(30) == 0
    )
