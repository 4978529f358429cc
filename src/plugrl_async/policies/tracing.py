"""Make an SB3 policy's `predict` quicker, by replaying a trace of its network.

For a small network, most of a call is the Python around its layers. A trace has none of that, but
it also has no branches. So it is made only of layers that are known to have none that depend on
their input, and is used only if it gives the very actions that the policy does.
"""

import warnings
from typing import Any

import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

_KNOWN = ("torch.nn.modules.", "stable_baselines3.")
_TRACED_ROWS, _TESTED_ROWS = 2, (1, 3)


class _Acting(torch.nn.Module):
    def __init__(self, policy: Any, deterministic: bool) -> None:
        super().__init__()
        self.policy, self._deterministic = policy, deterministic

    def forward(self, observations: Any) -> torch.Tensor:
        return self.policy._predict(observations, self._deterministic)  # noqa: SLF001


def use_trace(policy: Any, deterministic: bool) -> None:
    """Where that is safe. The policy must then be asked only in this mode."""
    if not _can_trace(policy):
        return
    policy.set_training_mode(False)
    with torch.no_grad(), torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of branches, and that torch prefers another way
        acting = _Acting(policy, deterministic)
        try:
            trace = torch.jit.trace(acting, (_sample(policy, _TRACED_ROWS),), check_trace=False)
            if not all(_agree(acting, trace, _sample(policy, rows)) for rows in _TESTED_ROWS):
                return
        except Exception:  # torch has many kinds for what it cannot trace
            return
    policy._predict = lambda observations, deterministic: _replay(trace, observations)  # noqa: SLF001
    policy.set_training_mode = lambda mode: None  # it would visit every layer in every call


def _can_trace(policy: Any) -> bool:
    return (
        # A trace does not check for NaN. A client refuses such an action, but a discrete one
        # would hide it.
        isinstance(policy.action_space, spaces.Box)
        and policy.device.type == "cpu"
        and all(type(layer).__module__.startswith(_KNOWN) for layer in policy.modules())
    )


def _sample(policy: Any, rows: int) -> Any:
    space = batch_space(policy.observation_space, rows)
    space.seed(rows)
    return policy.obs_to_tensor(space.sample())[0]


def _agree(acting: _Acting, trace: Any, observations: Any) -> bool:
    generator = torch.get_rng_state()
    expected = acting(observations)
    torch.set_rng_state(generator)
    return torch.equal(_replay(trace, observations), expected)


def _replay(trace: Any, observations: Any) -> torch.Tensor:
    with torch.jit.optimized_execution(False):  # which would compile it anew for each batch size
        return trace(observations)
