"""A worker's copy of the job's tokenizer."""

import functools
import threading

from bertscale import storage
from bertscale.data.build.job import ShardingJob
from bertscale.data.manifest import fetch_tokenizer
from bertscale.errors import UserError
from bertscale.text.encoding import CorpusEncoder
from bertscale.text.tokenizer import Tokenizer


def tokenizer_and_encoder(job: ShardingJob) -> tuple[Tokenizer, CorpusEncoder]:
    """Each thread keeps its own from task to task, for the words that the encoder has cached."""
    return _load_for_thread(f"{job.output}/tokenizer", job.tokenizer_fingerprint, threading.get_ident())


@functools.lru_cache(maxsize=16)
def _load_for_thread(folder: str, fingerprint: str, thread: int) -> tuple[Tokenizer, CorpusEncoder]:
    if not storage.exists(folder):
        raise UserError(f"A worker cannot see {folder}. Put output= and scratch= on storage that all workers share.")
    tokenizer = fetch_tokenizer(folder, fingerprint)
    return tokenizer, CorpusEncoder(tokenizer)
