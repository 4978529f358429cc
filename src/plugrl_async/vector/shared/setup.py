"""What a program has set up in its own process, for workers that are fresh interpreters.

A fork would have all of it. It is read once, so that a restarted worker gets the same.
"""

import decimal
import linecache
import locale
import multiprocessing
import multiprocessing.spawn
import pickle
import socket
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

import gymnasium
import numpy as np

from plugrl_async._base import pickling
from plugrl_async._base.main_script import guarded_main
from plugrl_async.vector.shared.registry import adopt_registry, pickled_registry


def _attribute(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


def _torch_dtype() -> Any:
    """None for the usual one, so that workers need not import torch."""
    torch = sys.modules.get("torch")
    return torch.get_default_dtype() if torch and torch.get_default_dtype() != torch.float else None


def _sources_without_files() -> dict[str, Any]:
    """Such as notebook cells. Only a file's entry has a time of change."""
    caches = {name: getattr(linecache, name, {}) for name in ("cache", "_interactive_cache")}
    return {
        name: {key: x for key, x in dict(cache).items() if len(x) == 4 and x[1] is None}
        for name, cache in caches.items()
    }


def _add_sources(caches: dict[str, Any]) -> None:
    for name, entries in caches.items():
        getattr(linecache, name, {}).update(entries)


# How each value is read in the parent, and set in a worker. None is not set.
_VALUES: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (sys.getrecursionlimit, sys.setrecursionlimit),
    (sys.get_int_max_str_digits, sys.set_int_max_str_digits),
    (socket.getdefaulttimeout, socket.setdefaulttimeout),
    (decimal.getcontext, decimal.setcontext),
    (lambda: locale.setlocale(locale.LC_ALL), lambda name: locale.setlocale(locale.LC_ALL, name)),
    _attribute(tempfile, "tempdir"),
    _attribute(gymnasium.logger, "min_level"),
    (np.geterrcall, np.seterrcall),
    (np.geterr, lambda errors: np.seterr(**errors)),
    (np.get_printoptions, lambda options: np.set_printoptions(**options)),
    (_torch_dtype, lambda dtype: sys.modules["torch"].set_default_dtype(dtype)),
    (  # the password of the program's managers
        lambda: bytes(multiprocessing.current_process().authkey),
        lambda key: setattr(multiprocessing.current_process(), "authkey", key),
    ),
    (_sources_without_files, _add_sources),
]


class Setup:
    def __init__(self, runs_main: bool) -> None:
        """In the parent. With `runs_main`, a worker runs the main script if that is safe."""
        self._main = guarded_main() if runs_main else {}
        self._specs = pickled_registry()
        self._modules = frozenset(sys.modules) - {"__main__", "__mp_main__"}
        self._filters: list[Any] = [
            (action, message, (kind.__module__, kind.__qualname__), *rest)
            for action, message, kinds, *rest in warnings.filters
            for kind in (kinds if isinstance(kinds, tuple) else [kinds])
        ]
        self._values: dict[int, bytes] = {}
        for k, (read, _) in enumerate(_VALUES):
            with suppress(Exception):  # it cannot be carried
                if (value := read()) is not None:
                    self._values[k] = pickling.dumps(value)

    def apply(self) -> None:
        """In a worker."""
        if self._main:  # Gymnasium's workers get a script's patches in this way, where not by fork
            multiprocessing.spawn.prepare(self._main)
        for k, data in self._values.items():
            with suppress(Exception):
                _VALUES[k][1](pickle.loads(data))
        adopt_registry(self._specs, self._imports_again)
        warnings.resetwarnings()
        filters: Any = warnings.filters
        # The program may have set its warning filters after its imports, and has seen their
        # warnings already. A worker that repeats those imports must not fail on them.
        filters.append(("ignore", None, _Category.where(lambda _: self._imports_again()), None, 0))
        filters.extend((x[0], x[1], _Category.named(x[2]), *x[3:]) for x in self._filters)

    def _imports_again(self) -> bool:
        """Whether this thread is importing a module that the parent has imported."""
        frame: FrameType | None = sys._getframe()  # noqa: SLF001
        while frame is not None and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        return frame is not None and frame.f_globals.get("__name__") in self._modules


class _Category(type):
    """A warning category for filters. The real one would have to be imported, with its library."""

    covers: Callable[[type], bool]

    @classmethod
    def where(cls, covers: Callable[[type], bool]) -> type:
        return cls("Category", (Warning,), {"covers": covers})

    @classmethod
    def named(cls, name: tuple[str, str]) -> type:
        return cls.where(lambda kind: name in [(k.__module__, k.__qualname__) for k in kind.mro()])

    def __subclasscheck__(cls, kind: type) -> bool:
        return cls.covers(kind)
