"""Find an env's wrappers."""

from typing import Any

_MOST_WRAPPERS = 100


def layers_of(env: Any) -> list[Any]:
    """Its wrappers from the outside in, and then the env. Not every env has `unwrapped`."""
    layers = [env]
    while len(layers) < _MOST_WRAPPERS:
        if not hasattr(inner := getattr(layers[-1], "__dict__", {}).get("env"), "step"):
            break
        layers.append(inner)
    return layers
