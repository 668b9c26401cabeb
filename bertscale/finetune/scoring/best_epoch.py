"""The score by which `checkpoint.keep_best` chooses an epoch, and what choosing on the dev set does to its scores."""

import logging
import math

from bertscale.config.finetune import FinetuneConfig
from bertscale.errors import UserError, did_you_mean
from bertscale.finetune.glue import GLUE
from bertscale.finetune.prepare import Prepared
from bertscale.train.job import Job
from bertscale.train.launch import Outcome

logger = logging.getLogger(__name__)

# The first is the default.
_SCORES = {
    "classify": ("f1", "accuracy", "matthews"),
    "multilabel": ("micro_f1", "macro_f1", "exact_match"),
    "regress": ("pearson", "spearman"),
    "ner": ("f1", "precision", "recall"),
    "squad": ("f1", "exact_match"),
    "squad2": ("f1", "exact_match", "best_f1", "best_exact_match"),
} | {name: task.metrics for name, task in GLUE.items()}


def scores_to_choose_by(task: str) -> tuple[str, ...]:
    return (*_SCORES[task], "loss")


def deciding_score(config: FinetuneConfig) -> str:
    """Return the name of the score, of the first dev set, whose best epoch is kept."""
    names = scores_to_choose_by(config.task)
    name = config.best_by or names[0]
    if name not in names:
        choices = f"task={config.task} has {', '.join(names)}.{did_you_mean(name, names)}"
        raise UserError(f"best_by={name} is no score to choose an epoch by: {choices}")
    return name


def report_best(outcome: Outcome, job: Job) -> dict[str, float]:
    """Log which epoch was kept, and return that for the results."""
    best_step = outcome.best_step or outcome.steps
    best_epoch = math.ceil(best_step / job.eval_every)
    last_epoch = math.ceil(outcome.steps / job.eval_every)
    if outcome.steps < job.steps:
        logger.info(f"The run stopped early, after epoch {last_epoch}. With a higher train.patience it would go on.")
    if outcome.best_step is None:
        logger.warning(f"No epoch has a {job.best_by} that is defined, so the model is that of the last.")
    else:
        logger.info(f"The model and the results are those of epoch {best_epoch}, which has the best {job.best_by}.")
    return {"best_epoch": best_epoch, "best_step": best_step, "last_epoch": last_epoch}


def optimism(config: FinetuneConfig, data: Prepared) -> str | None:
    """Return the caution that goes with the scores, if the dev set has been used to choose or a set is not held out."""
    chosen = []
    if config.checkpoint.keep_best:
        chosen.append("the epoch")
    if data.evals and data.head.is_multilabel and data.task.thresholds is None:
        chosen.append("the thresholds")
    cautions = data.leaks()
    if chosen:
        cautions.append(
            f"The dev set's scores are optimistic, since it was also used to choose {' and '.join(chosen)}. "
            "A labelled test_file= gets fair ones."
        )
    return " ".join(cautions) or None
