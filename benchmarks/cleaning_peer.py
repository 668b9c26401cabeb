"""datatrove's two Gopher filters and its MinHash signatures, run by benchmarks/cleaning.py with datatrove's own Python.

Prints the CPU seconds that the work took, not counting imports, reading the file, or loading spaCy's tokenizer.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from datatrove.data import Document
from datatrove.pipeline.dedup import MinhashDedupSignature
from datatrove.pipeline.filters import GopherQualityFilter, GopherRepetitionFilter


def clean(texts: list[str]) -> float:
    """Chain the steps as a datatrove pipeline does, so that a dropped document costs the later steps nothing."""
    with tempfile.TemporaryDirectory() as folder:
        steps = [GopherQualityFilter(), GopherRepetitionFilter(), MinhashDedupSignature(folder)]
        documents = (Document(text, str(number)) for number, text in enumerate(texts))
        start = time.process_time()
        for step in steps:
            documents = step.run(documents)
        return time.process_time() - start


if __name__ == "__main__":
    sample = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    clean(sample[:5])
    print(clean(sample))
