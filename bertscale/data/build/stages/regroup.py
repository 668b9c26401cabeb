"""The stage that keeps the number of reads in bounds where buckets are many."""

from collections.abc import Iterable

from bertscale import storage
from bertscale.data.build.buckets import BucketGroup, BucketInput, KeyRange
from bertscale.data.build.job import ShardingJob
from bertscale.data.build.spills import gather


def regroup(job: ShardingJob, groups: Iterable[BucketGroup]) -> list[tuple[int, BucketInput]]:
    """Gather the documents of several buckets into spills of their own, so that few tasks read each first spill."""
    (group,) = set(groups)  # a runner that retries may deliver it twice
    listing = job.work_path("spills.json")
    if len(group) > 1:
        prefix = job.work_path(f"groups/{group[0].low}")
        listing = gather(storage.read_json(listing), group[0].low, group[-1].high, prefix, job.spill_tokens)
    return [(_bucket_number(bucket), (bucket, listing)) for bucket in group]


def _bucket_number(keys: KeyRange) -> int:
    """Give a bucket a number that no other has, in either split."""
    return 2 * keys.index + (1 if keys.split == "train" else 0)
