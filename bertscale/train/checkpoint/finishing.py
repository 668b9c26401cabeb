"""What a model folder has that its checkpoint lacks: a card, and a tokenizer that cuts a text where `predict` does."""

import json
from collections.abc import Sequence
from pathlib import Path

from bertscale.model.folder import open_model
from bertscale.train.card.page import Card
from bertscale.train.progress import Progress

CARD = "README.md"


def finish_model_folder(folder: Path, checkpoints: Sequence[Progress]) -> None:
    """`folder` has the files of a checkpoint, and the weights of one or the mean of several. Any release's will do."""
    model = open_model(str(folder))
    if model.task:
        _limit_tokenizer(folder / "tokenizer_config.json", model.task["max_length"])
    (folder / CARD).write_text(Card(model, checkpoints).text(), encoding="utf-8")


def _limit_tokenizer(path: Path, max_length: int) -> None:
    settings = json.loads(path.read_bytes()) | {"model_max_length": max_length}
    path.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
