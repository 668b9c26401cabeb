"""Finding a step in metrics.jsonl, and what a long one costs."""

import json
import os
import tracemalloc

import psutil
from hypothesis import given, settings
from hypothesis import strategies as st

from bertscale.monitor import journal
from bertscale.monitor.report import write_report
from tests.monitor.runs import log_steps, monitor


def write_long_run(run, steps, keys=1):
    values = json.dumps({f"train/key_{number}": 1 / 3 for number in range(keys)})[1:]
    run.mkdir(exist_ok=True)
    with (run / "metrics.jsonl").open("w") as file:
        file.writelines(f'{{"step": {step}, {values}\n' for step in range(1, steps + 1))


@settings(deadline=None, max_examples=150, derandomize=True, database=None)
@given(
    lines=st.lists(st.integers(1, 30) | st.sampled_from([b"\n", b"\0\0\n", b"[1]\n"]), max_size=12),
    unfinished=st.sampled_from([b"", b'{"step": 0}', b'{"st']),
    step=st.integers(-1, 200),
)
def test_a_file_is_split_behind_the_last_row_of_a_step(tmp_path_factory, lines, unfinished, step):
    text, kept, later, current = b"", b"", [], -1
    for line in lines:
        if isinstance(line, bytes):
            text += line
            continue
        current += line
        row = {"step": current, "padding": "x" * line}
        text += json.dumps(row).encode() + b"\n"
        if current <= step:
            kept = text
        else:
            later.append(row)
    run = tmp_path_factory.mktemp("run")
    (run / "metrics.jsonl").write_bytes(text + unfinished)

    assert list(journal.read_metrics(run, after=step)) == later
    journal.drop_after(run, step)
    assert (run / "metrics.jsonl").read_bytes() == kept


def test_a_restart_reads_and_writes_only_the_end_of_a_million_rows(tmp_path):
    write_long_run(tmp_path, 1_000_000)
    before = psutil.Process().io_counters()
    with monitor(tmp_path, start_step=999_990, total_steps=1_000_000) as run:
        log_steps(run, 999_991, 999_991)
    after = psutil.Process().io_counters()

    assert after.read_chars - before.read_chars < (tmp_path / "metrics.jsonl").stat().st_size / 10
    assert after.write_chars - before.write_chars < 10_000
    assert (tmp_path / "metrics.jsonl").read_bytes().count(b"\n") == 999_991


def test_the_report_never_holds_the_rows(tmp_path):
    peaks = {}
    for steps in 2_000, 2_000, 20_000:  # the first also loads the template
        write_long_run(tmp_path, steps, keys=3)
        tracemalloc.start()
        write_report([tmp_path], tmp_path / "report.html")
        _, peaks[steps] = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peaks[20_000] - peaks[2_000] < 18_000 * 100  # the rows would take more than 500 bytes each


def test_a_copy_made_of_hard_links_leaves_the_original_alone(tmp_path):
    write_long_run(tmp_path / "run", 9)
    before = (tmp_path / "run" / "metrics.jsonl").read_bytes()
    (tmp_path / "copy").mkdir()
    os.link(tmp_path / "run" / "metrics.jsonl", tmp_path / "copy" / "metrics.jsonl")
    with monitor(tmp_path / "copy", start_step=5) as run:
        log_steps(run, 6, 7)
    assert (tmp_path / "run" / "metrics.jsonl").read_bytes() == before
