"""Wikipedia as it is distributed: WikiExtractor's <doc> form, and MediaWiki's XML dumps."""

import re
from collections.abc import Iterable, Iterator
from xml.etree import ElementTree

from bertscale.readers.lines import Line, group_lines
from bertscale.readers.source import BadRecord

_TABLE_EDGE = re.compile(r"^[: ]*\{\||^ *\|\}(?!\})", re.MULTILINE)
_REFERENCE = re.compile(r"<ref\b[^<>]*/>|<ref\b[^<>]*>.{0,5000}?</ref>", re.DOTALL | re.IGNORECASE)
_NAMESPACE = re.compile(r"(?i:file|image|category) ?:|[^\W\d_]+:\S")
# The parser reads to the page's end for each piece of markup that never closes, which takes quadratic time.
_MAX_UNCLOSED = 1000
_MAX_UNFINISHED_TAGS = 30  # each of these, with no ">", costs the parser thirty times as much
_OPENINGS_AND_CLOSINGS = [
    re.compile(r"(?P<opening>\{\{)|\}\}"),
    re.compile(r"(?P<opening>\[)|\]"),
    re.compile(r"(?P<opening><!--)|-->"),
    re.compile(r"(?P<opening><(?!(?:w?br|hr|li|d[dt]|t[dhr])\b)[a-z])|</|/>", re.IGNORECASE),
]
_TAG_START = re.compile(r"<[a-z]", re.IGNORECASE)


def starts_doc(previous: str, line: str) -> bool:
    return line.startswith(("<doc ", "<doc>"))


def doc_text(record: str) -> str:
    record = record.strip()
    opening = re.match(r"<doc\b.*?>[ \t]*\n", record, re.DOTALL)
    if not opening or not record.endswith("</doc>"):
        raise BadRecord("this is not a whole <doc> ... </doc>")
    return record[opening.end() :].removesuffix("</doc>")


def starts_page(previous: str, line: str) -> bool:
    return line.lstrip().startswith("<page>")


def pages(lines: Iterable[Line], limit: int) -> Iterator[Line]:
    """Yield each <page> of a dump. What comes before them describes the site."""
    for number, record in group_lines(_break_before_pages(lines), starts_page, limit):
        if starts_page("", record):
            yield number, record


def _break_before_pages(lines: Iterable[Line]) -> Iterator[Line]:
    """Wikimedia starts each page on a line of its own; other exporters need not."""
    for number, line in lines:
        parts = re.split(r"(?=<page>)", line) if "<page>" in line else [line]
        for part in parts:
            yield number, part


def article_text(record: str) -> str | None:
    """Return the prose of a page's newest revision, or None for a redirect, a talk page and the like."""
    try:
        page = ElementTree.fromstring(record.rstrip().removesuffix("</mediawiki>"))
    except ElementTree.ParseError as error:
        raise BadRecord(f"this is not a whole <page> ... </page> ({error.msg.partition(':')[0]})") from error
    revisions = [text.text or "" for text in page.iterfind("revision/text")]
    markup = revisions[-1] if revisions else ""
    is_redirect = page.find("redirect") is not None or markup[:9].upper() == "#REDIRECT"
    if is_redirect or page.findtext("ns", "0") != "0":
        return None
    return _prose(markup)


def _prose(markup: str) -> str:
    import mwparserfromhell

    _refuse_unclosed(markup)
    # The parser gives up on a table or a reference with any fault in it, and would pass its markup on as text.
    markup = _REFERENCE.sub("", _without_tables(markup))
    try:
        code = mwparserfromhell.parse(re.sub(r"'{2,}|__[A-Z]+__", "", markup))
        code.nodes = [node for node in code.nodes if not _is_file_or_category(node)]
        return re.sub(r" {2,}", " ", code.strip_code())
    except (mwparserfromhell.parser.ParserError, RecursionError) as error:
        raise BadRecord("its wiki markup is nested too deeply to parse") from error


def _refuse_unclosed(markup: str) -> None:
    if any(_most_open_at_once(markup, edges) > _MAX_UNCLOSED for edges in _OPENINGS_AND_CLOSINGS):
        raise BadRecord(f"its wiki markup has over {_MAX_UNCLOSED:,} templates, links or tags that never close")
    if any(len(_TAG_START.findall(stretch)) > _MAX_UNFINISHED_TAGS for stretch in markup.split(">")):
        raise BadRecord(f"its wiki markup has over {_MAX_UNFINISHED_TAGS} tags in a row that never close with a >")


def _most_open_at_once(markup: str, edges: re.Pattern[str]) -> int:
    depth = 0
    deepest = 0
    for edge in edges.finditer(markup):
        depth = depth + 1 if edge["opening"] else max(0, depth - 1)
        deepest = max(deepest, depth)
    return deepest


def _is_file_or_category(node: object) -> bool:
    """The form of the link decides, since each language has its own names for these."""
    if type(node).__name__ != "Wikilink":
        return False
    link = str(node)[2:-2]
    is_sister_project = link[:1].islower() and link.count("|") == 1  # [[wikt:word|word]]
    return bool(_NAMESPACE.match(link)) and not is_sister_project


def _without_tables(markup: str) -> str:
    kept = []
    depth = 0
    start = 0  # of the text that is neither kept nor dropped yet
    for edge in _TABLE_EDGE.finditer(markup):
        if edge[0].endswith("{|"):
            if depth == 0:
                kept.append(markup[start : edge.start()])
                start = edge.start()
            depth += 1
        elif depth:
            depth -= 1
            start = edge.end()
    return "".join([*kept, markup[start:]])
