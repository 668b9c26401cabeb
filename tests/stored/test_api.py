"""The functions in `bertscale.api` and the commands: their arguments, their results, and what they print."""

import json
import re
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from bertscale import api
from tests.helpers import ROOT, bertscale
from tests.stored.calls import ANSWERS, assert_has_lines, assert_includes
from tests.stored.release_1 import cases
from tests.stored.release_1.cases import checksums, read_rows, write_rows

COMMANDS = {"dashboard", "demo", "evaluate", "export", "finetune", "inspect"}
COMMANDS |= {"plan", "predict", "report", "shard", "train", "vocab"}


def assert_types(result, **types):
    for name, kind in types.items():
        assert isinstance(getattr(result, name), kind), name


def test_every_name_is_still_public():
    assert set(api.__all__) >= COMMANDS | {"UserError"}


def test_the_command_line_lists_every_command_and_tells_its_version():
    assert set(bertscale("--help").stdout.split()) >= COMMANDS
    assert re.fullmatch(r"bertscale \d+\.\d+\.\d+\S*\n", bertscale("--version").stdout)


def test_a_fault_is_a_message_on_standard_error_and_status_1(tmp_path):
    done = bertscale("inspect", "data=absent", check=False, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert "absent" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("script", ["launch/train.py", "launch/finetune.py", "pipelines/shard_corpus.py"])
def test_a_script_takes_the_settings_of_its_command_and_the_flag_of_a_launcher(script, tmp_path):
    words = [sys.executable, ROOT / script, "--local_rank=0", "no_such_setting=1"]
    done = subprocess.run(words, capture_output=True, text=True, cwd=tmp_path, timeout=600)
    assert done.returncode == 1
    assert "no_such_setting" in done.stderr and "Traceback" not in done.stderr


def test_settings_are_words_or_keywords_and_keywords_win(program):
    config = program.call(
        "plan gpu=a100 train.steps=5 +seed=3 train.batch_size=1e2",
        data=Path("shards"),
        model="tiny",
        train={"steps": 7},
        **{"optimizer.lr": 0.5},
    ).config
    assert (config.data, config.seed, config.model.hidden_size, config.optimizer.lr) == ("shards", 3, 128, 0.5)
    assert (config.train.steps, config.train.batch_size) == (7, 100)


def test_vocab_and_shard_print_a_summary(program, folder):
    printed = program.command(f"vocab output=vocab {cases.VOCAB_SETTINGS['small']}")
    assert_has_lines(printed, ANSWERS["vocab"]["small"]["text"])
    printed = program.command(cases.STORED_SHARDS, "output=new", "tokenizer=vocab")
    assert_has_lines(printed, ANSWERS["shard_text"].replace(f"{cases.ELSEWHERE}/shards", str(folder / "new")))


def test_inspect_gives_text_or_a_dictionary(program):
    assert_has_lines(program.command("inspect data=shards"), ANSWERS["inspect_text"])
    report = program.call("inspect data=shards format=json")
    assert_includes(report, ANSWERS["inspect_json"])
    assert json.loads(program.command("inspect data=shards format=json")) == report
    assert len(program.call("inspect data=shards format=json examples=1")["examples"]) == 1


def test_plan_gives_the_facts_of_each_phase_and_estimates(program):
    line = "plan recipe=two_phase model=tiny data=shards phases.long.data=shards gpu=a100 num_gpus=2"
    plan = program.call(line, train={"steps": 51, "batch_size": 10}, phases={"long": {"steps": 102}})

    assert_types(plan, parameters=int, phases=list, hours=float, command=str)
    assert_types(plan.device, memory=int | float, peak_flops=float)
    assert (plan.device.name, plan.device.type, plan.device.precision) == ("a100", "cuda", "bf16")
    # The stored shards hold 102 examples, of 2,300 tokens in all.
    assert [(phase.steps, phase.batch_size, phase.max_length) for phase in plan.phases] == [(51, 10, 24), (102, 10, 24)]
    assert [phase.epochs for phase in plan.phases] == pytest.approx([5, 10])
    assert [phase.tokens for phase in plan.phases] == pytest.approx([11_500, 23_000])
    for phase in plan.phases:
        assert_types(phase, steps=int, micro_batch_size=int, tokens=float, epochs=float, flops=float, stages=list)
        assert len(phase.stages) == 4
        for stage in phase.stages:
            assert_types(stage, memory=int | float, largest_micro_batch=int)
    assert program.command(line) == f"{program.call(line)}\n"


def test_utilization_is_the_share_of_the_peak_rate_that_a_plan_assumes(program):
    plan = program.call("plan data=shards model=large train.batch_size=65536 gpu=a100 num_gpus=2 utilization=0.25")
    assert plan.hours == pytest.approx(plan.phases[0].flops / (2 * 0.25 * plan.device.peak_flops) / 3600, rel=0.05)


def test_train_gives_the_model_the_steps_and_the_scores(program, folder):
    line = f"train data=shards output=run {cases.SMALL} {cases.EXACT} train.steps=2"
    outcome = program.call(line)
    run = folder / "run"

    assert_types(outcome, model=Path, steps=int, evaluation=dict)
    assert (outcome.model, outcome.steps) == (run / "model", 2)
    assert outcome.evaluation.keys() >= ANSWERS["evaluation"].keys()
    head, *scores = str(outcome).split(", ")
    assert head == f"{run / 'model'}: 2 steps"
    assert {f"{name} {outcome.evaluation[name]:.5g}" for name in ANSWERS["evaluation"]} <= set(scores)
    assert program.command(line) == f"{outcome}\n"

    stored = folder / "runs/bert"
    names = {name.replace("step-40", "step-2") for name in checksums(stored)}
    assert checksums(run).keys() >= names | {"report.html"}
    assert read_rows(run / "metrics.jsonl")[-1].keys() >= read_rows(stored / "metrics.jsonl")[-1].keys() - {"perf/mfu"}
    keys = {event["event"]: event.keys() for event in read_rows(run / "events.jsonl")}
    for event in read_rows(stored / "events.jsonl"):
        assert keys[event["event"]] >= event.keys()


def test_evaluate_gives_a_dictionary_of_scores(program):
    line = f"evaluate init={cases.BERT} data=shards train.precision=fp32"
    assert_includes(program.call(line), ANSWERS["evaluate"])
    assert_includes(json.loads(program.command(line)), ANSWERS["evaluate"])
    assert program.call(line, train={"eval_examples": 3, "micro_batch_size": 2})["eval/examples"] == 3


def test_finetune_with_seeds_prints_each_run_their_mean_and_their_spread(program, folder):
    for split in "train", "dev":
        rows = read_rows(folder / f"tasks/regress/{split}.jsonl")
        write_rows(folder / f"{split}.jsonl", [{"a": row["text"], "b": row["pair"], "c": row["label"]} for row in rows])
    printed = program.command(
        f"finetune init={cases.BERT} task=regress output=run {cases.EXACT} max_length=40 train.epochs=1 seeds=[3,5]",
        *["train_file=train.jsonl", "eval_file=dev.jsonl", "test_file=dev.jsonl"],
        *["text_field=a", "pair_field=b", "label_field=c"],
    )
    results = json.loads(printed)

    assert results == json.loads((folder / "run/results.json").read_text())
    losses = [results["seeds"][seed]["loss"] for seed in ("3", "5")]
    assert_includes(results, {"loss": statistics.mean(losses), "std": {"loss": statistics.stdev(losses)}}, 1e-9)
    sizes = {"train": 24, "dev": 4, "test": 4}
    assert_includes(results["data"], {name: {"records": size, "examples": size} for name, size in sizes.items()})
    written = {"results.json", "model/model.safetensors", "predictions/dev.jsonl", "predictions/test.jsonl"}
    assert checksums(folder / "run/seed-5").keys() >= written


def test_predict_prints_json(program):
    assert_includes(json.loads(program.command("predict", *cases.PREDICTIONS["ner"])), ANSWERS["predictions"]["ner"])


@pytest.mark.parametrize("source", ["runs/bert", "runs/bert step=40", "runs/bert/checkpoints/step-40"])
def test_export_gives_the_path_of_a_model_folder(program, folder, source):
    assert program.call(f"export output=model run={source}") == Path("model")
    stored = folder / cases.BERT
    assert checksums(folder / "model").keys() >= checksums(stored).keys()
    assert checksums(folder / "model", "*.safetensors") == checksums(stored, "*.safetensors")


def test_report_gives_the_path_of_its_page(program, folder):
    assert program.call("report", run=["runs/bert", "runs/classify"]) == Path("report.html")
    assert program.command("report run=[runs/bert,runs/modernbert] output=both.html") == "both.html\n"
    assert "runs/modernbert" in (folder / "both.html").read_text(encoding="utf-8")


def test_export_prints_its_path(program):
    assert program.command("export run=runs/classify output=model") == "model\n"
