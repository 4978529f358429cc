"""Convert envs of the old `gym` package, as SB3's vector envs do. It runs without SB3's imports."""

from collections.abc import Callable
from inspect import signature
from typing import Any

from plugrl_async.vector.workers.inspection import has_old_gym_spaces


def make_converted(factory: Callable[[], Any]) -> Any:
    env = factory()
    if not has_old_gym_spaces(env):
        return env
    try:
        import shimmy
    except ImportError:
        # Without shimmy it cannot be converted. The engine will refuse it, and name shimmy as the
        # cure.
        return env
    if "seed" in signature(env.unwrapped.reset).parameters:
        return shimmy.GymV26CompatibilityV0(env=env)
    return shimmy.GymV21CompatibilityV0(env=env)
