"""The initial weights of the BERT paper."""

from torch import nn


def initialize(module: nn.Module, std: float) -> None:
    """Draw each matrix from a normal cut at two standard deviations, with torch's generator.

    Biases start at zero, and the weights of norms at one.
    """
    for name, parameter in module.named_parameters():
        if parameter.ndim > 1:
            nn.init.trunc_normal_(parameter, std=std, a=-2 * std, b=2 * std)
        elif name.endswith("bias"):
            nn.init.zeros_(parameter)
        else:
            nn.init.ones_(parameter)
