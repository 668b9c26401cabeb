"""How much of each set of a mixture a phase reads. `plan` and the start of a run both show it."""

from dataclasses import dataclass

from bertscale.train.job import Job, Phase

MAX_PASSES = 40  # over a set's text, as many as BERT made over its corpus


@dataclass(frozen=True)
class SetUsage:
    name: str
    share: float  # of the phase's tokens
    tokens: float  # that the phase reads
    epochs: float  # in this phase, over the shards, which hold `dupe_factor` passes over the text


def set_usage(phase: Phase, steps: int) -> list[SetUsage]:
    tokens = phase.batches.examples_before(steps) * (phase.tokens_per_example or 0)
    return [SetUsage(one.name, one.share, one.share * tokens, one.share * tokens / one.size) for one in phase.sets]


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
        if phase.sets
    ]


def repeat_warnings(phase: Phase, steps: int) -> list[str]:
    """Warn of each set whose text the run has read too often by the end of this phase."""
    section = phase.length_setting.rpartition(".")[0]
    mixture = "mixture" if section == "train" else f"{section}.mixture"
    warnings = []
    for one, usage in zip(phase.sets, set_usage(phase, steps), strict=True):
        epochs = one.earlier_epochs + usage.epochs
        passes = epochs * one.dupe_factor
        if usage.epochs and passes > MAX_PASSES:
            with_earlier = ", with the earlier phases" if one.earlier_epochs else ""
            warnings.append(
                f"{mixture}.{one.name} repeats for {epochs:,.1f} epochs{with_earlier}. That is {passes:,.0f} passes "
                "over its text, which the model may learn by heart. Lower its share, add text, or take fewer steps."
            )
    return warnings
