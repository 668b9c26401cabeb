"""Settings of `bertscale compare`, and those that only a suite's file has."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import MinLen

from bertscale.config.types import Name, NonNegativeInt, Positive, Text
from bertscale.errors import UserError

Seeds = Annotated[list[NonNegativeInt], MinLen(1)]
LearningRates = Annotated[list[Positive], MinLen(1)]


@dataclass(frozen=True)
class CompareConfig:
    init: Annotated[list[Text], MinLen(1)]
    suite: Text
    output: Text
    data: Text | None
    untrained: bool
    tasks: Annotated[list[Name], MinLen(1)] | None
    seeds: Seeds | None
    learning_rates: LearningRates | None
    format: Literal["text", "json"]

    def __post_init__(self) -> None:
        _refuse_repeats(init=self.init, seeds=self.seeds, learning_rates=self.learning_rates)


@dataclass(frozen=True)
class SuiteConfig:
    """These stand at the top of a suite's file, beside `finetune` and `tasks`."""

    seeds: Seeds | None = None
    learning_rates: LearningRates | None = None

    def __post_init__(self) -> None:
        _refuse_repeats(seeds=self.seeds, learning_rates=self.learning_rates)


@dataclass(frozen=True)
class SuiteTaskConfig:
    """A task of a suite has these, beside the settings of `finetune`."""

    group: Name | None = None
    metric: Name | None = None
    learning_rates: LearningRates | None = None
    score_file: Annotated[list[Text], MinLen(1)] | None = None

    def __post_init__(self) -> None:
        _refuse_repeats(learning_rates=self.learning_rates)


def _refuse_repeats(**lists: Sequence[Hashable] | None) -> None:
    for key, items in lists.items():
        if items and len(set(items)) < len(items):
            raise UserError(f"{key}={items} names one twice.")
