"""What the first stage found, added up from the receipts of its tasks."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from bertscale import storage
from bertscale.data.build.buckets import SAMPLE_KEYS
from bertscale.data.build.held_out import LowestKeys
from bertscale.data.build.job import ShardingJob
from bertscale.data.dropped import DroppedExamples


@dataclass
class TokenizedCorpus:
    totals: Counter[str] = field(default_factory=Counter)
    characters: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    examples: DroppedExamples = field(default_factory=DroppedExamples)
    faults: list[str] = field(default_factory=list)
    file_keys: LowestKeys = field(default_factory=LowestKeys)
    lowest_keys: list[int] = field(default_factory=list)  # distinct and ascending
    spills: list[str] = field(default_factory=list)
    band_spills: list[str] = field(default_factory=list)

    @staticmethod
    def read(job: ShardingJob, task_names: Iterable[str]) -> "TokenizedCorpus":
        corpus = TokenizedCorpus()
        receipts = [job.receipt_path(name) for name in sorted(set(task_names))]
        for receipt in storage.read_each(storage.read_json, receipts):
            corpus.add(receipt)
        return corpus

    def add(self, receipt: dict[str, Any]) -> None:
        """Add a receipt. It may lack what its stage, or the release that wrote it, knows nothing of."""
        self.totals.update(receipt["totals"])
        self.characters.update(receipt.get("characters", {}))
        self.dropped.update(receipt["dropped"])
        self.examples.update(receipt.get("dropped_examples", {}))
        self.faults += receipt.get("faults", [])
        self.file_keys.update(receipt.get("lowest_by_file", {}))
        self.lowest_keys = sorted({*self.lowest_keys, *receipt["lowest"]})[:SAMPLE_KEYS]
        self.spills += receipt["spills"]
        self.band_spills += receipt.get("band_spills", [])
