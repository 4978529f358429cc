"""Save the random generators of envs and spaces."""

from typing import Any

import numpy as np


def generator_state(generator: Any) -> Any:
    """Plain data for the usual kind of generator, which is much quicker to pickle."""
    bits = getattr(generator, "bit_generator", None)
    return bits.state if type(bits) is np.random.PCG64 else generator


def generator_in(state: Any, spare: Any) -> Any:
    """The inverse of `generator_state`. It reuses the generator `spare`, if there is one."""
    if type(state) is not dict:
        return state
    if type(getattr(spare, "bit_generator", None)) is not np.random.PCG64:
        spare = np.random.Generator(np.random.PCG64(0))
    spare.bit_generator.state = state
    return spare


def spaces_in(space: Any) -> list[Any]:
    """Itself and all its parts, each of which has a generator of its own."""
    parts = getattr(space, "spaces", ())
    parts = parts.values() if isinstance(parts, dict) else parts
    return [space, *(inner for part in parts for inner in spaces_in(part))]
