"""A continued model has its own shape, dropout and learning rate, whatever `model` says."""

import dataclasses
from collections.abc import Collection
from typing import Any

import yaml

from bertscale.config.groups import read_config_file
from bertscale.config.train import ModelConfig, TrainConfig
from bertscale.model.config import EncoderConfig

_CONTINUED_RATE_TIMES_WIDTH = 0.0128  # 1e-4 for BERT-Tiny, and 1.7e-5 for Base; docs/continuing.md has the runs


def continued_rate(encoder: EncoderConfig) -> float:
    """Return the fast recipe's peak learning rate for a trained model, which a new model's rate would damage."""
    return float(f"{_CONTINUED_RATE_TIMES_WIDTH / encoder.hidden_size:.1e}")


def with_rate(config: TrainConfig, keys: Collection[str], rate: float) -> TrainConfig:
    """Set `optimizer.lr`, and the rate of each later phase whose key is among `keys`."""
    phases = {
        name: dataclasses.replace(phase, lr=rate) if f"phases.{name}.lr" in keys else phase
        for name, phase in config.phases.items()
    }
    return dataclasses.replace(config, optimizer=dataclasses.replace(config.optimizer, lr=rate), phases=phases)


def true_settings(config: TrainConfig, encoder: EncoderConfig) -> ModelConfig:
    """Return the settings that describe the run's model. With the same `init`, they give the same run."""
    if not config.init:
        return config.model
    return dataclasses.replace(config.model, **_shape(encoder), dropout=_one_dropout(encoder), matching_head=False)


def unused_settings_warnings(config: TrainConfig, encoder: EncoderConfig, chosen: Collection[str]) -> list[str]:
    """Point out each of the keys that the user has `chosen` whose value has no effect.

    A run's config.yaml sets every key, so one that has its default is passed over.
    """
    warnings = _overruled_by_init(config, encoder, chosen) if config.init else []
    window = config.model.local_attention
    has_own_window = "model.local_attention" in chosen and window != _defaults("model/_common")["local_attention"]
    if has_own_window and not hasattr(encoder, "local_attention"):
        warnings.append(f"A {encoder.model_type} model has no window, and ignores model.local_attention={window}.")
    pairs = config.minimal_pairs
    has_own_limit = "minimal_pairs.limit" in chosen and pairs.limit != _defaults("train")["minimal_pairs"]["limit"]
    if has_own_limit and not pairs.data:
        warnings.append("minimal_pairs.limit= has no effect without minimal_pairs.data=.")
    return warnings


def _defaults(name: str) -> Any:
    return yaml.safe_load(read_config_file(name).body)


def _overruled_by_init(config: TrainConfig, encoder: EncoderConfig, chosen: Collection[str]) -> list[str]:
    own = _shape(encoder) | {"frequency_bias": False, "matching_head": False}
    if not config.is_fast_recipe:  # those recipes set it themselves
        own["scaled_init"] = False
    given = dataclasses.asdict(config.model)
    asked_for = {*chosen, "model.matching_head"}  # whoever names recipe=transfer asks for that too
    unused = [name for name in own if f"model.{name}" in asked_for and given[name] != own[name]]
    if not unused:
        return []
    listed = ", ".join(f"model.{name}={str(given[name]).lower()}" for name in unused)
    return [f"init={config.init} keeps its weights and shape ({describe_shape(encoder)}), and ignores {listed}."]


def describe_shape(encoder: EncoderConfig) -> str:
    size = f"{encoder.num_hidden_layers} layers of {encoder.hidden_size}"
    return f"{encoder.model_type}, {size}, up to {encoder.max_length:,} tokens"


def _shape(encoder: EncoderConfig) -> dict[str, Any]:
    sizes = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size", "local_attention")
    shape = {name: getattr(encoder, name) for name in sizes if hasattr(encoder, name)}
    return {"architecture": encoder.model_type, **shape, "max_position_embeddings": encoder.max_length}


def _one_dropout(encoder: EncoderConfig) -> float | None:
    """Return the rate that all the model's dropouts have. If they differ, no setting but "its own" describes them."""
    rates = [value for name, value in dataclasses.asdict(encoder).items() if "dropout" in name and value is not None]
    return next((rate for rate in rates if encoder.with_dropout(rate) == encoder), None)
