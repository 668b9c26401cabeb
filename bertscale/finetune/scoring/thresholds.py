"""The probability from which a multi-label model gives a label: chosen on the dev set, and kept with the model."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from bertscale.finetune.kind import Prediction
from bertscale.finetune.sequences import TextItem
from bertscale.model.folder import TASK_KEY, ModelFolder

USUAL_THRESHOLD = 0.5


def decision(scores: Mapping[str, float], threshold: float) -> Prediction:
    """Return the labels whose probability reaches the threshold, the likeliest first."""
    labels = [label for label, score in scores.items() if score >= threshold]
    return {"labels": sorted(labels, key=lambda label: -scores[label]), "threshold": threshold}


def decided(items: Sequence[TextItem], predictions: Sequence[Prediction], threshold: float | None) -> list[Prediction]:
    """Return the predictions at `threshold` or, if that is None, at the one that suits these items best."""
    if threshold is None:
        names = list(predictions[0]["scores"])
        gold = np.array([[name in item.label for name in names] for item in items])
        probabilities = np.array([list(prediction["scores"].values()) for prediction in predictions])
        threshold = best_threshold(gold, probabilities)
    return [prediction | decision(prediction["scores"], threshold) for prediction in predictions]


def best_threshold(gold: np.ndarray, probabilities: np.ndarray) -> float:
    """Return the threshold with the highest micro F1. Both arrays are [texts, labels].

    It lies midway between two of the probabilities, so that the last digit of neither decides anything.
    """
    if not gold.any():
        return USUAL_THRESHOLD
    order = np.argsort(-probabilities, axis=None)
    descending = probabilities.ravel()[order]
    next_lower = np.append(descending[1:], 0.0)
    num_given = np.arange(1, len(order) + 1)
    f1 = 2 * gold.ravel()[order].cumsum() / (num_given + gold.sum())
    f1[descending == next_lower] = 0  # no threshold parts equal probabilities
    best = f1.argmax()
    return float(descending[best] + next_lower[best]) / 2


def stored_threshold(folder: ModelFolder) -> float | None:
    return folder.task.get("threshold")


def store_threshold(evaluation: Mapping[str, float], folder: Path) -> None:
    """Put the threshold of an evaluation, if it has one, into the `config.json` of a checkpoint that is being made."""
    if "threshold" not in evaluation:
        return
    path = folder / "config.json"
    fields = json.loads(path.read_bytes())
    fields[TASK_KEY]["threshold"] = evaluation["threshold"]
    path.write_text(json.dumps(fields, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
