"""The public Python functions, one for each command.

Each takes the command's settings as typed (`"train.steps=100"`) or as keywords (`train={"steps": 100}`), and raises
`UserError` where the command would print a message. Imports are late, so that `--help` is instant and a machine that
only shards needs no torch.
"""

from __future__ import annotations

import re
from itertools import pairwise
from pkgutil import resolve_name
from typing import Any

from bertscale.errors import UserError

__all__ = [
    "UserError",
    "check",
    "dashboard",
    "demo",
    "evaluate",
    "export",
    "finetune",
    "inspect",
    "plan",
    "predict",
    "report",
    "shard",
    "train",
    "vocab",
]


def _run(
    command: str, schema: str, function: str, overrides: tuple[str, ...], settings: dict[str, Any], **more: Any
) -> Any:
    from bertscale.config.compose import compose

    config = compose(resolve_name(f"bertscale.config.{schema}"), command, overrides, settings)
    return resolve_name(f"bertscale.{function}")(config, **more)


def demo(*overrides: str, **settings: Any) -> Any:
    """Run the whole job on text that ships with Python: vocabulary, shards, training, filled-in masks.

    bertscale demo output=runs/demo
    """
    return _run("demo", "train:DemoConfig", "demo:demo", overrides, settings)


def vocab(*overrides: str, **settings: Any) -> Any:
    """Train a WordPiece vocabulary on a corpus.

    bertscale vocab input=corpus/ output=tokenizer size=30522
    """
    return _run("vocab", "corpus:VocabConfig", "vocab:train_vocab", overrides, settings)


def shard(*overrides: str, **settings: Any) -> Any:
    """Turn a corpus into Arrow shards of masked sentence pairs. Words that start with -- go to Beam.

    bertscale shard input=corpus/ output=shards tokenizer=google-bert/bert-base-uncased
    """
    if beam_options := [word for word in overrides if word.startswith("--")]:
        if any(option.startswith("--") and not re.search("^-|=", word) for option, word in pairwise(overrides)):
            raise UserError("Join each Beam option to its value, as in --runner=DaskRunner.")
        settings = {"beam_options": beam_options, **settings}
    overrides = tuple(word for word in overrides if not word.startswith("--"))
    return _run("shard", "corpus:ShardConfig", "pipelines.shard_corpus:shard_corpus", overrides, settings)


def inspect(*overrides: str, **settings: Any) -> Any:
    """Verify shards, and show what became of the text.

    bertscale inspect data=shards
    """
    return _run("inspect", "corpus:InspectConfig", "data.inspection:inspect_shards", overrides, settings)


def check(*overrides: str, **settings: Any) -> Any:
    """Test that a machine or cluster computes rightly, and time a job on it. Launch it as you would the job.

    bertscale check model=base train.batch_size=256
    """
    return _run("check", "plan:CheckConfig", "pretrain.check.command:check", overrides, settings)


def plan(*overrides: str, **settings: Any) -> Any:
    """Estimate the memory and the hours that a run needs, before it is queued.

    bertscale plan model=large max_length=128 gpu=h100 num_gpus=8
    """
    from bertscale.config.compose import as_typed

    return _run(
        "plan", "plan:PlanConfig", "pretrain.plan:plan", overrides, settings, given=as_typed(overrides, settings)
    )


def train(*overrides: str, **settings: Any) -> Any:
    """Pretrain on shards, or resume. `deepspeed launch/train.py` runs the same job on many ranks.

    bertscale train data=shards output=run model=mini train.steps=10000
    """
    return _run("train", "train:TrainConfig", "pretrain.run:pretrain", overrides, settings)


def evaluate(*overrides: str, **settings: Any) -> Any:
    """Score a model on the validation shards.

    bertscale evaluate init=run/model data=shards
    """
    return _run("evaluate", "train:EvaluateConfig", "pretrain.evaluate:evaluate", overrides, settings)


def finetune(*overrides: str, **settings: Any) -> Any:
    """Fine-tune a model on a labelled task, and score it.

    bertscale finetune init=run/model task=stsb data=STS-B output=stsb-run
    """
    return _run("finetune", "finetune:FinetuneConfig", "finetune.run:finetune", overrides, settings)


def predict(*overrides: str, **settings: Any) -> Any:
    """Fill in [MASK], or apply a fine-tuned model, to a text or to each line of a file.

    bertscale predict init=run/model text="Paris is the [MASK] of France."
    """
    return _run("predict", "finetune:PredictConfig", "finetune.predict:predict", overrides, settings)


def export(*overrides: str, **settings: Any) -> Any:
    """Turn a checkpoint into a Hugging Face model folder.

    bertscale export run=run output=model
    """
    return _run("export", "train:ExportConfig", "train.checkpoint.export:export", overrides, settings)


def report(*overrides: str, **settings: Any) -> Any:
    """Write one self-contained HTML page about a run, or several laid over each other.

    bertscale report run=run
    """
    return _run("report", "monitor:ReportConfig", "monitor.report:report", overrides, settings)


def dashboard(*overrides: str, **settings: Any) -> Any:
    """Create a W&B workspace for bertscale's metrics.

    bertscale dashboard entity=my-team project=bertscale
    """
    return _run("dashboard", "monitor:DashboardConfig", "monitor.dashboard:dashboard", overrides, settings)
