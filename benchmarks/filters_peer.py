"""datatrove's Gopher filters, run by benchmarks/filters.py with datatrove's own Python.

Reads a JSON list of texts. Prints the reason for which each filter drops each text, and the CPU seconds that it took.
"""

import json
import sys
import time

from datatrove.data import Document
from datatrove.pipeline.filters import GopherQualityFilter, GopherRepetitionFilter

if __name__ == "__main__":
    documents = [Document(text, str(number)) for number, text in enumerate(json.load(sys.stdin))]
    filters = {"quality": GopherQualityFilter(), "repetition": GopherRepetitionFilter()}
    filters["quality"].filter(documents[0])  # this loads spaCy
    start = time.process_time()
    verdicts = {name: [each.filter(document) for document in documents] for name, each in filters.items()}
    seconds = time.process_time() - start
    reasons = {name: [None if each is True else each[1] for each in found] for name, found in verdicts.items()}
    json.dump({"reasons": reasons, "seconds": seconds}, sys.stdout)
