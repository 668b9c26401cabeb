"""An encoder with the two pretraining heads: masked tokens and next sentence."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bertscale.model import bert, modernbert
from bertscale.model.config import BertConfig, Shape
from bertscale.model.ops import LayerNorm, cross_entropy
from bertscale.model.packing import Packed
from bertscale.model.score import Score


class PretrainingBatch(NamedTuple):
    tokens: Packed  # reads [CLS] and the masked positions
    masked: Tensor  # [targets]: where the masked positions lie among the outputs
    masked_labels: Tensor  # [targets]
    next_sentence_label: Tensor | None  # [examples]; None where there is no such objective

    def labels(self) -> dict[str, Tensor]:
        pairs = self.next_sentence_label
        return {"mlm": self.masked_labels} | ({} if pairs is None else {"nsp": pairs})

    def num_targets(self) -> dict[str, int]:
        return {name: len(labels) for name, labels in self.labels().items()}


class Decoder(nn.Module):
    """The projection onto the vocabulary, by the word embeddings' own weight."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight
        self.bias = nn.Parameter(torch.zeros(len(weight)))

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu:
            return F.linear(x, self.weight, self.bias)
        # Tensor cores want rows in multiples of 64. The stored weight keeps its true size.
        size = len(self.bias)
        spare = -size % 64
        return F.linear(x, F.pad(self.weight, (0, 0, 0, spare)), F.pad(self.bias, (0, spare)))[:, :size]


class Transform(nn.Module):
    """What comes before the decoder, and in ModernBERT before every head."""

    def __init__(self, config: Shape) -> None:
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
    def __init__(self, config: Shape, next_sentence: bool) -> None:
        super().__init__()
        self.encoder = bert.Encoder(config) if isinstance(config, BertConfig) else modernbert.Encoder(config)
        self.transform = Transform(config)
        self.decoder = Decoder(self.encoder.embeddings.word.weight)
        self.next_sentence = next_sentence
        self._score = _score
        if next_sentence:
            self.pooler = bert.Pooler(config)
            self.nsp = nn.Linear(config.hidden_size, 2)

    def logits(self, batch: PretrainingBatch) -> dict[str, Tensor]:
        """[targets, vocabulary] and [examples, 2]."""
        hidden = self.encoder(batch.tokens)
        logits = {"mlm": self.decoder(self.transform(hidden[batch.masked]))}
        return logits | ({"nsp": self.nsp(self.pooler(hidden, batch.tokens))} if self.next_sentence else {})

    def forward(self, batch: PretrainingBatch) -> dict[str, Score]:
        return {name: self._score(logits, batch.labels()[name]) for name, logits in self.logits(batch).items()}

    def compile_loss(self, **options: Any) -> None:
        """Uncompiled, it makes several fp32 copies of the logits."""
        self._score = torch.compile(_score, dynamic=True, **options)


def architecture(config: Shape, next_sentence: bool) -> str:
    """The `transformers` class that loads a saved `PretrainingModel`. ModernBERT's has no next-sentence head."""
    if isinstance(config, BertConfig):
        return "BertForPreTraining" if next_sentence else "BertForMaskedLM"
    return "ModernBertForMaskedLM"


def _score(logits: Tensor, labels: Tensor) -> Score:
    loss, predicted = cross_entropy(logits, labels)
    return Score(loss, (predicted == labels).sum(), predicted)
