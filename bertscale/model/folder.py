"""Reading and writing Hugging Face model folders."""

import dataclasses
import functools
import json
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from bertscale import files
from bertscale.errors import UserError, check_format_version
from bertscale.hub import find_file
from bertscale.model import names
from bertscale.model.config import BertConfig, EncoderConfig, ModernBertConfig
from bertscale.text.tokenizer import Tokenizer

FORMAT_VERSION = 1
WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class ModelFolder:
    """A model's `config.json`, read and checked. Its weights are fetched only when they are asked for."""

    source: str
    config: EncoderConfig
    fields: dict[str, Any]  # the whole of config.json

    def with_dropout(self, rate: float) -> EncoderConfig:
        return self.config.with_dropout(rate)

    @functools.cached_property
    def _weights_file(self) -> Path:
        path = find_file(self.source, WEIGHTS) or find_file(self.source, "pytorch_model.bin")
        if path is None:
            raise UserError(f"init={self.source} has neither {WEIGHTS} nor pytorch_model.bin.")
        return path

    def fingerprint(self) -> str:
        return f"weights {files.checksum(self._weights_file)[:16]}"

    def weights(self) -> dict[str, Tensor]:
        path = self._weights_file
        try:
            if path.name == WEIGHTS:
                stored = safetensors.torch.load_file(path)
            else:
                stored = torch.load(path, map_location="cpu", weights_only=True)
        except (safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
            raise UserError(f"{path} is damaged: {str(error).partition('. ')[0]}") from error
        weights = {names.current_name(name, self.config): tensor for name, tensor in stored.items()}
        decoder = weights.pop("cls.predictions.decoder.weight", weights.pop("decoder.weight", None))
        embeddings = names.stored_name("encoder.embeddings.word.weight", self.config)
        if decoder is not None and not decoder.equal(weights.setdefault(embeddings, decoder)):
            raise UserError(f"init={self.source} has an MLM decoder that is not tied to its word embeddings.")
        return weights


def open_model(source: str) -> ModelFolder:
    """`source` is a folder or a Hub id."""
    path = find_file(source, "config.json")
    if path is None:
        inside = Path(source) / "model"
        hint = f" Did you mean init={inside}?" if inside.is_dir() else ""
        raise UserError(f"init={source} is not a model folder: it has no config.json.{hint}")
    try:
        fields = dict(json.loads(path.read_bytes()))
        config = _read_shape(fields, source)
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"{path} is not a BERT's config.json: {error}") from error
    check_format_version(fields.get("bertscale_format_version", FORMAT_VERSION), FORMAT_VERSION, str(path))
    return ModelFolder(source, config, fields)


def _read_shape(fields: dict[str, Any], source: str) -> EncoderConfig:
    kinds: dict[str, type[EncoderConfig]] = {kind.model_type: kind for kind in (BertConfig, ModernBertConfig)}
    kind = kinds.get(fields.get("model_type", "bert"))
    for name, supported in (kind.supported if kind else {"model_type": list(kinds)}).items():
        if fields.get(name, supported[0]) not in supported:
            raise UserError(f"init={source} has {name}={fields[name]}; bertscale runs only {supported}.")
    assert kind is not None
    if kind is ModernBertConfig:
        fields = fields | _from_transformers_5(fields, source)
    return kind(**{field.name: fields[field.name] for field in dataclasses.fields(kind) if field.name in fields})


def _from_transformers_5(fields: dict[str, Any], source: str) -> dict[str, Any]:
    """It spells ModernBERT's layer pattern and rotary bases in a new way, and reads the old way, which we write."""
    older = {}
    if is_global := [kind == "full_attention" for kind in fields.get("layer_types") or []]:
        period = older["global_attn_every_n_layers"] = [*is_global[1:], True].index(True) + 1
        if is_global != [number % period == 0 for number in range(len(is_global))]:
            raise UserError(f"init={source} has layer_types in which global layers do not recur evenly.")
    for kind, rope in (fields.get("rope_parameters") or {}).items():
        if rope.get("rope_type", "default") != "default":
            raise UserError(f"init={source} has rope_type={rope['rope_type']}; bertscale runs only the default.")
        older["global_rope_theta" if kind == "full_attention" else "local_rope_theta"] = rope["rope_theta"]
    return older


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], source: str) -> list[str]:
    """Copy `weights` into `model`. Returns the names of the head parameters that they lack, which stay as they are."""
    missing = []
    for name, parameter in names.stored_parameters(model).items():
        if name not in weights:
            if name.startswith(("bert.embeddings.", "bert.encoder.", "model.")):
                raise UserError(f"init={source} lacks the weight {name}.")
            missing.append(name)
        elif weights[name].shape != parameter.shape:
            shapes = f"{list(weights[name].shape)}, where its config.json implies {list(parameter.shape)}"
            raise UserError(f"init={source} has a {name} of shape {shapes}.")
        else:
            parameter.detach().copy_(weights[name])
    return missing


def save_config_and_tokenizer(
    folder: Path, config: EncoderConfig, tokenizer: Tokenizer, architecture: str, **fields: Any
) -> None:
    """Write all of a model folder but its weights. `architecture` names the `transformers` class that loads it."""
    content: dict[str, Any] = {"architectures": [architecture], "model_type": config.model_type, "dtype": "float32"}
    content |= dataclasses.asdict(config) | fields | {"bertscale_format_version": FORMAT_VERSION}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    tokenizer.save(folder, config.max_position_embeddings)
