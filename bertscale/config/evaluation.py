"""What a model is scored on besides its own data. `train` and `evaluate` share these settings."""

from dataclasses import dataclass

from bertscale.config.corpus import Format, Inputs, check_encoding
from bertscale.config.types import Count, Text
from bertscale.errors import UserError

MINIMAL_PAIRS = "minimal_pairs"  # their scores are logged under this name, as a set's are under its own


@dataclass(frozen=True)
class MinimalPairsConfig:
    data: Inputs | None
    limit: Count | None
    good_field: Text | None
    bad_field: Text | None
    format: Format
    encoding: Text

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
        says_how_to_read = self.good_field or self.bad_field or self.format != "auto" or self.encoding != "auto"
        if says_how_to_read and not self.data:
            raise UserError("The settings under minimal_pairs need files to read. Set minimal_pairs.data=.")
