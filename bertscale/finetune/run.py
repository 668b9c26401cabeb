"""`bertscale finetune`: a labelled task as a job for the step loop, once for each seed."""

import dataclasses
import functools
import json
import logging
import math
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bertscale import files
from bertscale.config.finetune import FinetuneConfig
from bertscale.errors import UserError
from bertscale.finetune.best_epoch import deciding_score, optimism, report_best
from bertscale.finetune.examples import run_model, shuffled
from bertscale.finetune.glue import GLUE, submission, submitted_set
from bertscale.finetune.gold import label_settings
from bertscale.finetune.imbalance import (
    balanced_weights,
    warn_if_no_better_than_constant,
    warn_of_unscored_labels,
    with_class_weights,
)
from bertscale.finetune.kind import Prediction
from bertscale.finetune.predict import inference
from bertscale.finetune.prediction_rows import has_several_files, json_line, prediction_rows
from bertscale.finetune.prepare import EncodedSet, Prepared, prepare, set_name
from bertscale.finetune.review import per_class_results
from bertscale.finetune.tasks import kind_of_task
from bertscale.finetune.thresholds import USUAL_THRESHOLD, decided, store_threshold, stored_threshold
from bertscale.model.folder import TASK_KEY, open_model
from bertscale.model.heads import TaskModel, load_task_model, save_task_config_and_tokenizer
from bertscale.model.trained_length import after_training
from bertscale.monitor.review import RunReview, write_review
from bertscale.runtime.cluster import Cluster
from bertscale.runtime.feed import Evaluator
from bertscale.runtime.hub_commits import build_from_same_commits
from bertscale.train.checkpoint.run_folder import require_file_system
from bertscale.train.estimates.costs import count_parameters
from bertscale.train.job import Evaluation, Job, Objective, Phase
from bertscale.train.launch import Launch, launched

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
RESULTS = "results.json"
Scores = dict[str, float | None]  # None where a score is undefined, as a correlation with a constant is


def finetune(config: FinetuneConfig) -> dict[str, Any]:
    require_file_system(config.output)
    with launched(config) as launch:
        cluster = launch.cluster
        if config.seeds:
            cluster.on_rank_zero(lambda: _check_folder_of_seeds(config.output))
        data = build_from_same_commits(cluster, lambda: prepare(config))
        if not config.seeds:
            return _write_results(config, data, cluster, _run(launch, config, data))
        by_seed = {}
        for seed in config.seeds:
            seed_config = _config_for_seed(config, seed)
            logger.info(f"Seed {seed}, in {seed_config.output}:")
            by_seed[str(seed)] = _run(launch, seed_config, data)
            _write_results(seed_config, data, cluster, by_seed[str(seed)])
        return _write_results(config, data, cluster, _mean_and_std(list(by_seed.values())) | {"seeds": by_seed})


def _config_for_seed(config: FinetuneConfig, seed: int) -> FinetuneConfig:
    name = config.wandb.name or Path(config.output).resolve().name
    wandb = dataclasses.replace(config.wandb, name=f"{name}-seed-{seed}")
    return dataclasses.replace(config, seed=seed, seeds=[], output=f"{config.output}/seed-{seed}", wandb=wandb)


def _check_folder_of_seeds(output: str) -> None:
    folder = Path(output)
    held = [path.name for path in folder.glob("*") if not path.name.endswith(files.PARTIAL)]
    seeds = [name for name in held if re.fullmatch(r"seed-\d+", name)]
    others = sorted(set(held) - {*seeds, RESULTS})
    if not seeds:
        files.require_empty(folder)
    elif others:
        raise UserError(f"output={output} already holds other files ({others[0]}). Name a new or empty folder.")


