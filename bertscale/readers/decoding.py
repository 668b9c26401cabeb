"""The one place where bytes become text.

No encoding is guessed from the look of a text. It is the one that `encoding=` names, or else the Unicode encoding
that the standard library reads off the first four bytes. What does not decode to text is refused.
"""

import codecs
import io
import json
import re
from typing import IO

from bertscale.readers.source import UTF_8, BadFile, BadRecord

_CHECKED_CHARS = 20_000
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a]")
_STRAY_CONTROLS = 4  # so many are let through even in a short file, unless they are a tenth of it
_SWAPPED_LINE_FEED = "\u0a00"  # no character, but what UTF-16 in the other byte order makes of a line's end
_SURROGATE = re.compile("[\ud800-\udfff]")
HALF_A_CHARACTER = "this is not valid Unicode: it holds half of a character, as where a text was cut inside an emoji"


def decode(stream: IO[bytes], encoding: str, errors: str = "surrogateescape") -> IO[str]:
    """Read bytes as text in which every line ends with a line feed.

    Bytes that do not decode become lone surrogates. They mark their record, and only that one, as bad.
    """
    text = io.TextIOWrapper(stream, encoding, errors)
    text._CHUNK_SIZE = 1 << 16  # type: ignore[attr-defined]
    return text


def decode_cell(data: bytes) -> str:
    """Read a binary cell of Parquet or Arrow as UTF-8, since some writers do not mark their strings as such."""
    return decode(io.BytesIO(data), "utf-8").read()


def encoding_of(head: bytes, setting: str) -> str:
    """Return the codec for a file that starts with `head`, given the value of `encoding=`."""
    name = json.detect_encoding(head) if setting == "auto" else setting
    codec = codecs.lookup(name).name
    return UTF_8 if codec == "utf-8" else codec


def require_text(head: bytes, encoding: str) -> None:
    """Refuse a file that starts with `head` unless that is text in this encoding."""
    refusal = BadFile(
        f"is a binary file, or is not {_spelled(encoding)} text. Unpack an archive, and save a spreadsheet as CSV. "
        "For text, set encoding=: UTF-16 with no byte order mark needs encoding=utf-16-le or encoding=utf-16-be"
    )
    try:
        start = decode(io.BytesIO(head), encoding).read(_CHECKED_CHARS)
    except UnicodeError as error:
        raise refusal from error
    allowed_controls = max(len(start) / 100, min(len(start) / 10, _STRAY_CONTROLS))
    if len(_CONTROL.findall(start)) > allowed_controls:
        raise refusal
    if _SWAPPED_LINE_FEED in start and "\n" not in start:
        raise refusal


def is_unicode(text: str) -> bool:
    """Say whether a text is free of the marks that `decode` leaves for bytes that do not decode."""
    return text.isascii() or not _SURROGATE.search(text)


def has_half_character(text: str) -> bool:
    """Say whether a text has a surrogate that `decode` never leaves, and that therefore came from an escape in JSON."""
    return bool(re.search("[\ud800-\udbff\udd00-\udfff]", text))


def undecodable_record(encoding: str) -> BadRecord:
    return BadRecord(f"this is not valid {_spelled(encoding)}. For another encoding, set encoding=")


def undecodable_file(encoding: str) -> BadFile:
    return BadFile(f"is not {_spelled(encoding)} text. If it is text at all, set encoding=")


def _spelled(encoding: str) -> str:
    return encoding.removesuffix("-sig")
