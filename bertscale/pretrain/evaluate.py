"""Scoring a model on validation shards: during pretraining, and as `bertscale evaluate`."""

import itertools
from collections.abc import Callable
from typing import Any

from bertscale.config.train import EvaluateConfig
from bertscale.data.manifest import Manifest, load_shard_tokenizer, read_manifest
from bertscale.data.order import ExampleStream
from bertscale.errors import UserError
from bertscale.model.config import EncoderConfig
from bertscale.model.fill_mask import load_masked_model
from bertscale.model.folder import open_model
from bertscale.model.loss import LossOutput, sums_of
from bertscale.model.pretraining import PretrainingBatch
from bertscale.pretrain.batches import collate
from bertscale.pretrain.objectives import pretraining_objectives
from bertscale.runtime import hardware
from bertscale.runtime.cluster import Cluster
from bertscale.runtime.faults import explaining_faults
from bertscale.runtime.feed import Evaluator, evaluator
from bertscale.text.tokenizer import Tokenizer, load_tokenizer
from bertscale.train import metrics
from bertscale.train.job import Evaluation, Objective, loss_weights

NUM_FILLS = 8


def evaluate(config: EvaluateConfig) -> dict[str, float]:
    manifest = read_manifest(config.data)
    tokenizer = load_shard_tokenizer(config.data)
    folder = open_model(config.init)
    if load_tokenizer(config.init).fingerprint != tokenizer.fingerprint:
        raise other_tokenizer(config.data, config.init)
    check_length(config.data, manifest, folder.config, config.init)
    with explaining_faults():
        model = load_masked_model(folder, has_pairs(manifest))
        objectives = pretraining_objectives(folder.config, model.next_sentence)
        validate = validation(config.data, manifest, tokenizer, config.train.eval_examples, objectives)
        if validate is None:
            raise UserError(f"data={config.data} has no validation examples. Shard the corpus with holdout= above 0.")
        device = hardware.local_device()
        precision = hardware.choose_precision(config.train.precision, device)
        model.to(device, hardware.DTYPES[precision])
        evaluation = validate(evaluator(model, Cluster(0, 1, device), config.train.micro_batch_size))
    return metrics.under("eval", evaluation.metrics)


def has_pairs(manifest: Manifest) -> bool:
    return manifest.settings.get("pair_task") != "none"


def other_tokenizer(data: str, init: str) -> UserError:
    return UserError(
        f"The shards in {data} were made with another tokenizer than that of init={init}, so their ids mean other "
        f"words to it. Shard the corpus with tokenizer={init}."
    )


def check_length(data: str, manifest: Manifest, encoder_config: EncoderConfig, init: str | None) -> None:
    """Refuse shards whose examples are longer than the model takes."""
    limit = encoder_config.max_position_embeddings
    if manifest.max_length > limit:
        remedy = "" if init else f", or set model.max_position_embeddings={manifest.max_length}"
        raise UserError(
            f"The examples in {data} have up to {manifest.max_length} tokens, and the model takes "
            f"{limit}. Shard with max_length={limit}{remedy}."
        )


def validation(
    data: str, manifest: Manifest, tokenizer: Tokenizer, cap: int, objectives: dict[str, Objective]
) -> Callable[[Evaluator], Evaluation] | None:
    """Return a function that scores a model, or None if there are no validation examples.

    It scores the same examples, with their stored masks, whatever the run's seed.
    """
    count = min(cap, sum(file.rows for file in manifest.validation))
    stream = ExampleStream(data, manifest.validation, seed=[])

    def load(start: int, stop: int) -> PretrainingBatch:
        return collate(stream.read(start, stop), next_sentence="nsp" in objectives)

    def validate(run: Evaluator) -> Evaluation:
        total: dict[str, float] = {}
        predicted: list[int] = []
        for sums, predictions in run(load, count, _sums_and_predictions):
            total = metrics.add(total, sums)
            predicted += predictions
        scores = metrics.means(total, loss_weights(objectives)) | {"examples": count}
        first_examples = load(0, min(count, NUM_FILLS))
        return Evaluation(scores, _fills(first_examples, predicted, tokenizer))

    return validate if count else None


def _sums_and_predictions(
    batch: PretrainingBatch, results: dict[str, LossOutput]
) -> tuple[dict[str, float], list[int]]:
    sums: dict[str, float] = {f"{name}/targets": count for name, count in batch.num_targets().items()}
    sums |= {key: float(value) for key, value in sums_of(results).items()}
    return sums, results["mlm"].outputs.tolist()


def _fills(batch: PretrainingBatch, predicted: list[int], tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """Return each example's text, with what its masks hide and what the model took them for."""
    ids = batch.tokens.input_ids.tolist()
    assert batch.tokens.output_indices is not None
    labels = batch.masked_labels.tolist()
    targets = zip(labels, predicted[: len(labels)], strict=True)
    masked_indices = batch.tokens.output_indices[batch.masked].tolist()
    answers = dict(zip(masked_indices, targets, strict=True))
    fills = []
    for start, stop in itertools.pairwise(batch.tokens.spans.cu_seqlens.tolist()):
        shown = [answers[index] for index in range(start, stop) if ids[index] == tokenizer.mask_id]
        fills.append(
            {
                "text": tokenizer.decode(ids[start:stop]),
                "expected": [tokenizer.backend.id_to_token(label) for label, _ in shown],
                "predicted": [tokenizer.backend.id_to_token(guess) or "" for _, guess in shown],
            }
        )
    return fills
