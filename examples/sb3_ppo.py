"""Stable-Baselines3's PPO with skipping. It needs the `sb3` extra.

    python examples/sb3_ppo.py --env-id CartPole-v1

Two lines differ from a program that uses `SubprocVecEnv`. The saved model loads with `PPO.load`.
"""

from dataclasses import dataclass

import tyro
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from plugrl_async.sb3 import AsyncVecEnv, with_skipping


@dataclass
class Args:
    env_id: str = "CartPole-v1"
    total_steps: int = 100_000


if __name__ == "__main__":
    args = tyro.cli(Args)
    # Was: make_vec_env(args.env_id, 32, vec_env_cls=SubprocVecEnv)
    envs = make_vec_env(args.env_id, 32, vec_env_cls=AsyncVecEnv, vec_env_kwargs={"skip": "auto"})
    # Was: PPO("MlpPolicy", ...)
    model = with_skipping(PPO)("MlpPolicy", envs, n_steps=64, batch_size=256, seed=0, verbose=1)
    model.learn(args.total_steps)
    model.save("ppo")
    envs.close()
