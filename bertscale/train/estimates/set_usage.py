"""How much of each set a phase reads. `plan` and the start of a run both show it."""

from dataclasses import dataclass

from bertscale.config.train import phase_key
from bertscale.train.job import Job, Phase

MAX_PASSES = 40  # over a set's text, as many as BERT made over its corpus


@dataclass(frozen=True)
class SetUsage:
    name: str
    share: float  # of the phase's tokens
    tokens: float  # that the phase reads
    epochs: float  # in this phase, over the shards, which hold `dupe_factor` passes over the text


def set_usage(phase: Phase, steps: int) -> list[SetUsage]:
    """List the sets of a mixture. A phase with `data=` has none."""
    tokens = _tokens(phase, steps)
    return [
        SetUsage(one.name, one.share, one.share * tokens, one.share * tokens / one.size)
        for one in phase.sets
        if one.name is not None
    ]


def usage_table(usages: list[SetUsage]) -> list[str]:
    width = max(len("set"), *(len(usage.name) for usage in usages))
    rows = [(usage.name, f"{usage.share:.2%}", f"~{usage.tokens:,.0f}", f"{usage.epochs:,.2f}") for usage in usages]
    return [
        f"{name:<{width}} {share:>8} {tokens:>18} {epochs:>10}"
        for name, share, tokens, epochs in [("set", "share", "tokens", "epochs"), *rows]
    ]


def describe_mixtures(job: Job) -> list[str]:
    """Return a titled table for each phase that has a mixture."""
    return [
        "\n  ".join([f"The mixture of phase {number}:", *usage_table(set_usage(phase, phase.steps))])
        for number, phase in enumerate(job.phases, start=1)
        if phase.is_mixture
    ]


def repeat_warnings(phase: Phase, steps: int) -> list[str]:
    """Warn of each set whose text the run has read too often by the end of this phase."""
    if phase.epoch_size is None:  # a plan that was given no shards
        return []
    section = phase.length_setting.rpartition(".")[0]
    warnings = []
    for one in phase.sets:
        own_epochs = one.share * _tokens(phase, steps) / one.size
        epochs = one.earlier_epochs + own_epochs
        passes = epochs * one.dupe_factor
        if not own_epochs or round(passes) <= MAX_PASSES:
            continue
        key = phase_key(section, "data" if one.name is None else f"mixture.{one.name}")
        with_earlier = ", with the earlier phases" if one.earlier_epochs else ""
        remedy = "Lower its share, add text, or take fewer steps."
        if one.name is None:
            examples_left = int((MAX_PASSES / one.dupe_factor - one.earlier_epochs) * phase.epoch_size)
            enough = phase.batches.index_of(max(0, examples_left))
            remedy = f"Add text, or train for at most {phase.length_setting}={enough}." if enough else "Add text."
        warnings.append(
            f"{key} repeats for {epochs:,.1f} epochs{with_earlier}. That is {passes:,.0f} passes over its text, "
            f"which the model may learn by heart. {remedy}"
        )
    return warnings


def _tokens(phase: Phase, steps: int) -> float:
    return phase.batches.examples_before(steps) * (phase.tokens_per_example or 0)
