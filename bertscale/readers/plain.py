"""Plain text: where its documents start in each layout, and telling the layout from a sample."""

import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median

from bertscale.errors import UserError
from bertscale.readers.inputs import InputFile
from bertscale.readers.source import Line, StartsRecord
from bertscale.text.sentences import SENTENCE_END, split_sentences

_WIKITEXT_TITLE = re.compile(r"\s*= [^=].* =\s*$")
_CHAPTER = re.compile(r"\s*(?i:chapter|chapitre|kapitel|cap[ií]tulo|capitolo|глава) (\d+|[IVXLC]+|[A-Z]\w+)\b.{0,70}$")
_MIN_CHAPTER_CHARS = 500  # anything shorter is a title or a line of the contents, and joins what follows
_STREAM_LINES = 200

STARTS_DOCUMENT: dict[str, StartsRecord] = {
    "lines": lambda previous, line: True,
    "sentences": lambda previous, line: previous.isspace() and not line.isspace(),
    "wikitext": lambda previous, line: previous.isspace() and bool(_WIKITEXT_TITLE.match(line)),
    "file": lambda previous, line: False,
    # The text decides where it is cut, so a worker that starts in the middle of the file finds the same places.
    "stream": lambda previous, line: zlib.crc32((previous + line).encode(errors="replace")) % _STREAM_LINES == 0,
}


def chapters(lines: Iterable[Line], limit: int) -> Iterator[Line]:
    """A chapter starts at a heading, or after three blank lines."""
    first, held, size, blanks = 1, list[str](), 0, 0
    for number, line in lines:
        is_break = not line.isspace() and (blanks >= 3 or (blanks and _CHAPTER.match(line)))
        if (is_break and size >= _MIN_CHAPTER_CHARS) or size > limit:
            yield first, "".join(held)
            first, held, size = number, [], 0
        held.append(line)
        size += len(line)
        blanks = blanks + 1 if line.isspace() else 0
    yield first, "".join(held)


def plain_text(record: str, layout: str | None) -> str:
    if layout == "book":
        return "\n".join(" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", record))
    if layout == "wikitext":
        return re.sub(r" @([-,.])@ ", r"\1", re.sub(r"(?m)^ *(?:= )+(.*?)(?: =)+ *$", r"\1", record))
    return record


@dataclass(frozen=True)
class LayoutClues:
    """What the start of a plain text file looks like."""

    file: InputFile
    layout: str | None  # where the file shows it by itself
    is_whole: bool  # the sample was the whole file
    lines: int  # that are not blank
    blocks: int  # runs of such lines
    line_chars: float  # the median
    one_sentence: float  # the share of lines that hold just one


def shape_of(file: InputFile, sample: str, is_whole: bool) -> LayoutClues:
    every = sample.split("\n")
    blocks = [block.split("\n") for block in re.split(r"\n\s*\n", sample.strip())]
    lines = [line for block in blocks for line in block]
    tried = lines[:: len(lines) // 200 + 1]
    one_sentence = fmean(len(split_sentences(line.strip()[:2000], "en")) <= 1 and len(line) < 600 for line in tried)
    titles = sum(not before.strip() and bool(_WIKITEXT_TITLE.match(line)) for before, line in pairwise(every))
    is_wrapped = _is_wrapped([line for block in blocks for line in block[:-1]]) and one_sentence < 0.95
    has_chapters = sum(bool(_CHAPTER.match(block[0])) for block in blocks) > 1 and len(lines) < 1.5 * len(blocks)
    layout = (
        "wikitext" if titles > 2 or _WIKITEXT_TITLE.match(lines[0]) else "book" if is_wrapped or has_chapters else None
    )
    return LayoutClues(file, layout, is_whole, len(lines), len(blocks), median(map(len, lines)), one_sentence)


def _is_wrapped(inner_lines: list[str]) -> bool:
    """Whether lines that do not end a paragraph are of one width, and stop in mid-sentence."""
    if len(inner_lines) < 3:
        return False
    width = median(map(len, inner_lines))
    full = fmean(abs(len(line) - width) <= 0.15 * width for line in inner_lines)
    closed = fmean(bool(SENTENCE_END.search(line.rstrip()[-2:])) for line in inner_lines)
    return 20 <= width <= 130 and full > 0.6 and closed < 0.4


def common_layout(shapes: Sequence[LayoutClues]) -> str:
    """One layout for all the files that do not show their own, judged by the typical one of them."""

    def typical(field: str) -> float:
        return median(getattr(shape, field) for shape in shapes)

    lines, blocks, one_sentence = typical("lines"), typical("blocks"), typical("one_sentence")
    small = median(shape.file.size for shape in shapes) < 2_000_000
    several, many = small and len(shapes) > 1, small and len(shapes) >= 10
    name = shapes[0].file.location
    if one_sentence >= 0.8:  # a line is a sentence
        if blocks > 1 and lines < 1.2 * blocks:
            raise UserError(
                f"In {name} a blank line follows each sentence. If blank lines part documents, no sentence has a true "
                "next sentence. Set layout=file (a document a file) or layout=book (a document a chapter), or keep "
                "blank lines only between documents and set layout=sentences. If the sentences are unrelated, set "
                "layout=lines pair_task=none."
            )
        if blocks > 1 or many or typical("is_whole"):
            return "sentences"
    elif blocks > 1:  # a line is a paragraph, or a document
        if many:
            return "file"
        if lines < 1.2 * blocks and not several:
            return "lines"
        if lines >= 1.2 * blocks and (blocks >= 4 or one_sentence >= 0.2):
            return "sentences"
    elif several and one_sentence >= 0.2:  # headings and short paragraphs
        return "file"
    elif not several or lines >= 30 or typical("line_chars") > 1500:
        return "lines"
    elif many or lines == 1:
        return "file"
    raise UserError(
        f"It cannot be told where the documents of {name} start. Set layout=lines (a document a line), layout=file "
        "(a document a file), layout=sentences (blank lines part documents), layout=book (hard-wrapped chapters) or "
        "layout=stream (running text with no marks between documents)."
    )
