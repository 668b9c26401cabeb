"""Warnings about a batch that would waste a cluster. `plan` and `train` both give them."""

import math

from bertscale.train.job import Phase

MIN_TOKENS_PER_GPU = 16_000  # in a step. Below this, the update and the collectives outweigh the passes
_SLACK = 0.85  # 128 examples that were cut at 128 tokens hold a little less, and will do


def batch_warnings(phase: Phase, ranks: int, on_gpu: bool) -> list[str]:
    setting = phase.length_setting.rpartition(".")[0] + ".batch_size"
    tokens_per_example = phase.tokens_per_example or phase.max_length
    examples_per_gpu = 2 ** math.ceil(math.log2(max(1, _SLACK * MIN_TOKENS_PER_GPU / tokens_per_example)))
    enough = ranks * examples_per_gpu if on_gpu else ranks
    remedy = f"{setting}={enough} would do, with fewer steps and a learning rate to match."
    if ranks > 1:
        remedy += " Or use fewer ranks."

    tokens_per_rank = phase.batch_size * tokens_per_example / ranks
    if ranks > phase.batch_size:
        idle = ranks - phase.batch_size
        return [f"{setting}={phase.batch_size} leaves {idle:,} of {ranks:,} ranks with no example. {remedy}"]
    if on_gpu and tokens_per_rank < _SLACK * MIN_TOKENS_PER_GPU:
        return [
            f"{setting}={phase.batch_size} gives each GPU about {tokens_per_rank:,.0f} tokens per step, "
            f"and it needs about {MIN_TOKENS_PER_GPU:,} to be used well. {remedy}"
        ]
    return []