def _run(launch: Launch, config: FinetuneConfig, data: Prepared) -> Scores:
    job = finetuning_job(config, data, launch.cluster)
    outcome = launch.run(job, config)
    if data.tests:
        _predict_tests(config, data, outcome.model, launch.cluster)
    if data.evals and data.head.classifies_texts:
        warn_of_unscored_labels(data)
        warn_if_no_better_than_constant(outcome.evaluation, data, config)
    scores: Scores = {name: value if math.isfinite(value) else None for name, value in outcome.evaluation.items()}
    if config.checkpoint.keep_best:
        scores |= report_best(outcome, job)
    return scores


def finetuning_job(config: FinetuneConfig, data: Prepared, cluster: Cluster) -> Job:
    task = data.task
    train = config.train
    examples = data.train.encoded.examples
    encoder_config = data.init.config.with_any_dropout(config.model.dropout)
    remembered = ("text_field", "pair_field", "has_pairs", "max_length", "stride", "null_threshold")
    fields = {TASK_KEY: {key: getattr(task, key) for key in ("name", *remembered)} | label_settings(task)}
    if data.head.is_multilabel:
        fields[TASK_KEY]["threshold"] = task.threshold or USUAL_THRESHOLD  # until an evaluation chooses one

    def evaluate(run: Evaluator, threshold: float | None = task.threshold, note: str | None = None) -> Evaluation:
        """The first set's scores go by their plain names. With several sets, each score also has its set's name."""
        kind = kind_of_task(task.name)
        metrics: dict[str, float] = {}
        reviews = {}
        for name, split in data.evals.items():
            threshold = metrics.get("threshold", threshold)  # the first set chooses it for all
            predictions, loss = _predict(run, split, Path(config.output), set_name("dev", name), cluster, threshold)
            reviews[name] = kind.review(split.items, predictions, task, data.head)
            scores = kind.score(split.items, predictions, task)
            scores |= {"loss": loss, "examples": len(split.items)}
            metrics = metrics or dict(scores)
            if len(data.evals) > 1:
                metrics |= {f"{key}_{name}": value for key, value in scores.items()}
        defined = {name: score for name, score in metrics.items() if math.isfinite(score)}
        review = RunReview(reviews, defined, notes=list(filter(None, [note, optimism(config, task)])))
        cluster.on_rank_zero(lambda: write_review(Path(config.output), review))
        return Evaluation(metrics)

    def evaluate_best(model: Path) -> Evaluation:
        """This also writes the dev set's files again, since they are those of the last epoch."""
        note = "The scores and the mistakes are those of the best epoch, which was kept. The charts go on to the last."
        return evaluate(*_open_exported(model, config, data, cluster), note)

    load = shuffled(examples, config.seed)
    if config.class_weights:
        load = with_class_weights(load, balanced_weights(examples, data.head))
    steps_per_epoch = len(examples) / train.batch_size
    phase = Phase(
        steps=math.ceil(train.epochs * steps_per_epoch),
        batch_size=train.batch_size,
        micro_batch_size=train.micro_batch_size,
        lr=config.optimizer.lr,
        warmup=train.warmup,
        max_length=task.max_length,
        load=load,
        evaluate=evaluate if data.evals else None,
        identity=data.identity | {f"train.{key}": getattr(train, key) for key in ("epochs", "batch_size", "warmup")},
        length_setting="train.epochs",
        optional_identity=_optional_identity(config),
        trained_length=after_training(data.init.trained_length, data.train.encoded.longest),
    )
    return Job(
        kind="finetune",
        encoder_config=encoder_config,
        objectives={"task": Objective()},
        num_parameters=count_parameters(lambda: TaskModel(encoder_config, data.head)),
        build_model=lambda: load_task_model(data.init, encoder_config, data.head, data.keeps_head),
        save_config_and_tokenizer=lambda config, trained_length, folder: save_task_config_and_tokenizer(
            folder, config, data.tokenizer, data.head, trained_length=trained_length, **fields
        ),
        phases=[phase],
        eval_every=max(math.ceil(steps_per_epoch), 1),
        init=config.init,
        facts={"data": data.summary()},
        is_regression=data.head.is_regression,
        best_by=deciding_score(config),
        evaluate_best=evaluate_best if config.checkpoint.keep_best else None,
        patience=train.patience,
        save_evaluation=store_threshold,
    )


