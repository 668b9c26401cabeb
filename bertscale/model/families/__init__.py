"""The encoder families. Each is one module here, named after its `model_type`, with its config class as `CONFIG`."""

import importlib
import pkgutil

from bertscale.config.train import ModelConfig
from bertscale.model.config import EncoderConfig
from bertscale.text.tokenizer import Tokenizer


def find_family(model_type: object) -> type[EncoderConfig] | None:
    """Return the config class for a `model_type`, or None if no family has it.

    `model_type` comes from a user's file, so it is imported only if it names a module of this package.
    """
    module_name = str(model_type).replace("-", "_")
    if module_name not in _module_names():
        return None
    family = _config_class(module_name)
    return family if family.model_type == model_type else None


def model_types() -> list[str]:
    """Return the `model_type` of every family."""
    return [_config_class(name).model_type for name in _module_names()]


def new_encoder_config(settings: ModelConfig, tokenizer: Tokenizer) -> EncoderConfig:
    """Return the config of a new model of the family that `model.architecture` names."""
    family = find_family(settings.architecture)
    assert family is not None, f"model.architecture offers {settings.architecture}, which has no module in {__name__}."
    return family.from_settings(settings, tokenizer).with_dropout(settings.dropout)


def _module_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def _config_class(module_name: str) -> type[EncoderConfig]:
    return importlib.import_module(f"{__name__}.{module_name}").CONFIG
