"""The arithmetic from which a family counts its FLOPs. `lengths` and `outputs` have one number per example."""

import numpy as np

# A multiply-add is two operations. A matmul runs once in the forward pass and twice in the backward pass.
FLOPS_PER_MULTIPLY_ADD = 6


def output_rows(lengths: np.ndarray, outputs: np.ndarray, num_layers: int) -> float:
    """Count the rows that all layers put out. The last layer computes only the outputs."""
    return float(lengths.sum() * (num_layers - 1) + outputs.sum())


def global_pairs(queries: np.ndarray, lengths: np.ndarray) -> float:
    """Count the pairs of a query and a key in a layer where each query sees its whole example."""
    return float(queries @ lengths)


def local_pairs(lengths: np.ndarray, window: int) -> float:
    """Count the pairs of a query and a key in a layer where each token sees `window` tokens to either side."""
    reach = np.minimum(window, lengths - 1)
    return float(np.sum(lengths * (2 * reach + 1) - reach * (reach + 1)))


def of_attention(pairs: float, hidden_size: int) -> float:
    """Count the FLOPs of attention's two matmuls: the scores, and their product with the values."""
    return FLOPS_PER_MULTIPLY_ADD * 2 * hidden_size * pairs
