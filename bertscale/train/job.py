"""What a task hands to the step loop. Pretraining and every fine-tuning task differ only in this."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar

from torch import nn

from bertscale.model.config import EncoderConfig
from bertscale.model.loss import LossOutput
from bertscale.model.packing import Packed

T = TypeVar("T")


class Batch(Protocol):
    """A micro-batch: a `NamedTuple` of tensors. The model maps it to a `LossOutput` for each objective."""

    @property
    def tokens(self) -> Packed: ...

    def num_targets(self) -> dict[str, int]:
        """What each objective's summed loss is to be divided by, once added up over the step."""


Load = Callable[[int, int], Batch]
"""The batch of the examples from one position up to another. A pure function, called from several threads."""


class Evaluator(Protocol):
    def __call__(self, load: Load, count: int, keep: Callable[[Any, dict[str, LossOutput]], T]) -> list[T]:
        """Run the model on positions 0 to `count`, each once over all ranks.

        Every rank gets what `keep` returned for each micro-batch, in order. That must hold no device tensors.
        """


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]  # logged under eval/
    fills: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class Phase:
    """A stretch of steps with its own data, batch and learning-rate schedule. Positions start from 0 in each."""

    steps: int
    batch_size: int
    micro_batch_size: int | Literal["auto"]
    lr: float
    warmup: float
    max_length: int
    load: Load
    evaluate: Callable[[Evaluator], Evaluation] | None
    # What decides this phase's result, by the name that a user knows it by. A resumed run may not change it,
    # except to raise the value under `length_setting`, which says how long the phase is.
    identity: dict[str, Any]
    length_setting: str
    mask_rate: float = 0.0  # the share of the tokens that reach the vocabulary
    epoch_size: int | None = None  # the examples in the shards, in pretraining
    tokens_per_example: float | None = None  # their mean


@dataclass(frozen=True)
class Job:
    kind: Literal["pretrain", "finetune"]
    encoder_config: EncoderConfig
    build_model: Callable[[], nn.Module]  # in fp32, with an `encoder`; called with torch's generator seeded
    save_config_and_tokenizer: Callable[[Path], None]  # writes all of a model folder but its weights
    phases: list[Phase]
    eval_every: int
    init: str | None
    facts: dict[str, Any] = field(default_factory=dict)  # for W&B and the report
    hours: float | None = None  # if set, it decides the steps of the one phase
    pad: Callable[[Any, int], Batch] | None = None  # gives a batch round sizes, given its phase's `max_length`

    @property
    def steps(self) -> int:
        return sum(phase.steps for phase in self.phases)

    def locate(self, step: int) -> tuple[int, int]:
        """The phase that `step` (from 1) belongs to, and its index in it (from 0). Step 0 is in the first."""
        for number, phase in enumerate(self.phases):
            if step <= phase.steps:
                return number, step - 1
            step -= phase.steps
        raise IndexError(step)
