"""Fill an SB3 rollout buffer, each env its own column at its own pace.

A row goes to the callbacks and the buffer once every env has done its step of that row.
"""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.utils import obs_as_tensor

from plugrl_async.errors import ConfigError
from plugrl_async.learning.even_rollout import own_pace
from plugrl_async.learning.sb3.driver import Driver
from plugrl_async.learning.sb3.noise import NoiseByEnv
from plugrl_async.learning.stream import Ready
from plugrl_async.transitions.columns import Columns, take


class Collection:
    """One rollout of `model`, an on-policy algorithm."""

    def __init__(self, model: Any, driver: Driver, env: Any, buffer: Any, masked: bool) -> None:
        self._model, self._driver, self._env, self._buffer = model, driver, env, buffer
        self._masked, self._noise = masked, NoiseByEnv(model.policy, driver.size)
        self._previous: dict[str, Any] | None = None  # the last row that went to the buffer

    def run(self, callback: Any, length: int) -> bool:
        """False if a callback ended the training."""
        model, driver = self._model, self._driver
        driver.base.resume_skipping()
        # If a callback ended the last rollout, some of its actions may still be running.
        while driver.stream.in_flight.any():
            driver.act(None)
        if self._masked and not self._env.has_attr("action_masks"):
            raise ConfigError("The envs have no action_masks(). Wrap each in an ActionMasker.")
        model.policy.set_training_mode(False)
        self._buffer.reset()
        if model.use_sde:
            model.policy.reset_noise(driver.size)
            self._noise.hold()
        callback.on_rollout_start()
        table, filled, rows = Columns("rollout", length, driver.size), np.zeros(driver.size, int), 0
        in_lockstep = driver.base.in_lockstep
        with own_pace(driver.base.engine):
            while rows < length:
                driver.check_intact()
                ready = driver.stream.ready(filled < (rows + 1 if in_lockstep else length))
                ids, found = self._act(ready, filled) if ready else driver.act(None)
                if len(ids):
                    table.put((filled[ids], ids), len(ids), found)
                    filled[ids] += 1
                while rows < filled.min():
                    if not self._add(table.take((rows, driver.everyone)), rows, callback):
                        return False
                    rows += 1
        values, dones = self._values(model._last_obs), model._last_episode_starts
        self._buffer.compute_returns_and_advantage(last_values=values, dones=dones)
        callback.update_locals({"values": values, "n_steps": length})
        callback.on_rollout_end()
        return True

    def _act(self, ready: Ready, filled: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
        model, driver, ids, masks = self._model, self._driver, ready.env_ids, {}
        if model.use_sde and model.sde_sample_freq > 0:
            self._noise.renew(ids[filled[ids] % model.sde_sample_freq == 0])
        if self._masked:
            listed = self._env.env_method("action_masks", indices=ids.tolist())
            masks["action_masks"] = np.stack(listed)
        obs = take(driver.latest.columns["obs"], ids)
        # State-dependent noise has a matrix for each row of a full batch.
        batch = take(driver.latest.columns["obs"], driver.everyone) if model.use_sde else obs
        with torch.no_grad():
            chosen = model.policy(obs_as_tensor(batch, model.device), **masks)
        actions, values, log_probs = (
            part.cpu().numpy()[ids if model.use_sde else ...] for part in chosen
        )
        sent, space = actions, model.action_space
        if isinstance(space, spaces.Box) and model.policy.squash_output:
            sent = model.policy.unscale_action(actions)
        elif isinstance(space, spaces.Box):
            sent = np.clip(actions, space.low, space.high)
        kept = {"obs": obs, "first": ready.first, "values": values, "log_probs": log_probs}
        return driver.act(sent, chosen=actions, sent=sent, **kept, **masks)

    def _add(self, row: dict[str, Any], number: int, callback: Any) -> bool:
        model, buffer = self._model, self._buffer
        new_obs, rewards, dones, infos = self._driver.show(row)
        values, log_probs = (torch.as_tensor(row[name]) for name in ("values", "log_probs"))
        masks = {"action_masks": row["action_masks"]} if self._masked else {}
        model._last_obs, model._last_episode_starts = row["obs"], row["first"]
        model.num_timesteps += len(dones)
        callback.update_locals(  # under the names that SB3's own loop has
            {"env": self._env, "rollout_buffer": buffer, "n_steps": number, **masks}
            | {"n_rollout_steps": buffer.buffer_size, "values": values, "log_probs": log_probs}
            | {"obs_tensor": obs_as_tensor(row["obs"], model.device), "new_obs": new_obs}
            | {"actions": row["chosen"], "clipped_actions": row["sent"]}
            | {"rewards": rewards, "dones": dones, "infos": infos}
        )
        with self._driver.base.ahead_of_callbacks():
            if not callback.on_step():
                return False
        model._update_info_buffer(infos, dones)
        for i in dones.nonzero()[0]:
            if infos[i]["TimeLimit.truncated"]:
                rewards[i] += self._bootstrap(infos[i]["terminal_observation"])
        if (previous := self._previous) is not None:
            # An episode began without the last one having ended, so its env was restarted in
            # between.
            for i in (row["first"] & ~previous["dones"]).nonzero()[0]:
                buffer.rewards[number - 1, i] += self._bootstrap(take(previous["new"]["obs"], i))
        buffer.add(row["obs"], row["chosen"], rewards, row["first"], values, log_probs, **masks)
        model._last_obs, model._last_episode_starts, self._previous = new_obs, dones, row
        return True

    def _bootstrap(self, observation: Any) -> float:
        policy = self._model.policy
        with torch.no_grad():
            return float(
                self._model.gamma * policy.predict_values(policy.obs_to_tensor(observation)[0])
            )

    def _values(self, observations: Any) -> Any:
        with torch.no_grad():
            return self._model.policy.predict_values(
                obs_as_tensor(observations, self._model.device)
            )
