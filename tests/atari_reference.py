"""PlugRL's Atari preprocessing, made of plain wrappers from Stable-Baselines3 and Gymnasium."""

import ale_py
import gymnasium as gym
from stable_baselines3.common import atari_wrappers as plain


def reference_env(name, **kwargs):
    gym.register_envs(ale_py)
    env = gym.make(name, frameskip=1, **kwargs)
    env = plain.EpisodicLifeEnv(plain.MaxAndSkipEnv(plain.NoopResetEnv(env, 30), 4))
    if "FIRE" in env.unwrapped.get_action_meanings():
        env = plain.FireResetEnv(env)
    env = gym.wrappers.GrayscaleObservation(gym.wrappers.ResizeObservation(env, (84, 84)))
    return gym.wrappers.FrameStackObservation(env, 4)
