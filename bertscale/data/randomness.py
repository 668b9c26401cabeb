"""Random numbers as a pure function of a seed and a counter (SplitMix64), for whole arrays of seeds at once.

An example therefore depends neither on which others are built beside it, nor on NumPy's version.
"""

import numpy as np

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def draw(seeds: np.ndarray, counters: np.ndarray | int) -> np.ndarray:
    """Return 64 random bits for each seed and counter, broadcast together. They can serve as further seeds."""
    bits = seeds + (np.atleast_1d(counters).astype(np.uint64) + np.uint64(1)) * _GOLDEN
    bits ^= bits >> np.uint64(30)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits


def uniform(bits: np.ndarray) -> np.ndarray:
    """Turn random bits into floats in [0, 1)."""
    return (bits >> np.uint64(11)).view(np.int64) * 2.0**-53


def below(bits: np.ndarray, limits: np.ndarray | int) -> np.ndarray:
    """Turn the upper half of random bits into integers in [0, limit), for limits under 2**31."""
    return ((bits >> np.uint64(32)).view(np.int64) * limits) >> 32
