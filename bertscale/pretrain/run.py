"""`bertscale train`: masked-token and next-sentence pretraining, as a job for the step loop."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

from bertscale.config.train import TrainConfig
from bertscale.data.manifest import load_shard_tokenizer
from bertscale.data.mixture import ShardSet
from bertscale.data.shard_tokenizers import warn_of_other_frame
from bertscale.model.config import EncoderConfig
from bertscale.model.families import new_encoder_config
from bertscale.model.folder import ModelFolder, open_model, save_config_and_tokenizer
from bertscale.model.pretraining import PretrainingModel
from bertscale.pretrain import initial_weights
from bertscale.pretrain.evaluate import other_tokenizer
from bertscale.pretrain.objectives import pretraining_objectives
from bertscale.pretrain.phases import first_stream, pretraining_phases, with_rope_theta
from bertscale.pretrain.sets import data_key, open_sets
from bertscale.runtime.hub_commits import build_from_same_commits
from bertscale.text.tokenizer import Tokenizer, load_tokenizer
from bertscale.train.checkpoint import history
from bertscale.train.checkpoint.mirror import mirrored_encoder_config
from bertscale.train.checkpoint.store import saved_encoder_config
from bertscale.train.estimates.costs import count_parameters
from bertscale.train.job import Job
from bertscale.train.launch import Outcome, launched

logger = logging.getLogger(__name__)


def pretrain(config: TrainConfig) -> Outcome:
    with launched(config) as launch:
        # Once a run has a checkpoint, it must not depend on init=, which may have been pruned or trained further since.
        saved = launch.cluster.on_rank_zero(lambda: _saved_encoder_config(config) if config.init else None)
        return launch.run(build_from_same_commits(launch.cluster, lambda: pretraining_job(config, saved)), config)


def _saved_encoder_config(config: TrainConfig) -> EncoderConfig | None:
    run = Path(config.output)
    if config.checkpoint.mirror:
        return mirrored_encoder_config(run, config.checkpoint.mirror)
    return saved_encoder_config(run, history.read(run))


def pretraining_job(config: TrainConfig, saved: EncoderConfig | None = None) -> Job:
    """Describe the run for the step loop. `saved` is the encoder config of its checkpoints, if it has any."""
    sets = open_sets(config)
    first_data = sets["train"][0].location
    tokenizer = load_shard_tokenizer(first_data)
    init = open_model(config.init) if config.init and not saved else None
    if saved:
        encoder_config = saved.with_dropout(config.model.dropout)
    else:
        encoder_config = _encoder_config(config, init, tokenizer, first_data)
    if config.model.global_rope_theta:
        encoder_config = with_rope_theta(encoder_config, "train", config.model.global_rope_theta)
    if encoder_config.has_segments and tokenizer.frame.separators == 1:  # in RoBERTa's frame, `</s></s>` does their job
        tokenizer = tokenizer.with_segments()
    next_sentence = config.objective.pairs and all(one.manifest.has_pairs for phase in sets.values() for one in phase)
    objectives = pretraining_objectives(encoder_config, next_sentence)
    phases = list(pretraining_phases(config, sets, tokenizer, encoder_config, objectives))

    def build_model() -> PretrainingModel:
        model = initial_weights.init_weights(encoder_config, next_sentence)
        if init:
            initial_weights.load_pretrained(model, init, load_tokenizer(init.source), tokenizer)
            return model
        if config.model.scaled_init:
            initial_weights.fan_in_init(model, encoder_config)
        if config.model.frequency_bias:
            initial_weights.set_frequency_bias(model, first_stream(config, sets["train"]))
        return model

    return Job(
        kind="pretrain",
        encoder_config=encoder_config,
        objectives=objectives,
        num_parameters=count_parameters(lambda: PretrainingModel(encoder_config, next_sentence)),
        build_model=build_model,
        save_config_and_tokenizer=lambda encoder, folder: save_config_and_tokenizer(
            folder, encoder, tokenizer, encoder.pretraining_class(next_sentence)
        ),
        phases=phases,
        eval_every=config.train.eval_every,
        eval_at_start=config.train.eval_at_start,
        init=config.init,
        facts=_facts(sets),
        hours=config.train.hours,
    )


def _encoder_config(config: TrainConfig, init: ModelFolder | None, tokenizer: Tokenizer, data: str) -> EncoderConfig:
    """Return the config of a new model, or that of `init` with room for the tokens that the shards add."""
    if init is None:
        return new_encoder_config(config.model, tokenizer)
    own_tokenizer = load_tokenizer(init.source)
    if not tokenizer.extends(own_tokenizer):
        raise other_tokenizer(data, init.source)
    warn_of_other_frame(data, tokenizer, own_tokenizer, "The model will be trained and saved with the shards' frame.")
    if config.recipe == "fast" and init.config.hidden_size != config.model.hidden_size:
        logger.warning(
            f"recipe=fast picks its learning rate by model=, and init={init.source} has another width. "
            f"It is {config.optimizer.lr:g}: if you did not choose that, set optimizer.lr."
        )
    vocab_size = max(init.config.vocab_size, tokenizer.size)
    return dataclasses.replace(init.with_dropout(config.model.dropout), vocab_size=vocab_size)


def _facts(sets: dict[str, list[ShardSet]]) -> dict[str, Any]:
    return {
        data_key(section, one): one.manifest.summary() | ({} if one.name is None else {"share": one.share})
        for section, members in sets.items()
        for one in members
    }
