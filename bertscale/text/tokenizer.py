"""A tokenizer with its special tokens, read from and saved as the files that `transformers` uses."""

import hashlib
import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from bertscale import storage
from bertscale.errors import UserError
from bertscale.hub import find_file
from bertscale.text import added_words
from bertscale.text.word_edges import WordEdges, find_word_edges

log = logging.getLogger(__name__)

# What each special token is called where tokenizer_config.json does not say: BERT's name, or else RoBERTa's.
SPECIAL_NAMES = {
    "pad": ("[PAD]", "<pad>"),
    "unk": ("[UNK]", "<unk>"),
    "cls": ("[CLS]", "<s>"),
    "sep": ("[SEP]", "</s>"),
    "mask": ("[MASK]", "<mask>"),
}
# tokenizer_config.json's names for the fields of a BertNormalizer.
_NORMALIZER_FIELDS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


@dataclass(frozen=True)
class Tokenizer:
    backend: tokenizers.Tokenizer  # adds [CLS] and [SEP], and reads a literal "[MASK]" as the special token
    pad_id: int
    unk_id: int
    cls_id: int
    sep_id: int
    mask_id: int

    @cached_property
    def tokens(self) -> list[str]:
        """This lists each id's token."""
        by_id = {index: token for token, index in self.backend.get_vocab().items()}
        return [by_id.get(index, f"[unused{index}]") for index in range(max(by_id) + 1)]

    @property
    def size(self) -> int:
        return len(self.tokens)

    @property
    def mask_token(self) -> str:
        return self.tokens[self.mask_id]

    @property
    def special_ids(self) -> dict[str, int]:
        return {role: getattr(self, f"{role}_id") for role in SPECIAL_NAMES}

    @cached_property
    def ordinary_ids(self) -> np.ndarray:
        """These ids are neither special nor reserved, as `[unused7]` is."""
        special = {index for index, token in self.backend.get_added_tokens_decoder().items() if token.special}
        reserved = re.compile(r"[\[<]unused\d+[\]>]").fullmatch
        return np.array([i for i, token in enumerate(self.tokens) if i not in special and not reserved(token)])

    def word_starts(self, ids: np.ndarray) -> np.ndarray:
        """Say for each token of a text whether it begins a word rather than continues one."""
        return self._word_edges.word_starts(ids)

    @cached_property
    def _word_edges(self) -> WordEdges:
        return find_word_edges(self.backend, self.tokens)

    @property
    def is_bert(self) -> bool:
        """Say whether this is the original design, which `transformers` rebuilds from vocab.txt and three settings."""
        model = self.backend.model
        return (
            isinstance(model, models.WordPiece)
            and (model.continuing_subword_prefix, model.max_input_chars_per_word) == ("##", 100)
            and isinstance(self.backend.normalizer, normalizers.BertNormalizer)
            and self.backend.normalizer.clean_text
            and isinstance(self.backend.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
        )

    @cached_property
    def fingerprint(self) -> str:
        """This hash is equal for tokenizers that give the same ids, whichever files they came from."""
        return self._fingerprint(self.size)

    def extends(self, other: "Tokenizer") -> bool:
        """Say whether this is `other` followed by none or more new tokens."""
        return self.size >= other.size and self._fingerprint(other.size) == other.fingerprint

    def _fingerprint(self, size: int) -> str:
        spec = json.loads(self.backend.to_str())
        normalizer = spec["normalizer"] or {}
        if normalizer.get("type") == "BertNormalizer" and normalizer["strip_accents"] is None:
            normalizer["strip_accents"] = normalizer["lowercase"]
        model = {**spec["model"], "vocab": self.tokens[:size]}
        added = [token for token in spec["added_tokens"] if token["id"] < size]
        behaviour = [normalizer, spec["pre_tokenizer"], model, added, list(self.special_ids.values())]
        # Fields that are off are left out, so that an option which `tokenizers` gains later changes no fingerprint.
        trimmed = json.loads(json.dumps(behaviour), object_hook=lambda part: {k: v for k, v in part.items() if v})
        return hashlib.sha256(json.dumps(trimmed, sort_keys=True).encode()).hexdigest()[:16]

    def pieces(self, word: str) -> list[int]:
        """Return the ids of a word in running text, where byte-level BPE spells it with the space before it."""
        return added_words.pieces(self.backend, word)

    def decode(self, ids: Sequence[int]) -> str:
        """Decode with special tokens."""
        return added_words.decode(self.backend, ids)

    def with_words(self, words: Sequence[str]) -> "Tokenizer":
        """Return a copy in which each of `words` is one token where it stands alone. Known words keep their ids."""
        return replace(self, backend=added_words.add_words(self.backend, words, self.unk_id))

    @property
    def has_segments(self) -> bool:
        return any(self.backend.encode("a", "b").type_ids)

    def with_segments(self) -> "Tokenizer":
        """Return a tokenizer that marks the second text of a pair as segment 1, as the shards do."""
        if self.has_segments:
            return self
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        _frame_as_bert(backend, self.cls_id, self.sep_id)
        return replace(self, backend=backend)

    def files(self, max_length: int = 512) -> dict[str, bytes]:
        """Return the files of a Hugging Face tokenizer folder, by name."""
        spec = self.backend.to_str()
        config: dict[str, Any] = {f"{role}_token": self.tokens[index] for role, index in self.special_ids.items()}
        config |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": max_length}
        config["added_tokens_decoder"] = {token.pop("id"): token for token in json.loads(spec)["added_tokens"]}
        files = {"tokenizer.json": spec}
        if self.is_bert:
            config |= {key: getattr(self.backend.normalizer, field) for key, field in _NORMALIZER_FIELDS.items()}
            config["tokenizer_class"] = "BertTokenizer"
            pieces = self.tokens[: self.backend.get_vocab_size(with_added_tokens=False)]
            files["vocab.txt"] = "".join(f"{token}\n" for token in pieces)
        else:
            segment_inputs = ["token_type_ids"] if self.has_segments else []
            config["model_input_names"] = ["input_ids", *segment_inputs, "attention_mask"]
        files["tokenizer_config.json"] = json.dumps(config, indent=2, ensure_ascii=False) + "\n"
        return {name: text.encode() for name, text in files.items()}

    def save(self, folder: Path, max_length: int = 512) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, data in self.files(max_length).items():
            (folder / name).write_bytes(data)


def wordpiece(tokens: Sequence[str], config: Mapping[str, Any]) -> Tokenizer:
    """Build BERT's tokenizer over `tokens`, with settings as tokenizer_config.json spells them."""
    backend = tokenizers.Tokenizer(models.WordPiece({token: index for index, token in enumerate(tokens)}))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    tokenizer = from_backend(backend, config)
    backend.model.unk_token = tokenizer.tokens[tokenizer.unk_id]
    return tokenizer


def load_tokenizer(source: str) -> Tokenizer:
    """Load the tokenizer of a Hub id, a folder, a vocab.txt or a tokenizer.json. The last three may be in a bucket."""
    if storage.stat(source).is_file:
        folder, _, name = storage.absolute(source).rpartition("/")
        find = partial(find_file, folder or "/")
        main = find(name)
    elif source.endswith((".txt", ".json")) and not storage.exists(source):
        raise UserError(f"There is no file {source}.")
    else:
        find = partial(find_file, source)
        main = find("tokenizer.json") or find("vocab.txt")
    if main is None:
        raise UserError(f"{source} has no tokenizer.json or vocab.txt, so it holds no tokenizer.")
    try:
        return _load(main, find)
    except UserError as error:
        raise UserError(f"{main}: {error}") from error
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise UserError(f"{main} cannot be read as a tokenizer: {error}") from error


def _load(main: Path, find: Callable[[str], Path | None]) -> Tokenizer:
    def read(name: str) -> dict[str, Any]:
        path = find(name)
        return json.loads(path.read_bytes()) if path else {}

    config = read("tokenizer_config.json")
    if main.suffix == ".json":
        return from_backend(tokenizers.Tokenizer.from_str(main.read_text(encoding="utf-8-sig")), config)
    tokens = _read_vocab(main)
    if "do_lower_case" not in config and sum(token.istitle() for token in tokens) > len(tokens) / 20:
        remedy = 'To keep case, put a tokenizer_config.json with {"do_lower_case": false} beside it.'
        log.warning("%s has capital letters, but text will be lower-cased. %s", main, remedy)
    if "added_tokens_decoder" not in config:
        config["added_tokens_decoder"] = {i: {"content": token} for token, i in read("added_tokens.json").items()}
    return wordpiece(tokens, config)


def _read_vocab(path: Path) -> list[str]:
    # Not splitlines(): U+2028 is a token of published vocabularies, and every later id would shift by one.
    tokens = [line.rstrip(" \t") for line in path.read_text(encoding="utf-8-sig").rstrip(" \t\n").split("\n")]
    first_seen: dict[str, int] = {}
    for line, token in enumerate(tokens, 1):
        if first_seen.setdefault(token, line) != line:
            raise UserError(f"line {line} repeats the token {token!r} of line {first_seen[token]}.")
    return tokens


def from_backend(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> Tokenizer:
    """Finish `backend` with settings as tokenizer_config.json spells them, and find its special tokens."""
    backend.no_padding()
    backend.no_truncation()
    if isinstance(backend.model, models.BPE):
        backend.model.dropout = None
    is_generic = config.get("tokenizer_class") in ("PreTrainedTokenizerFast", "TokenizersBackend")
    if isinstance(backend.normalizer, normalizers.BertNormalizer) and not is_generic:
        for key in _NORMALIZER_FIELDS.keys() & config.keys():
            setattr(backend.normalizer, _NORMALIZER_FIELDS[key], config[key])
    for index, fields in sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
        if int(index) not in backend.get_added_tokens_decoder():
            backend.add_tokens([AddedToken(**fields)])

    names = {role: _special_name(backend, config, role) for role in SPECIAL_NAMES}
    registered = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    backend.add_special_tokens([name for name in names.values() if name not in registered])
    ids: dict[str, Any] = {role: backend.token_to_id(name) for role, name in names.items()}
    frames_text_as_bert = backend.encode("").ids == [ids["cls"], ids["sep"]]
    frames_pair_as_bert = backend.encode("", "").ids == [ids["cls"], ids["sep"], ids["sep"]]
    if not (frames_text_as_bert and frames_pair_as_bert):  # the shards are framed so
        _frame_as_bert(backend, ids["cls"], ids["sep"])
    return Tokenizer(backend, **{f"{role}_id": index for role, index in ids.items()})


def _frame_as_bert(backend: tokenizers.Tokenizer, cls_id: int, sep_id: int) -> None:
    cls = backend.id_to_token(cls_id)
    sep = backend.id_to_token(sep_id)
    backend.post_processor = processors.TemplateProcessing(
        single=f"{cls} $A {sep}", pair=f"{cls} $A {sep} $B:1 {sep}:1", special_tokens=[(cls, cls_id), (sep, sep_id)]
    )


def _special_name(backend: tokenizers.Tokenizer, config: Mapping[str, Any], role: str) -> str:
    named = config.get(f"{role}_token")
    if named and isinstance(named, dict):
        named = named["content"]
    candidates = [named] if named else SPECIAL_NAMES[role]
    for name in candidates:
        if backend.token_to_id(name) is not None:
            return str(name)
    raise UserError(f"it has no {candidates[0]}. Add that, or name another {role}_token in tokenizer_config.json.")
