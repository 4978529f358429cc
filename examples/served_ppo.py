"""PPO behind the server, fed by any number of collectors. It has the learner of ppo.py.

    plugrl-async serve-policy --agent examples/served_ppo.py:PPO --exp-name hopper --resume
    plugrl-async mujoco-v1 --env.name Hopper-v5 --num-envs 32 --skip auto --server-port 8000

`--agent-kwargs` sets any field of `ppo.Settings`. The server ends after `total_steps`. If it is
stopped before, the same command goes on from its checkpoint. A collector with `--dataset` stores
what it plays. To see the curves, and to evaluate the checkpoint:

    plugrl-async report runs/hopper
    plugrl-async eval mujoco-v1 --env.name Hopper-v5 --num-episodes 20 --num-envs 20 \\
        --agent examples/served_ppo.py:PPO --agent-kwargs load=runs/hopper
"""

import numpy as np
from ppo import CLIP_AT, Learner, Settings, are_pixels, within_bounds

from plugrl_async import Agent, StopServing
from plugrl_async.rollout import RolloutBuffer
from plugrl_async.wrappers import ObservationNormalizer, RewardNormalizer


class PPO(Agent):
    checkpoint_seconds = 60

    def __init__(self, load=None, **settings):
        """`load` names another run's folder, whose checkpoint to start from."""
        self.load, self.settings = load, Settings(**settings)
        self.max_queue = self.settings.rollout_steps // 8  # which keeps the actions fresh

    def start(self):
        settings, space = self.settings, self.observation_space
        self.normalizers = {"rewards": RewardNormalizer(settings.gamma, clip=CLIP_AT)}
        if not are_pixels(space):
            self.normalizers["observations"] = ObservationNormalizer(space, clip=CLIP_AT)
        self.buffer = RolloutBuffer(settings.gamma, settings.gae_lambda)
        self.learner = Learner(space, self.action_space, settings, self.normalizers)
        if (self.run_dir / "checkpoint.pt").exists():
            self.learner.load(self.run_dir)
        elif self.load:
            self.learner.load(self.load)
        elif self.evaluating:
            raise ValueError("There is nothing to evaluate. Pass --agent-kwargs load=FOLDER.")
        self.version = self.learner.updates

    def act(self, request):
        observations = request.observations
        if normalizer := self.normalizers.get("observations"):
            observations = normalizer.normalize(observations)
        samples, log_probs, values = self.learner.network.act(observations, best=self.evaluating)
        extras = {"samples": samples, "log_probs": log_probs, "values": values}
        return within_bounds(samples, self.action_space), extras

    def learn(self, steps):
        if self.learner.steps >= self.settings.total_steps:
            raise StopServing
        for normalizer in self.normalizers.values():
            steps = normalizer.normalize_steps(steps)
        self.buffer.add(steps)
        if len(self.buffer) < self.settings.rollout_steps:
            return
        with self.updating():  # no action is served meanwhile
            rollout = self.buffer.rollout(lambda seen: self.learner.network.act(seen)[2])
            values = self.learner.update(rollout, rollout.extras["samples"])
        if rollout.episodes:
            values["return"] = np.mean([episode.episode_return for episode in rollout.episodes])
        self.log(values)

    def checkpoint(self):
        self.learner.save(self.run_dir)
