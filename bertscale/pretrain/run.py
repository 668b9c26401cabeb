"""`bertscale train`: masked-token and next-sentence pretraining, as a job for the step loop."""

import dataclasses
import logging
import math
from pathlib import Path

from bertscale.config.train import PhaseConfig, TrainConfig
from bertscale.data.manifest import Manifest, load_shard_tokenizer, read_manifest
from bertscale.data.order import ExampleStream
from bertscale.errors import UserError
from bertscale.model.config import EncoderConfig
from bertscale.model.families import new_encoder_config
from bertscale.model.folder import ModelFolder, open_model, save_config_and_tokenizer
from bertscale.model.pretraining import PretrainingModel
from bertscale.pretrain import initial_weights
from bertscale.pretrain.batches import PAPER_MASK_RATE, training_loader
from bertscale.pretrain.evaluate import check_length, has_pairs, other_tokenizer, validation
from bertscale.pretrain.objectives import pretraining_objectives
from bertscale.text.tokenizer import Tokenizer, load_tokenizer
from bertscale.train.checkpoint.store import saved_encoder_config
from bertscale.train.estimates.costs import count_parameters
from bertscale.train.job import Job, Phase
from bertscale.train.launch import Outcome, launched

logger = logging.getLogger(__name__)


def pretrain(config: TrainConfig) -> Outcome:
    def job() -> Job:
        # Once a run has a checkpoint, it must not depend on init=, which may have been pruned or trained further since.
        return pretraining_job(config, saved_encoder_config(Path(config.output)) if config.init else None)

    with launched(config) as launch:
        return launch.run(launch.cluster.on_every_rank(job), config)


def pretraining_job(config: TrainConfig, saved: EncoderConfig | None = None) -> Job:
    """Describe the run for the step loop. `saved` is the encoder config of its checkpoints, if it has any."""
    tokenizer = load_shard_tokenizer(config.data)
    manifests = {section: read_manifest(settings.data) for section, settings in config.all_phases().items()}
    init = open_model(config.init) if config.init and not saved else None
    encoder_config = saved.with_dropout(config.model.dropout) if saved else _encoder_config(config, init, tokenizer)
    next_sentence = config.objective.pairs and all(map(has_pairs, manifests.values()))
    objectives = pretraining_objectives(encoder_config, next_sentence)

    phases = []
    for number, (section, settings) in enumerate(_phase_settings(config, manifests["train"]).items()):
        manifest = manifests[section]
        _check_shards(config, settings.data, manifest, tokenizer, encoder_config)
        stream = _example_stream(config, settings.data, manifest, number)
        mask_rate = config.objective.mask_rate or manifest.settings.get("mask_rate", PAPER_MASK_RATE)
        identity = _identity(section, settings, manifest) | {f"phase {number + 1}": section}
        if number == 0:
            identity |= _run_identity(config, next_sentence)
        phase = Phase(
            steps=settings.steps,
            batch_size=settings.batch_size,
            micro_batch_size=settings.micro_batch_size,
            lr=settings.lr,
            warmup=settings.warmup,
            max_length=manifest.max_length,
            load=training_loader(stream, config.objective.masks, mask_rate, next_sentence, tokenizer),
            evaluate=validation(settings.data, manifest, tokenizer, config.train.eval_examples, objectives),
            identity=identity,
            length_setting=f"{section}.steps",
            output_share=mask_rate,
            logits_per_token=mask_rate * encoder_config.vocab_size,
            epoch_size=_count_examples(manifest),
            tokens_per_example=_tokens_per_example(manifest),
        )
        phases.append(phase)

    def build_model() -> PretrainingModel:
        model = initial_weights.init_weights(encoder_config, next_sentence)
        if init:
            initial_weights.load_pretrained(model, init, load_tokenizer(init.source), tokenizer)
            return model
        if config.model.scaled_init:
            initial_weights.fan_in_init(model, encoder_config)
        if config.model.frequency_bias:
            initial_weights.set_frequency_bias(model, _example_stream(config, config.data, manifests["train"], 0))
        return model

    saved_tokenizer = tokenizer.with_segments() if encoder_config.has_segments else tokenizer
    return Job(
        kind="pretrain",
        encoder_config=encoder_config,
        objectives=objectives,
        num_parameters=count_parameters(lambda: PretrainingModel(encoder_config, next_sentence)),
        build_model=build_model,
        save_config_and_tokenizer=lambda folder: save_config_and_tokenizer(
            folder, encoder_config, saved_tokenizer, encoder_config.pretraining_class(next_sentence)
        ),
        phases=phases,
        eval_every=config.train.eval_every,
        init=config.init,
        facts={_key(section, "data"): manifest.summary() for section, manifest in manifests.items()},
        hours=config.train.hours,
    )


