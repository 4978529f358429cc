"""Host a JAX env as blocks of rows: an inverted pendulum on MJX, one block per worker.

pip install mujoco-mjx
python examples/mjx_block.py
"""

import time

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space

from plugrl_async import AsyncVectorEnvWithSkipping
from plugrl_async.wrappers import transitions

MODEL = """
<mujoco><option timestep="0.02"/><default><geom contype="0" conaffinity="0"/></default>
  <worldbody><body><joint name="rail" type="slide" axis="1 0 0"/><geom size="0.1"/>
    <body><joint axis="0 1 0"/><geom type="capsule" size="0.04" fromto="0 0 0 0 0 0.6"/></body>
  </body></worldbody>
  <actuator><motor joint="rail" gear="100"/></actuator>
</mujoco>"""


class Pendulums(gym.vector.VectorEnv):
    metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
    single_observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float32)
    single_action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, num_envs=256):
        import jax  # here, so that only the workers load it
        import mujoco
        from mujoco import mjx

        self.num_envs = num_envs
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        model = mjx.put_model(mujoco.MjModel.from_xml_string(MODEL))
        blank = mjx.make_data(model)

        def advance(state, action):
            data = mjx.step(model, blank.replace(qpos=state[:2], qvel=state[2:], ctrl=action))
            return jax.numpy.concatenate([data.qpos, data.qvel])

        self.advance = jax.jit(jax.vmap(advance))

    def fresh(self):
        return self.np_random.uniform(-0.01, 0.01, (self.num_envs, 4)).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.ended = self.fresh(), np.zeros(self.num_envs, bool)
        return self.state, {}

    def step(self, actions):
        stepped = ~self.ended
        self.state = np.where(stepped[:, None], self.advance(self.state, actions), self.fresh())
        self.ended = np.abs(self.state[:, 1]) > 0.2
        return self.state, stepped.astype(float), self.ended, np.zeros(self.num_envs, bool), {}


if __name__ == "__main__":
    with AsyncVectorEnvWithSkipping([Pendulums] * 2) as envs:
        envs.reset(seed=0)
        envs.step(envs.action_space.sample())  # compiles
        steps, episodes, began = 0, 0, time.perf_counter()
        for _ in range(500):
            _, _, terminated, _, infos = envs.step(envs.action_space.sample())
            steps, episodes = steps + transitions(infos).sum(), episodes + terminated.sum()
        rate = steps / (time.perf_counter() - began)
        print(f"{envs.num_envs} envs, {episodes} episodes, {rate:,.0f} steps/s")
