"""A model that Stable-Baselines3 has saved. Only its policy is built, whatever the algorithm."""

from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.save_util import load_from_zip_file

from plugrl_async._base.spaces import Misfit, Tree
from plugrl_async.policies.agent import AgentRequest, Mismatch
from plugrl_async.policies.model import Act, ModelAgent, describe, shapes
from plugrl_async.policies.tracing import use_trace
from plugrl_async.transitions.columns import Flat
from plugrl_async.transitions.masks import ACTION_MASK

# Only learning needs these, and as pickled functions they often fail under another Python.
_SCHEDULES = ("learning_rate", "lr_schedule", "clip_range", "clip_range_vf", "exploration_schedule")


class SB3Model(ModelAgent):
    def __init__(self, path: Path, device: str, samples: bool, rng: np.random.Generator) -> None:
        super().__init__(path)
        data, weights, _ = load_from_zip_file(
            path, device="cpu", custom_objects=dict.fromkeys(_SCHEDULES, 0.0)
        )
        assert data is not None, "it has no data"
        kind, options = data["policy_class"], dict(data.get("policy_kwargs") or {})
        self.own_observation_space, self.own_action_space = (
            data["observation_space"],
            data["action_space"],
        )
        if "lr_schedule" in signature(kind).parameters or hasattr(kind, "_dummy_schedule"):
            options["lr_schedule"] = lambda _: 0.0
        if data.get("use_sde"):
            options["use_sde"] = True
        self._policy = policy = kind(self.own_observation_space, self.own_action_space, **options)
        self._recurrent = hasattr(policy, "lstm_actor")
        self._states: dict[int, np.ndarray] = {}  # by env id: [h and c, layers, size]
        self.info_keys = [ACTION_MASK] * any("maskable" in base.__module__ for base in kind.__mro__)
        policy.load_state_dict(weights["policy"])
        policy.to(device)
        if data.get("_last_obs") is not None:  # else it has never learned
            self.was_normalized = data.get("_last_original_obs") is not None
        self._samples, self._rng = samples, rng
        self._draws_noise = samples and bool(data.get("use_sde"))
        self._epsilon = data.get("exploration_rate", 0.0) * samples  # DQN's way to sample
        if not self._draws_noise:  # a trace would keep the first noise for ever
            use_trace(policy, deterministic=not samples)

    def _bind(self, observations: Tree, action_space: Any) -> Act:
        trained, given = Tree(self.own_observation_space), shapes(observations)
        for leaf in trained.leaves:
            # SB3 moves the channels of a picture first, when it trains and when it predicts.
            moved = is_image_space(leaf.space) and (*leaf.shape[1:], leaf.shape[0])
            if len(given) != len(trained.leaves) or given.get(leaf.path) not in (leaf.shape, moved):
                raise Misfit(f"it takes {describe(trained)}")
        for leaf in observations.leaves:
            own = leaf.pick(self.own_observation_space, "")
            if isinstance(own, spaces.Box) != isinstance(leaf.space, spaces.Box) or (
                own != leaf.space if not isinstance(own, spaces.Box) else
                (own.dtype == np.uint8) != (leaf.dtype == np.uint8)
            ):  # fmt: skip
                raise Misfit(f"it takes {own}, not {leaf.space.__class__.__name__} of {leaf.dtype}")
        if not _alike(action_space, self.own_action_space):
            raise Misfit(f"it gives the actions {self.own_action_space}")
        return self._predict

    def check_infos(self, infos: Flat) -> None:
        if not self.info_keys:
            return
        masks, size = infos.get((ACTION_MASK,)), self._policy.action_net.out_features
        if masks is None or masks[0].size != size or not infos[f"_{ACTION_MASK}",].all():
            raise Mismatch(
                f"{self.path.name} needs {size} bools in every info[{ACTION_MASK!r}]. For an env "
                "with action_masks(), pass --env.wrappers plugrl_async.wrappers:ActionMaskInInfo."
            )

    def envs_gone(self, env_ids: np.ndarray) -> None:
        for env_id in env_ids.tolist():
            self._states.pop(env_id, None)

    def _predict(self, observations: Any, request: AgentRequest) -> np.ndarray:
        more: dict[str, Any] = {"deterministic": not self._samples}
        if self._draws_noise:
            self._policy.reset_noise(len(request))
        if self.info_keys:
            more["action_masks"] = request.infos[ACTION_MASK]
        if self._recurrent:
            layers, _, size = self._policy.lstm_hidden_state_shape
            ids, blank = request.env_ids.tolist(), np.zeros((2, layers, size), np.float32)
            state = np.stack([self._states.get(env_id, blank) for env_id in ids], 2)
            more |= {"state": tuple(state), "episode_start": request.first}
        actions, state = self._policy.predict(observations, **more)
        if self._recurrent:
            self._states.update(zip(ids, map(np.copy, np.moveaxis(np.stack(state), 2, 0))))
        if self._epsilon:
            explores = self._rng.random(len(actions)) < self._epsilon
            actions[explores] = self._rng.integers(self.own_action_space.n, size=explores.sum())
        return actions


def _alike(ours: Any, theirs: Any) -> bool:
    if (
        isinstance(ours, spaces.Box)
        and isinstance(theirs, spaces.Box)
        and ours.shape == theirs.shape
    ):
        return np.allclose([ours.low, ours.high], [theirs.low, theirs.high])
    return ours == theirs
