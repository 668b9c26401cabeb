"""The last stage, which writes the manifest."""

from collections import Counter
from collections.abc import Iterable

from bertscale import storage
from bertscale.data.build.job import ShardingJob
from bertscale.data.build.stages.search import found_share
from bertscale.data.dropped import DroppedExamples
from bertscale.data.manifest import Manifest, ShardFile, write_manifest
from bertscale.errors import UserError


def finish(job: ShardingJob, searches: Iterable[str]) -> list[None]:
    """Write the manifest, once every document that was read is accounted for."""
    planned = storage.read_json(job.work_path("plan.json"))
    receipts = storage.read_json(job.work_path("written.json"))
    totals = Counter[str]()
    files: list[ShardFile] = []
    examples = DroppedExamples()
    examples.update(planned.get("dropped_examples", {}))
    for receipt in storage.read_each(storage.read_json, receipts):
        totals.update(receipt["totals"])
        files += map(ShardFile.from_json, receipt["files"])

    dropped = Counter(planned["dropped"])
    dropped["duplicate"] += totals["duplicate"]
    read = planned["totals"]["read"]
    used = totals["train"] + totals["validation"]
    arrived = used + sum(dropped.values())
    if read != arrived or len(receipts) != planned["buckets"]:
        raise UserError(f"{read:,} documents were read, but {arrived:,} arrived. Run the command again.")

    text_counts = ("sentences", "words", "tokens", "unknown_tokens", "word_starts", "random_next")
    counts = {
        "documents": {"read": read, "used": used, "train": totals["train"], "validation": totals["validation"]},
        "dropped": {reason: count for reason, count in sorted(dropped.items()) if count},
        "damaged_files": planned["totals"]["damaged_files"],
        "faults": planned["faults"],
        **{name: totals[name] for name in text_counts},
        "characters": dict(sorted(planned.get("characters", {}).items())),
        "validation_overlap": found_share(searches),
    }
    files.sort(key=lambda file: file.path)
    train = [file for file in files if file.path.startswith("train/")]
    validation = [file for file in files if file.path.startswith("validation/")]
    manifest = Manifest(
        job.recipe(), counts, job.tokenizer_fingerprint, train, validation, job.versions, planned.get("lowest_keys", [])
    )
    examples.write(job.output)
    write_manifest(job.output, manifest)
    return []
