"""MediaWiki's markup to prose."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from bertscale.errors import UserError
from bertscale.readers.source import BadRecord

_TABLE_EDGE = re.compile(r"^[: ]*\{\||^ *\|\}(?!\})", re.MULTILINE)
_REFERENCE = re.compile(r"<ref\b[^<>]*/>|<ref\b[^<>]*>.{0,5000}?</ref>", re.DOTALL | re.IGNORECASE)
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

_ENGLISH_NAMESPACES = ("file", "image", "category")  # every wiki knows these
_MEDIA_FILE = re.compile(r"\.(jpe?g|png|gif|svg|tiff?|webp|og[agv]|webm|wav|mp3|mid|pdf|djvu)$", re.IGNORECASE)
_PREFIXED = re.compile(r"[^\W\d_]+:\S")
_LINE_OF_PREFIXED_LINKS = re.compile(r"^(?: *\[\[[^][|:\n]+:[^][\s][^][\n]*\]\])+ *$", re.MULTILINE)

_MEASURE = re.compile(r"\{\{\s*(?:convert|cvt)\s*\|([^{}]*)\}\}", re.IGNORECASE)
_AMOUNT = re.compile(r"[-+−]?[\d.,/+]+")
_WRAPPED_WORDS = re.compile(r"\{\{(?:lang\|[\w-]+|nowrap)\|([^{}|=]*)(?:\|[^{}]*)?\}\}", re.IGNORECASE)

_APPENDICES = ("see also", "references", "external links", "further reading")
_LISTED_LINK = re.compile(r"^\*+ *(\[\[link\]\] *$|//link.*)", re.MULTILINE)


def prose(markup: str, namespaces: Collection[str]) -> str:
    """Return a page's text. `namespaces` are those that its site lists, in lower case."""
    try:
        import mwparserfromhell
    except ImportError as error:
        raise UserError(
            "A MediaWiki dump needs mwparserfromhell. In bertscale's source folder, run: "
            "WITH_EXTENSION=optional pip install '.[wikipedia]'"
        ) from error

    _refuse_unclosed(markup)
    # The parser gives up on a table or a reference with any fault in it, and would pass its markup on as text.
    markup = _REFERENCE.sub("", _without_tables(markup))
    markup = _MEASURE.sub(_measure, _WRAPPED_WORDS.sub(r"\1", markup))
    markup = _LINE_OF_PREFIXED_LINKS.sub("", markup)  # a site does not list its namespaces' other names
    try:
        code = mwparserfromhell.parse(re.sub(r"'{2,}|__[A-Z]+__", "", markup))
        for link in code.filter_wikilinks():
            if _is_file_or_category(link, namespaces):
                link.title = ""
                link.text = None
        code.nodes = _without_empty_sections(code.nodes)
        return re.sub(r" {2,}", " ", code.strip_code())
    except (mwparserfromhell.parser.ParserError, RecursionError) as error:
        raise BadRecord("its wiki markup is nested too deeply to parse") from error


def _measure(template: re.Match[str]) -> str:
    """Spell {{convert|30|to|40|km|mi}} as "30 to 40 km": up to the unit that follows the last amount."""
    arguments = [argument.strip() for argument in template[1].split("|") if "=" not in argument]
    kept = arguments[:2]
    for amount, unit in zip(arguments[2::2], arguments[3::2], strict=False):
        if not _AMOUNT.fullmatch(amount):
            break
        kept += [amount, unit]
    return " ".join(kept).replace("(-)", "")


def _is_file_or_category(link: Any, namespaces: Collection[str]) -> bool:
    """Say whether a link adds no words to the page. Only if the site lists no namespaces does its form decide."""
    title = str(link.title).strip()
    prefix, colon, _ = title.partition(":")
    if not (prefix and colon):
        return False
    name = prefix.replace("_", " ").strip().lower()
    if name in _ENGLISH_NAMESPACES or name in namespaces or _MEDIA_FILE.search(title):
        return True
    if not _PREFIXED.match(title):
        return False
    if prefix[0].islower():  # [[de:Wort]] names a translation, and [[wikt:word|word]] is part of a sentence
        return str(link).count("|") != 1
    return not namespaces


def _without_empty_sections(nodes: Sequence[Any]) -> list[Any]:
    """Leave out English's appendices, and each section that has no prose in it or in its subsections."""
    from mwparserfromhell.nodes import Heading

    sections: list[list[Any]] = [[]]
    for node in nodes:
        if isinstance(node, Heading):
            sections.append([])
        sections[-1].append(node)

    kept = []
    next_level = 0  # of the next heading that is kept
    for heading, *body in reversed(sections[1:]):
        is_appendix = str(heading.title).strip().lower() in _APPENDICES
        if not is_appendix and (next_level > heading.level or _has_prose(body)):
            kept.append([heading, *body])
            next_level = heading.level
        else:
            next_level = min(next_level, heading.level)
    return [node for section in [sections[0], *reversed(kept)] for node in section]


def _has_prose(nodes: Sequence[Any]) -> bool:
    """Say whether these nodes give any text besides a list of links."""
    from mwparserfromhell.nodes import ExternalLink, Wikilink

    outline = []
    for node in nodes:
        text = str(node.__strip__(normalize=True) or "")
        if getattr(node, "wiki_markup", None) in ("*", "#"):
            text = "*"
        elif text and isinstance(node, Wikilink):
            text = "[[link]]"
        elif isinstance(node, ExternalLink):
            text = "//link"
        outline.append(text)
    return bool(_LISTED_LINK.sub("", "".join(outline)).strip("* \t\n"))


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
