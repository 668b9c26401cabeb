"""Named entity recognition: a tag for each word, read from its first token, and scored by whole entities."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import tokenizers

from bertscale.errors import UserError
from bertscale.finetune.examples import Example, framed, softmax, tokenize, windows
from bertscale.finetune.kind import Encoded, Item, Prediction
from bertscale.finetune.review import Outcomes, class_scores, confusion, marked_excerpt, mistake, worst
from bertscale.finetune.settings import TaskSettings
from bertscale.finetune.tags import Entity, entities_of, tags_of
from bertscale.model.config import HeadKind
from bertscale.model.heads import Head
from bertscale.monitor.review import Excerpt, Mistake, Review
from bertscale.readers.conll import TAG, Word, is_conll, read_conll
from bertscale.readers.formats import Sample
from bertscale.readers.records import Origin, Record, checked, fault, read_records
from bertscale.text.frames import Frame
from bertscale.text.ragged import offsets_of
from bertscale.text.tokenizer import Tokenizer

HEAD: HeadKind = "token"


@dataclass(frozen=True)
class Sentence(Item):
    words: list[str] | None  # None for running text, which the tokenizer splits into words
    entities: list[Entity]


@dataclass(frozen=True)
class _Tokens:
    ids: list[int]
    word_starts: np.ndarray  # [words]: where each word starts among the ids
    word_spans: list[tuple[int, int]]  # the characters of each word, in running text


def read(sample: Sample, task: TaskSettings, labelled: bool) -> Iterator[Sentence]:
    has_lines = sample.source.format in ("auto", "text", "csv", "tsv")
    if has_lines and (labelled or is_conll(sample.source)):
        return _read_conll(sample, task, labelled)
    return _read_records(sample, task, labelled)


def _read_conll(sample: Sample, task: TaskSettings, labelled: bool) -> Iterator[Sentence]:
    word_column = task.text_field
    if not word_column and task.trained_text_field and task.trained_text_field.isdecimal():
        word_column = task.trained_text_field
    for row, words in enumerate(read_conll(sample.source, word_column, task.label_field, labelled)):
        yield _sentence(words[0].place, None, words, labelled, Origin(sample.source.file.location, row, {}))


def _read_records(sample: Sample, task: TaskSettings, labelled: bool) -> Iterator[Sentence]:
    columns = {"text": task.text_column(("tokens", "words", "text", "sentence"))}
    if labelled:
        columns["label"] = task.label_column(("ner_tags", "tags", "labels", "ner", "label"))
    for record in read_records(sample, columns):
        if labelled or isinstance(record.cells["text"], list):
            yield _sentence(record.place, record.id, _words(record, labelled), labelled, record.origin)
        else:
            yield Sentence(record.place, record.id, record.text("text"), words=None, entities=[], origin=record.origin)


def _words(record: Record, labelled: bool) -> list[Word]:
    place = record.place
    words = record.cells["text"]
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise fault(place, "its words should be a list of strings")
    tags = record.cells["label"] if labelled else [""] * len(words)
    if not isinstance(tags, list) or not all(isinstance(tag, str) for tag in tags):
        raise fault(place, 'its tags should be a list of names such as "B-PER", not of numbers')
    if len(tags) != len(words):
        raise fault(place, f"it has {len(words)} words and {len(tags)} tags")
    return [Word(place, checked(word, place), checked(tag, place)) for word, tag in zip(words, tags, strict=True)]


def _sentence(place: str, identifier: str | int | None, words: list[Word], labelled: bool, origin: Origin) -> Sentence:
    entities = []
    if labelled:
        for word in words:
            if not TAG.fullmatch(word.tag):
                expected = "It should be O, or B-, I-, E- or S- and a type"
                raise fault(word.place, f"the tag of {word.text!r} is {word.tag!r}. {expected}")
        entities = entities_of([word.tag for word in words])
    texts = [word.text for word in words]
    return Sentence(place, identifier, " ".join(texts), texts, entities, origin=origin)


def typed_item(text: str, pair: str | None, task: TaskSettings, init: str) -> Sentence:
    if pair:
        raise UserError(f"init={init} takes one text, so leave pair= out.")
    return Sentence("text=", None, text, words=None, entities=[])


def labels(items: Sequence[Sentence], task: TaskSettings) -> tuple[str, ...]:
    types = sorted({entity.label for item in items for entity in item.entities})
    return "O", *(f"{prefix}-{label}" for label in types for prefix in "BI")


def encode(items: Sequence[Sentence], task: TaskSettings, head: Head, tokenizer: Tokenizer) -> Encoded:
    label_ids = {name: number for number, name in enumerate(head.labels)}
    tokenized = [_tokenize(item, tokenizer) for item in items]
    examples: list[Example] = []
    for item, tokens in zip(items, tokenized, strict=True):
        targets = _targets(item, len(tokens.word_starts), label_ids)
        examples += _windowed_examples(tokens, targets, task, tokenizer.frame)

    def decode(logits: np.ndarray) -> list[Prediction]:
        ends = np.cumsum([len(tokens.word_starts) for tokens in tokenized])
        by_item = zip(items, tokenized, np.split(softmax(logits), ends[:-1]), strict=True)
        return [_prediction(item, tokens, probabilities, head) for item, tokens, probabilities in by_item]

    return Encoded(examples, decode, Counter(empty=sum(not tokens.ids for tokens in tokenized)))


def _tokenize(item: Sentence, tokenizer: Tokenizer) -> _Tokens:
    if item.words is None:
        return _tokenize_running_text(item.text, tokenizer)
    # Byte-level BPE spells a word with the space before it. A word of invisible characters still needs a token.
    spaced = item.words[:1] + [f" {word}" for word in item.words[1:]]
    ids_by_word = [encoding.ids or [tokenizer.unk_id] for encoding in tokenize(tokenizer, spaced)]
    offsets = offsets_of(np.array([len(ids) for ids in ids_by_word]))
    return _Tokens([token for ids in ids_by_word for token in ids], offsets[:-1], word_spans=[])


def _tokenize_running_text(text: str, tokenizer: Tokenizer) -> _Tokens:
    [encoding] = tokenize(tokenizer, [text], offsets=True)
    offsets = encoding.offsets
    word_starts = []
    word_spans = []
    for first, stop in pairwise([*_first_tokens(encoding, tokenizer), len(offsets)]):
        end = offsets[stop - 1][1]
        word = text[offsets[first][0] : end].lstrip()
        if word:  # BPE also makes words of white space
            word_starts.append(first)
            word_spans.append((end - len(word), end))
    return _Tokens(encoding.ids, np.array(word_starts, np.int64), word_spans)


def _first_tokens(encoding: tokenizers.Encoding, tokenizer: Tokenizer) -> np.ndarray:
    """Find the token with which each word starts."""
    _, first_tokens = np.unique(np.array(encoding.word_ids), return_index=True)
    if not isinstance(tokenizer.backend.model, tokenizers.models.Unigram):
        return first_tokens
    # SentencePiece parts words only at spaces, which would leave the comma in "Paris," and Chinese in one piece.
    ids = np.array(encoding.ids, np.int64)
    starts = tokenizer.word_starts(ids)
    starts[1:] &= ids[:-1] != tokenizer.backend.token_to_id("▁")  # a lone space is the first token of the next word
    return np.union1d(first_tokens, np.flatnonzero(starts))


def _targets(item: Sentence, num_words: int, label_ids: Mapping[str, int]) -> list[int]:
    tags = tags_of(item.entities, num_words, label_ids)
    for tag in tags:
        if tag != "O" and tag not in label_ids:
            known = ", ".join(list(label_ids)[:30])
            raise fault(item.place, f"this sentence's tag {tag} is unknown. The model's tags are {known}")
    return [label_ids.get(tag, 0) for tag in tags]


def _windowed_examples(tokens: _Tokens, targets: list[int], task: TaskSettings, frame: Frame) -> Iterator[Example]:
    """A long sentence is seen through overlapping windows, and each word is tagged in just one: away from its edges."""
    spans = windows(len(tokens.ids), task.max_length - frame.num_special(is_pair=False), task.stride)
    overlap_middles = [(stop + next_start) // 2 for (_, stop), (next_start, _) in pairwise(spans)]
    word_bounds = tokens.word_starts.searchsorted([0, *overlap_middles, len(tokens.ids)])
    for (start, stop), (first_word, stop_word) in zip(spans, pairwise(word_bounds), strict=True):
        if first_word < stop_word:
            positions = tokens.word_starts[first_word:stop_word] - start + 1  # after [CLS]
            yield framed(frame, tokens.ids[start:stop], None, positions, targets[first_word:stop_word])


def _prediction(item: Sentence, tokens: _Tokens, probabilities: np.ndarray, head: Head) -> Prediction:
    tags = [head.labels[best] for best in probabilities.argmax(-1)]
    entities = []
    for label, start, end in entities_of(tags):
        confidence = float(probabilities[start:end].max(-1).mean())
        if item.words is None:
            start = tokens.word_spans[start][0]
            end = tokens.word_spans[end - 1][1]
            text = item.text[start:end]
        else:
            text = " ".join(item.words[start:end])
        entities.append({"label": label, "text": text, "start": start, "end": end, "score": confidence})
    if item.words is None:
        return {"text": item.text, "entities": entities}
    return {"tokens": item.words, "tags": tags, "entities": entities}


def score(items: Sequence[Sentence], predictions: Sequence[Prediction], task: TaskSettings) -> dict[str, float]:
    gold = {(number, entity) for number, item in enumerate(items) for entity in item.entities}
    predicted = {(number, entity) for number, row in enumerate(predictions) for entity in entities_of(row["tags"])}
    correct = len(gold & predicted)
    return {
        "f1": 100 * 2 * correct / max(len(gold) + len(predicted), 1),
        "precision": 100 * correct / max(len(predicted), 1),
        "recall": 100 * correct / max(len(gold), 1),
    }


def review(items: Sequence[Sentence], predictions: Sequence[Prediction], task: TaskSettings, head: Head) -> Review:
    outcomes = Outcomes()
    mistakes: list[Mistake] = []
    for item, prediction in zip(items, predictions, strict=True):
        scores = {Entity(row["label"], row["start"], row["end"]): row["score"] for row in prediction["entities"]}
        gold = {(start, end): label for label, start, end in item.entities}
        found = {(start, end): label for label, start, end in scores}
        outcomes.update((gold.get(span), found.get(span)) for span in gold | found)
        mistakes += _mistakes(item, scores)
    types = (entity.label for tag in head.labels for entity in entities_of([tag]))
    return Review("entities", worst(mistakes), class_scores(types, outcomes), confusion(outcomes))


def _mistakes(item: Sentence, scores: Mapping[Entity, float]) -> Iterator[Mistake]:
    """Yield one for each entity that was wrongly found, and for each gold one of which no part was found."""

    def overlap(one: Entity, other: Entity) -> bool:
        return one.start < other.end and other.start < one.end

    def described(entity: Entity) -> str:
        return f"{entity.label}: {_excerpt(item, entity)[1]}"

    for found, confidence in scores.items():
        if found not in item.entities:
            gold = [described(entity) for entity in item.entities if overlap(entity, found)]
            yield mistake(item, [_excerpt(item, found)], gold, [described(found)], confidence)
    for entity in item.entities:
        if not any(overlap(entity, found) for found in scores):
            yield mistake(item, [_excerpt(item, entity)], [described(entity)], [], None)


def _excerpt(item: Sentence, entity: Entity) -> Excerpt:
    if item.words is None:
        return marked_excerpt(item.text, entity.start, entity.end)
    start = sum(len(word) + 1 for word in item.words[: entity.start])
    return marked_excerpt(item.text, start, len(" ".join(item.words[: entity.end])))
