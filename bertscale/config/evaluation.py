"""What a model is scored on besides its own data. `train` and `evaluate` share these settings."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from bertscale.config.corpus import Format, Inputs, check_encoding
from bertscale.config.mixture import check_set_name
from bertscale.config.types import Count, Name, Text
from bertscale.errors import UserError

MINIMAL_PAIRS = "minimal_pairs"  # their scores are logged under this name, as a set's are under its own


@dataclass(frozen=True)
class MinimalPairsConfig:
    data: Inputs | None
    limit: Count | None
    good_field: Name | None
    bad_field: Name | None
    format: Format
    encoding: Text

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
        says_how_to_read = self.good_field or self.bad_field or self.format != "auto" or self.encoding != "auto"
        if says_how_to_read and not self.data:
            raise UserError("The settings under minimal_pairs need files to read. Set minimal_pairs.data=.")


def check_scored_names(validation: Mapping[str, str], mixed: Collection[str]) -> None:
    """Refuse names whose scores would be logged under the same keys. `mixed` are those of the mixtures' sets."""
    for name in validation:
        check_set_name("validation", name)
        if name in mixed:
            raise UserError(
                f"validation.{name}= and mixture.{name}.data= have the same name. A mixture's sets are scored anyway: "
                f"leave out validation.{name}=, or rename it."
            )
    if MINIMAL_PAIRS in (*validation, *mixed):
        raise UserError(f"A set cannot be named {MINIMAL_PAIRS}. For files of minimal pairs, set minimal_pairs.data=.")
