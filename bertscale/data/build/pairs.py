"""BERT's sentence pairs, as offsets into a bucket of documents.

Each pass walks through each document, and every token of it lands in an A or in the B that adjoins it. All documents
and passes take their steps together, so the loop runs once for each example of the longest document, not once for
each example.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from bertscale.data.build.documents import longest_sentence
from bertscale.data.examples import Examples
from bertscale.data.randomness import below, draw, uniform
from bertscale.text.ragged import offsets_of, ranges
from bertscale.text.tokenizer import Tokenizer

PAIR = np.dtype(
    [(name, np.int64) for name in ("a_start", "a_length", "b_start", "b_length", "label", "pass")]
    + [("seed", np.uint64)]
)
Step = tuple[np.ndarray, ...]  # the first five fields of each walker's `PAIR`, and the sentence that it goes on from


@dataclass(frozen=True)
class Bucket:
    """The documents of one split that may lend each other a random B, in the order of their keys."""

    ids: np.ndarray  # every token, and then [CLS] and [SEP], so that one gather builds whole examples
    bounds: np.ndarray  # (sentences + 1,) where each sentence starts in ids
    first_sentences: np.ndarray  # (documents + 1,)
    keys: np.ndarray  # (documents,) equal for copies of a document

    @staticmethod
    def from_table(table: pa.Table, tokenizer: Tokenizer) -> "Bucket":
        documents = table["sentences"].combine_chunks()
        sentences = documents.flatten()
        ids = sentences.flatten().to_numpy()
        return Bucket(
            ids=np.concatenate([ids, np.array([tokenizer.cls_id, tokenizer.sep_id], ids.dtype)]),
            bounds=offsets_of(sentences.value_lengths().to_numpy()),
            first_sentences=offsets_of(documents.value_lengths().to_numpy()),
            keys=table["key"].to_numpy(),
        )

    @cached_property
    def document_ends(self) -> np.ndarray:
        """For each sentence, the first one after its document."""
        return np.repeat(self.first_sentences[1:], np.diff(self.first_sentences))

    @cached_property
    def copies(self) -> tuple[np.ndarray, np.ndarray]:
        """For each document, the first sentence of its copies, and the first one after them."""
        first, past = np.searchsorted(self.keys, self.keys), np.searchsorted(self.keys, self.keys, "right")
        return self.first_sentences[first], self.first_sentences[past]

    def fewest_holding(self, start: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """The sentence after the fewest from `start` that hold `tokens`, or the end of the document."""
        return np.minimum(np.searchsorted(self.bounds, self.bounds[start] + tokens), self.document_ends[start])

    def most_within(self, start: np.ndarray, tokens: np.ndarray | int) -> np.ndarray:
        """The sentence after the most from `start` that fit in `tokens`, or the end of the document."""
        past = np.searchsorted(self.bounds, self.bounds[start] + tokens, "right")
        return np.minimum(past - 1, self.document_ends[start])


def make_pairs(
    bucket: Bucket, passes: Sequence[int], max_length: int, short_rate: float, seed: int, task: str = "nsp"
) -> np.ndarray:
    """The `PAIR`s of these passes, shuffled.

    For "nsp" the bucket must hold two different documents, and for "sop" each document two sentences.
    """
    step = {"nsp": _next_or_random, "sop": _in_order_or_swapped, "none": _alone}[task]
    firsts, keys = bucket.first_sentences, bucket.keys
    room = max_length - (2 if task == "none" else 3)
    copy_number = np.arange(len(keys)) - np.searchsorted(keys, keys)
    document_seeds = draw(keys ^ draw(np.array([seed], np.uint64), 0), copy_number)

    # A walker is one document in one pass.
    document, pass_number = np.repeat(np.arange(len(keys)), len(passes)), np.tile(passes, len(keys))
    cursor, seeds = firsts[document], draw(document_seeds[document], pass_number)
    steps = []
    while len(cursor):
        short, length, *bits, example_seed, seeds = draw(seeds, np.arange(7)[:, None])
        target = np.where(uniform(short) < short_rate, 2 + below(length, room - 1), room)
        *columns, cursor = step(bucket, document, cursor, target, room, bits)
        steps.append(np.stack([*columns, pass_number, example_seed.view(np.int64)], axis=1))
        going = cursor < firsts[document + 1]
        cursor, document, pass_number, seeds = cursor[going], document[going], pass_number[going], seeds[going]
    pairs = np.concatenate(steps).view(PAIR).ravel()
    return pairs.take(np.argsort(pairs["seed"], kind="stable"))


def _next_or_random(
    bucket: Bucket, document: np.ndarray, cursor: np.ndarray, target: np.ndarray, room: int, bits: list[np.ndarray]
) -> Step:
    """A is whole sentences, and B runs on until the example is full. A sentence that this cuts short is read again."""
    bounds, (split, coin, other) = bucket.bounds, bits
    end = bucket.document_ends[cursor]
    longest_a = bucket.most_within(cursor, longest_sentence(room + 3, "nsp"))
    choices = np.minimum(bucket.fewest_holding(cursor, target) - 1, longest_a) - cursor
    a_end = cursor + 1 + below(split, np.maximum(choices, 1))
    a_length = bounds[a_end] - bounds[cursor]
    wanted, b_room = np.maximum(target - a_length, 1), room - a_length

    true_end = bucket.fewest_holding(np.minimum(a_end, end - 1), wanted)
    after_true = true_end - (bounds[true_end] - bounds[a_end] > b_room)
    # A last sentence that is left alone can only get a random B. The odds make up for that, so half are true.
    true_weight, random_weight = 1 + (a_end == end - 1), 1 - (after_true == end - 1)
    is_random = (a_end == end) | (below(coin, true_weight + random_weight) >= true_weight)

    # Any sentence of another document is as likely as any other, or short documents would be seen far too often.
    own_start, own_end = (edge[document] for edge in bucket.copies)
    foreign = below(other, len(bounds) - 1 - (own_end - own_start))
    foreign += np.where(foreign >= own_start, own_end - own_start, 0)
    b_start = np.where(is_random, foreign, a_end)
    b_length = np.minimum(bounds[bucket.fewest_holding(b_start, wanted)] - bounds[b_start], b_room)
    return bounds[cursor], a_length, bounds[b_start], b_length, is_random, np.where(is_random, a_end, after_true)


def _in_order_or_swapped(
    bucket: Bucket, document: np.ndarray, cursor: np.ndarray, target: np.ndarray, room: int, bits: list[np.ndarray]
) -> Step:
    """ALBERT's pairs. Both segments are whole sentences, since one that is cut short would give its place away."""
    bounds, (split, coin, _) = bucket.bounds, bits
    start = np.minimum(cursor, bucket.document_ends[cursor] - 2)  # a last sentence is paired with the one before
    end = np.maximum(bucket.most_within(start, target), start + 2)
    middle = start + 1 + below(split, end - start - 1)
    is_swapped = below(coin, 2)
    earlier, later = ((bounds[low], bounds[high] - bounds[low]) for low, high in [(start, middle), (middle, end)])
    return *np.where(is_swapped, [*later, *earlier], [*earlier, *later]), is_swapped, end


