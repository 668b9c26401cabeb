"""Which metrics are charted, and under what heading: the same in the W&B workspace and in the report."""

from dataclasses import dataclass

STEP = "step"
FILLS = "eval/filled_masks"  # a table in W&B; not a key of metrics.jsonl
# The keys of each named set. The group is its name.
SET_LOSS = r"^eval/([^/]+)/mlm_loss$"
SET_ACCURACY = r"^eval/([^/]+)/mlm_accuracy$"
SET_TOKENS = r"^train/tokens/([^/]+)$"


@dataclass(frozen=True)
class Panel:
    title: str
    keys: tuple[str, ...]
    percent: bool = False  # the values run from 0 to 1, and are shown as percentages


SECTIONS = {
    "Quality": (
        Panel("MLM loss", ("train/mlm_loss", "eval/mlm_loss")),
        Panel("MLM accuracy", ("train/mlm_accuracy", "eval/mlm_accuracy"), percent=True),
        Panel("NSP accuracy", ("train/nsp_accuracy", "eval/nsp_accuracy"), percent=True),
        Panel("NSP loss", ("train/nsp_loss", "eval/nsp_loss")),
        Panel("Match loss", ("train/match_loss",)),
        Panel("Minimal pairs", ("eval/minimal_pairs/accuracy",), percent=True),
    ),
    "Optimisation": (
        Panel("Loss", ("train/loss", "eval/loss")),
        Panel("Learning rate", ("train/lr",)),
        Panel("Gradient norm", ("train/grad_norm",)),
        Panel("Tokens seen", ("train/tokens",)),
    ),
    "Speed": (
        Panel("Tokens per second", ("perf/tokens_per_second",)),
        Panel("Model FLOP utilisation", ("perf/mfu",), percent=True),
        Panel("Seconds per step", ("perf/step_seconds",)),
        Panel("Time waiting for data", ("perf/data_wait",), percent=True),
    ),
    "Health": (
        Panel("Skipped steps", ("train/skipped_steps",)),
        Panel("Memory, GB", ("perf/memory_gb",)),
        Panel("Slowest rank", ("perf/slowest_rank",)),
        Panel("Slowest rank's time over the mean", ("perf/slowest_rank_lag",)),
    ),
}
