"""Named entities: a tag for each word, read from its first piece, and scored by whole entities."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from bertscale.finetune.conll import Word, is_conll, read_conll
from bertscale.finetune.examples import Example, framer, softmax, tokenize, windows
from bertscale.finetune.tags import Entity, entities_of, is_tag, tags_of
from bertscale.finetune.task import Encoded, Item, Prediction, TaskSettings
from bertscale.model.heads import Head
from bertscale.readers.records import Record, checked, fault, read_records
from bertscale.readers.source import Source
from bertscale.text.ragged import offsets_of
from bertscale.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Sentence(Item):
    words: list[str] | None  # None for running text, which the tokenizer parts into words
    entities: list[Entity]


def read(source: Source, task: TaskSettings, labelled: bool) -> Iterator[Sentence]:
    if source.format in ("text", "csv") and (labelled or is_conll(source)):
        yield from (_sentence(words[0][0], None, words, labelled) for words in read_conll(source, task, labelled))
        return
    columns = {"text": task.column("text", ("tokens", "words", "text", "sentence"))}
    if labelled:
        columns["label"] = task.column("label", ("ner_tags", "tags", "labels", "ner", "label"))
    for record in read_records(source, columns):
        if labelled or isinstance(record.cells["text"], list):
            yield _sentence(record.place, record.id, _words(record, labelled), labelled)
        else:
            yield Sentence(record.place, record.id, record.text("text"), None, [])


def _words(record: Record, labelled: bool) -> list[Word]:
    words = record.cells["text"]
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise fault(record.place, "its words should be a list of strings")
    tags = record.cells["label"] if labelled else [""] * len(words)
    if not isinstance(tags, list) or not all(isinstance(tag, str) for tag in tags):
        raise fault(record.place, 'its tags should be a list of names such as "B-PER", not of numbers')
    if len(tags) != len(words):
        raise fault(record.place, f"it has {len(words)} words and {len(tags)} tags")
    return [(record.place, checked(word, record.place), tag) for word, tag in zip(words, tags, strict=True)]


def _sentence(place: str, identifier: str | int | None, tagged: list[Word], labelled: bool) -> Sentence:
    for at, word, tag in tagged if labelled else ():
        if not is_tag(tag):
            raise fault(at, f"the tag of {word!r} is {tag!r}. It should be O, or B-, I-, E- or S- and a type")
    words = [word for _, word, _ in tagged]
    entities = entities_of([tag for *_, tag in tagged]) if labelled else []
    return Sentence(place, identifier, " ".join(words), words, entities)


def labels(items: Sequence[Sentence], task: TaskSettings) -> tuple[str, ...]:
    types = sorted({entity.label for item in items for entity in item.entities})
    return "O", *(f"{prefix}-{label}" for label in types for prefix in "BI")


@dataclass(frozen=True)
class _Pieces:
    ids: list[int]
    firsts: np.ndarray  # [words]: where each word starts among the ids
    characters: list[tuple[int, int]]  # of each word, in running text


def _cut_words(words: list[str], tokenizer: Tokenizer) -> _Pieces:
    """Byte-level BPE spells a word with the space before it. A word of invisible characters still needs a piece."""
    spaced = words[:1] + [f" {word}" for word in words[1:]]
    rows = [encoding.ids or [tokenizer.unk_id] for encoding in tokenize(tokenizer, spaced)]
    return _Pieces([i for row in rows for i in row], offsets_of(np.array([len(row) for row in rows]))[:-1], [])


def _cut_text(text: str, tokenizer: Tokenizer) -> _Pieces:
    [encoding] = tokenize(tokenizer, [text], offsets=True)
    firsts, offsets = np.unique(np.array(encoding.word_ids), return_index=True)[1], encoding.offsets
    spans = [(offsets[first][0], offsets[stop - 1][1]) for first, stop in pairwise([*firsts, len(offsets)])]
    spans = [(end - len(text[start:end].lstrip()), end) for start, end in spans]
    words = [number for number, (start, end) in enumerate(spans) if start < end]  # BPE makes words of white space
    return _Pieces(encoding.ids, firsts[words], [spans[number] for number in words])


def encode(items: Sequence[Sentence], task: TaskSettings, head: Head, tokenizer: Tokenizer) -> Encoded:
    """A long sentence is seen through overlapping windows, and each word is read in just one: away from its edges."""
    frame, index = framer(tokenizer), {name: number for number, name in enumerate(head.labels)}
    examples = []
    cut = [_cut_text(i.text, tokenizer) if i.words is None else _cut_words(i.words, tokenizer) for i in items]
    for item, pieces in zip(items, cut, strict=True):
        tags = tags_of(item.entities, len(pieces.firsts), index)
        if unknown := [tag for tag in tags if tag != "O" and tag not in index]:
            known = ", ".join(head.labels[:30])
            raise fault(item.place, f"this sentence's tag {unknown[0]} is unknown. The model's tags are {known}")
        targets = [index.get(tag, 0) for tag in tags]
        spans = windows(len(pieces.ids), task.max_length - 2, task.stride)
        handovers = [0, *((stop + start) // 2 for (_, stop), (start, _) in pairwise(spans)), len(pieces.ids)]
        for (start, stop), (a, b) in zip(spans, pairwise(pieces.firsts.searchsorted(handovers)), strict=True):
            if a < b:
                ids = frame(pieces.ids[start:stop], None)
                examples.append(Example(*ids, read=pieces.firsts[a:b] - start + 1, labels=targets[a:b]))

    def decode(logits: np.ndarray) -> list[Prediction]:
        rows = np.split(softmax(logits), np.cumsum([len(pieces.firsts) for pieces in cut])[:-1])
        return [_prediction(*parts, head) for parts in zip(items, cut, rows, strict=True)]

    return Encoded(examples, decode, Counter(empty=sum(not pieces.ids for pieces in cut)))


def _prediction(item: Sentence, pieces: _Pieces, probabilities: np.ndarray, head: Head) -> Prediction:
    tags, entities = [head.labels[best] for best in probabilities.argmax(-1)], []
    for label, start, end in entities_of(tags):
        confidence = float(probabilities[start:end].max(-1).mean())
        if item.words is None:
            start, end = pieces.characters[start][0], pieces.characters[end - 1][1]
        text = item.text[start:end] if item.words is None else " ".join(item.words[start:end])
        entities.append({"label": label, "text": text, "start": start, "end": end, "score": confidence})
    shown: Prediction = {"text": item.text} if item.words is None else {"tokens": item.words, "tags": tags}
    return shown | {"entities": entities}


def score(items: Sequence[Sentence], predictions: Sequence[Prediction], task: TaskSettings) -> dict[str, float]:
    gold = {(number, entity) for number, item in enumerate(items) for entity in item.entities}
    found = {(number, entity) for number, row in enumerate(predictions) for entity in entities_of(row["tags"])}
    right = 100 * len(gold & found)
    return {
        "f1": 2 * right / max(len(gold) + len(found), 1),
        "precision": right / max(len(found), 1),
        "recall": right / max(len(gold), 1),
    }
