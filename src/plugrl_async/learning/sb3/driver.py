"""A `Stream` as an SB3 algorithm sees it: through its vector wrappers, and in its conventions."""

from typing import Any

import numpy as np

from plugrl_async.errors import ConfigError
from plugrl_async.learning.sb3.layers import Layers
from plugrl_async.transitions.columns import Columns
from plugrl_async.transitions.infos import object_column


class Driver:
    """Begins where the envs have just been reset, which gave `observations`.

    `normalizer` is the `VecNormalize` among the wrappers, or None.
    """

    def __init__(self, layers: Layers, normalizer: Any, observations: Any) -> None:
        assert layers.base.stream is not None
        self.base, self.stream, self.size = layers.base, layers.base.stream, layers.base.num_envs
        self._layers, self.normalizer = layers, normalizer
        self.everyone = np.arange(self.size)
        self.latest = Columns("observations", self.size)  # what each env is to act on
        self.latest.put(self.everyone, self.size, self._seen(observations))
        self.base.skip_is_used = True

    @property
    def intact(self) -> bool:
        return self.base.stream is self.stream and self.stream.intact

    def check_intact(self) -> None:
        if not self.intact:
            raise ConfigError(
                "The training envs were reset or stepped during learn(), which would pair actions "
                "with the wrong results. Give evaluation an env of its own."
            )

    def act(self, actions: np.ndarray | None, **extras: Any) -> tuple[np.ndarray, dict[str, Any]]:
        """Start the ready envs, or with None only wait. Returns env ids, and their transitions.

        A transition has its `extras`, `new` (like a row of `latest`), `rewards`, `dones`, `infos`,
        and under `VecNormalize` `original_rewards`.
        """
        if actions is not None:
            self._layers.check_actions(actions)
        steps = self.stream.wait() if actions is None else self.stream.act(actions, **extras)
        if len(lost := steps.restarted_env_ids):
            self.latest.put(lost, len(lost), self._seen(self._layers.rows(lost, True)[0]))
        if not len(ids := steps.env_ids):
            return ids, {}
        observations, rewards, dones, infos = self._layers.rows(ids)
        self.latest.put(ids, len(ids), new := self._seen(observations))
        listed = object_column(len(ids), range(len(ids)), infos)
        found = steps.extras | {"new": new, "rewards": rewards, "dones": dones, "infos": listed}
        if self.normalizer is not None:
            found["original_rewards"] = self.normalizer.old_reward
        return ids, found

    def show(self, row: dict[str, Any]) -> tuple[Any, np.ndarray, np.ndarray, list[Any]]:
        """A transition of each env as the result of a `step`, also for `get_original_obs`."""
        if self.normalizer is not None:
            self.normalizer.old_obs = row["new"]["original"]
            self.normalizer.old_reward = row["original_rewards"]
        return row["new"]["obs"], row["rewards"], row["dones"], row["infos"].tolist()

    def _seen(self, observations: Any) -> dict[str, Any]:
        if self.normalizer is None:
            return {"obs": observations}
        return {"obs": observations, "original": self.normalizer.old_obs}
