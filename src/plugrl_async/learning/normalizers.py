"""Running statistics that scale observations and rewards, for any batch of transitions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from gymnasium import Space, spaces
from gymnasium.wrappers.utils import RunningMeanStd

from plugrl_async._base.spaces import Batched, Leaf, Tree
from plugrl_async.errors import ConfigError
from plugrl_async.transitions.steps import Steps

AnySteps = TypeVar("AnySteps", bound=Steps)


class _Normalizer:
    def __init__(
        self, statistics: dict[str, RunningMeanStd], epsilon: float, clip: float | None
    ) -> None:
        if clip is not None and not clip > 0:
            raise ConfigError(f"clip must be above 0, or None, not {clip!r}.")
        self._statistics, self.epsilon, self.clip = statistics, epsilon, clip
        self.update_running_mean = True  # Gymnasium's name for `not frozen`

    @property
    def frozen(self) -> bool:
        """While this is true, the statistics are used and not updated."""
        return not self.update_running_mean

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        self.update_running_mean = not frozen

    def state_dict(self) -> dict[str, Any]:
        """Return the statistics as plain lists and numbers, which JSON and `torch.load` take."""
        return {
            name: {key: np.asarray(getattr(rms, key)).tolist() for key in ("mean", "var", "count")}
            for name, rms in self._statistics.items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over what `state_dict` returned, of a wrapper or of a plain normaliser.

        Raises:
            ConfigError: The statistics are for something else. Nothing was loaded.
        """
        ours = {name: np.shape(rms.mean) for name, rms in self._statistics.items()}
        try:
            theirs: Any = {name: np.shape(part["mean"]) for name, part in state.items()}
        except (AttributeError, TypeError, LookupError):
            theirs = "something else"
        if theirs != ours:
            raise ConfigError(
                f"These statistics are for {theirs}, and this normaliser is for {ours}. Load what "
                "state_dict() returned for the same env."
            )
        for name, rms in self._statistics.items():
            part = state[name]
            rms.mean, rms.var = np.array(part["mean"], float), np.array(part["var"], float)
            rms.count = float(part["count"])

    def _scaled(self, values: np.ndarray, rms: RunningMeanStd) -> np.ndarray:
        scaled = values / np.sqrt(rms.var + self.epsilon)
        return scaled if self.clip is None else np.clip(scaled, -self.clip, self.clip)


class ObservationNormalizer(_Normalizer):
    """Centres and scales observations, as float32. It is for an `Agent`, which has no envs to wrap.

    Of a Dict or Tuple, it changes the Boxes of floats. Pictures, choices and texts pass unchanged.
    The statistics are in `obs_rms`, nested like the space.

    Args:
        space: Of one env.
        epsilon: Added to the variance.
        clip: The results are clipped to plus and minus this.

    Raises:
        ConfigError: The space has nothing to normalise.
    """

    def __init__(self, space: Space[Any], epsilon: float = 1e-8, clip: float | None = None) -> None:
        self._tree = tree = Tree(space)
        self._by_leaf = [
            RunningMeanStd(shape=leaf.shape) if _is_normalized(leaf) else None
            for leaf in tree.leaves
        ]
        named = {x.name("observations"): rms for x, rms in zip(tree.leaves, self._by_leaf) if rms}
        if not named:
            raise ConfigError(
                f"Only a Box, or the Boxes of floats in a Dict or Tuple, can be normalised, and "
                f"{space} has none. Flatten it first."
            )
        _Normalizer.__init__(self, named, epsilon, clip)

    @property
    def obs_rms(self) -> Any:
        return self._tree.nest(self._by_leaf)

    @obs_rms.setter
    def obs_rms(self, statistics: Any) -> None:
        for k, leaf in enumerate(self._tree.leaves):
            if self._by_leaf[k] is not None:
                rms = self._by_leaf[k] = leaf.pick(statistics, "obs_rms")
                self._statistics[leaf.name("observations")] = rms

    def normalize(self, observations: Batched) -> Batched:
        """Return one observation or a batch, normalised. The statistics do not change."""
        parts = [leaf.pick(observations, "observations") for leaf in self._tree.leaves]
        for k, rms in enumerate(self._by_leaf):
            if rms is not None:
                parts[k] = self._scaled(parts[k] - rms.mean, rms).astype(np.float32)
        return self._tree.nest(parts)

    def update(self, observations: Batched, mask: np.ndarray | None = None) -> None:
        """Count a batch into the statistics, unless they are frozen.

        Args:
            mask: Which rows count, such as `request.mask`. Default: all.
        """
        for leaf, rms in zip(self._tree.leaves, self._by_leaf):
            if rms is not None and not self.frozen:
                rows = leaf.pick(observations, "observations")
                if len(rows := rows if mask is None else rows[mask]):
                    rms.update(rows)

    def normalize_steps(self, steps: AnySteps) -> AnySteps:
        """Count these transitions' observations in. Returns them with both kinds normalised."""
        self.update(steps.observations)
        return replace(
            steps,
            observations=self.normalize(steps.observations),
            next_observations=self.normalize(steps.next_observations),
        )

    def _normalized_space(self) -> Space[Any]:
        bound = np.inf if self.clip is None else self.clip
        parts = [
            spaces.Box(-bound, bound, leaf.shape, np.float32) if rms else leaf.space
            for leaf, rms in zip(self._tree.leaves, self._by_leaf)
        ]
        return _as_space(self._tree.nest(parts))


