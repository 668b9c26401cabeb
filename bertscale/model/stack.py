"""The base class of every family's encoder."""

from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from bertscale.errors import UserError
from bertscale.model.config import EncoderConfig


class LayerStack(nn.Module):
    """An encoder. Its `forward` maps `Packed` tokens to the last hidden state of those in `output_indices`.

    It keeps its word embeddings at `embeddings.word`, and runs each of its `layers` through `run_layer`.
    """

    config: EncoderConfig
    layers: nn.ModuleList
    activation_checkpointing = False

    def run_layer(self, layer: nn.Module, *inputs: Any) -> Any:
        if self.activation_checkpointing and self.training:
            return checkpoint(layer, *inputs, use_reentrant=False)
        return layer(*inputs)

    def init_matching_head(self) -> None:
        """Change the random initial weights so that the first layer's first head attends to a token's twins."""
        raise UserError(f"A {self.config.model_type} model has no matching head. Set model.matching_head=false.")


def encoder_of(model: nn.Module) -> LayerStack:
    return next(module for module in model.modules() if isinstance(module, LayerStack))
