"""Choose how MuJoCo renders. Its default, GLFW, needs a display, and crashes without one."""

import os
import sys


def render_headless() -> None:
    """Choose EGL, or OSMesa without it, unless the user has chosen. Call this before rendering."""
    if sys.platform == "linux":
        from ctypes.util import find_library

        if "MUJOCO_GL" not in os.environ:
            os.environ["MUJOCO_GL"] = "egl" if find_library("EGL") else "osmesa"
        if os.environ["MUJOCO_GL"] in ("egl", "osmesa"):
            os.environ.setdefault("PYOPENGL_PLATFORM", os.environ["MUJOCO_GL"])


def render_headless_if_needed(render_mode: object) -> None:
    """For an env that is no family's. With a display, it renders as it would in Gymnasium."""
    has_display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if render_mode not in (None, "human") and not has_display:
        render_headless()
