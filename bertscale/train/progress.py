"""What a run remembers besides its tensors. Only the loop advances it, by `bookkeeping`."""

from dataclasses import dataclass, field
from typing import Any, Self

from bertscale.train.loss_watch import HeldOutWatch, LossWatch


@dataclass(frozen=True)
class Progress:
    """Checkpoints store these fields by name. Examples and random numbers follow from `step`."""

    step: int = 0
    skipped_steps: int = 0
    tokens: int = 0
    tokens_by_set: dict[str, int] = field(default_factory=dict)  # of every set that a mixture has had
    examples: int = 0
    unlogged: dict[str, float] = field(default_factory=dict)  # sums over the steps since the last logged one
    evaluation: dict[str, float] = field(default_factory=dict)  # the latest
    label_thresholds: dict[str, float] = field(default_factory=dict)  # those that it chose
    evaluation_step: int | None = None
    row_before_evaluation: dict[str, float] | None = None  # the step's metrics, if its evaluation was broken off
    warmup_steps: int = 0  # of the current phase; kept when the phase is extended
    before_decay: int | None = None  # under the wsd schedule, the step from which a longer run goes on
    loss_scale: dict[str, float] | None = None
    identity: dict[str, Any] = field(default_factory=dict)  # the settings that a resumed run must keep
    provenance: dict[str, Any] = field(default_factory=dict)  # the origin and the data's size, for the model card
    micro_batch_sizes: dict[str, int] = field(default_factory=dict)  # what `auto` chose, by what it was chosen for
    paths: dict[str, str] = field(default_factory=dict)  # what each trial of the fast path chose, likewise
    loss_watch: LossWatch = field(default_factory=LossWatch)
    held_out_watch: HeldOutWatch = field(default_factory=HeldOutWatch)
    milestones: list[int] = field(default_factory=list)  # steps that are kept whatever a later start's settings are
    best_step: int | None = None  # under checkpoint.keep_best, the step with the best evaluation of its phase
    best_loss: float | None = None
    best_examples: float | None = None  # how many that loss is the mean of
    best_score: float | None = None  # where a job goes by a score, and not by the loss
    is_final: bool | None = None  # the run ended with this step; version 1 of the checkpoints does not say
    rewinds: int = 0  # how often the run had been rewound when it took this step

    @property
    def is_far_from_best(self) -> bool:
        """Say whether the training loss or the held-out loss gives reason to distrust this step's weights."""
        return self.loss_watch.is_in_spike or self.held_out_watch.worse_since is not None

    @property
    def good_checkpoint(self) -> int:
        """This is the newest one that neither loss speaks against, or 0."""
        if self.held_out_watch.worse_since is None:
            return self.loss_watch.good_checkpoint
        return min(self.loss_watch.good_checkpoint, self.held_out_watch.good_checkpoint)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        """Undo `dataclasses.asdict`. A field that an earlier release did not store has its default."""
        fields = dict(stored)
        fields["loss_watch"] = LossWatch(**stored.get("loss_watch", {}))
        fields["held_out_watch"] = HeldOutWatch(**stored.get("held_out_watch", {}))
        return cls(**fields)
