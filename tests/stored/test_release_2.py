"""What release 2 stored opens whole, and its runs resume."""

import json
import shutil

import pytest

from tests.stored.calls import assert_includes, without_losses
from tests.stored.release_1 import cases as release_1
from tests.stored.release_1.cases import checksums, read_curve, read_rows
from tests.stored.release_2 import cases

ANSWERS = json.loads((cases.STORED / "answers.json").read_text())


@pytest.fixture
def folder(tmp_path):
    work = shutil.copytree(release_1.STORED, tmp_path.resolve() / "work")
    return shutil.copytree(cases.STORED, work, dirs_exist_ok=True)


def assert_resumed(run, name):
    expected = ANSWERS["curves"][name]
    assert_includes(read_curve(run), without_losses(expected) if name == "multilabel" else expected)
    assert [event["step"] for event in read_rows(run / "events.jsonl") if event["event"] == "start"] == [0, 4]


@pytest.mark.parametrize("name", cases.KILLED_RUNS)
def test_a_killed_run_resumes_by_its_config_and_is_then_the_run_of_its_own_command(program, folder, name):
    line = f"{cases.KILLED_RUNS[name]} output={name}"
    program.call(f"{line.split()[0]} config={name}/config.yaml")
    assert_resumed(folder / name, name)
    weights = checksums(folder / name, "*.safetensors")
    program.call(line)
    assert checksums(folder / name, "*.safetensors") == weights


@pytest.mark.parametrize("name", cases.KILLED_RUNS)
def test_a_killed_run_resumes_by_its_own_command(program, folder, name):
    program.call(f"{cases.KILLED_RUNS[name]} output={name}")
    assert_resumed(folder / name, name)


def test_a_run_whose_phases_no_new_run_may_have_is_still_planned(program):
    assert len(program.call("plan config=phases/config.yaml gpu=h100").phases) == 4


def test_a_run_resumes_from_its_mirror_on_empty_disks(program, folder):
    assert program.call("export run=mirror output=exported").name == "exported"
    program.call(cases.MIRRORED_RUN)
    assert_resumed(folder / "lost", "mirror")
    assert checksums(folder / "mirror/model") == checksums(folder / "lost/model")


def test_a_mirror_that_had_no_checkpoint_yet_is_still_that_of_its_command(program, folder):
    shutil.rmtree(folder / "mirror/checkpoints")
    program.call(cases.MIRRORED_RUN)
    assert_includes(read_curve(folder / "lost"), ANSWERS["curves"]["mirror"])


def test_a_finished_sweep_gives_its_scores_and_trains_nothing(program, folder):
    weights = checksums(folder / "sweep", "*.safetensors")
    printed = program.command(cases.SWEEP)
    assert checksums(folder / "sweep", "*.safetensors") == weights
    for row in ANSWERS["sweep"].splitlines()[1:3]:
        name, *scores = row.split()
        [found] = [line.split() for line in printed.splitlines() if line.startswith(name)]
        assert set(found) >= set(scores)


def test_a_finished_comparison_gives_its_table_and_runs_no_cell(program, folder):
    cells = checksums(folder / "comparison/cells")
    assert_includes(json.loads(program.command(cases.COMPARISON)), ANSWERS["comparison"])
    assert checksums(folder / "comparison/cells") == cells


def test_a_comparison_that_gains_cells_says_that_they_ran_under_other_defaults(program):
    notes = json.loads(program.command(cases.COMPARISON, f"init={release_1.BERT}", "seeds=[1,2]"))["notes"]
    assert any(note.startswith("kinds: an earlier release ran some of its cells") for note in notes)
