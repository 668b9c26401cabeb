"""An encoder with the two pretraining heads: masked tokens and next sentence."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bertscale.model import bert, cpu_kernels, modernbert
from bertscale.model.config import BertConfig, EncoderConfig
from bertscale.model.cpu_kernels import LayerNorm, cross_entropy
from bertscale.model.loss import LossOutput
from bertscale.model.packing import Packed, extended, pad_to_round_sizes

IGNORED = -100  # the label of a filler, which torch's cross-entropy passes over
_NEVER = -1e4  # a logit whose probability is zero, and which every precision can hold


class PretrainingBatch(NamedTuple):
    tokens: Packed  # reads [CLS] and the masked positions
    masked: Tensor  # [targets]: where the masked positions lie among the outputs
    masked_labels: Tensor  # [targets]
    next_sentence_label: Tensor | None  # [examples]; None where there is no such objective

    def labels(self) -> dict[str, Tensor]:
        pairs = self.next_sentence_label
        return {"mlm": self.masked_labels} | ({} if pairs is None else {"nsp": pairs})

    def num_targets(self) -> dict[str, int]:
        return {name: int(np.count_nonzero(labels.numpy() != IGNORED)) for name, labels in self.labels().items()}

    def padded(self, max_length: int) -> "PretrainingBatch":
        """Return a batch of round sizes with the same losses and gradients."""
        tokens = pad_to_round_sizes(self.tokens, max_length)
        assert tokens.output_indices is not None
        examples = len(self.tokens.spans.cu_seqlens) - 1
        extra_targets = len(tokens.output_indices) - examples - len(self.masked)
        pair_labels = self.next_sentence_label
        return PretrainingBatch(
            tokens=tokens,
            masked=extended(self.masked, np.arange(extra_targets)),
            masked_labels=extended(self.masked_labels, np.full(extra_targets, IGNORED)),
            next_sentence_label=None
            if pair_labels is None
            else extended(pair_labels, np.full(tokens.fillers, IGNORED)),
        )


class Decoder(nn.Module):
    """The projection onto the vocabulary, by the word embeddings' own weight."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight
        self.bias = nn.Parameter(torch.zeros(len(weight)))

    def forward(self, x: Tensor) -> Tensor:
        """Return logits. On a GPU they are padded to a multiple of 64, for the tensor cores, with impossible ids."""
        if cpu_kernels.on_cpu(x):
            return F.linear(x, self.weight, self.bias)
        spare = -len(self.bias) % 64
        return F.linear(x, F.pad(self.weight, (0, 0, 0, spare)), F.pad(self.bias, (0, spare), value=_NEVER))


class VocabularyLoss(nn.Module):
    """The masked-token loss. Compiled, it makes no fp32 copy of the logits."""

    is_compilable = True

    def forward(self, logits: Tensor, labels: Tensor) -> LossOutput:
        if torch.compiler.is_compiling():  # with a symbolic width, the kernel would load two bytes at a time
            torch._dynamo.mark_static(logits, 1)
        return _score(logits, labels)


class Transform(nn.Module):
    """What comes before the decoder, and in ModernBERT before every head."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        if isinstance(config, BertConfig):
            activation, eps, bias = config.hidden_act, config.layer_norm_eps, True
        else:
            activation, eps, bias = "gelu", config.norm_eps, False
        self.dense = nn.Linear(config.hidden_size, config.hidden_size, bias=bias)
        self.activation = bert.ACTIVATIONS[activation]
        self.norm = LayerNorm(config.hidden_size, eps, bias=bias)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.norm(self.activation(self.dense(hidden)))


class PretrainingModel(nn.Module):
    def __init__(self, config: EncoderConfig, next_sentence: bool) -> None:
        super().__init__()
        self.encoder = bert.Encoder(config) if isinstance(config, BertConfig) else modernbert.Encoder(config)
        self.transform = Transform(config)
        self.decoder = Decoder(self.encoder.embeddings.word.weight)
        self.next_sentence = next_sentence
        self.mlm_loss = VocabularyLoss()
        if next_sentence:
            self.pooler = bert.Pooler(config)
            self.nsp = nn.Linear(config.hidden_size, 2)

    def logits(self, batch: PretrainingBatch) -> dict[str, Tensor]:
        """[targets, vocabulary] and [examples, 2]."""
        hidden = self.encoder(batch.tokens)
        logits = {"mlm": self.decoder(self.transform(hidden.index_select(0, batch.masked)))}
        return logits | ({"nsp": self.nsp(self.pooler(hidden, batch.tokens))} if self.next_sentence else {})

    def forward(self, batch: PretrainingBatch) -> dict[str, LossOutput]:
        logits = self.logits(batch)
        scores = {"mlm": self.mlm_loss(logits["mlm"], batch.masked_labels)}
        if self.next_sentence:
            scores["nsp"] = _score(logits["nsp"], batch.labels()["nsp"])
        return scores


def architecture(config: EncoderConfig, next_sentence: bool) -> str:
    """The `transformers` class that loads a saved `PretrainingModel`. ModernBERT's has no next-sentence head."""
    if isinstance(config, BertConfig):
        return "BertForPreTraining" if next_sentence else "BertForMaskedLM"
    return "ModernBertForMaskedLM"


def _score(logits: Tensor, labels: Tensor) -> LossOutput:
    loss, predicted = cross_entropy(logits, labels)
    return LossOutput(loss, (predicted == labels).sum(), predicted)
