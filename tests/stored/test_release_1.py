"""What release 1 stored opens whole, and its runs resume."""

import html
import json
import os
import shutil

import pytest

from bertscale import api
from tests.stored.calls import ANSWERS, assert_has_lines, assert_includes, without_losses
from tests.stored.release_1 import cases
from tests.stored.release_1.cases import checksums, read_curve, read_rows


def events(run, kind):
    return [event for event in read_rows(run / "events.jsonl") if event["event"] == kind]


@pytest.mark.parametrize("name", cases.PREDICTIONS)
def test_a_stored_model_gives_the_stored_answer_for_a_text(program, name):
    prediction, expected = program.call("predict", *cases.PREDICTIONS[name]), ANSWERS["predictions"][name]
    assert_includes(prediction, expected)
    assert list(map(list, prediction.get("masks", []))) == list(map(list, expected.get("masks", [])))


@pytest.mark.parametrize("task", cases.TASKS)
def test_a_fine_tuned_model_gives_the_stored_answers_for_a_file(program, folder, task):
    result = program.call(f"predict init=models/{task} input=tasks/{task}/dev.jsonl output=new.jsonl")
    assert_has_lines(result, "new.jsonl: 4 predictions")
    assert_includes(read_rows(folder / "new.jsonl"), ANSWERS["predicted_files"][task])


@pytest.mark.parametrize("task", cases.TASKS)
def test_a_fine_tuned_model_keeps_its_head_and_its_scores(program, folder, task):
    line = f"finetune init=models/{task} task={task} data=tasks/{task} output=run {cases.EXACT}"
    results = program.call(line, max_length=40, train={"epochs": 0})
    assert_includes(results, ANSWERS["scores"][task], tolerance=0.01)  # scores are out of 100
    assert json.loads((folder / "run/results.json").read_text()) == results
    assert_includes(read_rows(folder / "run/predictions/dev.jsonl"), ANSWERS["predicted_files"][task])


@pytest.mark.parametrize("name", cases.KILLED_RUNS)
def test_a_killed_run_resumes_onto_the_curve_that_it_had_then(program, folder, name):
    run = folder / "runs" / name
    rows, [first_start] = read_rows(run / "metrics.jsonl"), events(run, "start")
    kept_fills = [event for event in events(run, "fills") if event["step"] <= 4]
    program.call(cases.KILLED_RUNS[name])

    expected = ANSWERS["resumed"][name]
    assert_includes(read_curve(run), without_losses(expected) if name == "classify" else expected)
    assert read_rows(run / "metrics.jsonl")[:4] == rows[:4]
    assert [event for event in events(run, "fills") if event["step"] <= 4] == kept_fills
    last_step = ANSWERS["resumed"][name][-1]["step"]
    restart = {"step": 4, "reached": 6, "total_steps": last_step, "job": first_start["job"]}
    assert_includes(events(run, "start"), [first_start, restart | {"wandb": first_start["wandb"]}])
    assert_includes(events(run, "finish"), [{"step": last_step, "model": str(run / "model")}])


@pytest.mark.parametrize(("name", "change"), [("modernbert", "optimizer.beta2=0.9"), ("classify", "max_length=24")])
def test_a_stored_run_still_refuses_other_settings(program, name, change):
    with pytest.raises(api.UserError, match=change.partition("=")[0]):
        program.call(cases.KILLED_RUNS[name], change)


def test_a_finished_run_that_is_started_again_trains_nothing(program, folder):
    run = folder / "runs/bert"
    weights, rows = checksums(run, "*.safetensors"), read_rows(run / "metrics.jsonl")
    outcome = program.call(cases.BERT_RUN)
    assert outcome.steps == 40
    assert_includes(outcome.evaluation, ANSWERS["evaluation"])
    assert checksums(run, "*.safetensors") == weights
    assert read_rows(run / "metrics.jsonl") == rows


def test_a_finished_run_can_be_extended(program):
    outcome = program.call(cases.BERT_RUN, "train.steps=44")
    assert outcome.steps == 44
    assert outcome.evaluation["loss"] == pytest.approx(ANSWERS["extended"]["loss"], abs=0.05)  # it has dropout


def test_a_report_shows_what_only_the_stored_events_hold(program, folder):
    run = folder / "runs/modernbert"
    page = html.unescape((folder / program.call("report run=runs/modernbert")).read_text(encoding="utf-8"))
    [start] = events(run, "start")
    assert start["facts"]["data"]["fingerprint"] in page
    text = events(run, "fills")[-1]["fills"][0]["text"]
    assert max(text.split("[MASK]"), key=len).strip() in page


def test_finished_shards_that_are_asked_for_again_are_left_alone(program, folder):
    # job.json knows its input by path and by time of change, neither of which survives a checkout.
    shards = folder / "shards"
    job = (shards / "job.json").read_text().replace(cases.ELSEWHERE, str(folder))
    (shards / "job.json").write_text(job)
    modified = json.loads(job)["input"][0]["modified_ns"]
    os.utime(folder / "corpus.jsonl", ns=(modified, modified))

    def files():
        return {name: (checksum, (shards / name).stat().st_mtime_ns) for name, checksum in checksums(shards).items()}

    before = files()
    result = program.call(cases.STORED_SHARDS)
    assert files() == before
    assert_has_lines(result, ANSWERS["shard_text"].replace(cases.ELSEWHERE, str(folder)))
    with pytest.raises(api.UserError, match="seed"):
        program.call(cases.STORED_SHARDS, seed=1)


def test_shards_that_are_made_afresh_serve_a_stored_run(program, folder):
    manifest = json.loads((folder / "shards/manifest.json").read_text())
    shutil.rmtree(folder / "shards")
    program.call(cases.STORED_SHARDS)
    assert_includes(json.loads((folder / "shards/manifest.json").read_text()), manifest)
    assert program.call(cases.BERT_RUN).steps == 40
