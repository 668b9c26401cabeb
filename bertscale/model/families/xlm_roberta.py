"""XLM-R (Conneau et al., 2020): RoBERTa under another name, with a vocabulary for a hundred languages."""

from dataclasses import dataclass
from typing import ClassVar

from bertscale.model.families.roberta import RobertaConfig


@dataclass(frozen=True)
class XlmRobertaConfig(RobertaConfig):
    model_type: ClassVar[str] = "xlm-roberta"
    class_prefix: ClassVar[str] = "XLMRoberta"


CONFIG = XlmRobertaConfig
