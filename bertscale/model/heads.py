"""The one extra layer that each kind of task puts on the encoder, laid out as `transformers` lays it out."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bertscale.errors import UserError
from bertscale.model import bert, modernbert
from bertscale.model.config import BertConfig, EncoderConfig, ModernBertConfig
from bertscale.model.cpu_kernels import dropout
from bertscale.model.folder import ModelFolder, load_weights, save_config_and_tokenizer
from bertscale.model.loss import LossOutput
from bertscale.model.packing import Packed
from bertscale.model.pretraining import Transform
from bertscale.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

HeadKind = Literal["sequence", "token", "span"]
_ARCHITECTURES: dict[HeadKind, str] = {
    "sequence": "ForSequenceClassification",
    "token": "ForTokenClassification",
    "span": "ForQuestionAnswering",
}
_HEAD_WEIGHTS = ("classifier.", "qa_outputs.")


@dataclass(frozen=True)
class Head:
    kind: HeadKind
    labels: tuple[str, ...]  # in the order of the outputs; none for a span
    pools_mean: bool = False  # a sequence is read as the mean of its tokens, not from [CLS]

    @property
    def is_regression(self) -> bool:
        return self.kind == "sequence" and len(self.labels) == 1


class TaskBatch(NamedTuple):
    tokens: Packed  # reads [CLS] or everything for a sequence, each word's first piece for tokens, all for a span
    labels: Tensor  # [outputs]; for a span [examples, 2], the positions of its first and last token

    def num_targets(self) -> dict[str, int]:
        return {"task": len(self.labels)}


class _Output(nn.Linear):
    """Always in fp32. It costs nothing, and 16-bit logits would tie answer spans and similarity scores."""

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return F.linear(input.float(), self.weight.float(), self.bias.float())


class TaskModel(nn.Module):
    """BERT has a pooler, for sequences alone. ModernBERT keeps its masked-token transform in front of every head."""

    def __init__(self, config: EncoderConfig, head: Head) -> None:
        super().__init__()
        self.head = head
        if isinstance(config, BertConfig):
            self.encoder: bert.Encoder | modernbert.Encoder = bert.Encoder(config)
            self.dropout = 0.0 if head.kind == "span" else config.hidden_dropout_prob
        else:
            self.encoder, self.dropout = modernbert.Encoder(config), 0.0  # as its `classifier_dropout` is by default
        is_bert = isinstance(config, BertConfig)
        self.pooler = bert.Pooler(config) if is_bert and head.kind == "sequence" else None
        self.transform = None if is_bert else Transform(config)
        self.output_name = "qa_outputs" if is_bert and head.kind == "span" else "classifier"
        self.add_module(self.output_name, _Output(config.hidden_size, len(head.labels) or 2))

    def logits(self, tokens: Packed) -> Tensor:
        """[outputs, labels], or [tokens, 2] for a span."""
        hidden = self.encoder(tokens)
        if self.head.pools_mean:
            hidden = _means(hidden, tokens)
        if self.pooler:
            hidden = self.pooler(hidden, tokens)
        if self.transform:
            hidden = self.transform(hidden)
        return self.get_submodule(self.output_name)(dropout(hidden, self.dropout * self.training))

    def forward(self, batch: TaskBatch) -> dict[str, LossOutput]:
        logits, correct = self.logits(batch.tokens), None
        if self.head.kind == "span":
            loss = _span_loss(logits, batch)
        elif self.head.is_regression:
            loss = F.mse_loss(logits[:, 0], batch.labels.float(), reduction="sum")
        else:
            loss = F.cross_entropy(logits, batch.labels, reduction="sum")
            correct = (logits.argmax(-1) == batch.labels).sum()
        return {"task": LossOutput(loss, correct, logits.detach())}


def _by_example(rows: Tensor, tokens: Packed, filler: float) -> Tensor:
    """[tokens, width] as [examples, length, width]."""
    positions, spans = tokens.position_ids, tokens.spans
    grid = rows.new_full((len(spans.cu_seqlens) - 1, spans.max_length, rows.shape[1]), filler)
    grid[(positions == 0).cumsum(0) - 1, positions] = rows
    return grid


def _means(hidden: Tensor, tokens: Packed) -> Tensor:
    sums = _by_example(hidden, tokens, 0).sum(1, dtype=torch.float32)
    return (sums / tokens.spans.cu_seqlens.diff()[:, None]).to(hidden.dtype)


def _span_loss(logits: Tensor, batch: TaskBatch) -> Tensor:
    """The mean of the start's and the end's cross-entropy, each over the example's own tokens."""
    return -_by_example(logits, batch.tokens, -torch.inf).log_softmax(1).gather(1, batch.labels[:, None, :]).sum() / 2


def make_head(config: EncoderConfig, kind: HeadKind, labels: tuple[str, ...]) -> Head:
    pools_mean = isinstance(config, ModernBertConfig) and config.classifier_pooling == "mean"
    return Head(kind, labels, pools_mean and kind == "sequence")


def _architecture(config: EncoderConfig, kind: HeadKind) -> str:
    return ("Bert" if isinstance(config, BertConfig) else "ModernBert") + _ARCHITECTURES[kind]


def stored_head(folder: ModelFolder) -> Head | None:
    """None for a model that was not fine-tuned."""
    fields, classes = folder.fields, folder.fields.get("architectures") or ()
    kind = next((kind for kind in _ARCHITECTURES if _architecture(folder.config, kind) in classes), None)
    if kind is None:
        return None
    if kind == "span":
        return Head(kind, ())
    count = len(fields.get("id2label") or ()) or fields.get("num_labels") or fields.get("_num_labels") or 2
    unnamed = {index: f"LABEL_{index}" for index in range(count)}
    # A trainer may have filled in only one of the two tables.
    tables = [fields.get("id2label") or {}, {index: name for name, index in (fields.get("label2id") or {}).items()}]
    named = ({int(index): str(name) for index, name in table.items()} for table in tables)
    names = next((table for table in named if table.keys() == unnamed.keys() and table != unnamed), unnamed)
    return make_head(folder.config, kind, tuple(names[index] for index in range(count)))


def load_task_model(folder: ModelFolder, config: EncoderConfig, head: Head, keep_head: bool) -> TaskModel:
    """Unless `keep_head`, the output layer is new, from torch's generator."""
    model = TaskModel(config, head)
    for module in model.children():
        if module is not model.encoder:
            bert.initialize(module, config)
    weights = {name: w for name, w in folder.weights().items() if keep_head or not name.startswith(_HEAD_WEIGHTS)}
    missing = load_weights(model, weights, folder.source)
    if missing and keep_head:
        raise UserError(f"init={folder.source} says that it was fine-tuned, but lacks the weight {missing[0]}.")
    if others := [name for name in missing if not name.startswith(_HEAD_WEIGHTS)]:
        logger.info(f"init={folder.source} lacks these, which start from random values too: {', '.join(others)}.")
    return model


def save_task_config_and_tokenizer(
    folder: Path, config: EncoderConfig, tokenizer: Tokenizer, head: Head, **fields: Any
) -> None:
    """Write all of a fine-tuned model's folder but its weights."""
    if head.labels:
        fields["id2label"] = dict(enumerate(head.labels))
        fields["label2id"] = {name: index for index, name in enumerate(head.labels)}
    if head.kind == "sequence":
        fields["problem_type"] = "regression" if head.is_regression else "single_label_classification"
    save_config_and_tokenizer(folder, config, tokenizer, _architecture(config, head.kind), **fields)
