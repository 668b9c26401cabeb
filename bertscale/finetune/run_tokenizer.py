"""The tokenizer of a fine-tuning run: that of `init`, as it was read when the run began."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import tokenizers

from bertscale.errors import UserError
from bertscale.finetune.stored_run import stored_checkpoints
from bertscale.text.tokenizer import Tokenizer, load_tokenizer

logger = logging.getLogger(__name__)


def run_tokenizer(init: str, output: str) -> Tokenizer:
    """Release 1 refused no class, put every pair in BERT's frame, and gave segment ids wherever that marked them."""
    saved = _saved_tokenizer(Path(output))
    own = load_tokenizer(init, used_in=output if saved else None)
    if saved and _differ_only_in_prefix_space(saved, own):
        logger.warning(f"The run in {output} began with another add_prefix_space than init={init} has, and goes on so.")
        return saved
    if saved is None or not saved.has_same_ids(own):  # the step loop refuses to resume with other ids
        return own
    if saved.frame.separators != own.frame.separators:
        effect = f"The run in {output} began with pairs framed as {saved.pair_form}, and goes on so."
        logger.warning(f"{effect} A new output= would have the model's own frame, {own.pair_form}.")
        return saved
    if saved.frame.has_segments and not own.frame.has_segments:
        logger.warning(f"The run in {output} began with segment ids, and goes on so. A new output= would have none.")
        return saved
    return own


def _differ_only_in_prefix_space(saved: Tokenizer, own: Tokenizer) -> bool:
    """Release 1 took this option from tokenizer.json, even where tokenizer_config.json outranks that."""
    if not isinstance(own.backend.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel):
        return False
    backend = tokenizers.Tokenizer.from_str(own.backend.to_str())
    backend.pre_tokenizer.add_prefix_space = not backend.pre_tokenizer.add_prefix_space
    return saved.has_same_ids(replace(own, backend=backend))


def _saved_tokenizer(output: Path) -> Tokenizer | None:
    for checkpoint in stored_checkpoints(output):
        with suppress(UserError):  # the step loop reports a damaged checkpoint
            return load_tokenizer(str(checkpoint))
    return None
