"""The targets of the match loss: tokens in plain sight, each with whether its example shows a twin of it."""

from typing import NamedTuple

import numpy as np

from bertscale.data.examples import Examples
from bertscale.data.randomness import draw, uniform
from bertscale.text.frames import Frame
from bertscale.text.ragged import ranges

# The last layer is computed only for targets, so a sample of the tokens makes a step cheaper than all would.
SAMPLE_RATE = 0.4


class Twins(NamedTuple):
    indices: np.ndarray  # (targets,) where they lie in `input_ids`, ascending
    has_twin: np.ndarray  # (targets,) whether the same id stands elsewhere in the example


def sample_twins(examples: Examples, seeds: np.ndarray, frame: Frame) -> Twins:
    """Sample the tokens of text that are not masked. The result is a pure function of each example and its seed.

    A twin is what the model is shown, so a copy under a mask is none.
    """
    lengths = examples.lengths
    positions = ranges(np.zeros_like(lengths), lengths)
    is_target = examples.is_text(frame) & (uniform(draw(np.repeat(seeds, lengths), positions)) < SAMPLE_RATE)
    is_target[examples.masked_indices] = False

    example_numbers = np.repeat(np.arange(len(examples), dtype=np.int64), lengths)
    token_in_example = (example_numbers << 32) | examples.input_ids.astype(np.int64)
    _, inverse, copies = np.unique(token_in_example, return_inverse=True, return_counts=True)
    indices = np.flatnonzero(is_target)
    return Twins(indices, copies[inverse[indices]] > 1)
