"""Look at a freshly built env, inside its worker."""

import ctypes
import os
from collections.abc import Iterable
from typing import Any

from gymnasium.vector import AutoresetMode

from plugrl_async.vector.shared.settings import Description

_GL_PROBES = (
    ("libEGL.so.1", "eglGetCurrentContext"),
    ("libOSMesa.so.8", "OSMesaGetCurrentContext"),
    ("libOSMesa.so.6", "OSMesaGetCurrentContext"),
    ("libGLX.so.0", "glXGetCurrentContext"),
)


def is_sb3_style(env: Any) -> bool:
    return hasattr(env, "step_wait") and not hasattr(env, "single_action_space")


def _block_mode(env: Any) -> AutoresetMode:
    if is_sb3_style(env):
        return AutoresetMode.SAME_STEP
    stated = (getattr(env, "metadata", None) or {}).get("autoreset_mode")
    return AutoresetMode(stated or getattr(env, "autoreset_mode", AutoresetMode.NEXT_STEP))


def describe(env: Any) -> Description:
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


def renders(envs: Iterable[Any]) -> bool:
    """Whether an env has a render mode, or a GL context is current on this thread."""
    if any(getattr(env, "render_mode", None) is not None for env in envs):
        return True
    for library, function in _GL_PROBES if hasattr(os, "RTLD_NOLOAD") else ():
        try:
            current = getattr(ctypes.CDLL(library, os.RTLD_NOLOAD), function)
        except (OSError, AttributeError):
            continue
        current.restype = ctypes.c_void_p
        if current():
            return True
    return False
