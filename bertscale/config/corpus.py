"""Settings of the commands that read a corpus or its shards."""

from dataclasses import dataclass, fields
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Le, MinLen

from bertscale.config.cleaning import CleaningConfig
from bertscale.config.mixture import SetConfig, check_mixture
from bertscale.config.types import Count, Fraction, Name, NonNegativeInt, Positive, Text
from bertscale.errors import UserError

Inputs = Annotated[list[Text], MinLen(1)]
Format = Literal["auto", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "wikiextractor", "mediawiki", "wet", "text"]

_BYTES_AND_SPECIAL_TOKENS = 256 + 5


def check_encoding(encoding: str, setting: str = "encoding") -> None:
    """Refuse a value of `encoding=` that names no text encoding."""
    if encoding == "auto":
        return
    try:
        "".encode(encoding)
    except (LookupError, UnicodeError) as error:
        raise UserError(f"{setting}={encoding} is not known. Try a name such as cp1252 or gb18030.") from error


@dataclass(frozen=True)
class ReadConfig:
    """How a corpus is read."""

    format: Format
    layout: Literal["auto", "sentences", "lines", "file", "book", "wikitext", "stream", "fasta", "conll"]
    text_field: Name | None
    encoding: Text
    on_bad_record: Literal["stop", "skip"]
    max_record_mb: Annotated[Positive, Le(1000)]

    def __post_init__(self) -> None:
        check_encoding(self.encoding)

    @property
    def max_record_bytes(self) -> int:
        return int(self.max_record_mb * 2**20)

    def reading(self) -> dict[str, object]:
        """Return these settings alone, without those of a subclass."""
        return {field.name: getattr(self, field.name) for field in fields(ReadConfig)}


@dataclass(frozen=True)
class CorpusSetConfig(SetConfig):
    data: Inputs | None = None  # type: ignore[assignment]


@dataclass(frozen=True)
class VocabConfig(ReadConfig):
    input: Inputs | None
    mixture: dict[str, CorpusSetConfig]
    mixture_exponent: Fraction | None
    output: Text
    algorithm: Literal["wordpiece", "bpe", "unigram"]
    size: Annotated[int, Ge(16), Le(10_000_000)]
    normalize: Literal["none", "nfc", "nfkc"]
    lowercase: bool | None
    language: Literal["tr", "az", "el"] | None
    strip_accents: bool
    min_frequency: Count
    sample_mb: Positive
    base: Text | None
    add: Text | None

    def __post_init__(self) -> None:
        super().__post_init__()
        trains = bool(self.input) != bool(self.mixture) and not self.base and not self.add
        appends = self.base and self.add and not self.input and not self.mixture
        if not (trains or appends):
            raise UserError(
                "`bertscale vocab` needs either input= (to train), or mixture.NAME.data= (to train on weighted sets), "
                "or base= and add= (to append words)."
            )
        check_mixture("", self.mixture, self.mixture_exponent)
        if appends and (self.algorithm != "wordpiece" or self.normalize != "none" or self.language):
            raise UserError("base= keeps its own way to read text, so leave algorithm=, normalize= and language= out.")
        if self.language and not self.lowers_case:
            raise UserError(f"language={self.language} only says how to lower-case, and lowercase=false. Leave it out.")
        if self.algorithm != "wordpiece" and self.size < _BYTES_AND_SPECIAL_TOKENS:
            raise UserError(
                f"algorithm={self.algorithm} has a token for each byte, so size= must be at least "
                f"{_BYTES_AND_SPECIAL_TOKENS}."
            )

    @property
    def lowers_case(self) -> bool:
        if self.lowercase is None:
            return self.algorithm == "wordpiece" or bool(self.language)
        return self.lowercase

    @property
    def sample_bytes(self) -> int:
        return int(self.sample_mb * 1e6)


@dataclass(frozen=True)
class ShardConfig(ReadConfig, CleaningConfig):
    input: Inputs
    output: Text
    tokenizer: Text
    max_length: Annotated[int, Ge(8), Le(65535)]  # positions are stored in 16 bits
    pair_task: Literal["nsp", "sop", "none"]
    dupe_factor: Annotated[Count, Le(100_000)]
    holdout: Annotated[float, Ge(0), Le(0.5)]
    mask_rate: Annotated[float, Gt(0), Le(1)]
    whole_word: bool
    short_rate: Fraction
    language: Text
    dedupe: bool
    near_duplicates: Annotated[float, Ge(0.5), Le(1)] | None
    seed: Annotated[NonNegativeInt, Le(2**64 - 1)]
    shard_tokens: Annotated[Count, Le(200_000_000)]
    workers: Annotated[Count, Le(4096)] | None
    scratch: Text | None
    beam_options: list[str]

    def __post_init__(self) -> None:
        ReadConfig.__post_init__(self)
        CleaningConfig.__post_init__(self)
        check_encoding(self.decontaminate_encoding, "decontaminate_encoding")
        if self.near_duplicates and not self.dedupe:
            raise UserError("near_duplicates= drops exact duplicates too, so it cannot go with dedupe=false.")

    def recipe(self) -> dict[str, object]:
        """Return the settings that, with the documents and the tokenizer, decide every byte of the shards."""
        names = (
            "max_length",
            "pair_task",
            "dupe_factor",
            "holdout",
            "mask_rate",
            "whole_word",
            "short_rate",
            "language",
            "dedupe",
            "seed",
            "shard_tokens",
        )
        recipe = {name: getattr(self, name) for name in names}
        if self.near_duplicates:  # shards that were made before this setting must not look changed
            recipe["near_duplicates"] = self.near_duplicates
        return recipe


@dataclass(frozen=True)
class InspectConfig:
    data: Text
    format: Literal["text", "json"]
    examples: NonNegativeInt
