"""Wikipedia as it is distributed: WikiExtractor's <doc> form, and MediaWiki's XML dumps."""

import re
from collections.abc import Iterable, Iterator
from xml.etree import ElementTree

from bertscale.readers.source import BadRecord, Line

_TABLE_EDGE = re.compile(r"^[: ]*\{\||^ *\|\}(?!\})", re.MULTILINE)
_REFERENCE = re.compile(r"<ref\b[^<>]*/>|<ref\b[^<>]*>.{0,5000}?</ref>", re.DOTALL | re.IGNORECASE)
_NAMESPACE = re.compile(r"(?i:file|image|category) ?:|[^\W\d_]+:\S")


def starts_doc(previous: str, line: str) -> bool:
    return line.startswith(("<doc ", "<doc>"))


def doc_text(record: str) -> str:
    found = re.fullmatch(r"<doc\b.*?>[ \t]*\n(.*)</doc>", record.strip(), re.DOTALL)
    if not found:
        raise BadRecord("this is not a whole <doc> ... </doc>")
    return found[1]


def starts_page(previous: str, line: str) -> bool:
    return line.lstrip().startswith("<page>")


def break_before_pages(lines: Iterable[Line]) -> Iterator[Line]:
    """Wikimedia starts each page on a line of its own; other exporters need not."""
    for number, line in lines:
        for part in re.split(r"(?=<page>)", line) if "<page>" in line else [line]:
            yield number, part


def article_text(record: str) -> str | None:
    """The prose of a page's newest revision; None for a redirect, a talk page and the like."""
    try:
        page = ElementTree.fromstring(record.rstrip().removesuffix("</mediawiki>"))
    except ElementTree.ParseError as error:
        raise BadRecord(f"this is not a whole <page> ... </page> ({error.msg.partition(':')[0]})") from error
    markup = [text.text or "" for text in page.iterfind("revision/text")][-1:] or [""]
    is_redirect = page.find("redirect") is not None or markup[0][:9].upper() == "#REDIRECT"
    return None if is_redirect or page.findtext("ns", "0") != "0" else _prose(markup[0])


def _prose(markup: str) -> str:
    import mwparserfromhell

    # The parser gives up on a table or a reference with any fault in it, and would pass its markup on as text.
    markup = _REFERENCE.sub("", _without_tables(markup))
    try:
        code = mwparserfromhell.parse(re.sub(r"'{2,}|__[A-Z]+__", "", markup))
        code.nodes = [node for node in code.nodes if not _is_file_or_category(node)]
        return re.sub(r" {2,}", " ", code.strip_code())
    except (mwparserfromhell.parser.ParserError, RecursionError) as error:
        raise BadRecord("its wiki markup is nested too deeply to parse") from error


def _is_file_or_category(node: object) -> bool:
    """Judged by the form of the link, since each language has its own names for these."""
    if type(node).__name__ != "Wikilink":
        return False
    link = str(node)[2:-2]
    is_sister_project = link[:1].islower() and link.count("|") == 1  # [[wikt:word|word]]
    return bool(_NAMESPACE.match(link)) and not is_sister_project


def _without_tables(markup: str) -> str:
    kept, depth, start = [], 0, 0
    for edge in _TABLE_EDGE.finditer(markup):
        if edge[0].endswith("{|"):
            if depth == 0:
                kept.append(markup[start : edge.start()])
                start = edge.start()
            depth += 1
        elif depth:
            depth, start = depth - 1, edge.end()
    return "".join([*kept, markup[start:]])
