"""atari-v1 against the same preprocessing made of plain wrappers."""

from functools import partial

import numpy as np
import pytest

from plugrl_async.envs import Spot, atari_env, atari_frames
from plugrl_async.envs.atari import Atari
from tests.atari_reference import reference_env


@pytest.mark.parametrize(
    ("name", "steps", "max_frames", "kernel"),
    [
        ("BreakoutNoFrameskip-v4", 500, 108_000, True),
        ("BreakoutNoFrameskip-v4", 250, 108_000, False),
        ("MsPacmanNoFrameskip-v4", 300, 1001, True),  # no FIRE; truncated in mid-skip
        ("RiverraidNoFrameskip-v4", 250, 800, True),  # the whole screen scrolls
        ("AirRaidNoFrameskip-v4", 150, 402, True),  # PAL colours, a taller screen
        ("ALE/Breakout-v5", 200, 108_000, True),  # sticky actions
    ],
)
def test_frames_rewards_and_ends_equal_the_plain_wrappers(
    monkeypatch, name, steps, max_frames, kernel
):
    if not kernel:
        monkeypatch.setattr(atari_frames, "kernel_agrees", lambda *_: False)
    elif atari_frames.kernel is None:
        pytest.skip("installed without a compiler")
    settings = Atari(name=name)._settings()
    ours = atari_env.AtariEnv(settings["game"], settings["repeat_action_probability"], max_frames)
    plain = reference_env(name, max_num_frames_per_episode=max_frames)
    assert (ours.reset(seed=7)[0] == plain.reset(seed=7)[0]).all()
    assert isinstance(ours._frames, atari_frames.KernelFrames) == kernel
    ends = 0
    for action in np.random.default_rng(0).integers(ours.action_space.n, size=steps):
        (obs, *outcome, _), (expected, *expected_outcome, _) = ours.step(action), plain.step(action)
        assert (obs == expected).all() and outcome == expected_outcome
        if any(outcome[1:]):
            ends += 1
            assert (ours.reset()[0] == plain.reset()[0]).all()
    assert ends


def test_the_rom_loads_once_and_a_seed_starts_over(monkeypatch):
    loads = []
    original = atari_env.AtariEnv._load
    monkeypatch.setattr(atari_env.AtariEnv, "_load", lambda *args: loads.append(original(*args)))
    env = Atari().make(Spot())

    def game():
        frames, rewards = [env.reset(seed=1)[0]], []
        for action in np.random.default_rng(3).integers(4, size=5000):
            obs, reward, terminated, _, info = env.step(action)
            frames.append(obs), rewards.append(reward)
            if "game_score" in info:
                assert info["game_score"] == sum(rewards) and info["lives"] == 0
                return np.array(frames)
            if terminated:
                env.reset()

    assert (game() == game()).all() and len(loads) == 1
    with pytest.raises(ValueError, match="outside"):
        env.step(-1)


def test_writing_straight_into_rows_changes_nothing(engine):
    make = partial(Atari().make, Spot())
    envs, alone = engine([make], autoreset_mode="SameStep"), make()
    assert (envs.reset(seed=2)[0][0] == alone.reset(seed=2)[0]).all()
    for _ in range(80):
        (obs, *_, infos), (expected, _, done, *_) = envs.step([1]), alone.step(1)
        if done:
            assert (infos["final_obs"][0] == expected).all()
            expected = alone.reset()[0]
        assert (obs[0] == expected).all()
