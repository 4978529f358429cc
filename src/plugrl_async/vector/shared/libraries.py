"""What we know of other libraries: whose objects may share a process, and which survive a fork."""

import gc
import re
import sys
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

from plugrl_async._base import pickling

COVERED = frozenset(
    {"plugrl_async", "gymnasium", "ale_py", "mujoco", "Box2D", "gymnasium_robotics", "envpool"}
    | {"stable_baselines3", "sb3_contrib", "shimmy", "cv2", "pettingzoo", "mpe2"}
)
"""Packages whose envs and wrappers our tests run side by side in one process."""

_NOT_COVERED = ("pettingzoo.classic.go",)  # it keeps the size of its board in a module

_GAMES = (
    *("pettingzoo.classic", "pettingzoo.butterfly", "pettingzoo.sisl"),
    *("mpe2.simple", "mpe2.collect"),
)
_USED_BY_GAMES = frozenset({"pygame", "pymunk", "rlcard", "chess"})

_STATELESS = frozenset(
    """abc array bisect builtins cmath collections contextlib copy csv dataclasses datetime decimal
    enum fractions functools genericpath gzip hashlib heapq inspect io itertools json logging loguru
    math nt ntpath numbers numpy operator os pathlib pickle posix posixpath pybind11_builtins queue
    random re reprlib statistics string struct sys textwrap thread threading time types typing
    typing_extensions uuid warnings weakref weakrefset zlib""".split()  # noqa: SIM905
)
"""Libraries that keep nothing between an env's calls, but for the few names in `sharing.py`."""

COMPUTE_OR_DRAW = frozenset(
    """PIL _pytest imageio matplotlib networkx numba pandas pygame pytest scipy shapely skimage
    sklearn""".split()  # noqa: SIM905
)
"""Libraries that keep none of an env's state, though they may draw from NumPy's global generator.

Their windows, figures and caches are still a reason not to share a process.
"""

_ONE_WORLD = {  # by package
    "pybullet": "PyBullet's default client",
    "libsumo": "SUMO",
    "traci": "SUMO",
    "retro": "Retro",
    "stable_retro": "Retro",
    "pyrep": "CoppeliaSim",
    "metadrive": "MetaDrive",
    "isaacgym": "Isaac Gym",
    "isaacsim": "Isaac Sim",
}

OPENGL = ("OpenGL", "glfw", "pyglet", "moderngl", "dm_control", "robosuite")
_OPENGL_DRIVER = re.compile(r"_dri\.so|libgallium|libOSMesa|libnvidia-e?glcore")


def package_of(module: str | None) -> str:
    """A compiled helper module, such as `_heapq`, counts as the module that it serves."""
    name = str(module).partition(".")[0]
    return name.lstrip("_") if name in sys.stdlib_module_names else name


def is_trusted(module: str | None) -> bool:
    """Whether we know that the objects of this module keep their state to themselves."""
    if str(module).startswith(_NOT_COVERED):
        return False
    return (package := package_of(module)) in COVERED or package in _STATELESS


def libraries_kept_apart_by(env: Any) -> frozenset[str]:
    """Those of which one of PettingZoo's own games has objects, that it shares with no other.

    A game that renders may use pygame's one window.
    """
    module = type(env).__module__
    is_covered = is_trusted(module) and module.startswith(_GAMES)
    return _USED_BY_GAMES if is_covered and not getattr(env, "render_mode", None) else frozenset()


def is_copied(function: FunctionType) -> bool:
    """Whether a factory's copy has its own copy of this function, and of the globals it uses.

    That is so for lambdas, inner functions and those of the main script.
    """
    found = pickling.under_its_name(function)
    is_itself = getattr(found, "__func__", found) is function
    return function.__module__ == "__main__" or not is_itself


def is_installed(package: str) -> bool:
    """False for the user's own files."""
    module = sys.modules.get(package)
    if module is None or package in sys.stdlib_module_names or package in COVERED:
        return True
    places = [getattr(module, "__file__", None), *vars(module).get("__path__", ())]
    folders = {part for place in places if place for part in Path(place).parts}
    return bool(folders & {"site-packages", "dist-packages"})


def one_world_simulators() -> dict[str, str]:
    """The simulators in this process that have one world for all of it. By package."""
    loaded = {package: name for package, name in _ONE_WORLD.items() if package in sys.modules}
    if "pybullet" in loaded and not _default_bullet_client_is_used():
        del loaded["pybullet"]
    return loaded


def _default_bullet_client_is_used() -> bool:
    """A `BulletClient` names its world in every call, also when that happens to be world 0."""
    if not sys.modules["pybullet"].isConnected():
        return False
    clients = (x for x in gc.get_objects() if type(x).__name__ == "BulletClient")
    return not any(vars(client).get("_client") == 0 for client in clients)


def unusable_in_a_fork() -> dict[str, str]:
    """What this process has started that cannot work in a fork of it. By package."""
    modules, found = sys.modules, dict[str, str]()
    maps = ""
    with suppress(OSError):
        maps = Path("/proc/self/maps").read_text(errors="replace")
    if _OPENGL_DRIVER.search(maps):
        found |= dict.fromkeys(OPENGL, "OpenGL")
    if "libcuda.so" in maps:
        found["cuda"] = "CUDA"
    if getattr(modules.get("jax._src.xla_bridge"), "_backends", None):
        found["jax"] = "JAX"
    if "tensorflow" in modules:
        found["tensorflow"] = "TensorFlow"
    if "mpi4py.MPI" in modules:
        found["mpi4py"] = "MPI"
    if getattr(modules.get("ray"), "is_initialized", bool)():
        found["ray"] = "Ray"
    return found