def _alone(
    bucket: Bucket, document: np.ndarray, cursor: np.ndarray, target: np.ndarray, room: int, bits: list[np.ndarray]
) -> Step:
    """As many whole sentences as fit, and no B."""
    end, nothing = np.maximum(bucket.most_within(cursor, target), cursor + 1), np.zeros_like(cursor)
    return bucket.bounds[cursor], bucket.bounds[end] - bucket.bounds[cursor], nothing, nothing, nothing, end


def assemble(bucket: Bucket, pairs: np.ndarray) -> Examples:
    """[CLS] A [SEP] B [SEP] for each pair, or [CLS] A [SEP] where it has no B; not yet masked."""
    one, cls = np.ones(len(pairs), np.int64), np.full(len(pairs), bucket.bounds[-1])
    starts = np.stack([cls, pairs["a_start"], cls + 1, pairs["b_start"], cls + 1], axis=1)
    lengths = np.stack([one, pairs["a_length"], one, pairs["b_length"], pairs["b_length"] > 0], axis=1)
    ids = bucket.ids.take(ranges(starts.ravel(), lengths.ravel()))
    return Examples(
        input_ids=ids,
        offsets=offsets_of(lengths.sum(axis=1)),
        first_length=pairs["a_length"] + 2,
        masked_positions=np.zeros(0, np.int64),
        masked_labels=ids[:0],
        masked_offsets=np.zeros(len(pairs) + 1, np.int64),
        next_sentence_label=pairs["label"],
    )