def _optional_identity(config: FinetuneConfig) -> dict[str, Any]:
    settings = {name: getattr(config, name) for name in ("label_delimiter", "threshold", "class_weights")}
    if config.checkpoint.keep_best:  # a run that began without it has lost its earlier epochs
        settings |= {"checkpoint.keep_best": True, "best_by": deciding_score(config)}
    return {name: value for name, value in settings.items() if value is not None}


def _predict(
    run: Evaluator, split: EncodedSet, output: Path, name: str, cluster: Cluster, threshold: float | None
) -> tuple[list[Prediction], float]:
    """Every rank gets all the predictions, and the first writes them."""
    logits, loss = run_model(run, split.encoded.examples)
    predictions = split.encoded.decode(logits)
    if "threshold" in predictions[0]:
        predictions = decided(split.items, predictions, threshold)
    predictions = prediction_rows(split.items, predictions, has_several_files(split.items))

    def write() -> None:
        lines = "".join(map(json_line, predictions))
        files.write_text(output / "predictions" / f"{name}.jsonl", lines)
        if "answer" in predictions[0]:  # as SQuAD's own script reads them
            answers = {row["id"]: row["answer"] for row in predictions}
            files.write_text(output / "predictions" / f"{name}.json", json.dumps(answers, indent=0))

    cluster.on_rank_zero(write)
    return predictions, loss


def _open_exported(
    model: Path, config: FinetuneConfig, data: Prepared, cluster: Cluster
) -> tuple[Evaluator, float | None]:
    """Return what runs the model in this folder, and its threshold if it has one."""
    size = config.train.micro_batch_size
    if size == "auto":
        size = math.ceil(config.train.batch_size / cluster.size)
    run = cluster.on_every_rank(
        lambda: inference(open_model(str(model)), data.head, config.train.precision, cluster, size)
    )
    return run, cluster.on_rank_zero(lambda: stored_threshold(open_model(str(model))))


def _predict_tests(config: FinetuneConfig, data: Prepared, model: Path, cluster: Cluster) -> None:
    run, threshold = _open_exported(model, config, data, cluster)
    for name, split in data.tests.items():
        predictions, _ = _predict(run, split, model.parent, set_name("test", name), cluster, threshold)
        if config.task in GLUE:
            which = submitted_set(name, split.items[0].origin.file) if config.task == "mnli" else name
            file, text = submission(GLUE[config.task], which, predictions)
            cluster.on_rank_zero(functools.partial(files.write_text, model.parent / "submission" / file, text))


def _mean_and_std(runs: Sequence[Scores]) -> dict[str, Any]:
    """Return each score's mean and sample standard deviation. Both are None if any run's score is undefined."""
    means: Scores = dict.fromkeys(runs[0])
    deviations: Scores = dict.fromkeys(runs[0])
    for name in means:
        values = [score for score in (run[name] for run in runs) if score is not None]
        if len(values) < len(runs):
            continue
        means[name] = statistics.mean(values)
        if len(values) > 1:
            deviations[name] = statistics.stdev(values)
    return {**means, "std": deviations}


def _write_results(config: FinetuneConfig, data: Prepared, cluster: Cluster, scores: dict[str, Any]) -> dict[str, Any]:
    """The classes come before the overall scores, which they would otherwise push off a terminal."""
    runs = [Path(_config_for_seed(config, seed).output) for seed in config.seeds] or [Path(config.output)]
    per_class = cluster.on_rank_zero(lambda: per_class_results(runs))
    results = {"format_version": FORMAT_VERSION, "task": config.task, **per_class, **scores, "data": data.summary()}
    if data.evals and (caution := optimism(config, data.task)):
        results["optimistic"] = caution
    text = json.dumps(results, indent=2, ensure_ascii=False) + "\n"
    cluster.on_rank_zero(lambda: files.write_text(Path(config.output) / RESULTS, text))
    return results
