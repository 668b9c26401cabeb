"""Rows of unequal length, kept as one flat array and the offsets at which rows start."""

import numpy as np


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Turn the lengths [3, 0, 2] into the offsets [0, 3, 3, 5]."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Turn the starts [10, 4] and the lengths [3, 2] into the indices [10, 11, 12, 4, 5]."""
    offsets = offsets_of(lengths)
    indices = np.repeat(starts - offsets[:-1], lengths)
    indices += np.arange(offsets[-1])
    return indices


def take_rows(offsets: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return where the values of `rows` lie in the flat array, and the offsets of those rows once gathered."""
    starts = offsets[:-1][rows]
    lengths = offsets[1:][rows] - starts
    return ranges(starts, lengths), offsets_of(lengths)
