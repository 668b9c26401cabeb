"""Hugging Face's names for our parameters. Model folders and checkpoints store weights under those."""

import re
from collections.abc import Container

from torch import nn

from bertscale.model.config import EncoderConfig
from bertscale.model.stack import encoder_of

TRAINING_ONLY = "training_only."  # starts the name of a parameter that checkpoints hold and model folders do not
# The stored names of the next-sentence head, in a family for which `transformers` has none.
TRAINING_ONLY_PAIR_HEAD = {"pooler.dense": f"{TRAINING_ONLY}pooler", "nsp": f"{TRAINING_ONLY}nsp"}
_HEAD_OF_MATCH_LOSS = {"match": f"{TRAINING_ONLY}match"}  # no class of `transformers` has it
WORD_EMBEDDINGS = "encoder.embeddings.word.weight"  # our name for them, in every family
VOCABULARY_WEIGHTS = (WORD_EMBEDDINGS, "decoder.bias")  # each has a row for every token
POSITION_EMBEDDINGS = "encoder.embeddings.position.weight"  # in every family that has them


def stored_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return each parameter once, under the name that it is stored by."""
    config = encoder_of(model).config
    return {stored_name(name, config): parameter for name, parameter in model.named_parameters()}


def stored_name(name: str, config: EncoderConfig) -> str:
    """Return the name that one of our parameters is stored by."""
    module, _, leaf = name.rpartition(".")
    layer_number = "".join(re.findall(r"\d+", module))
    pattern = re.sub(r"\d+", "#", module)
    stored_module = (config.stored_modules | _HEAD_OF_MATCH_LOSS).get(pattern, module).replace("#", layer_number)
    return f"{stored_module}.{leaf}"


def has_stock_weight(weights: Container[str], name: str, config: EncoderConfig) -> bool:
    """Return whether `weights` hold our parameter `name`, and the family's `transformers` classes have it too."""
    stored = stored_name(name, config)
    return stored in weights and not stored.startswith(TRAINING_ONLY)
