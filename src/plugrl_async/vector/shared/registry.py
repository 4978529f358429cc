"""Give a worker Gymnasium's registry as it stands in the parent."""

import copy
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gymnasium

from plugrl_async._base import pickling


def pickled_registry() -> dict[str, bytes | None]:
    """None for a spec that cannot be pickled."""
    specs: dict[str, bytes | None] = dict.fromkeys(gymnasium.registry)
    for name, spec in list(gymnasium.registry.items()):
        with suppress(Exception):
            spec = copy.copy(spec)
            for field in ("entry_point", "vector_entry_point"):
                if isinstance(entry := getattr(spec, field), str) and entry.startswith("__main__:"):
                    setattr(spec, field, getattr(sys.modules["__main__"], entry.split(":")[1]))
            specs[name] = pickling.dumps(spec)
    return specs


class _Registry(dict[str, Any]):
    """A package registers its envs as it is imported. That must not undo the parent's changes."""

    is_stale: Callable[[str], bool]

    def __setitem__(self, name: str, spec: Any) -> None:
        if not self.is_stale(name):
            super().__setitem__(name, spec)


def adopt_registry(specs: dict[str, bytes | None], imports_again: Callable[[], bool]) -> None:
    old, registry = gymnasium.registry, _Registry()
    for name, data in specs.items():
        # One that fails matters only if a factory asks for it, and its package may register it.
        with suppress(Exception):
            dict.update(registry, {name: pickle.loads(data or b"")})
    registry.is_stale = lambda name: name in registry and imports_again()
    for module in list(sys.modules.values()):
        with suppress(Exception):
            if vars(module).get("registry") is old:
                vars(module)["registry"] = registry
    dict.update(registry, {name: old[name] for name in (old.keys() & specs) - registry.keys()})
