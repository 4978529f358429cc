"""Feed SB3's own off-policy loop with transitions in the order they arrive.

Each `step` of that loop is the next `num_envs` real transitions, whichever envs made them. So no
env waits for another, but a column of the replay buffer is not one env's trajectory.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.noise import VectorizedActionNoise
from stable_baselines3.common.vec_env import VecEnvWrapper

from plugrl_async.learning.sb3.driver import Driver
from plugrl_async.learning.sb3.noise import NoiseByEnv
from plugrl_async.transitions.columns import Columns


class Arrivals(VecEnvWrapper):
    """What the loop steps. `next_actions` collects a row, and `step` then shows its results."""

    def __init__(self, env: Any, driver: Driver) -> None:
        super().__init__(env)
        self._driver = driver
        self._queue = Columns("transitions", 2 * driver.size)  # a ring
        self._added = self._taken = 0
        self._noise: NoiseByEnv | None = None
        self._steps = np.zeros(driver.size, int)  # that each env has begun
        self._row: dict[str, Any] = {}

    def next_actions(
        self, model: Any, sample: Callable[..., Any], learning_starts: int, noise: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """`sample` is the algorithm's own `_sample_action`."""
        driver, size = self._driver, self._driver.size
        driver.base.resume_skipping()
        noises = noise.noises if isinstance(noise, VectorizedActionNoise) else [noise]
        while self._added - self._taken < size:
            driver.check_intact()
            ready = driver.stream.ready()
            for i in ready.env_ids[ready.first].tolist() if noise is not None else ():
                noises[i].reset()
            if model.use_sde and size > 1:
                self._renew_noise(model, ready.env_ids)
            # State-dependent noise has a matrix for each row of a full batch.
            batch = driver.everyone if model.use_sde else ready.env_ids
            own_noise = noise and (lambda batch=batch: np.stack([noises[i]() for i in batch]))
            model._last_obs = driver.latest.take(batch)["obs"]
            sent, kept = (
                part[ready.env_ids if model.use_sde else ...]
                for part in sample(learning_starts, own_noise, len(batch))
            )
            self._add(
                *driver.act(sent, sent=sent, kept=kept, old=driver.latest.take(ready.env_ids))
            )
        self._row = row = self._queue.take((self._taken + driver.everyone) % (2 * size))
        self._taken += size
        model._last_obs, model._last_original_obs = row["old"]["obs"], row["old"].get("original")
        return row["sent"], row["kept"]

    def _renew_noise(self, model: Any, ids: np.ndarray) -> None:
        """When SB3 would, going by each env's own steps: as a rollout begins, and at its rate."""
        self._noise = self._noise or NoiseByEnv(model.actor, self.num_envs)
        length, rate = model.train_freq.frequency, model.sde_sample_freq
        self._noise.renew(ids[self._steps[ids] % length % (rate if rate > 0 else length) == 0])
        self._steps[ids] += 1

    def _add(self, ids: np.ndarray, found: dict[str, Any]) -> None:
        if len(ids):
            for i, info in zip(ids.tolist(), found["infos"]):
                info["env_id"] = i
            if self._driver.normalizer is not None:
                found["after"] = self._true_next(found)
            places = (self._added + np.arange(len(ids))) % (2 * self.num_envs)
            self._queue.put(places, len(ids), found)
            self._added += len(ids)

    def _true_next(self, found: dict[str, Any]) -> Any:
        """Last observations are unnormalised at once, while the statistics are still the same."""
        after, normalizer = deepcopy(found["new"]["original"]), self._driver.normalizer
        for k in found["dones"].nonzero()[0]:
            last = normalizer.unnormalize_obs(found["infos"][k]["terminal_observation"])
            for key, column in after.items() if isinstance(after, dict) else [(None, after)]:
                column[k] = last if key is None else last[key]
        return after

    def infos_to_store(self, infos: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Under `VecNormalize`, SB3 is to store `_true_next` as it is."""
        if self._driver.normalizer is None:
            return infos
        self._driver.normalizer.old_obs = self._row["after"]
        return [info | {"terminal_observation": None} for info in infos]

    def step_async(self, actions: np.ndarray) -> None:
        """They have been taken already."""

    def step_wait(self) -> Any:
        return self._driver.show(self._row)

    def reset(self) -> Any:
        return self.venv.reset()
