"""The losses of pretraining, as the step loop knows them."""

from dataclasses import replace

from bertscale.model.config import EncoderConfig
from bertscale.train.job import Objective


def pretraining_objectives(config: EncoderConfig, next_sentence: bool, match_weight: float = 0) -> dict[str, Objective]:
    """The match loss has a linear head. Any other has a dense layer of the hidden size, and one onto its classes."""

    def with_classes(classes: int) -> Objective:
        return Objective(head_weights=config.hidden_size * (config.hidden_size + classes), classes=classes)

    objectives = {"mlm": with_classes(config.vocab_size)}
    if next_sentence:
        objectives["nsp"] = with_classes(2)
    if match_weight:
        objectives["match"] = Objective(match_weight, head_weights=config.hidden_size, classes=1)
    return objectives


def with_distillation(objectives: dict[str, Objective], weight: float) -> dict[str, Objective]:
    """The teacher's predictions take this share of the weight of the true tokens. They need no head of their own."""
    return objectives | {"mlm": replace(objectives["mlm"], weight=1 - weight), "distillation": Objective(weight)}
