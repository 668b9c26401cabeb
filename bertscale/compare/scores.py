"""From the cells' results to means, standard errors, and what a reader must know about them."""

import math
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence

from bertscale.compare.cells import Cell, CellResult
from bertscale.compare.comparison import Comparison, Difference, Estimate, ModelScores, TaskFacts, TaskScore, Trial
from bertscale.compare.models import Model
from bertscale.compare.suite import FinetuningTask, PairsTask, Suite, Task
from bertscale.config.compare import CompareConfig

Finished = Sequence[tuple[Cell, CellResult]]


def summarize(config: CompareConfig, suite: Suite, models: Sequence[Model], finished: Finished) -> Comparison:
    columns: dict[str, ModelScores] = {}
    notes: list[str] = []
    for model in models:
        own = [(cell, result) for cell, result in finished if cell.model is model]
        scores = {task.name: _task_score(task, [one for one in own if one[0].task is task]) for task in suite.tasks}
        difference = None
        if first := next(iter(columns.values()), None):
            less = {name: _paired_difference(score, first.tasks[name]) for name, score in scores.items()}
            difference = Difference(less, *_means(less, suite))
        columns[model.name] = ModelScores(model.weights, scores, *_means(scores, suite), difference)
        notes += _notes_on_model(model, scores)
    return Comparison(
        seeds=suite.seeds,
        tasks={task.name: TaskFacts(task.group, task.metric, _is_optimistic(task, finished)) for task in suite.tasks},
        models=columns,
        notes=[*notes, *_mixed_releases(finished), *_warnings(finished, columns)],
        failures=list(dict.fromkeys(_failures(finished))),
        output=config.output,
        format=config.format,
    )


def mean_of_seeds(scores: Sequence[float | None]) -> Estimate:
    """A mean of only the seeds that did not diverge would flatter, so there is none unless all have a score."""
    known = [score for score in scores if score is not None]
    if len(known) < len(scores):
        return Estimate(None, None)
    standard_error = statistics.stdev(known) / math.sqrt(len(known)) if len(known) > 1 else None
    return Estimate(statistics.fmean(known), standard_error)


def mean_of_tasks(scores: Sequence[Estimate]) -> Estimate:
    """The tasks' runs are independent, so their variances add up."""
    means = [score.mean for score in scores if score.mean is not None]
    errors = [score.standard_error for score in scores if score.standard_error is not None]
    if len(means) < len(scores):
        return Estimate(None, None)
    return Estimate(statistics.fmean(means), math.hypot(*errors) / len(scores) if len(errors) == len(scores) else None)


def _means(scores: Mapping[str, Estimate], suite: Suite) -> tuple[dict[str, Estimate], Estimate]:
    """Return the mean of each group of tasks, and that of all."""
    groups = {
        group: mean_of_tasks([scores[task.name] for task in suite.tasks if task.group == group])
        for group in dict.fromkeys(task.group for task in suite.tasks if task.group)
    }
    return groups, mean_of_tasks(list(scores.values()))


def _paired_difference(score: TaskScore, other: TaskScore) -> Estimate:
    """A seed gives both models the same order of examples, so what luck they share cancels."""
    if score.mean is None or other.mean is None:
        return Estimate(None, None)
    if not score.trials:
        return Estimate(score.mean - other.mean, 0.0)
    return mean_of_seeds([one - two for one, two in zip(_by_seed(score), _by_seed(other), strict=True)])


def _by_seed(score: TaskScore) -> list[float]:
    best = next(trial for trial in score.trials if trial.learning_rate == score.learning_rate)
    return [one for one in best.reported if one is not None]


def _task_score(task: Task, finished: Finished) -> TaskScore:
    if isinstance(task, PairsTask):
        [(_, result)] = finished
        accuracy = result.reported.get(task.metric)
        return TaskScore(accuracy, None if accuracy is None else 0.0, None, [])  # no seed changes it
    trials = []
    for learning_rate in task.learning_rates:
        results = [result for cell, result in finished if cell.learning_rate == learning_rate]
        dev = [result.dev.get(task.metric) for result in results]
        reported = [result.reported.get(task.metric) for result in results]
        trials.append(Trial(learning_rate, mean_of_seeds(dev).mean, dev, reported))
    dev_means = {number: trial.dev_mean for number, trial in enumerate(trials) if trial.dev_mean is not None}
    if not dev_means or any(result.failure for _, result in finished):  # the cell that failed may have been the best
        return TaskScore(None, None, None, trials)
    best = trials[max(dev_means, key=dev_means.__getitem__)]
    estimate = mean_of_seeds(best.reported)
    return TaskScore(estimate.mean, estimate.standard_error, best.learning_rate, trials)


def _is_optimistic(task: Task, finished: Finished) -> bool:
    if task.metric.startswith("best_"):  # SQuAD 2.0's, whose null threshold is chosen on the very set that is scored
        return True
    if isinstance(task, FinetuningTask) and len(task.learning_rates) > 1 and not task.score_file:
        return True
    return any(result.is_optimistic for cell, result in finished if cell.task is task)


def _notes_on_model(model: Model, scores: dict[str, TaskScore]) -> Iterator[str]:
    if model.description:
        yield f"{model.name}: {model.description}."
    for end, index in {"lowest": 0, "highest": -1}.items():
        swept = {name: score for name, score in scores.items() if len(score.trials) > 1}
        if names := [name for name, score in swept.items() if score.learning_rate == score.trials[index].learning_rate]:
            yield f"{model.name}: the {end} learning rate was the best on {', '.join(names)}. Try one beyond it."


def _mixed_releases(finished: Finished) -> Iterator[str]:
    """A stored cell keeps the defaults that it ran with, as a stored run does."""
    tuned = [(cell, result) for cell, result in finished if cell.learning_rate is not None and not result.failure]
    for task in dict.fromkeys(cell.task.name for cell, _ in tuned):
        if len({result.version for cell, result in tuned if cell.task.name == task}) > 1:
            yield (
                f"{task}: an earlier release ran some of its cells, with other defaults, so its scores may differ for "
                "that reason alone. A new output= runs them all alike."
            )


def _warnings(finished: Finished, columns: dict[str, ModelScores]) -> Iterator[str]:
    """Name each cell with no score. Of the other warnings, give those of the cells that are in the table, once.

    Those that differ only in their figures are one warning, which has the figures of its first cell.
    """
    alike: dict[str, list[tuple[Cell, str]]] = {}
    for cell, result in finished:
        if result.has_diverged:
            yield f"{cell}: diverged."
        elif not result.failure and None in (result.dev[cell.task.metric], result.reported[cell.task.metric]):
            yield f"{cell}: its {cell.task.metric} is undefined."
        if cell.learning_rate == columns[cell.model.name].tasks[cell.task.name].learning_rate:
            for warning in result.warnings:
                alike.setdefault(re.sub(r"\d+([.,]\d+)*", "0", warning), []).append((cell, warning))
    for found in alike.values():
        models_by_task: dict[str, dict[str, None]] = {}
        for cell, _ in found:
            models_by_task.setdefault(cell.task.name, {})[cell.model.name] = None
        places = (
            task if len(names) == len(columns) else f"{' and '.join(names)} on {task}"
            for task, names in models_by_task.items()
        )
        first, warning = found[0]
        source = f" (The figures are those of {first}.)" if any(other != warning for _, other in found) else ""
        yield f"{', '.join(places)}: {warning}{source}"


def _failures(finished: Finished) -> Iterator[str]:
    for cell, result in finished:
        if result.failure:
            yield f"{cell.model.name} failed on {cell.task.name}: {result.failure}"
