"""Settings of pretraining and of the commands around it."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Gt, Le

from bertscale.config.loop import LoopConfig, Precision, StepConfig
from bertscale.config.monitor import WandbConfig
from bertscale.config.types import BelowOne, Count, Fraction, NonNegativeInt, Positive, Text
from bertscale.errors import UserError


@dataclass(frozen=True)
class ModelConfig:
    architecture: Literal["bert", "modernbert"]
    num_hidden_layers: Count
    hidden_size: Count
    num_attention_heads: Count
    intermediate_size: Count
    max_position_embeddings: Count
    dropout: BelowOne
    local_attention: Count
    frequency_bias: bool
    scaled_init: bool

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise UserError(
                f"model.hidden_size={self.hidden_size} must be a multiple of "
                f"model.num_attention_heads={self.num_attention_heads}."
            )
        head_size = self.hidden_size // self.num_attention_heads
        if self.architecture == "modernbert" and head_size % 2:
            raise UserError("Rotary positions need an even model.hidden_size / model.num_attention_heads.")


@dataclass(frozen=True)
class PretrainingStepConfig(StepConfig):
    steps: NonNegativeInt
    tokens: Count | None
    hours: Positive | None
    eval_every: Count
    eval_examples: NonNegativeInt


@dataclass(frozen=True)
class ObjectiveConfig:
    masks: Literal["stored", "token", "word", "span"]
    mask_rate: Annotated[float, Gt(0), Le(1)] | None
    pairs: bool

    def __post_init__(self) -> None:
        if self.masks == "stored" and self.mask_rate is not None:
            raise UserError(
                "objective.mask_rate is for fresh masks. Set objective.masks=token, word or span, "
                "or objective.mask_rate=null."
            )


@dataclass(frozen=True)
class PhaseConfig:
    data: Text
    steps: NonNegativeInt
    batch_size: Count
    micro_batch_size: Count | Literal["auto"]
    lr: Positive
    warmup: Fraction


@dataclass(frozen=True)
class TrainConfig(LoopConfig):
    data: Text
    init: Text | None
    recipe: str
    model: ModelConfig
    train: PretrainingStepConfig
    objective: ObjectiveConfig
    phases: dict[str, PhaseConfig]

    def __post_init__(self) -> None:
        if self.train.hours is not None and self.train.tokens is not None:
            raise UserError("Set train.hours or train.tokens, not both.")
        if self.train.hours is not None and self.phases:
            raise UserError("train.hours needs a run of one phase. `bertscale plan` estimates the hours of several.")

    def all_phases(self) -> dict[str, PhaseConfig]:
        """Return each phase by the section that holds its `steps`. The top-level settings make the first phase."""
        first = PhaseConfig(
            data=self.data,
            steps=self.train.steps,
            batch_size=self.train.batch_size,
            micro_batch_size=self.train.micro_batch_size,
            lr=self.optimizer.lr,
            warmup=self.train.warmup,
        )
        later = {f"phases.{name}": phase for name, phase in self.phases.items()}
        return {"train": first} | later


@dataclass(frozen=True)
class EvaluationStepConfig:
    eval_examples: Count
    micro_batch_size: Count
    precision: Precision


@dataclass(frozen=True)
class EvaluateConfig:
    init: Text
    data: Text
    train: EvaluationStepConfig


@dataclass(frozen=True)
class ExportConfig:
    run: Text
    output: Text
    step: NonNegativeInt | None


@dataclass(frozen=True)
class DemoConfig:
    output: Text
    steps: Count | None
    wandb: WandbConfig
