"""A teacher's predictions, and a student's divergence from them, a chunk of the vocabulary at a time.

With p the teacher's distribution and q the student's, both at temperature T, the loss is T² KL(p ‖ q) (Hinton et al.,
2015). By the chain rule, that KL is the one between the chunks' shares of p and of q, plus the mean under p of the KL
inside each chunk. So neither model's logits ever exist whole.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bertscale.model.loss import fix_width

# For each target: the logarithm of the chunk's sum of exponentials for the student and for the teacher, and their KL.
ChunkSummary = tuple[Tensor, Tensor, Tensor]


class SoftTargets(NamedTuple):
    """What a teacher predicts at the masked positions of a micro-batch, as the inputs of its decoder."""

    hidden: Tensor  # [targets, the teacher's hidden size]
    weight: Tensor  # [vocabulary, the teacher's hidden size]
    bias: Tensor  # [vocabulary]
    temperature: float
    compare: Callable[[Tensor, Tensor], ChunkSummary]
    subtract: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

    def summarize(self, student_logits: Tensor, tokens: slice) -> ChunkSummary:
        return self.compare(student_logits, self._logits(tokens))

    def divergence(self, summaries: Sequence[ChunkSummary]) -> tuple[Tensor, Tensor]:
        """Return each target's loss in fp32, and each chunk's share of q and of p, as [chunks, 2, targets]."""
        student_totals, teacher_totals, inside = map(torch.stack, zip(*summaries, strict=True))  # [chunks, targets]
        log_student_shares = student_totals.log_softmax(0)
        log_teacher_shares = teacher_totals.log_softmax(0)
        teacher_shares = log_teacher_shares.exp()
        divergences = (teacher_shares * (log_teacher_shares - log_student_shares + inside)).sum(0)  # [targets]
        return self.temperature**2 * divergences, torch.stack([log_student_shares.exp(), teacher_shares], 1)

    def gradient(self, student_logits: Tensor, tokens: slice, shares: Tensor, d_losses: Tensor) -> Tensor:
        """Return the gradient of one chunk of the student's logits, which is T (q - p) times `d_losses`."""
        student_share, teacher_share = shares
        scale = self.temperature * d_losses
        return self.subtract(student_logits, self._logits(tokens), scale * student_share, scale * teacher_share)

    def _logits(self, tokens: slice) -> Tensor:
        return F.linear(self.hidden, self.weight[tokens], self.bias[tokens])  # [targets, chunk size]


class _AtTemperature(nn.Module):
    is_compilable = True

    def __init__(self, temperature: float) -> None:
        super().__init__()
        self.temperature = temperature

    def soften(self, logits: Tensor) -> Tensor:
        fix_width(logits)
        return logits.float() if self.temperature == 1 else logits.float() / self.temperature


class Compare(_AtTemperature):
    def forward(self, student_logits: Tensor, teacher_logits: Tensor) -> ChunkSummary:
        log_q, student_total = self._normalize(student_logits)
        log_p, teacher_total = self._normalize(teacher_logits)
        log_ratio = log_q.sub_(log_p)
        p = log_p.exp_()
        minus_divergence = log_ratio.mul_(p).sum(-1)
        return student_total, teacher_total, -minus_divergence

    def _normalize(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-softmax, and what it took off each row. Any one column shows that."""
        softened = self.soften(logits)
        log_probabilities = softened.log_softmax(-1)
        return log_probabilities, softened[:, 0] - log_probabilities[:, 0]


class Subtract(_AtTemperature):
    def forward(
        self, student_logits: Tensor, teacher_logits: Tensor, student_scale: Tensor, teacher_scale: Tensor
    ) -> Tensor:
        """Return the difference of the two scaled softmaxes. It is taken in fp32, since they grow alike."""
        difference = self.soften(student_logits).softmax(-1).mul_(student_scale[:, None])
        difference.addcmul_(self.soften(teacher_logits).softmax(-1), teacher_scale[:, None], value=-1)
        return difference.to(student_logits.dtype)
