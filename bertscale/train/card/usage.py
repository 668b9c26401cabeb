"""A card's example: a function `predict`, in stock `transformers`, that does what `bertscale predict` does."""

from typing import Any, NamedTuple

from bertscale.model.heads import Head

_LOCATION = 'MODEL = "."  # this folder, or its id on the Hub'

_FILL_MASK = """\
from transformers import pipeline

{location}
predict = pipeline("fill-mask", model=MODEL)
print(predict(f"Paris is the {{predict.tokenizer.mask_token}} of France."))
"""

_SEQUENCE = """\
from transformers import pipeline

{location}
classifier = pipeline("text-classification", model=MODEL)
{thresholds}

def predict({parameters}):
    scores = classifier({inputs}, truncation=True, top_k=None)
    return {result}


print(predict({arguments}))
"""

_THRESHOLDS = """\
config = classifier.model.config
thresholds = dict.fromkeys(config.label2id, {threshold}) | config.bertscale_task.get("label_thresholds", {{}})
"""

_TAGGING = """\
from transformers import pipeline

{location}
predict = pipeline("token-classification", model=MODEL, aggregation_strategy="{strategy}", stride={overlap})
print(predict("Anna lives in Oslo."))
"""

# `transformers` 5 has no pipeline for this.
_ANSWERING = """\
import torch
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

{location}
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForQuestionAnswering.from_pretrained(MODEL)


@torch.no_grad()
def predict(question, passage):
    room = tokenizer.model_max_length - tokenizer.num_special_tokens_to_add(pair=True)
    overlap = max(room - len(tokenizer.tokenize(question)) - {stride}, 0)
    windows = tokenizer(
        question, passage, truncation="only_second", stride=overlap, padding=True, return_tensors="pt",
        return_overflowing_tokens=True, return_offsets_mapping=True,
    )
    outputs = model(**{{name: windows[name] for name in tokenizer.model_input_names}})
    sums = outputs.start_logits[:, :, None] + outputs.end_logits[:, None, :]  # [window, first, last]
    inside = torch.tensor([[part == 1 for part in window.sequence_ids] for window in windows.encodings])
    is_span = (inside[:, :, None] & inside[:, None, :]).triu().tril({max_answer_length} - 1)
    window, first, last = torch.unravel_index(sums.where(is_span, -torch.inf).argmax(), sums.shape)
{no_answer}\
    offsets = windows["offset_mapping"][window]
    return passage[offsets[first, 0] : offsets[last, 1]].strip()


print(predict("Where?", "Anna lives in Oslo."))
"""

_NO_ANSWER = """\
    if sums[:, 0, 0].min() - sums[window, first, last] > {null_threshold}:
        return ""
"""


class Usage(NamedTuple):
    pipeline_tag: str  # the Hub's name for the task
    example: str


def usage(head: Head | None, fields: dict[str, Any], task: dict[str, Any]) -> Usage:
    """`fields` are those of `config.json`, and `task` has the settings of the model's fine-tuning."""
    if head is None:
        return Usage("fill-mask", _FILL_MASK.format(location=_LOCATION))
    if head.kind == "token":
        overlap = max(task["max_length"] - 2 - task["stride"], 0)  # two tokens frame each window
        strategy = "simple" if task.get("tags_tokens") else "first"
        return Usage("token-classification", _TAGGING.format(location=_LOCATION, overlap=overlap, strategy=strategy))
    if head.kind == "span":
        no_answer = "" if task["null_threshold"] is None else _NO_ANSWER.format(**task)
        return Usage("question-answering", _ANSWERING.format(location=_LOCATION, no_answer=no_answer, **task))
    return Usage("text-classification", _sequence_example(fields["problem_type"], task))


def _sequence_example(problem_type: str, task: dict[str, Any]) -> str:
    results = {
        "single_label_classification": "scores[0]",
        "multi_label_classification": '[one for one in scores if one["score"] >= thresholds[one["label"]]]',
        "regression": 'scores[0]["score"]',
    }
    takes_pairs = task["has_pairs"]
    return _SEQUENCE.format(
        location=_LOCATION,
        thresholds=_THRESHOLDS.format(**task) if problem_type == "multi_label_classification" else "",
        parameters="text, pair" if takes_pairs else "text",
        inputs='{"text": text, "text_pair": pair}' if takes_pairs else "text",
        arguments='"A first text.", "A second text."' if takes_pairs else '"A text."',
        result=results[problem_type],
    )
