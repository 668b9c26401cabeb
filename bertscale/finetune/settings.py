"""The settings by which a task's records are read, tokenized and scored."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from bertscale.config.finetune import TextConfig
from bertscale.finetune.scoring.thresholds import Thresholds
from bertscale.readers.columns import Column

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskSettings:
    name: str
    text_field: str | None
    pair_field: str | None
    label_field: str | None
    max_length: int
    stride: int
    max_answer_length: int
    null_threshold: float | None  # None: always answer
    has_pairs: bool | None = None  # None: as the file has it
    trained_text_field: str | None = None  # the columns that a model was trained on, which a file need not have
    trained_pair_field: str | None = None
    trained_label_field: str | None = None
    label_names: tuple[str, ...] = ()
    skip_labels: tuple[str, ...] = ()
    training_label_names: tuple[str, ...] = ()  # those in the training file; they serve a file that has none
    reads_class_names: bool = True  # False where a model's labels are the numbers themselves
    known_tags: tuple[str, ...] = ()  # a model's, by which a CoNLL file is told from running text
    is_resumed: bool = False  # such a run is asked nothing new, since it cannot change a setting
    label_delimiter: str | None = None
    thresholds: Thresholds | None = None  # of a multi-label model; None: to be chosen on the dev set

    def text_column(self, usual_names: Sequence[str]) -> Column:
        return _column("text_field", self.text_field, self.trained_text_field, usual_names)

    def pair_column(self, usual_names: Sequence[str], is_required: bool = True) -> Column:
        return _column("pair_field", self.pair_field, self.trained_pair_field, usual_names, is_required)

    def label_column(self, usual_names: Sequence[str]) -> Column:
        return _column("label_field", self.label_field, self.trained_label_field, usual_names)


def _column(
    setting: str, named: str | None, trained_on: str | None, usual_names: Sequence[str], is_required: bool = True
) -> Column:
    """Ask for the column that the user named; or else for the one that the model knows, or one with a usual name."""
    if named:
        return Column([named], setting, is_named_by_user=True)
    names = [trained_on, *usual_names] if trained_on else usual_names
    return Column(names, setting, is_required)


def task_settings(name: str, config: TextConfig, positions: int, label_field: str | None = None) -> TaskSettings:
    """Fill in what `config` leaves open, for a model that takes `positions` tokens."""
    max_length = config.max_length or positions
    if max_length > positions:
        logger.warning(f"max_length={max_length} is more than the model takes, so it is lowered to {positions}.")
        max_length = positions
    return TaskSettings(
        name=name,
        text_field=config.text_field,
        pair_field=config.pair_field,
        label_field=label_field,
        max_length=max_length,
        stride=config.stride or max_length // 3,
        max_answer_length=config.max_answer_length,
        null_threshold=config.null_threshold,
        thresholds=Thresholds(config.threshold) if config.threshold else None,
    )
