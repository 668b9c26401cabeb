"""Whether shards suit a tokenizer: their ids must mean the same words to it, and their pairs should be in its frame.

Equal fingerprints settle that. Unequal ones do not, since release 1 hashed no Unigram scores, and put every pair in
BERT's frame. The tokenizer that is stored with the shards then says how they were made.
"""

import logging

from bertscale.data.manifest import Manifest, load_shard_tokenizer
from bertscale.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def check_shards(location: str, manifest: Manifest, tokenizer: Tokenizer) -> bool:
    """Say whether the shards' ids are those of `tokenizer`. If they are, warn of pairs in another frame."""
    if manifest.tokenizer_fingerprint == tokenizer.fingerprint:
        return True
    stored = load_shard_tokenizer(location)
    if not stored.has_same_ids(tokenizer):
        return False
    if manifest.has_pairs:
        warn_of_other_frame(location, stored, tokenizer, "The shards are used as they are.")
    return True


def warn_of_other_frame(location: str, stored: Tokenizer, own: Tokenizer, effect: str) -> None:
    """`stored` made the shards in `location`, and `own` is the tokenizer of the model that they are used with."""
    if stored.frame.separators != own.frame.separators:
        logger.warning(
            f"The shards in {location} frame a pair as {stored.pair_form}, and the model's own tokenizer as "
            f"{own.pair_form}. {effect} To keep the model's frame, shard again with its tokenizer, into a new folder."
        )
