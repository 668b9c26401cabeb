"""The schemas share these ranges, and `compose` enforces them."""

from enum import Enum, auto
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


class TextKind(Enum):
    """These mark the text that is not a path, so that a leading `~/` stays as it is."""

    NAME = auto()
    PROSE = auto()  # on a command line, its quotes and the word `null` are text too


Text = Annotated[str, MinLen(1)]
Name = Annotated[str, MinLen(1), TextKind.NAME]
Prose = Annotated[str, MinLen(1), TextKind.PROSE]
