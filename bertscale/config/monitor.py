"""Settings of what a run shows of itself."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import MinLen

from bertscale.config.types import Name, Positive, Text


@dataclass(frozen=True)
class WandbConfig:
    mode: Literal["auto", "online", "offline", "disabled"]
    project: Name
    entity: Name | None
    name: Name | None
    log_model: bool
    examples: bool
    stall_minutes: Positive


@dataclass(frozen=True)
class ReportConfig:
    run: Annotated[list[Text], MinLen(1)]
    output: Text | None


@dataclass(frozen=True)
class DashboardConfig:
    entity: Name
    project: Name
    name: Name
