"""Seed the global random generators of a worker, for envs that draw from them."""

import random
import zlib
from contextlib import suppress

import numpy as np


class GlobalGenerators:
    """`np.random` and `random` in one worker process.

    Gymnasium never seeds them. So with `respects_seeds`, we leave one alone once the user's code
    has seeded it, and the env gives Gymnasium's results. Where nobody has, those results are
    arbitrary and alike in every env, so ours differ by env and follow from the seed of `reset`.
    """

    def __init__(self, respects_seeds: bool) -> None:
        self._respects_seeds = respects_seeds
        self._scratch = np.random.RandomState(0)
        self._keys: tuple[int, ...] = ()  # of `random`, as we left it
        self._random_is_seeded = False

    def before_build(self, *entropy: int) -> None:
        """Without `entropy`, each process just gets a stream of its own."""
        self.seed(*entropy)
        self._keys = _keys_of_random()

    def after_build(self) -> None:
        self._random_is_seeded |= _keys_of_random() != self._keys

    def seed(self, *entropy: int, anyway: bool = False) -> None:
        # Scrambled, so that these streams differ from any that an env derives from the same seed.
        state = np.random.SeedSequence([*entropy, 1] if entropy else None).generate_state(2)
        respects = self._respects_seeds and not anyway
        if not (respects and _numpy_is_seeded()):
            self._scratch.seed(state[0])
            with suppress(ValueError):  # the program has put in another kind of generator
                np.random.set_state(self._scratch.get_state())  # which does not count as seeding
        if not (respects and self._random_is_seeded):
            random.seed(int(state[1]))


def _keys_of_random() -> tuple[int, ...]:
    """Seeding changes them. So does the first draw after it, but not the next few hundred."""
    twin = random.Random()
    twin.setstate(random.getstate())
    twin.random()
    return twin.getstate()[1][:-1]


def _numpy_is_seeded() -> bool:
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    return getattr(generator, "seed_seq", True) is None  # np.random.seed(n) drops it


def program_seed() -> int | None:
    """A number that follows from NumPy's global generator, if the program has seeded that."""
    if not _numpy_is_seeded():
        return None
    _, keys, position, *_ = np.random.get_state()
    return zlib.crc32(np.append(keys, position).tobytes())
