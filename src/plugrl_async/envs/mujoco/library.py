"""MuJoCo's C library, for what its Python package does not offer."""

import ctypes
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import mujoco


@cache
def c_library() -> Any:
    """The C library that MuJoCo's Python package has loaded, if that lies beside it."""
    for path in Path(mujoco.__file__).parent.glob("libmujoco.*"):
        with suppress(OSError):
            return ctypes.CDLL(str(path))
    return None
