"""CamemBERT (Martin et al., 2020): RoBERTa under another name, with a French vocabulary."""

from dataclasses import dataclass
from typing import ClassVar

from bertscale.model.families.roberta import RobertaConfig


@dataclass(frozen=True)
class CamembertConfig(RobertaConfig):
    model_type: ClassVar[str] = "camembert"
    class_prefix: ClassVar[str] = "Camembert"


CONFIG = CamembertConfig
