"""A few rows for each kind of head, and texts on both sides of the length at which they are fine-tuned."""

import random

from tests.finetune import made_up

MAX_LENGTH = 24
STRIDE = 7
ROWS = {
    "classify": made_up.moods(16),
    "multilabel": [
        {"text": row["text"], "labels": [row["label"], "any"][: 1 + number % 2]}
        for number, row in enumerate(made_up.moods(16))
    ],
    "regress": made_up.ratings(16),
    "ner": made_up.sentences(16),
    "squad2": made_up.questions(16),
}
SHORT_TEXTS = [" ".join(random.Random(seed).choices(made_up.WORDS, k=5)) for seed in range(8)]
LONG_TEXTS = [" ".join(random.Random(seed).choices(made_up.WORDS + made_up.FILLER, k=40)) for seed in range(4)]
TEXTS = SHORT_TEXTS + LONG_TEXTS
