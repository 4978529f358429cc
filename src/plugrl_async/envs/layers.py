"""Find an env's wrappers."""

from typing import Any

_MOST_WRAPPERS = 100


def layers_of(env: Any) -> list[Any]:
    """Its wrappers from the outside in, and then the env. Not every env has `unwrapped`."""
    layers = [env]
    while len(layers) < _MOST_WRAPPERS:
        if not hasattr(inner := wrapped_by(layers[-1]), "step"):
            break
        layers.append(inner)
    return layers


def wrapped_by(layer: Any) -> Any:
    """PettingZoo has a name of its own for the env inside a parallel form."""
    own = getattr(layer, "__dict__", {})
    return own.get("env", own.get("aec_env"))
