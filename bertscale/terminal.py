"""Showing other people's text, such as a file's name or a label, without letting it command the terminal."""

import json
import re

# All control characters but the tab and the newline, and the surrogates that stand for bytes that were not text.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_NOT_ASCII = re.compile("[^\x00-\x7f]")


def printable(text: str, encoding: str = "utf-8") -> str:
    """Spell out control characters, and those that `encoding` lacks. The escapes are JSON's, so JSON stays valid."""

    def escape(match: re.Match[str]) -> str:
        return json.dumps(match[0]).strip('"')

    def escape_if_lacking(match: re.Match[str]) -> str:
        return match[0] if match[0].encode(encoding, errors="ignore") else escape(match)

    return _NOT_ASCII.sub(escape_if_lacking, _UNSAFE.sub(escape, text))