def _is_normalized(leaf: Leaf) -> bool:
    return isinstance(leaf.space, spaces.Box) and (not leaf.path or leaf.dtype.kind == "f")


def _as_space(nested: Any) -> Space[Any]:
    if isinstance(nested, dict):
        return spaces.Dict([(key, _as_space(part)) for key, part in nested.items()])
    return spaces.Tuple(map(_as_space, nested)) if isinstance(nested, tuple) else nested


class RewardNormalizer(_Normalizer):
    """Scales rewards by the spread of the discounted return. It is for an `Agent`'s transitions.

    The statistics are in `return_rms`.

    Args:
        gamma: The discount.
        epsilon: Added to the variance.
        clip: The results are clipped to plus and minus this.
    """

    def __init__(
        self, gamma: float = 0.99, epsilon: float = 1e-8, clip: float | None = None
    ) -> None:
        _Normalizer.__init__(self, {"returns": RunningMeanStd(shape=())}, epsilon, clip)
        self.gamma = gamma
        self._open_returns: dict[int, float] = {}  # by env id, which behind a server may be large

    @property
    def return_rms(self) -> RunningMeanStd:
        return self._statistics["returns"]

    @return_rms.setter
    def return_rms(self, statistics: RunningMeanStd) -> None:
        self._statistics["returns"] = statistics

    def normalize(self, rewards: np.ndarray) -> np.ndarray:
        """Return the rewards scaled. The statistics do not change."""
        return self._scaled(rewards, self.return_rms)

    def normalize_steps(self, steps: AnySteps) -> AnySteps:
        """Count these transitions in. Returns them with scaled rewards, and the same `episodes`."""
        for env_id in (*steps.restarted_env_ids.tolist(), *steps.reset_env_ids.tolist()):
            self._open_returns.pop(env_id, None)
        before = np.array([self._open_returns.pop(i, 0.0) for i in steps.env_ids.tolist()], "f4")
        returns = self._count(before, steps.rewards, np.maximum(steps.steps, 1), steps.terminated)
        goes_on = ~(steps.terminated | steps.truncated)
        self._open_returns.update(zip(steps.env_ids[goes_on].tolist(), returns[goes_on].tolist()))
        return replace(steps, rewards=self.normalize(steps.rewards))

    def _count(
        self, before: np.ndarray, rewards: np.ndarray, steps: np.ndarray, terminated: np.ndarray
    ) -> np.ndarray:
        """From each env's discounted return before these rows to that after them."""
        discount = (self.gamma**steps).astype(np.float32)
        returns = (before * discount * (1 - terminated) + rewards).astype(np.float32)
        if len(returns) and not self.frozen:
            self.return_rms.update(returns)
        return returns
