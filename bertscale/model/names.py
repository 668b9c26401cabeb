"""Hugging Face's names for our parameters. Model folders and checkpoints store weights under those."""

import re

from torch import nn

from bertscale.model.config import BertConfig, EncoderConfig
from bertscale.model.stack import encoder_of

TRAINING_ONLY = "training_only."  # starts the name of a parameter that checkpoints hold and model folders do not

# Our module, and theirs; # is a layer's number. One that is not listed, such as `classifier`, is named alike.
_BERT = {
    "encoder.embeddings.word": "bert.embeddings.word_embeddings",
    "encoder.embeddings.position": "bert.embeddings.position_embeddings",
    "encoder.embeddings.segment": "bert.embeddings.token_type_embeddings",
    "encoder.embeddings.norm": "bert.embeddings.LayerNorm",
    "encoder.layers.#.query": "bert.encoder.layer.#.attention.self.query",
    "encoder.layers.#.key": "bert.encoder.layer.#.attention.self.key",
    "encoder.layers.#.value": "bert.encoder.layer.#.attention.self.value",
    "encoder.layers.#.attention_output": "bert.encoder.layer.#.attention.output.dense",
    "encoder.layers.#.attention_norm": "bert.encoder.layer.#.attention.output.LayerNorm",
    "encoder.layers.#.up": "bert.encoder.layer.#.intermediate.dense",
    "encoder.layers.#.down": "bert.encoder.layer.#.output.dense",
    "encoder.layers.#.output_norm": "bert.encoder.layer.#.output.LayerNorm",
    "transform.dense": "cls.predictions.transform.dense",
    "transform.norm": "cls.predictions.transform.LayerNorm",
    "decoder": "cls.predictions",
    "pooler.dense": "bert.pooler.dense",
    "nsp": "cls.seq_relationship",
}
_MODERNBERT = {
    "encoder.embeddings.word": "model.embeddings.tok_embeddings",
    "encoder.embeddings.norm": "model.embeddings.norm",
    "encoder.layers.#.attention_norm": "model.layers.#.attn_norm",
    "encoder.layers.#.query_key_value": "model.layers.#.attn.Wqkv",
    "encoder.layers.#.attention_output": "model.layers.#.attn.Wo",
    "encoder.layers.#.feed_forward_norm": "model.layers.#.mlp_norm",
    "encoder.layers.#.up": "model.layers.#.mlp.Wi",
    "encoder.layers.#.down": "model.layers.#.mlp.Wo",
    "encoder.norm": "model.final_norm",
    "transform.dense": "head.dense",
    "transform.norm": "head.norm",
    "pooler.dense": f"{TRAINING_ONLY}pooler",
    "nsp": f"{TRAINING_ONLY}nsp",
}


def stored_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Each parameter once, under the name that it is stored by."""
    config = encoder_of(model).config
    return {stored_name(name, config): parameter for name, parameter in model.named_parameters()}


def stored_name(name: str, config: EncoderConfig) -> str:
    module, _, leaf = name.rpartition(".")
    theirs = (_BERT if isinstance(config, BertConfig) else _MODERNBERT).get(re.sub(r"\d+", "#", module), module)
    number = "".join(re.findall(r"\d+", module))
    return f"{theirs.replace('#', number)}.{leaf}"


def current_name(name: str, config: EncoderConfig) -> str:
    """Today's spelling of a name in an older checkpoint, or in one of an encoder with no head."""
    if not isinstance(config, BertConfig):
        return f"model.{name}" if name.startswith(("embeddings.", "layers.", "final_norm.")) else name
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
    name = name.replace("cls.predictions.decoder.bias", "cls.predictions.bias")
    return f"bert.{name}" if name.startswith(("embeddings.", "encoder.", "pooler.")) else name
