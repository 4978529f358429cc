"""Load a user's code by name, and say which extra a missing package belongs to."""

import importlib.util
import os
import sys
from collections.abc import Callable
from functools import reduce
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from plugrl_async.errors import ConfigError


def require(extra: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise ConfigError(
                f"This needs the '{extra}' extra ({module} is missing). Run: "
                f"pip install 'plugrl-async[{extra}]'"
            )


def load_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise ConfigError(f"There is no file {path}.")
    path = path.resolve()
    name = path.stem
    if name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name = f"plugrl_user_{name}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise ConfigError(f"{path} is not a Python file.")
        sys.path.append(str(path.parent))
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return sys.modules[name]


def search_here() -> None:
    """Let modules in the current folder be found, after the installed ones."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def load_callable(name: str) -> Callable[..., Any]:
    """`module:callable`, or `path/file.py:callable`."""
    where, _, attribute = name.rpartition(":")
    if not where or not attribute:
        raise ConfigError(f"{name!r} must have the form module:callable or file.py:callable.")
    search_here()
    try:
        module = load_file(Path(where)) if where.endswith(".py") else import_module(where)
        found = reduce(getattr, attribute.split("."), module)
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"{name!r} cannot be loaded: {error}.") from None
    if not callable(found):
        raise ConfigError(f"{name!r} is not callable.")
    return found
