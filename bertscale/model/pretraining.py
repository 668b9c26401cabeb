"""An encoder with the pretraining heads: masked tokens, which a teacher may also predict, next sentence, and match."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bertscale.model import cpu_kernels
from bertscale.model.chunked_loss import ChunkedLoss, DistillationLoss, is_chunked
from bertscale.model.config import EncoderConfig
from bertscale.model.cpu_kernels import cross_entropy
from bertscale.model.layers import Pooler
from bertscale.model.loss import LossOutput, fix_width
from bertscale.model.names import WORD_EMBEDDINGS
from bertscale.model.packing import Packed
from bertscale.model.soft_targets import SoftTargets

NEVER = -1e4  # a logit whose probability is zero, and which every precision can hold


class MatchTargets(NamedTuple):
    rows: Tensor  # [match targets]: where they lie among the outputs
    has_twin: Tensor  # [match targets], bool


class PretrainingBatch(NamedTuple):
    tokens: Packed  # the outputs are [CLS], the masked positions and any match targets
    masked: Tensor  # [targets]: where the masked positions lie among the outputs
    masked_labels: Tensor  # [targets]
    next_sentence_label: Tensor | None  # [examples]; None where there is no such objective
    tokens_by_set: dict[str, int] | None = None
    wants_log_probabilities: bool = False  # of each masked label, in place of the predictions and any other objective
    is_distilled: bool = False  # then a teacher adds `soft_targets`, once the batch is on the device
    soft_targets: SoftTargets | None = None
    match: MatchTargets | None = None  # only in training

    def labels(self) -> dict[str, Tensor]:
        labels = {"mlm": self.masked_labels}
        if self.next_sentence_label is not None:
            labels["nsp"] = self.next_sentence_label
        if self.is_distilled:
            labels["distillation"] = self.masked_labels
        if self.match:
            labels["match"] = self.match.has_twin
        return labels

    def num_targets(self) -> dict[str, int]:
        return {name: len(labels) for name, labels in self.labels().items()}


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
        padding = -len(self.bias) % 64
        weight = F.pad(self.weight, (0, 0, 0, padding))  # [padded vocabulary, hidden]
        bias = F.pad(self.bias, (0, padding), value=NEVER)
        return F.linear(x, weight, bias)


class VocabularyLoss(nn.Module):
    """The masked-token loss. Compiled, it makes no fp32 copy of the logits."""

    is_compilable = True

    def forward(self, logits: Tensor, labels: Tensor) -> LossOutput:
        fix_width(logits)
        return _classification_loss(logits, labels)


class PretrainingModel(nn.Module):
    def __init__(self, config: EncoderConfig, next_sentence: bool, match: bool = False) -> None:
        super().__init__()
        self.encoder = config.build_encoder()
        self.transform = config.build_transform()
        self.decoder = Decoder(self.get_parameter(WORD_EMBEDDINGS))
        self.next_sentence = next_sentence
        self.mlm_loss = VocabularyLoss()
        self.chunked_loss = (
            ChunkedLoss(self.decoder.weight, self.decoder.bias) if is_chunked(config.vocab_size) else None
        )
        self.distillation_loss = DistillationLoss(self.decoder.weight, self.decoder.bias)
        if next_sentence:
            self.pooler = Pooler(config.hidden_size)
            self.nsp = nn.Linear(config.hidden_size, 2)
        if match:
            self.match = nn.Linear(config.hidden_size, 1)

    def logits(self, batch: PretrainingBatch) -> dict[str, Tensor]:
        """Return the logits of each objective."""
        hidden = self.encoder(batch.tokens)  # [outputs, hidden]
        masked = self.transform(hidden.index_select(0, batch.masked))  # [targets, hidden]
        logits = {"mlm": self.decoder(masked)}  # [targets, vocabulary]
        if self.next_sentence:
            logits["nsp"] = self._next_sentence_logits(hidden, batch)
        return logits

    def forward(self, batch: PretrainingBatch) -> dict[str, LossOutput]:
        hidden = self.encoder(batch.tokens)  # [outputs, hidden]
        masked = self.transform(hidden.index_select(0, batch.masked))  # [targets, hidden]
        if batch.wants_log_probabilities:
            each = self._loss_of_each_target(masked, batch.masked_labels)  # [targets]
            return {"mlm": LossOutput(each.sum(), None, -each)}
        if batch.soft_targets:
            losses = self._distilled_losses(masked, batch.masked_labels, batch.soft_targets)
        else:
            losses = {"mlm": self._masked_token_loss(masked, batch.masked_labels)}
        if self.next_sentence:
            losses["nsp"] = _classification_loss(self._next_sentence_logits(hidden, batch), batch.labels()["nsp"])
        if batch.match:
            losses["match"] = self._match_loss(hidden, batch.match)
        return losses

    def _masked_token_loss(self, masked: Tensor, labels: Tensor) -> LossOutput:
        if self.chunked_loss is None:
            return self.mlm_loss(self.decoder(masked), labels)
        each, predicted = self.chunked_loss(masked, labels)
        return LossOutput(each.sum(), (predicted == labels).sum(), predicted)

    def _distilled_losses(self, masked: Tensor, labels: Tensor, soft_targets: SoftTargets) -> dict[str, LossOutput]:
        each, predicted, against_teacher = self.distillation_loss(masked, labels, soft_targets)
        return {
            "mlm": LossOutput(each.sum(), (predicted == labels).sum(), predicted),
            "distillation": LossOutput(against_teacher.sum(), None, predicted),
        }

    def _loss_of_each_target(self, masked: Tensor, labels: Tensor) -> Tensor:
        if self.chunked_loss is None:
            return F.cross_entropy(self.decoder(masked).float(), labels, reduction="none")
        each, _ = self.chunked_loss(masked, labels)
        return each

    def _next_sentence_logits(self, hidden: Tensor, batch: PretrainingBatch) -> Tensor:
        return self.nsp(self.pooler(hidden, batch.tokens))  # [examples, 2]

    def _match_loss(self, hidden: Tensor, targets: MatchTargets) -> LossOutput:
        logits = self.match(hidden.index_select(0, targets.rows)).squeeze(1).float()  # [match targets]
        loss = F.binary_cross_entropy_with_logits(logits, targets.has_twin.float(), reduction="sum")
        predicted = logits > 0
        return LossOutput(loss, (predicted == targets.has_twin).sum(), predicted)


def _classification_loss(logits: Tensor, labels: Tensor) -> LossOutput:
    loss, predicted = cross_entropy(logits, labels)
    return LossOutput(loss, (predicted == labels).sum(), predicted)
