"""Which W&B run a folder writes into, after it is copied, moved or restored."""

import json
import shutil

import pytest

from tests.monitor.runs import events, monitor, read_lines


def start(run, **options):
    with monitor(run, **options):
        return events(run, "start")[-1]["wandb"]


def test_a_copy_gets_an_id_of_its_own_and_both_keep_theirs(tmp_path):
    original = start(tmp_path / "run")
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    copy = start(tmp_path / "copy")
    assert copy["id"] != original["id"] and copy["group"] == original["group"]
    assert (start(tmp_path / "run"), start(tmp_path / "copy")) == (original, copy)


def test_a_folder_keeps_its_id_when_it_is_moved_or_reached_by_a_link(tmp_path):
    original = start(tmp_path / "run")
    (tmp_path / "run").rename(tmp_path / "moved")
    (tmp_path / "run").symlink_to("moved")
    assert start(tmp_path / "moved")["id"] == original["id"]
    (tmp_path / "moved").rename(tmp_path / "again")
    start(tmp_path / "moved")  # another run takes its place
    assert start(tmp_path / "again")["id"] == original["id"]


@pytest.mark.parametrize(("mirror", "is_same"), [("s3://bucket/run", True), ("s3://bucket/other", False)])
def test_a_run_restored_from_its_mirror_goes_on_in_its_wandb_run(tmp_path, mirror, is_same):
    original = start(tmp_path / "node-1", settings={"checkpoint": {"mirror": "s3://bucket/run"}})
    shutil.copytree(tmp_path / "node-1", tmp_path / "node-2")
    restored = start(tmp_path / "node-2", settings={"checkpoint": {"mirror": mirror}})
    assert (restored["id"] == original["id"]) == is_same


def test_a_copy_of_a_run_that_recorded_no_folder_is_known_by_its_output(tmp_path):
    original = start(tmp_path / "run", settings={"output": str(tmp_path / "run")})
    [event] = read_lines(tmp_path / "run" / "events.jsonl")
    del event["folder"]
    (tmp_path / "run" / "events.jsonl").write_text(json.dumps(event) + "\n")
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert start(tmp_path / "copy")["id"] != original["id"] == start(tmp_path / "run")["id"]


def test_wandb_run_id_replaces_the_id_of_one_folder_for_good(tmp_path, monkeypatch, said):
    start(tmp_path / "seed-1")
    monkeypatch.setenv("WANDB_RUN_ID", "chosen")
    assert start(tmp_path / "seed-1")["id"] == "chosen"
    shutil.copytree(tmp_path / "seed-1", tmp_path / "elsewhere" / "copy")
    assert "chosen" not in (start(tmp_path / "seed-2")["id"], start(tmp_path / "elsewhere" / "copy")["id"])
    assert "WANDB_RUN_ID=chosen belongs to" in said.text
    assert start(tmp_path / "seed-1")["id"] == "chosen"
    monkeypatch.delenv("WANDB_RUN_ID")
    assert start(tmp_path / "seed-1")["id"] == "chosen"
