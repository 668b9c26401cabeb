"""The stages that find near-duplicates among the bands that tokenizing wrote."""

import math
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from bertscale import storage
from bertscale.data.build.job import ONE_KEY, ShardingJob
from bertscale.data.build.near_duplicates import find_leaders, find_matches
from bertscale.data.build.spills import NUM_KEYS, KeySpan, even_ranges, gather, read_range, write_spills
from bertscale.data.build.tokenized import TokenizedCorpus


def plan_comparison(job: ShardingJob, task_names: Iterable[str]) -> list[tuple[int, tuple[KeySpan, ...]]]:
    """Cut the bands' hashes into ranges that fit in memory, in at most `fan_out` groups."""
    task_names = sorted(set(task_names))
    corpus = TokenizedCorpus.read(job, task_names)
    ranges = even_ranges(0, NUM_KEYS, max(1, math.ceil(corpus.totals["bands"] / job.spill_rows)))
    groups = job.in_groups(ranges)
    storage.write_json(job.work_path("tasks.json"), task_names)
    storage.write_json(job.work_path("bands.json"), corpus.band_spills)
    storage.write_json(job.work_path("compare.json"), {"tasks": len(groups)})
    return list(enumerate(groups))


def compare(job: ShardingJob, groups: Iterable[tuple[KeySpan, ...]]) -> list[tuple[int, str]]:
    """Write the keys of the near-duplicates that a group of ranges shows, to spills of matches."""
    (group,) = set(groups)  # a runner that retries may deliver it twice
    low = group[0].low
    receipt = job.work_path(f"compared/{low}.json")
    if not storage.exists(receipt):
        spills = storage.read_json(job.work_path("bands.json"))
        if len(group) > 1:
            listing = gather(spills, low, group[-1].high, job.work_path(f"band_groups/{low}"), job.spill_tokens)
            spills = storage.read_json(listing)
        matches = _matches(job, spills, group)
        storage.write_json(receipt, write_spills(matches, job.work_path(f"matches/{low}"), job.spill_tokens))
    return [(ONE_KEY, receipt)]


def _matches(job: ShardingJob, spills: Sequence[str], ranges: Iterable[KeySpan]) -> Iterator[pa.Table]:
    """Read each range twice rather than hold it, since one band may have a million documents."""
    threshold = job.config.near_duplicates
    assert threshold is not None
    for low, high in ranges:
        leaders = find_leaders(read_range(spills, low, high), job.spill_rows)
        for bands in read_range(spills, low, high):
            yield find_matches(bands, leaders, threshold)
