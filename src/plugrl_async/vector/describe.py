"""Look at a freshly built env, inside its worker."""

import ctypes
import os
from dataclasses import dataclass
from typing import Any

from gymnasium.vector import AutoresetMode

from plugrl_async.vector.block import block_mode, block_size

_GL_PROBES = (
    ("libEGL.so.1", "eglGetCurrentContext"),
    ("libOSMesa.so.8", "OSMesaGetCurrentContext"),
    ("libOSMesa.so.6", "OSMesaGetCurrentContext"),
    ("libGLX.so.0", "glXGetCurrentContext"),
)


@dataclass
class Description:
    spaces: tuple[Any, Any]  # one env's observation and action space
    block: tuple[int, AutoresetMode] | None  # a batched env's size and autoreset mode
    metadata: dict[str, Any]
    render_mode: str | None


def describe(env: Any) -> Description:
    needed = ("reset", "step", "observation_space", "action_space")
    if missing := [name for name in needed if not hasattr(env, name)]:
        raise TypeError(
            f"The factory returned a {type(env).__name__} without {', '.join(missing)}. "
            f"An env needs {', '.join(needed)}."
        )
    size = block_size(env)
    prefix = "single_" if size and hasattr(env, "single_action_space") else ""
    return Description(
        spaces=(_space(env, f"{prefix}observation_space"), _space(env, f"{prefix}action_space")),
        block=(size, block_mode(env)) if size else None,
        metadata=dict(getattr(env, "metadata", None) or {}),
        render_mode=getattr(env, "render_mode", None),
    )


def _space(env: Any, name: str) -> Any:
    space = getattr(env, name)  # rlmesh's envs have spaces of their own, which can convert
    return space.to_gymnasium_space() if hasattr(space, "to_gymnasium_space") else space


def renders(env: Any) -> bool:
    """Whether the env has a render mode, or a GL context is current on this thread."""
    if getattr(env, "render_mode", None) is not None:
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
