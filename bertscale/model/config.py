"""An encoder's shape, under the field names of Hugging Face's `config.json`.

A default is the value that `transformers` gives a field that a `config.json` leaves out.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from bertscale.config.train import ModelConfig
from bertscale.text.tokenizer import Tokenizer

_ACTIVATIONS = ["gelu", "gelu_new", "gelu_pytorch_tanh", "relu"]


@dataclass(frozen=True)
class BertConfig:
    model_type: ClassVar = "bert"
    # Fields that change the mathematics, and the values that we compute, the default first.
    supported: ClassVar[dict[str, list[Any]]] = {
        "position_embedding_type": ["absolute"],
        "is_decoder": [False],
        "tie_word_embeddings": [True],
        "hidden_act": _ACTIVATIONS,
    }

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    layer_norm_eps: float = 1e-12
    initializer_range: float = 0.02
    pad_token_id: int | None = 0

    def with_dropout(self, rate: float) -> Self:
        return replace(self, hidden_dropout_prob=rate, attention_probs_dropout_prob=rate)


@dataclass(frozen=True)
class ModernBertConfig:
    model_type: ClassVar = "modernbert"
    supported: ClassVar[dict[str, list[Any]]] = {
        **{name: [False] for name in ("norm_bias", "attention_bias", "mlp_bias", "classifier_bias")},
        **{name: [True] for name in ("decoder_bias", "tie_word_embeddings")},
        **{name: ["gelu"] for name in ("hidden_activation", "classifier_activation")},
        "rope_scaling": [None],
        "classifier_pooling": ["cls", "mean"],
    }

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    max_position_embeddings: int = 8192
    local_attention: int = 128
    global_attn_every_n_layers: int = 3
    global_rope_theta: float = 160000.0
    local_rope_theta: float = 10000.0
    attention_dropout: float = 0.0
    embedding_dropout: float = 0.0
    mlp_dropout: float = 0.0
    classifier_pooling: str = "cls"
    norm_eps: float = 1e-5
    initializer_range: float = 0.02
    pad_token_id: int | None = 50283
    cls_token_id: int | None = 50281
    sep_token_id: int | None = 50282
    bos_token_id: int | None = 50281
    eos_token_id: int | None = 50282

    def with_dropout(self, rate: float) -> Self:
        return replace(self, attention_dropout=rate, embedding_dropout=rate, mlp_dropout=rate)

    def is_global(self, layer: int) -> bool:
        return layer % self.global_attn_every_n_layers == 0


EncoderConfig = BertConfig | ModernBertConfig


def new_encoder_config(settings: ModelConfig, tokenizer: Tokenizer) -> EncoderConfig:
    common: dict[str, Any] = {
        "vocab_size": tokenizer.size,
        "hidden_size": settings.hidden_size,
        "num_hidden_layers": settings.num_hidden_layers,
        "num_attention_heads": settings.num_attention_heads,
        "max_position_embeddings": settings.max_position_embeddings,
        "pad_token_id": tokenizer.pad_id,
    }
    if settings.architecture == "bert":
        return BertConfig(**common, intermediate_size=settings.intermediate_size).with_dropout(settings.dropout)
    return ModernBertConfig(
        **common,
        # A gated feed-forward has three matrices where BERT's has two, so this keeps the parameter count.
        intermediate_size=64 * max(1, round(settings.intermediate_size * 2 / 3 / 64)),
        local_attention=settings.local_attention,
        classifier_pooling="mean",
        cls_token_id=tokenizer.cls_id,
        bos_token_id=tokenizer.cls_id,
        sep_token_id=tokenizer.sep_id,
        eos_token_id=tokenizer.sep_id,
    ).with_dropout(settings.dropout)
