"""A model that Stable-Baselines3 has saved. Only its policy is built, whatever the algorithm."""

from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.save_util import load_from_zip_file

from plugrl_async._base.spaces import Misfit, Tree
from plugrl_async.errors import ConfigError
from plugrl_async.server.models.model import Act, Model, describe, shapes

# Only learning needs these, and as pickled functions they often fail under another Python.
_SCHEDULES = ("learning_rate", "lr_schedule", "clip_range", "clip_range_vf", "exploration_schedule")
_NEEDS = {"lstm_actor": "a state for each env", "maskable": "action masks"}


class SB3Model(Model):
    def __init__(self, path: Path, device: str, samples: bool, rng: np.random.Generator) -> None:
        super().__init__(path)
        data, weights, _ = load_from_zip_file(
            path, device="cpu", custom_objects=dict.fromkeys(_SCHEDULES, 0.0)
        )
        assert data is not None, "it has no data"
        kind, options = data["policy_class"], dict(data.get("policy_kwargs") or {})
        self.observation_space, self.action_space = data["observation_space"], data["action_space"]
        if "lr_schedule" in signature(kind).parameters or hasattr(kind, "_dummy_schedule"):
            options["lr_schedule"] = lambda _: 0.0
        if data.get("use_sde"):
            options["use_sde"] = True
        self._policy = policy = kind(self.observation_space, self.action_space, **options)
        for sign, need in _NEEDS.items():
            if hasattr(policy, sign) or any(sign in base.__module__ for base in kind.__mro__):
                raise ConfigError(f"{path} needs {need}, which a policy is not sent.")
        policy.load_state_dict(weights["policy"])
        policy.to(device)
        self._samples, self._rng = samples, rng
        self._draws_noise = samples and bool(data.get("use_sde"))
        self._epsilon = data.get("exploration_rate", 0.0) * samples  # DQN's way to sample

    def _bind(self, observations: Tree, action_space: Any) -> Act:
        trained, given = Tree(self.observation_space), shapes(observations)
        for leaf in trained.leaves:
            # SB3 moves the channels of a picture first, when it trains and when it predicts.
            moved = is_image_space(leaf.space) and (*leaf.shape[1:], leaf.shape[0])
            if len(given) != len(trained.leaves) or given.get(leaf.path) not in (leaf.shape, moved):
                raise Misfit(f"it takes {describe(trained)}")
        for leaf in observations.leaves:
            own = leaf.pick(self.observation_space, "")
            if isinstance(own, spaces.Box) != isinstance(leaf.space, spaces.Box) or (
                own != leaf.space if not isinstance(own, spaces.Box) else
                (own.dtype == np.uint8) != (leaf.dtype == np.uint8)
            ):  # fmt: skip
                raise Misfit(f"it takes {own}, not {leaf.space.__class__.__name__} of {leaf.dtype}")
        if not _alike(action_space, self.action_space):
            raise Misfit(f"it gives the actions {self.action_space}")
        return self._act

    def _act(self, observations: Any) -> np.ndarray:
        if self._draws_noise:
            rows = len(
                next(iter(observations.values()))
                if isinstance(observations, dict)
                else observations
            )
            self._policy.reset_noise(rows)
        actions = self._policy.predict(observations, deterministic=not self._samples)[0]
        if self._epsilon:
            explores = self._rng.random(len(actions)) < self._epsilon
            actions[explores] = self._rng.integers(self.action_space.n, size=explores.sum())
        return actions


def _alike(ours: Any, theirs: Any) -> bool:
    if (
        isinstance(ours, spaces.Box)
        and isinstance(theirs, spaces.Box)
        and ours.shape == theirs.shape
    ):
        return np.allclose([ours.low, ours.high], [theirs.low, theirs.high])
    return ours == theirs
