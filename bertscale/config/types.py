"""The schemas share these ranges, and `compose` enforces them."""

from typing import Annotated

from annotated_types import Ge, Gt, Le, Lt, MinLen
from pydantic import AllowInfNan

Count = Annotated[int, Ge(1)]
BatchSize = Annotated[int, Ge(1), Le(2**20)]  # ten times the largest that a published recipe uses
NonNegativeInt = Annotated[int, Ge(0)]
Positive = Annotated[float, Gt(0), AllowInfNan(False)]
NonNegative = Annotated[float, Ge(0), AllowInfNan(False)]
Fraction = Annotated[float, Ge(0), Le(1)]
BelowOne = Annotated[float, Ge(0), Lt(1)]
Text = Annotated[str, MinLen(1)]
