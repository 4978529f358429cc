"""Each Atari protocol, made of plain wrappers from Stable-Baselines3 and Gymnasium."""

import ale_py
import gymnasium as gym
from stable_baselines3.common import atari_wrappers as plain


def game(name, **kwargs):
    gym.register_envs(ale_py)
    return gym.make(name, frameskip=1, **kwargs)


def reference_env(name, **kwargs):
    """PlugRL's."""
    env = plain.EpisodicLifeEnv(
        plain.MaxAndSkipEnv(plain.NoopResetEnv(game(name, **kwargs), 30), 4)
    )
    if "FIRE" in env.unwrapped.get_action_meanings():
        env = plain.FireResetEnv(env)
    env = gym.wrappers.GrayscaleObservation(gym.wrappers.ResizeObservation(env, (84, 84)))
    return gym.wrappers.FrameStackObservation(env, 4)


def gymnasium_env(name, preprocessing=(), stack=4, padding="reset", **kwargs):
    env = gym.wrappers.AtariPreprocessing(game(name, **kwargs), **dict(preprocessing))
    return gym.wrappers.FrameStackObservation(env, stack, padding_type=padding)


def sb3_env(name, wrapping=(), **kwargs):
    """Without the stack, which SB3 makes in its vector env."""
    return plain.AtariWrapper(game(name, **kwargs), **dict(wrapping))
