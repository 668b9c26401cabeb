"""Wikipedia as it is distributed: WikiExtractor's two forms, and MediaWiki's XML dumps."""

import html
import re
from collections.abc import Collection, Iterable, Iterator
from html.entities import html5
from xml.etree import ElementTree

from bertscale.readers.json_records import parse_json
from bertscale.readers.lines import BOM, Line, group_lines
from bertscale.readers.plain import paragraphs_of
from bertscale.readers.source import BadRecord
from bertscale.readers.wiki_markup import prose

_DOC_START = re.compile(rf'{BOM}?(<doc[ >]|\{{"id": ?"\d+", ?"(revid|url)":)')
_ENTITY = re.compile(r"&(#\d{1,7}|#x[0-9a-fA-F]{1,6}|\w+);")
_STYLE_SHEET = re.compile(r"<templatestyles [^<>]*>")


def starts_doc(previous: str, line: str) -> bool:
    return bool(_DOC_START.match(line))


def is_escaped_json(start: str) -> bool:
    """Say whether JSON Lines start as in WikiExtractor's later versions, which escape their text for HTML."""
    return bool(re.match(r'\s*\{"id": ?"\d+", ?"revid":', start))


def extracted_text(text: str) -> str:
    return _STYLE_SHEET.sub("", _unescape(text))


def doc_text(record: str) -> str | None:
    """Return the text of a <doc> or of a line of JSON, or None for a bare title, which is what a redirect leaves."""
    record = record.lstrip(BOM).strip()
    title, text = _json_doc(record) if record.startswith("{") else _tagged_doc(record)
    text = extracted_text(text)
    is_bare_title = title and text.strip() == _unescape(title).strip()
    return None if is_bare_title else text


def _tagged_doc(record: str) -> tuple[str, str]:
    opening = re.match(r"<doc\b.*?>[ \t]*\n", record, re.DOTALL)
    if not opening or not record.endswith("</doc>"):
        raise BadRecord("this is not a whole <doc> ... </doc>")
    title = re.search(r' title="(.*)"', opening[0])
    return title[1] if title else "", record[opening.end() :].removesuffix("</doc>").strip("\n")


def _json_doc(record: str) -> tuple[str, str]:
    doc = parse_json(record)
    if not isinstance(doc.get("text"), str):
        raise BadRecord("it has no field 'text'")
    return str(doc.get("title", "")), doc["text"]


def _unescape(text: str) -> str:
    """Only whole entities count, since older versions escape nothing: `html.unescape` would change "?a=1&copy=2"."""

    def character(entity: re.Match[str]) -> str:
        is_known = entity[1].startswith("#") or f"{entity[1]};" in html5
        return html.unescape(entity[0]) if is_known else entity[0]

    return _ENTITY.sub(character, text)


def site_namespaces(start: str) -> tuple[str, ...]:
    """Return the namespaces that the <siteinfo> at the start of a dump lists, in lower case."""
    names = re.findall(r"<namespace\b[^<>]*(?<!/)>([^<>]+)</namespace>", start.partition("<page>")[0])
    return tuple(html.unescape(name).strip().lower() for name in names)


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


def article_text(record: str, namespaces: Collection[str]) -> str | None:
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
    return paragraphs_of(prose(markup, namespaces))
