"""One file for each kind of task. Each provides what `finetune.kind.TaskKind` lists."""

from bertscale.finetune.kind import TaskKind
from bertscale.finetune.tasks import classification, multilabel, question_answering, regression, tagging
from bertscale.model.heads import Head


def kind_of_task(name: str) -> TaskKind:
    """Return the module that handles `task=name`."""
    if name in ("regress", "stsb"):
        return regression
    if name == "multilabel":
        return multilabel
    if name == "ner":
        return tagging
    if name in ("squad", "squad2"):
        return question_answering
    return classification


def kind_of_head(head: Head) -> TaskKind:
    """Return the module that handles a stored head, which may have been trained elsewhere."""
    if head.is_regression:
        return regression
    if head.is_multilabel:
        return multilabel
    if head.kind == "token":
        return tagging
    if head.kind == "span":
        return question_answering
    return classification
