"""Seed the global random generators of a worker, for envs that draw from them."""

import random
import zlib

import numpy as np


def seed_globals(*entropy: int) -> None:
    # Scrambled, so that these streams differ from any that an env derives from the same seed.
    state = np.random.SeedSequence([*entropy, 1]).generate_state(2)
    np.random.seed(state[0])
    random.seed(int(state[1]))


def program_seed() -> int | None:
    """A number that follows from NumPy's global generator, if the program has seeded that."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if getattr(generator, "seed_seq", True) is not None:  # np.random.seed(n) drops it
        return None
    _, keys, position, *_ = np.random.get_state()
    return zlib.crc32(np.append(keys, position).tobytes())
