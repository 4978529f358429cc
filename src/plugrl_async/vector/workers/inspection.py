"""Look at a freshly built env, inside its worker."""

import sys
from typing import Any

from gymnasium import Space
from gymnasium.vector import AutoresetMode

from plugrl_async.vector.shared.settings import Description


def is_sb3_style(env: Any) -> bool:
    return hasattr(env, "step_wait") and not hasattr(env, "single_action_space")


def _block_mode(env: Any) -> AutoresetMode:
    if is_sb3_style(env):
        return AutoresetMode.SAME_STEP
    stated = (getattr(env, "metadata", None) or {}).get("autoreset_mode")
    return AutoresetMode(stated or getattr(env, "autoreset_mode", AutoresetMode.NEXT_STEP))


def describe(env: Any) -> Description:
    _refuse_other_apis(env)
    needed = ("reset", "step", "observation_space", "action_space")
    if missing := [name for name in needed if not hasattr(env, name)]:
        raise TypeError(
            f"The factory returned a {type(env).__name__} without {', '.join(missing)}. "
            f"An env needs {', '.join(needed)}."
        )
    prefix = "single_" if hasattr(env, "num_envs") and hasattr(env, "single_action_space") else ""
    size = len(env) if hasattr(env, "all_env_ids") and not prefix else 0  # EnvPool
    if hasattr(env, "num_envs") and (prefix or is_sb3_style(env)):
        size = int(env.num_envs)
    return Description(
        spaces=(_space(env, f"{prefix}observation_space"), _space(env, f"{prefix}action_space")),
        block=(size, _block_mode(env)) if size else None,
        metadata=dict(getattr(env, "metadata", None) or {}),
        render_mode=getattr(env, "render_mode", None),
    )


def _space(env: Any, name: str) -> Any:
    space = getattr(env, name)  # rlmesh's envs have spaces of their own, which can convert
    return space.to_gymnasium_space() if hasattr(space, "to_gymnasium_space") else space


def _refuse_other_apis(env: Any) -> None:
    name = type(env).__name__
    if any(kind.__module__.startswith("pettingzoo.") for kind in type(env).__mro__):
        raise TypeError(
            f"The factory returned a {name}, a PettingZoo env with several agents. Pass its "
            "factory to plugrl_async.multiagent.MultiAgentStream, or use the family pettingzoo-v1."
        )
    if has_old_gym_spaces(env):
        raise TypeError(
            f"The factory returned a {name} of the old `gym` package. Install shimmy, and return "
            "shimmy.GymV26CompatibilityV0(env=env), or GymV21CompatibilityV0 if its step() has "
            "four results."
        )


def has_old_gym_spaces(env: Any) -> bool:
    old = getattr(sys.modules.get("gym"), "Space", ())
    spaces = [getattr(env, name, None) for name in ("observation_space", "action_space")]
    return any(isinstance(space, old) and not isinstance(space, Space) for space in spaces)
