"""The two ways for a `Stream` to move its envs: by `send` and `recv`, or by `step`."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from plugrl_async._base.spaces import Tree
from plugrl_async.errors import ConfigError
from plugrl_async.learning.row_wrappers import transitions, with_send_and_recv
from plugrl_async.transitions import infos as batching
from plugrl_async.vector.batch import Batch
from plugrl_async.vector.env import SkippingVectorEnv
from plugrl_async.vector.source import ActionColumns


class BySend:
    """Any idle envs can be started, and the others held back."""

    def __init__(self, envs: Any, actions: Tree) -> None:
        self._envs, self._source = with_send_and_recv(envs), envs.unwrapped.source
        self._action_tree = actions
        self._wrapped = type(self._envs).send is not SkippingVectorEnv.send

    def start(self, ids: np.ndarray | None, columns: ActionColumns) -> None:
        """With `ids` None, every env."""
        if self._wrapped:
            self._envs.send(self._action_tree.nest_batch(columns), ids)
        else:  # `send` would only check them again
            self._source.check_open("act").submit(ids, columns)

    def reset(self, mask: np.ndarray) -> None:
        self._source.reset(mask, [None] * len(mask), None)

    def results(self) -> Batch:
        return self._envs.recv(by_id=True)

    def results_of(self, ids: np.ndarray) -> Batch:
        """Wait for all of these envs, which are pending."""
        return self._envs.recv(len(ids), env_ids=ids, by_id=True)


class ByStep:
    """For wrappers that know only `step`, which starts every idle env."""

    def __init__(self, envs: VectorEnv, observations: Tree, actions: Tree) -> None:
        self._envs, self._tree, self._action_tree = envs, observations, actions
        self._actions: Any = None
        self._to_reset: np.ndarray | None = None

    def start(self, ids: np.ndarray | None, columns: ActionColumns) -> None:
        """`columns` have a row for every env."""
        self._actions = self._action_tree.nest_batch(columns)

    def reset(self, mask: np.ndarray) -> None:
        self._to_reset = mask

    def results(self) -> Batch:
        if (mask := self._to_reset) is not None:
            self._to_reset = None
            return reset_rows(self._tree, *self._envs.reset(options={"reset_mask": mask}))
        obs, rewards, terminated, truncated, infos = self._envs.step(self._actions)
        return _rows(self._tree, infos["valid"], obs, rewards, terminated, truncated, infos)


def reset_rows(tree: Tree, obs: Any, infos: Any) -> Batch:
    if not isinstance(infos, dict) or "valid" not in infos:
        raise ConfigError(
            "These envs do not give infos['valid']. Make them with plugrl_async, and use no "
            "wrapper that drops or reshapes infos."
        )
    if not isinstance(infos["valid"], np.ndarray):
        raise ConfigError(
            "A Stream gives NumPy arrays, so leave out wrappers such as NumpyToTorch. It takes "
            "tensors as actions and extras, and torch.as_tensor converts the rest without a copy."
        )
    nobody = np.zeros(len(infos["valid"]), bool)
    return _rows(tree, infos["reset_only"], obs, nobody * 0.0, nobody, nobody, infos)


def _rows(tree: Tree, mask: np.ndarray, obs: Any, *outcome: Any) -> Batch:
    ids, (*arrays, infos) = mask.nonzero()[0], outcome
    columns = [column[ids] for column in tree.columns(obs, "observations", mask.shape)]
    rewards, terminated, truncated = (np.asarray(array)[ids] for array in arrays)
    steps, infos = transitions(infos)[ids].astype(int), batching.select(infos, ids)
    return Batch(ids, tree.nest_batch(columns), rewards, terminated, truncated, infos, steps)


def check_counts_no_dummies(envs: Any) -> None:
    """Refuse Gymnasium's vector wrappers that would take skipped rows into their statistics."""
    while isinstance(envs, VectorWrapper):
        for name in ("NormalizeObservation", "NormalizeReward", "RecordEpisodeStatistics"):
            if isinstance(envs, getattr(gymnasium.wrappers.vector, name)):
                raise ConfigError(
                    f"Gymnasium's {name} would count skipped rows as steps. "
                    f"Use plugrl_async.wrappers.{name}, or skip=0."
                )
        envs = envs.env
