"""What `bertscale shard` finds out about its tokenizer before any work is done."""

import logging

from bertscale.data.manifest import read_manifest
from bertscale.data.shard_tokenizers import check_shards
from bertscale.model.model_types import model_types
from bertscale.text.tokenizer import Tokenizer
from bertscale.text.tokenizer_files import find_tokenizer_files

logger = logging.getLogger(__name__)


def warn_if_model_cannot_be_continued(source: str) -> None:
    """This is no refusal, since a new model can be trained on the shards."""
    model_type = find_tokenizer_files(source).read_model_config().get("model_type", "bert")
    if model_type not in model_types():
        logger.warning(
            f"tokenizer={source} belongs to a model of type {model_type}, which `bertscale train init=` cannot "
            f"continue: it runs only {', '.join(model_types())}. These shards can train a new model."
        )


def fingerprint_in_shards(output: str, tokenizer: Tokenizer) -> str:
    """Return the tokenizer's fingerprint, or the one by which shards that release 1 finished in `output` know it."""
    earlier = tokenizer.fingerprints.release_1
    if earlier != tokenizer.fingerprint:
        manifest = read_manifest(output)
        if manifest.tokenizer_fingerprint == earlier and check_shards(output, manifest, tokenizer):
            return earlier
    return tokenizer.fingerprint
