"""The Beam graph: tokenize, plan, regroup, write, manifest."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import apache_beam as beam

from bertscale.data.build import stages
from bertscale.data.build.job import ShardingJob, TokenizeTask
from bertscale.errors import UserError
from bertscale.pipelines import workers

_STAGES: dict[str, Callable[..., list[Any]]] = {
    "Tokenize": stages.tokenize,
    "Plan": stages.plan,
    "Regroup": stages.regroup,
    "Write": stages.write_bucket,
    "Manifest": stages.finish,
}


def build(
    pipeline: beam.Pipeline, job: ShardingJob, tasks: Sequence[TokenizeTask], pool: int | None, width: int
) -> None:
    """One line of steps, with no side input, second output or Reshuffle, since the Dask runner gets those wrong."""
    # That runner also gives no step more partitions than the first has elements, so the first is padded to `width`.
    padded = [*tasks, *[None] * (width - len(tasks))]
    step = pipeline | "Tasks" >> beam.Create(list(enumerate(padded)), reshuffle=False).with_output_types(
        tuple[int, Any]
    )
    for name, stage in _STAGES.items():
        step |= f"Group for {name}" >> beam.GroupByKey()
        step |= name >> beam.FlatMap(_run_stage, stage, job, pool).with_output_types(tuple[int, Any])


def _run_stage(element, stage, job, pool):  # type: ignore[no-untyped-def]  # Beam would check annotations as types
    values = [value for value in element[1] if value is not None]
    try:
        return workers.call(pool, stage, job, values) if values else []
    except (UserError, OSError) as error:
        # Runners hand a worker's exception back as a string, so the message for the user travels inside that string.
        encoded = str(error).encode(errors="backslashreplace").hex()
        raise RuntimeError(f"{error} (bertscale-message-{encoded})") from None


def message_in(failure: str) -> str | None:
    """What a stage had to tell the user, from a runner's account of the failure."""
    found = re.search(r"bertscale-message-((?:[0-9a-f]{2})+)", failure)
    return bytes.fromhex(found[1]).decode(errors="replace") if found else None
