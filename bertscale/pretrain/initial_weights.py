"""The weights that pretraining starts from."""

import logging

import numpy as np
import torch

from bertscale.data.order import ExampleStream
from bertscale.model.bert import initialize
from bertscale.model.config import EncoderConfig
from bertscale.model.folder import ModelFolder, load_weights
from bertscale.model.names import TRAINING_ONLY, stored_name
from bertscale.model.pretraining import PretrainingModel
from bertscale.text.tokenizer import Tokenizer

FREQUENCY_EXAMPLES = 8192
logger = logging.getLogger(__name__)


def init_weights(shape: EncoderConfig, next_sentence: bool) -> PretrainingModel:
    model = PretrainingModel(shape, next_sentence)
    initialize(model, shape)
    return model


def fan_in_init(model: PretrainingModel, shape: EncoderConfig) -> None:
    """At 0.02 a narrow model's attention starts flat and adds almost nothing, and takes long to leave that saddle."""
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.detach().mul_(module.in_features**-0.5 / shape.initializer_range)


def set_frequency_bias(model: PretrainingModel, stream: ExampleStream) -> None:
    """Start from predicting each token as often as it occurs, which the first hundreds of steps would go into."""
    examples = stream.read(0, min(FREQUENCY_EXAMPLES, stream.order.epoch_size))
    counts = np.bincount(examples.original_ids(), minlength=len(model.decoder.bias)) + 1
    counts[examples.input_ids[[0, -1]]] = 1  # [CLS] and [SEP] are never targets
    model.decoder.bias.detach().copy_(torch.from_numpy(np.log(counts / counts.sum())))


def load_pretrained(model: PretrainingModel, init: ModelFolder, known: Tokenizer, tokenizer: Tokenizer) -> None:
    """A token that `tokenizer` adds to `known` starts as the mean of the pieces that it used to be cut into."""
    weights, added = init.weights(), tokenizer.tokens[known.size :]
    pieces = [known.pieces(word) or [known.unk_id] for word in added]
    by_token = {stored_name(name, init.config) for name in ("encoder.embeddings.word.weight", "decoder.bias")}
    for name in by_token & weights.keys() if added else ():
        old = weights[name].float()
        new = torch.stack([old[ids].mean(0) for ids in pieces])
        weights[name] = torch.cat([old[: known.size], new, old[tokenizer.size :]])
    logger.info(
        f"Starting from {init.source}, in its own shape" + (f", with {len(added):,} new tokens." if added else ".")
    )
    if "bert.pooler.dense.weight" in weights and not model.next_sentence:
        logger.warning(
            f"With no pair task the pooler of init={init.source} is dropped, and fine-tuning will start a new one. "
            "To keep it, train with objective.pairs=true on shards that have pairs."
        )
    if missing := [name for name in load_weights(model, weights, init.source) if not name.startswith(TRAINING_ONLY)]:
        logger.warning(f"init={init.source} lacks these, which start from random values: {', '.join(missing)}.")
