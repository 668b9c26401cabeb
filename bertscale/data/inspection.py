"""`bertscale inspect`: verify shards, and say what became of the text before GPU time is spent on it."""

import logging
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import track

from bertscale.config.corpus import InspectConfig
from bertscale.data.examples import Examples
from bertscale.data.manifest import SPLITS, Manifest, ShardFile, fetch_tokenizer, read_manifest
from bertscale.data.shards import ShardReader
from bertscale.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_BINS = 8
_LABELS = {"nsp": ("IsNext", "NotNext"), "sop": ("InOrder", "Swapped")}


def inspect_shards(config: InspectConfig) -> str | dict[str, Any]:
    manifest = read_manifest(config.data)
    tokenizer = fetch_tokenizer(f"{config.data.rstrip('/')}/tokenizer", manifest.tokenizer_fingerprint)
    files = manifest.train + manifest.validation
    totals, lengths = Counter[str](), np.zeros(manifest.max_length + 1, np.int64)

    def measure(file: ShardFile) -> tuple[dict[str, int], np.ndarray]:
        return _measure(ShardReader(config.data, file).read_verified(), tokenizer, manifest.max_length)

    console, pool = Console(stderr=True), ThreadPoolExecutor(4)
    try:
        results = pool.map(measure, files)
        for counts, histogram in track(
            results, "Verifying", len(files), console=console, transient=True, disable=not console.is_terminal
        ):
            totals.update(counts)
            lengths += histogram
    finally:
        pool.shutdown(cancel_futures=True)

    edges = np.unique(np.linspace(0, manifest.max_length, _BINS + 1).astype(int)).tolist()
    shown = ShardReader(config.data, files[0]).read_verified()
    report = {
        **figures(manifest),
        "verified_files": len(files),
        "masking": {
            "rate": totals["targets"] / totals["text"],
            **{kind: totals[kind] / totals["targets"] for kind in ("mask", "random", "kept")},
        },
        "not_next_rate": totals["not_next"] / int(lengths.sum()),
        "lengths": {f"{low + 1}-{high}": int(lengths[low + 1 : high + 1].sum()) for low, high in pairwise(edges)},
        "examples": [
            _decode(shown.take(np.array([row])), tokenizer) for row in range(min(config.examples, len(shown)))
        ],
        "warnings": log_warnings(manifest),
    }
    return report if config.format == "json" else "\n".join([summarize(manifest), *_details(report)])


def _measure(examples: Examples, tokenizer: Tokenizer, max_length: int) -> tuple[dict[str, int], np.ndarray]:
    shown = examples.input_ids[examples.masked_indices]
    masks, kept = int((shown == tokenizer.mask_id).sum()), int((shown == examples.masked_labels).sum())
    lengths = np.diff(examples.offsets)
    num_special = 2 * len(examples) + int((examples.first_length < lengths).sum())
    counts = {"text": len(examples.input_ids) - num_special, "targets": len(shown), "mask": masks, "kept": kept}
    counts |= {"random": len(shown) - masks - kept, "not_next": int(examples.next_sentence_label.sum())}
    return counts, np.bincount(lengths, minlength=max_length + 1)


def _decode(example: Examples, tokenizer: Tokenizer) -> dict[str, Any]:
    tokens = [tokenizer.tokens[index] for index in example.input_ids]
    for position, label in zip(example.masked_positions, example.masked_labels, strict=True):
        tokens[position] = f"{{{tokens[position]}→{tokenizer.tokens[label]}}}"
    return {"text": " ".join(tokens), "next_sentence_label": int(example.next_sentence_label[0])}


def figures(manifest: Manifest) -> dict[str, Any]:
    """What the manifest alone can tell."""
    summary = manifest.summary()
    counts = summary.pop("counts")
    if not counts:  # shards of examples that were made elsewhere
        return summary
    return {
        **summary,
        **counts,
        "unknown_rate": counts["unknown_tokens"] / counts["tokens"],
        "tokens_per_word": counts["tokens"] / max(counts["words"], 1),
        "not_next_rate": counts["random_next"] / sum(summary[split]["rows"] for split in SPLITS),
    }


def summarize(manifest: Manifest) -> str:
    found, lines = figures(manifest), []
    if documents := found.get("documents"):
        dropped = ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in found["dropped"].items())
        lines += [
            f"documents   {documents['read']:,} read, {documents['used']:,} used "
            f"({documents['train']:,} for training, {documents['validation']:,} held out)",
            f"dropped     {dropped or 'none'}"
            + f"; damaged files: {found['damaged_files']:,}" * bool(found["damaged_files"]),
            f"text        {found['sentences']:,} sentences, {found['tokens']:,} tokens, "
            f"{found['tokens_per_word']:.2f} tokens per word, {found['unknown_rate']:.2%} [UNK]",
        ]
    row = "{:<11} {rows:,} examples, {tokens:,} tokens, {:,.1f} MB in {files:,} file(s)"
    return "\n".join(lines + [row.format(split, found[split]["bytes"] / 1e6, **found[split]) for split in SPLITS])


def _details(report: dict[str, Any]) -> list[str]:
    most, labels = max(report["lengths"].values()), _LABELS.get(report["settings"].get("pair_task", "nsp"))
    share = report["not_next_rate"]
    lines = [
        f"checksums   all {report['verified_files']:,} files match",
        "masking     {rate:.1%} of tokens: {mask:.1%} [MASK], {random:.1%} random, {kept:.1%} kept".format(
            **report["masking"]
        ),
        f"pairs       {1 - share:.1%} {labels[0]}, {share:.1%} {labels[1]}" if labels else "pairs       none",
        "lengths",
        *(f"{span:>11} {'#' * round(40 * count / most):<40} {count:,}" for span, count in report["lengths"].items()),
    ]
    if report["examples"]:
        lines.append("\nexamples, with each target as {shown→original}")
    for example in report["examples"]:
        lines += ["", f"{labels[example['next_sentence_label']]}: {example['text']}" if labels else example["text"]]
    return lines


def log_warnings(manifest: Manifest) -> list[str]:
    """Log, and return, each sign that training on these shards would be wasted."""
    found = figures(manifest)
    if "documents" not in found:
        return []
    unsuited = "The tokenizer does not suit this text: train one with `bertscale vocab`, or raise its size."
    lost = 1 - found["documents"]["used"] / (found["documents"]["read"] - found["dropped"].get("not_an_article", 0))
    pieces = found["tokens"] / max(found["word_starts"], 1)
    checks = [
        (found["unknown_rate"] > 0.02, f"{found['unknown_rate']:.1%} of the tokens are [UNK]. {unsuited}"),
        (pieces > 2, f"Words are cut into {pieces:.1f} pieces on average. {unsuited}"),
        (lost > 0.2, f"{lost:.0%} of the documents were dropped. Check that the input is what you meant."),
        (
            found["damaged_files"],
            f"{found['damaged_files']:,} damaged file(s) were skipped, wholly or from the fault on.",
        ),
        (
            found["not_next_rate"] > 0.6 and found["documents"]["used"] > 20,
            f"{found['not_next_rate']:.0%} of the pairs are NotNext, because many documents are one sentence. "
            "Check layout= and language=, or set pair_task=none.",
        ),
        (
            found["settings"]["holdout"] and not manifest.validation,
            "Nothing is held out for validation, because the corpus is one document. Check layout=.",
        ),
    ]
    warnings = [message for applies, message in checks if applies] + [f"Skipped {fault}." for fault in found["faults"]]
    for warning in warnings:
        log.warning(warning)
    return warnings
