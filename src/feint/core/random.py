"""Keyed random generators, which are independent of call order and global state."""

import numpy as np
from xxhash import xxh3_128_intdigest


def create_rng(seed: int, *keys: str | int) -> np.random.Generator:
    """Create a generator that is statistically independent of the one for any other `keys`.

    Args:
        seed: The run's seed.
        keys: Identify the stream, such as an input's digest and a method. Changing one changes results.
    """
    return np.random.default_rng([seed, *(xxh3_128_intdigest(str(key).encode()) for key in keys)])