def _phase_settings(config: TrainConfig, first_manifest: Manifest) -> dict[str, PhaseConfig]:
    """Return each phase's settings by its section, with `train.tokens` turned into the first phase's steps."""
    sections = config.all_phases()
    if config.train.tokens is None:
        return sections
    steps = math.ceil(config.train.tokens / (config.train.batch_size * _tokens_per_example(first_manifest)))
    later_steps = sum(phase.steps for phase in config.phases.values())
    if later_steps:
        logger.warning(f"train.tokens sets the first phase to {steps:,} steps. Later phases add {later_steps:,} more.")
    return sections | {"train": dataclasses.replace(sections["train"], steps=steps)}


def _check_shards(
    config: TrainConfig, data: str, manifest: Manifest, tokenizer: Tokenizer, encoder_config: EncoderConfig
) -> None:
    if manifest.tokenizer_fingerprint != tokenizer.fingerprint:
        raise UserError(f"The shards in {data} and in {config.data} were made with different tokenizers.")
    if not _count_examples(manifest):
        raise UserError(f"{data} has no training examples.")
    check_length(data, manifest, encoder_config, config.init)


def _example_stream(config: TrainConfig, data: str, manifest: Manifest, phase_number: int) -> ExampleStream:
    return ExampleStream(data, manifest.train, seed=[config.seed, phase_number])


def _run_identity(config: TrainConfig, next_sentence: bool) -> dict[str, object]:
    """Return what decides the whole run's result, beyond the settings that every job has."""
    objective = dataclasses.asdict(config.objective) | {"pairs": next_sentence}
    return {
        **{f"objective.{key}": value for key, value in objective.items()},
        "model.frequency_bias": config.model.frequency_bias,
        "model.scaled_init": config.model.scaled_init,
        "init": config.init,
    }


def _encoder_config(config: TrainConfig, init: ModelFolder | None, tokenizer: Tokenizer) -> EncoderConfig:
    """Return the config of a new model, or that of `init` with room for the tokens that the shards add."""
    if init is None:
        return new_encoder_config(config.model, tokenizer)
    if not tokenizer.extends(load_tokenizer(init.source)):
        raise other_tokenizer(config.data, init.source)
    if config.recipe == "fast" and init.config.hidden_size != config.model.hidden_size:
        logger.warning(
            f"recipe=fast picks its learning rate by model=, and init={init.source} has another width. "
            f"It is {config.optimizer.lr:g}: if you did not choose that, set optimizer.lr."
        )
    vocab_size = max(init.config.vocab_size, tokenizer.size)
    return dataclasses.replace(init.with_dropout(config.model.dropout), vocab_size=vocab_size)


def _count_examples(manifest: Manifest) -> int:
    return sum(file.rows for file in manifest.train)


def _tokens_per_example(manifest: Manifest) -> float:
    return max(1, sum(file.tokens for file in manifest.train)) / max(1, _count_examples(manifest))


def _identity(section: str, settings: PhaseConfig, manifest: Manifest) -> dict[str, object]:
    shards = f"shards {manifest.fingerprint} of {_count_examples(manifest):,} examples"
    values = dataclasses.asdict(settings) | {"data": shards}
    return {_key(section, name): values[name] for name in ("data", "steps", "batch_size", "warmup", "lr")}


def _key(section: str, name: str) -> str:
    """Return the key of a phase's setting as a user types it. The first phase's keys are spread over the top level."""
    key = f"{section}.{name}"
    return {"train.data": "data", "train.lr": "optimizer.lr"}.get(key, key)
